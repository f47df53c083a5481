"""The private parts of torch that this package needs."""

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
        FakeTensorMode(allow_fallback_kernels=False),
    ):
        yield
