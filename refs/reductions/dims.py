"""What all reductions share. Here dims are ascending, and a 0-dim tensor has none to reduce."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

import prims
from prims.elementwise import category
from prims.layout import Shape, contiguous_strides, view_strides
from prims.prim import Prim
from prims.sizes import equal
from refs.core.mutation import store_out
from refs.core.promotion import demote
from refs.core.shapes import canonical_dims, with_strides
from refs.core.value import Number, Value

Dims: TypeAlias = int | Sequence[int] | None


def reduced_dims(a: Value, dim: Dims) -> Shape:
    """None and the empty list both mean every dim."""
    if dim is None or (not isinstance(dim, int) and len(dim) == 0):
        return tuple(range(a.ndim))
    dims = canonical_dims(dim, a.ndim)
    return tuple(sorted(dims)) if a.ndim else ()


def extent(a: Value, dims: Shape) -> int:
    """How many elements meet in each result."""
    return math.prod([a.shape[dim] for dim in dims])


def reshaped(a: Value, shape: Sequence[int]) -> Value:
    """`a` itself, a view or a copy, whichever is the least that has the shape."""
    shape = tuple(shape)
    if equal(a.shape, tuple(shape)):
        return a
    if view_strides(a.shape, a.strides, shape) is None:
        a = prims.clone(a, contiguous_strides(a.shape))
    return prims.view(a, shape)


def reduce(prim: Prim, a: Value, dims: Shape) -> Value:
    """The reduction prim, which here may have no dims: then each element is reduced alone."""
    return prim(a, dims) if dims else prim(prims.view(a, (*a.shape, 1)), (a.ndim,))


def filled(a: Value, dims: Shape, value: Number, dtype: torch.dtype) -> Value:
    """One number, in the shape that reducing `a` gives."""
    return prims.full(tuple([n for dim, n in enumerate(a.shape) if dim not in dims]), value, dtype, a.device)


def spread(result: Value, a: Value, dims: Shape) -> Value:
    """The result of reducing `a`, broadcast back over the dims that it lost."""
    return prims.broadcast_in_dim(result, a.shape, tuple([dim for dim in range(a.ndim) if dim not in dims]))


def finish(result: Value, a: Value, dims: Shape, keepdim: bool, dtype: torch.dtype | None = None) -> Value:
    """The result of reducing `a` as eager returns it: contiguous, and in `dtype` if one is given."""
    result = contiguous(result if dtype is None else demote(result, dtype))
    return reshaped(result, [1 if dim in dims else n for dim, n in enumerate(a.shape)]) if keepdim else result


def contiguous(a: Value) -> Value:
    return with_strides(a, contiguous_strides(a.shape))


def accumulator_dtype(a: Value, dtype: torch.dtype | None) -> torch.dtype:
    """The dtype of a sum or a product."""
    return dtype or (torch.int64 if category(a.dtype) in "bi" else a.dtype)


def require_inexact(name: str, dtype: torch.dtype) -> None:
    if category(dtype) not in "fc":
        raise RuntimeError(f"{name}() needs a floating point or complex dtype, but got {dtype}")


def require_float(name: str, *tensors: Value) -> None:
    for a in tensors:
        if not a.dtype.is_floating_point:
            raise NotImplementedError(f"{name} is not implemented for {a.dtype}; it needs a floating point dtype")


def dtype_from_out(function: Callable[..., Value]) -> Callable[..., Value]:
    """Adds `out=` to a function that takes `dtype=`. As in eager, it then accumulates in the dtype of `out`."""

    @functools.wraps(function)
    def wrapper(*args: Any, out: Value | None = None, **kwargs: Any) -> Any:
        if out is None:
            return function(*args, **kwargs)
        if (dtype := kwargs.pop("dtype", None)) not in (None, out.dtype):
            raise RuntimeError(f"Expected out tensor to have dtype {dtype}, but got {out.dtype} instead")
        return store_out(out, function(*args, dtype=out.dtype, **kwargs))

    signature = inspect.signature(function)
    keyword = inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None)
    wrapper.__signature__ = signature.replace(parameters=[*signature.parameters.values(), keyword])  # type: ignore[attr-defined]
    return wrapper


def root(a: Value, order: float = 2) -> Value:
    """`a ** (1 / order)`."""
    return prims.sqrt(a) if order == 2 else a ** (1 / order)
