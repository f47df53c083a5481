"""The refs of `torch.nn`."""

from refs.nn import functional

__all__ = ["functional"]
