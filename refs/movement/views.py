"""The views that ATen defines. Each returns a new value, made by view prims, that shares its operand's storage."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch

import prims
from prims.layout import Shape, any_negative, contiguous_strides, view_strides
from prims.sizes import equal, larger, smaller
from refs.core.registry import implements, library_call, ref
from refs.core.shapes import canonical_dim, canonical_dims, sizes, with_format
from refs.core.value import Value, context

aten = torch.ops.aten


@ref("alias", "detach", "lift_fresh")
def alias(input: Value) -> Value:
    """A view of all of `input`."""
    return prims.transpose(input, tuple(range(input.ndim)))


@implements("detach_.default")
def _detach_in_place(input: Value) -> Value:
    return input


def inferred_shape(a: Value, shape: Shape) -> Shape:
    """`shape` with its -1, if any, replaced so that it holds the elements of `a`."""
    count = a.numel()
    if any_negative(shape):
        if any(n < -1 for n in shape):
            raise RuntimeError(f"invalid shape dimension {min(shape)}")
        if shape.count(-1) > 1:
            raise RuntimeError("only one dimension can be inferred")
        known = -prod(shape)
        if known == 0 and count == 0:
            raise RuntimeError(f"cannot reshape tensor of 0 elements into shape {list(shape)}: -1 is ambiguous")
        if known and count % known == 0:
            return tuple([count // known if n == -1 else n for n in shape])
    elif prod(shape) == count:
        return shape
    raise RuntimeError(f"shape '{list(shape)}' is invalid for input of size {count}")


@ref("view", "_unsafe_view")
def view(input: Value, *shape: Any) -> Value:
    """The same elements in another shape, or the same bytes as another dtype. It never copies."""
    if len(shape) == 1 and isinstance(shape[0], torch.dtype):
        if shape[0] is input.dtype:
            return alias(input)
        return library_call(prims.reinterpret, aten.view.dtype, input, shape[0])
    return prims.view(input, inferred_shape(input, sizes(shape)))


@ref("view_as_real")
def view_as_real(input: Value) -> Value:
    """A view of complex numbers as pairs of reals, along a new last dim."""
    return library_call(prims.reinterpret, aten.view_as_real.default, input)


@ref("view_as_complex")
def view_as_complex(input: Value) -> Value:
    """A view of pairs of reals, along the last dim, as complex numbers."""
    return library_call(prims.reinterpret, aten.view_as_complex.default, input)


@ref()
def reshape(input: Value, *shape: Any) -> Value:
    """The same elements in another shape: a view where the strides allow one, else a copy."""
    target = inferred_shape(input, sizes(shape))
    if view_strides(input.shape, input.strides, target) is None:
        input = prims.clone(input, contiguous_strides(input.shape))
    return prims.view(input, target)


@implements("_reshape_alias")
def reshape_alias(input: Value, size: Sequence[int], stride: Sequence[int]) -> Value:
    size = tuple(size)
    if prod(size) == input.numel() and view_strides(input.shape, input.strides, size) is not None:
        return prims.view(input, size)
    return prims.as_strided(input, size, tuple(stride), 0)


@ref()
def contiguous(input: Value, memory_format: torch.memory_format = torch.contiguous_format) -> Value:
    """`input` itself if it lies in this memory format, else a copy that does."""
    if memory_format is torch.preserve_format:
        if with_format(input) is input:
            return input
        raise RuntimeError("preserve memory format is unsupported by the contiguous operator")
    return with_format(input, memory_format)


@ref("permute")
def permute(input: Value, *dims: Any) -> Value:
    """A view whose dim `i` is dim `dims[i]` of `input`."""
    order = sizes(dims)
    if len(order) != input.ndim:
        raise RuntimeError(f"permute: the input has {input.ndim} dims, but the ordering {list(order)} has {len(order)}")
    return prims.transpose(input, canonical_dims(order, input.ndim))


@ref("transpose")
def transpose(input: Value, dim0: int, dim1: int) -> Value:
    """A view with two dims exchanged."""
    first, second = canonical_dim(dim0, input.ndim), canonical_dim(dim1, input.ndim)
    order = list(range(input.ndim))
    if order:
        order[first], order[second] = second, first
    return prims.transpose(input, tuple(order))


@ref("t")
def t(input: Value) -> Value:
    """The transpose of a matrix. Vectors and scalars stay as they are."""
    if input.ndim > 2:
        raise RuntimeError(f"t() expects a tensor with <= 2 dimensions, but self is {input.ndim}D")
    return prims.transpose(input, tuple(reversed(range(input.ndim))))


@ref("expand")
def expand(input: Value, *size: Any, implicit: bool = False) -> Value:
    """A view that repeats dims of size 1, and new leading dims. A size of -1 keeps a dim as it is."""
    shape = sizes(size)
    new = len(shape) - input.ndim
    if new < 0:
        raise RuntimeError(f"expand: the number of sizes ({len(shape)}) must be at least that of dims ({input.ndim})")
    shape = (*shape[:new], *[old if n == -1 else n for n, old in zip(shape[new:], input.shape)])
    if any_negative(shape):
        raise RuntimeError(f"expand: the size {min(shape)} is not allowed in {list(sizes(size))}")
    return prims.broadcast_in_dim(input, shape, tuple(range(new, len(shape))))


def _clamped(bound: int, length: int) -> int:
    return max(bound + length, 0) if bound < 0 else min(bound, length)


def slice_bounds(length: int, start: int | None, end: int | None, step: int) -> tuple[int, int]:
    """Python's slice bounds, clamped so that `0 <= start <= end <= length`."""
    if step <= 0:
        raise RuntimeError("slice step must be positive")
    first, last = _clamped(start or 0, length), length if end is None else _clamped(end, length)
    return first, max(first, last)


