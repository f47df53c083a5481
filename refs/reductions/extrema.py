"""The largest and smallest elements, and where they are. NaN wins, and a tie goes to the first index."""

from typing import Any

import torch

import prims
from prims.layout import Shape
from prims.prim import Prim
from refs.core.promotion import to_dtype
from refs.core.registry import implements, ref
from refs.core.value import Value, context
from refs.reductions.dims import Dims, extent, filled, finish, reduce, reduced_dims


def _dims(name: str, input: Value, dim: Dims, whole: type[Exception] = RuntimeError) -> Shape:
    """The dims to reduce. With no identity, none may be empty; `whole` is eager's error when no dim was named."""
    dims = reduced_dims(input, dim)
    if input.dtype.is_complex:
        raise NotImplementedError(f"{name}() does not support complex input, which has no order")
    if extent(input, dims) == 0:
        if dim is None or (not isinstance(dim, int) and not dim):
            raise whole(f"{name}(): Expected reduction dim to be specified for input.numel() == 0")
        raise IndexError(f"{name}(): Expected reduction dim {dim} to have non-zero size")
    return dims


def _extreme(prim: Prim, input: Value, dim: Dims, keepdim: bool) -> Value:
    dims = _dims(prim.name, input, dim)
    return finish(reduce(prim, input, dims), input, dims, keepdim)


def _position(prim: Prim, input: Value, dim: int | None, keepdim: bool) -> Value:
    dims = _dims(prim.name, input, dim, IndexError)
    if input.dtype is torch.bool:
        raise RuntimeError(f"{prim.name}() does not support bool input")
    return finish(reduce(prim, input, dims), input, dims, keepdim)


def _with_position(extreme: Prim, position: Prim, input: Value, dim: int, keepdim: bool) -> tuple[Value, Value]:
    ordered = to_dtype(input, torch.uint8) if input.dtype is torch.bool else input
    indices = _position(position, ordered, dim, keepdim)
    return _extreme(extreme, input, dim, keepdim), indices


@ref("amax", out=True)
def amax(input: Value, dim: Dims = (), keepdim: bool = False) -> Value:
    """The largest element over `dim`, or over everything."""
    return _extreme(prims.amax, input, dim, keepdim)


@ref("amin", out=True)
def amin(input: Value, dim: Dims = (), keepdim: bool = False) -> Value:
    """The smallest element over `dim`, or over everything."""
    return _extreme(prims.amin, input, dim, keepdim)


@ref("aminmax", out=True)
def aminmax(input: Value, *, dim: int | None = None, keepdim: bool = False) -> tuple[Value, Value]:
    """The smallest and the largest element."""
    return torch.return_types.aminmax([_extreme(prim, input, dim, keepdim) for prim in (prims.amin, prims.amax)])  # type: ignore[return-value, arg-type]


@implements("_aminmax")
def _aminmax(input: Value, dim: int | None = None, keepdim: bool = False) -> tuple[Value, ...]:
    return tuple(aminmax(input, dim=dim, keepdim=keepdim))


@ref("argmax", out=True)
def argmax(input: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    """The index of the largest element along `dim`, or in the flattened input."""
    return _position(prims.argmax, input, dim, keepdim)


@ref("argmin", out=True)
def argmin(input: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    """The index of the smallest element along `dim`, or in the flattened input."""
    return _position(prims.argmin, input, dim, keepdim)


@ref("max", out=True)
def max(input: Value, dim: int | Value | None = None, keepdim: bool = False, *, other: Value | None = None) -> Any:
    """The largest element; with a dim, the values and indices along it; with a second tensor, `maximum`."""
    if isinstance(dim, Value) or other is not None:
        return input.maximum(dim if other is None else other)
    if dim is None:
        return _extreme(prims.amax, input, None, False)
    return torch.return_types.max(_with_position(prims.amax, prims.argmax, input, dim, keepdim))  # type: ignore[arg-type]


@ref("min", out=True)
def min(input: Value, dim: int | Value | None = None, keepdim: bool = False, *, other: Value | None = None) -> Any:
    """The smallest element; with a dim, the values and indices along it; with a second tensor, `minimum`."""
    if isinstance(dim, Value) or other is not None:
        return input.minimum(dim if other is None else other)
    if dim is None:
        return _extreme(prims.amin, input, None, False)
    return torch.return_types.min(_with_position(prims.amin, prims.argmin, input, dim, keepdim))  # type: ignore[arg-type]


def _quantify(prim: Prim, input: Value, dim: Dims, keepdim: bool) -> Value:
    # Unlike in other reductions, an empty list of dims means none here.
    dims = reduced_dims(input, dim) if dim is None or isinstance(dim, int) or dim else ()
    if extent(input, dims):
        result = reduce(prim, to_dtype(input, torch.bool), dims)
    else:
        result = filled(input, dims, prim is prims.amin, torch.bool)
    return finish(result, input, dims, keepdim, torch.uint8 if input.dtype is torch.uint8 else torch.bool)


@ref("all", "_is_all_true", out=True)
def all(input: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    """Whether every element is true. The result is bool, or uint8 if the input is."""
    return _quantify(prims.amin, input, dim, keepdim)


@ref("any", "_is_any_true", out=True)
def any(input: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    """Whether some element is true. The result is bool, or uint8 if the input is."""
    return _quantify(prims.amax, input, dim, keepdim)


@ref("equal")
def equal(input: Value, other: Value) -> bool:
    """Whether both have the same shape and elements."""
    return input.shape == other.shape and bool(context().item(all(input == other)))


@ref("allclose")
def allclose(input: Value, other: Value, rtol: float = 1e-05, atol: float = 1e-08, equal_nan: bool = False) -> bool:
    """Whether `isclose` holds everywhere."""
    return bool(context().item(all(input.isclose(other, rtol, atol, equal_nan))))
