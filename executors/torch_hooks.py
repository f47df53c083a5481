"""The private parts of torch that the executors need."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

address_of = torch._C.TensorBase.data_ptr  # torch's own, whatever is patched onto Tensor


@contextmanager
def plain_calls() -> Iterator[None]:
    """Inside, torch calls are neither recorded by autograd nor cast by autocast."""
    enabled = torch.is_grad_enabled()
    torch._C._set_grad_enabled(False)
    try:
        with torch._C._DisableAutocast():
            yield
    finally:
        torch._C._set_grad_enabled(enabled)


@contextmanager
def outside_modes() -> Iterator[None]:
    """Inside, torch calls are real, though a function is being traced or deferred."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield
