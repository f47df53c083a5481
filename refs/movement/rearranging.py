"""Reorderings, repetitions and triangles: copies whose source positions follow from the shape alone."""

from collections.abc import Sequence
from typing import Any

import torch

import prims
from prims.layout import any_negative
from refs.core.registry import in_place, ref
from refs.core.shapes import (
    canonical_dim,
    canonical_dims,
    format_strides,
    sizes,
    suggested_format,
    with_format,
)
from refs.core.value import Value
from refs.movement.coordinates import affine, coordinate, remap
from refs.movement.copies import contiguous_copy, diagonal_copy, pad_dim
from refs.movement.views import diagonal_dims, reshape, transpose


@ref("flip")
def flip(input: Value, dims: int | Sequence[int]) -> Value:
    """A copy with the order along each of `dims` reversed."""
    lengths = {dim: input.shape[dim] for dim in canonical_dims(dims, input.ndim) if input.shape}
    sources = {dim: prims.sub(n - 1, prims.iota(n, input.device)) for dim, n in lengths.items() if n > 1}
    return prims.clone(remap(input, sources) if sources else input, format_strides(input, None))


@ref()
def fliplr(input: Value) -> Value:
    """A copy with the columns in reverse order."""
    if input.ndim < 2:
        raise RuntimeError("Input must be >= 2-d.")
    return flip(input, 1)


@ref()
def flipud(input: Value) -> Value:
    """A copy with the rows in reverse order."""
    if input.ndim < 1:
        raise RuntimeError("Input must be >= 1-d.")
    return flip(input, 0)


@ref("rot90")
def rot90(input: Value, k: int = 1, dims: Sequence[int] = (0, 1)) -> Value:
    """A copy turned `k` times by a right angle, from the first of `dims` towards the second."""
    rank = input.ndim
    if len(dims) != 2 or rank < 2 or not all(-rank <= dim < rank for dim in dims) or (dims[0] - dims[1]) % rank == 0:
        raise RuntimeError(f"expected two different rotation dims of a tensor with {rank} dims, but got {list(dims)}")
    if k % 2:
        return transpose(flip(input, dims[k % 4 == 1]), *dims)
    return flip(input, dims) if k % 4 else contiguous_copy(input)


@ref("roll")
def roll(input: Value, shifts: int | Sequence[int], dims: int | Sequence[int] = ()) -> Value:
    """A copy shifted along `dims`, with what leaves at one end coming in at the other. No dims means flattened."""
    shifts, dims = sizes([shifts]), sizes([() if dims is None else dims])
    if not shifts:
        raise RuntimeError("`shifts` required")
    if not dims and len(shifts) == 1:
        return prims.view(roll(reshape(input, -1), shifts, 0), input.shape)
    if len(shifts) != len(dims):
        raise RuntimeError(f"shifts and dimensions must align. shifts: {len(shifts)}, dims:{len(dims)}")
    if 0 in input.shape:
        return prims.clone(input, format_strides(input, None))
    if not input.shape:
        raise IndexError(f"Dimension specified as {dims[0]} but tensor has no dimensions")
    sources: dict[int, Value] = {}
    named = [canonical_dim(dim, input.ndim) for dim in dims]
    for dim, n in enumerate(input.shape):
        if back := -sum(shift for shift, other in zip(shifts, named) if other == dim) % n:
            sources[dim] = prims.fmod(prims.add(prims.iota(n, input.device), back), n)
    # Eager joins two slices for each shift. If one is empty, their formats disagree and the result is contiguous.
    if any(shift % input.shape[dim] == 0 for shift, dim in zip(shifts, named)):
        return with_format(remap(input, sources), torch.contiguous_format)
    return in_cpu_format(remap(input, sources), input)


def in_cpu_format(result: Value, like: Value) -> Value:
    """For operators that keep channels-last on the CPU and return a contiguous tensor elsewhere."""
    return with_format(result, suggested_format(like) if like.device.type == "cpu" else torch.contiguous_format)


@ref("repeat")
def repeat(input: Value, *repeats: Any) -> Value:
    """`input` tiled so many times along each dim. More counts than dims add leading dims."""
    counts = sizes(repeats)
    new = len(counts) - input.ndim
    if new < 0:
        raise RuntimeError("Number of dimensions of repeat dims can not be smaller than number of dimensions of tensor")
    if any_negative(counts):
        raise RuntimeError(f"Trying to create tensor with negative dimension: repeats {list(counts)}")
    pairs = list(zip(counts, (1,) * new + input.shape))
    interleaved = tuple([n for pair in pairs for n in pair])
    tiles = prims.broadcast_in_dim(input, interleaved, tuple(range(2 * new + 1, len(interleaved), 2)))
    return prims.view(contiguous_copy(tiles), tuple([count * n for count, n in pairs]))


def _triangle(name: str, a: Value, diagonal: int) -> Value:
    if a.ndim < 2:
        raise RuntimeError(f"{name}: input tensor must have at least 2 dimensions")
    shift = min(max(diagonal, -(2**62)), 2**62)  # so that adding a position cannot overflow
    edge = affine(coordinate(a.shape, a.ndim - 2, a.device), 1, shift)
    column = coordinate(a.shape, a.ndim - 1, a.device)
    return with_format(prims.where(prims.le(column, edge) if name == "tril" else prims.le(edge, column), a, 0))


@ref("tril", out=True)
def tril(input: Value, diagonal: int = 0) -> Value:
    """Each matrix with zeros above a diagonal."""
    return _triangle("tril", input, diagonal)


@ref("triu", out=True)
def triu(input: Value, diagonal: int = 0) -> Value:
    """Each matrix with zeros below a diagonal."""
    return _triangle("triu", input, diagonal)


tril_ = in_place(tril)
triu_ = in_place(triu)


@ref("diag_embed")
def diag_embed(input: Value, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Value:
    """Square matrices, along `dim1` and `dim2`, that have the last dim of `input` on a diagonal."""
    if not input.shape:
        raise IndexError("Dimension specified as -1 but tensor has no dimensions")
    rows, columns = diagonal_dims(input.ndim + 1, dim1, dim2)
    by_column = pad_dim(input, input.ndim - 1, max(offset, 0), max(-offset, 0))
    square = prims.broadcast_in_dim(
        by_column, (*by_column.shape, by_column.shape[-1]), (*range(input.ndim - 1), input.ndim)
    )
    row, column = (coordinate(square.shape, dim, input.device) for dim in (input.ndim - 1, input.ndim))
    matrices = prims.where(prims.eq(affine(row, 1, offset), column), square, 0)
    batch = iter(range(input.ndim - 1))
    order = [input.ndim - 1 if d == rows else input.ndim if d == columns else next(batch) for d in range(square.ndim)]
    return contiguous_copy(prims.transpose(matrices, tuple(order)))


@ref(out=True)
def diag(input: Value, diagonal: int = 0) -> Value:
    """The matrix that has a vector on a diagonal, or a diagonal of a matrix."""
    if input.ndim not in (1, 2):
        raise RuntimeError(f"diag(): Supports 1D or 2D tensors. Got {input.ndim}D")
    return diag_embed(input, diagonal) if input.ndim == 1 else diagonal_copy(input, diagonal)
