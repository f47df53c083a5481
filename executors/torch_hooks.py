"""The private parts of torch that this package needs."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

address_of = torch._C.TensorBase.data_ptr  # torch's own, whatever is patched onto Tensor
profiler_span = torch._C._profiler._RecordFunctionFast  # unlike `record_function`, it calls no operator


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


Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]


def allocator(device_type: str) -> Allocator:
    """`torch.empty_strided` on the current device, without the dispatcher. It takes tuples only."""
    return getattr(torch._C._dynamo.guards, f"_empty_strided_{device_type}")


def raw_stream_getter(index: int) -> Callable[[], int]:
    return partial(torch._C._cuda_getCurrentRawStream, index)


# A tensor over another's storage, given a shape, strides and a shift. Autograd does not know it as a view.
reinterpret = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]

_FUNCTIONS = {f"aten.{name}.default": getattr(torch, name) for name in ("mm", "addmm", "bmm", "baddbmm")}


def quickest_call(op: Any) -> Callable[..., Any]:
    """Torch's own functions parse their arguments in a third of the time that an overload takes."""
    return _FUNCTIONS.get(str(op), op._op)


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def holders(tensor: torch.Tensor) -> tuple[int, ...]:
    """Counts what refers to the tensor and to its storage, in Python and in C++, and says whether torch owns that."""
    storage = tensor.untyped_storage()
    in_python = sys.getrefcount(tensor), sys.getrefcount(storage)
    return *in_python, tensor._use_count(), torch._C._storage_Use_Count(storage._cdata), storage.resizable()  # type: ignore[attr-defined]
