"""Checks meta kernels and refs against real calls."""

from refs.meta.converter import MetaConverter
from refs.meta.mismatch import MetaMismatch
from refs.meta.modes import MetaCrossRefDispatchMode, MetaCrossRefFunctionMode

__all__ = ["MetaConverter", "MetaCrossRefDispatchMode", "MetaCrossRefFunctionMode", "MetaMismatch"]