@implements("slice")
def slice_dim(input: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Value:
    if not input.shape:
        raise IndexError("slice() cannot be applied to a 0-dim tensor.")
    dim = canonical_dim(dim, input.ndim)
    return prims.slice_in_dim(input, dim, *slice_bounds(input.shape[dim], start, end, step), step)


@ref("select")
def select(input: Value, dim: int, index: int) -> Value:
    """A view of one position along `dim`, without that dim."""
    if not input.shape:
        raise IndexError("select() cannot be applied to a 0-dim tensor.")
    dim, shape = canonical_dim(dim, input.ndim), input.shape
    if not -shape[dim] <= index < shape[dim]:
        raise IndexError(f"select(): index {index} out of range for tensor of size {list(shape)} at dimension {dim}")
    index %= shape[dim]
    return prims.view(prims.slice_in_dim(input, dim, index, index + 1, 1), shape[:dim] + shape[dim + 1 :])


@ref()
def narrow(input: Value, dim: int, start: int | Value, length: int) -> Value:
    """A view of `length` positions along `dim`, from `start` on."""
    if isinstance(start, Value):
        if start.shape or start.dtype.is_floating_point or start.dtype.is_complex or start.dtype is torch.bool:
            raise RuntimeError("start must be an 0-dim integral Tensor.")
        start = int(context().item(start))  # type: ignore[arg-type]
    if not input.shape:
        raise RuntimeError("narrow() cannot be applied to a 0-dim tensor.")
    if length < 0:
        raise RuntimeError("narrow(): length must be non-negative.")
    dim = canonical_dim(dim, input.ndim)
    size = input.shape[dim]
    if not -size <= start <= size:
        raise IndexError(f"start out of range (expected to be in range of [{-size}, {size}], but got {start})")
    start += size if start < 0 else 0
    if start + length > size:
        raise RuntimeError(f"start ({start}) + length ({length}) exceeds dimension size ({size}).")
    return prims.slice_in_dim(input, dim, start, start + length, 1)


@ref("squeeze")
def squeeze(input: Value, dim: int | Sequence[int] | None = None) -> Value:
    """A view without the dims of size 1, or without those of them that `dim` names."""
    dims = range(input.ndim) if dim is None else canonical_dims(dim, input.ndim)
    kept = [d for d, n in enumerate(input.shape) if n != 1 or d not in dims]
    shape, strides = (tuple([values[d] for d in kept]) for values in (input.shape, input.strides))
    return alias(input) if equal(shape, input.shape) else _restrided(input, shape, strides)


@ref("unsqueeze")
def unsqueeze(input: Value, dim: int) -> Value:
    """A view with a new dim of size 1."""
    dim = canonical_dim(dim, input.ndim + 1)
    shape = (*input.shape[:dim], 1, *input.shape[dim:])
    stride = input.shape[dim] * input.strides[dim] if dim < input.ndim else 1
    return _restrided(input, shape, (*input.strides[:dim], stride, *input.strides[dim:]))


def _restrided(a: Value, shape: Shape, strides: Shape) -> Value:
    """Adds or drops dims of size 1."""
    usual = 0 in shape or view_strides(a.shape, a.strides, shape) == strides
    return prims.view(a, shape) if usual else prims.view(a, shape, strides)


def diagonal_dims(ndim: int, dim1: int, dim2: int) -> tuple[int, int]:
    first, second = canonical_dim(dim1, ndim), canonical_dim(dim2, ndim)
    if first == second:
        raise RuntimeError(f"diagonal dimensions cannot be identical {dim1}, {dim2}")
    return first, second


@ref("diagonal")
def diagonal(input: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    """A view of a diagonal of two dims, as the last dim. A positive offset lies above the main diagonal."""
    rows, columns = diagonal_dims(input.ndim, dim1, dim2)
    shape, strides = input.shape, input.strides
    row, column = max(-offset, 0), max(offset, 0)
    length = larger(smaller(shape[rows] - row, shape[columns] - column), 0)
    rest = [dim for dim in range(input.ndim) if dim not in (rows, columns)]
    return prims.as_strided(
        input,
        (*[shape[dim] for dim in rest], length),
        (*[strides[dim] for dim in rest], strides[rows] + strides[columns]),
        row * strides[rows] + column * strides[columns] if length else 0,
    )


@ref("unfold")
def unfold(input: Value, dimension: int, size: int, step: int) -> Value:
    """A view of the windows of `size` that lie `step` apart along a dim. A new last dim runs through each window."""
    dim = canonical_dim(dimension, input.ndim)
    shape, strides = list(input.shape), list(input.strides)
    length, stride = (shape[dim], strides[dim]) if shape else (1, 1)
    if not 0 <= size <= length:
        raise RuntimeError(f"maximum size for tensor at dimension {dim} is {length} but size is {size}")
    if step <= 0:
        raise RuntimeError(f"step is {step} but must be > 0")
    if shape:
        shape[dim], strides[dim] = (length - size) // step + 1, stride * step
    return prims.as_strided(input, (*shape, size), (*strides, stride), 0)


@ref("as_strided")
def as_strided(input: Value, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None) -> Value:
    """Any view of the storage of `input`. With no offset, it starts where `input` does."""
    shift = 0 if storage_offset is None else storage_offset - context().storage_offset(input)
    return prims.as_strided(input, tuple(size), tuple(stride), shift)
