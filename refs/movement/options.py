"""The keywords that every factory takes. A device that reaches a prim is spelled as a tensor would report it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from refs.core.eager import Concrete
from refs.core.mutation import store_out
from refs.core.value import NoRef, Value

_KEYWORDS = {"layout": None, "pin_memory": False, "requires_grad": False}
_QUANTISED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)


def canonical_device(device: Any) -> torch.device:
    """The device on which a factory puts its result: "cuda" gains the current index."""
    device = torch.get_default_device() if device is None else torch.device(device)
    if device.type in ("cpu", "meta"):
        return device if device.index is None else torch.device(device.type)
    if device.index is None:
        return torch.device(device.type, torch.get_device_module(device.type).current_device())
    return device


def factory(function: Callable[..., Value]) -> Callable[..., Value]:
    """Adds `layout`, `pin_memory`, `requires_grad` and `out`, which supplies the dtype and device if it is given."""

    @functools.wraps(function)
    def wrapper(
        *args: Any,
        layout: torch.layout | None = None,
        pin_memory: bool | None = False,
        requires_grad: bool = False,
        out: Value | None = None,
        **kwargs: Any,
    ) -> Value:
        if layout not in (None, torch.strided) or pin_memory or kwargs.get("dtype") in _QUANTISED:
            raise NoRef("refs make dense tensors, not sparse, quantised or pinned ones")
        if out is not None:
            if kwargs.get("dtype") not in (None, out.dtype):
                raise RuntimeError(f"dtype {kwargs['dtype']} does not match dtype of out parameter ({out.dtype})")
            kwargs.update(dtype=out.dtype, device=out.device)
        result: Any = function(*args, **kwargs)
        if out is not None:
            result = store_out(out, result)
        if requires_grad:
            if not isinstance(result, Concrete):
                raise NoRef("a graph cannot make a leaf that requires grad")
            result.tensor.requires_grad_()
        return result

    signature = inspect.signature(function)
    extra = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=value) for name, value in _KEYWORDS.items()
    ]
    extra.append(inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None))
    wrapper.__signature__ = signature.replace(parameters=[*signature.parameters.values(), *extra])  # type: ignore
    return wrapper
