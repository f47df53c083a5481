"""The private parts of torch that this package needs."""

import functools
import importlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes


@contextmanager
def fake_tensors() -> Iterator[None]:
    """Inside, operations only work out their results' metadata, whatever modes and autocast are on outside."""
    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch.no_grad(),
        FakeTensorMode(allow_fallback_kernels=False) as mode,
    ):
        mode.cache_enabled = False  # its keys take only torch's own symbolic sizes
        yield


@functools.cache
def enable_symbolic_numbers() -> None:
    """`SymInt` gets its arithmetic only when this module is imported."""
    importlib.import_module("torch.fx.experimental.sym_node")
