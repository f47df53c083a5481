"""Splitting a tensor along a dim. Every piece is a view."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch

import prims
from prims.layout import any_negative
from prims.sizes import ceil_div, guarded
from refs.core.registry import ref
from refs.core.shapes import canonical_dim
from refs.core.value import Value, context
from refs.movement.views import select, slice_dim


def _split_dim(name: str, a: Value, dim: int) -> int:
    if not a.shape:
        raise RuntimeError(f"{name} expects at least a 1-dimensional tensor")
    return canonical_dim(dim, a.ndim)


@ref("split_with_sizes", "unsafe_split_with_sizes")
def split_with_sizes(input: Value, split_sizes: Sequence[int], dim: int = 0) -> tuple[Value, ...]:
    """Pieces of the given lengths, which must add up to the size of `dim`."""
    dim = _split_dim("split", input, dim)
    if any_negative(split_sizes) or sum(split_sizes) != input.shape[dim]:
        raise RuntimeError(
            f"split_with_sizes expects non-negative split_sizes that sum exactly to {input.shape[dim]} "
            f"(input tensor's size at dimension {dim}), but got split_sizes={list(split_sizes)}"
        )
    bounds = pairwise(accumulate(split_sizes, initial=0))
    return tuple([prims.slice_in_dim(input, dim, start, stop, 1) for start, stop in bounds])


@ref("split", "unsafe_split")
def split(tensor: Value, split_size_or_sections: int | Sequence[int], dim: int = 0) -> tuple[Value, ...]:
    """Pieces of one length, of which the last may be shorter, or of the given lengths."""
    size = split_size_or_sections
    if not isinstance(size, int):
        return split_with_sizes(tensor, size, dim)
    length = tensor.shape[_split_dim("split", tensor, dim)]
    if size < 0 or (size == 0 and length):
        raise RuntimeError(f"split expects a positive split_size for a dimension of size {length}, but got {size}")
    lengths = [min(size, length - k * size) for k in range(guarded(ceil_div(length, size)))] if length else [0]
    return split_with_sizes(tensor, lengths, dim)


@ref()
def chunk(input: Value, chunks: int, dim: int = 0) -> tuple[Value, ...]:
    """At most `chunks` pieces of one length, of which the last may be shorter."""
    length = input.shape[_split_dim("chunk", input, dim)]
    if chunks <= 0:
        raise RuntimeError(f"chunk expects `chunks` to be greater than 0, got: {chunks}")
    return split(input, -(-length // chunks) if length else [0] * chunks, dim)


@ref("unbind")
def unbind(input: Value, dim: int = 0) -> tuple[Value, ...]:
    """Every position along `dim`, without that dim."""
    if not input.shape:
        raise IndexError(f"Dimension specified as {dim} but tensor has no dimensions")
    return tuple([select(input, dim, i) for i in range(input.shape[canonical_dim(dim, input.ndim)])])


@ref()
def tensor_split(input: Value, indices_or_sections: int | Sequence[int] | Value, dim: int = 0) -> tuple[Value, ...]:
    """So many pieces, whose lengths differ by at most 1, or the pieces between the given positions."""
    dim, cuts = _split_dim("tensor_split", input, dim), indices_or_sections
    if isinstance(cuts, Value):
        if cuts.device.type != "cpu" or cuts.dtype is not torch.int64 or cuts.ndim > 1:
            raise RuntimeError(f"tensor_split expected an int64 CPU tensor of at most one dimension, but got {cuts}")
        numbers: list = [context().item(cut) for cut in (unbind(cuts) if cuts.shape else [cuts])]
        cuts = numbers if cuts.shape else numbers[0]
    if isinstance(cuts, int):
        if cuts <= 0:
            raise RuntimeError(f"number of sections must be larger than 0, got {cuts}")
        size, longer = divmod(input.shape[dim], cuts)
        return split_with_sizes(input, [size + 1] * longer + [size] * (cuts - longer), dim)
    return tuple([slice_dim(input, dim, start, stop) for start, stop in pairwise([0, *cuts, None])])


def _even_split(name: str, a: Value, cuts: int | Sequence[int], dim: int, rank: int) -> tuple[Value, ...]:
    if a.ndim < rank:
        raise RuntimeError(f"torch.{name} requires a tensor with at least {rank} dimension, but got {a.ndim}")
    if not isinstance(cuts, (int, Sequence)):
        raise TypeError(f"{name} takes an int or a sequence of ints, not {type(cuts).__name__}")
    if isinstance(cuts, int) and (cuts == 0 or a.shape[dim] % cuts):
        raise RuntimeError(f"torch.{name}: the size {a.shape[dim]} of dimension {dim} is not divisible by {cuts}")
    return tensor_split(a, cuts, dim)


@ref()
def hsplit(input: Value, indices_or_sections: int | Sequence[int]) -> tuple[Value, ...]:
    """As `tensor_split` along the columns. A number of sections must divide them evenly."""
    return _even_split("hsplit", input, indices_or_sections, int(input.ndim > 1), 1)


@ref()
def vsplit(input: Value, indices_or_sections: int | Sequence[int]) -> tuple[Value, ...]:
    """As `tensor_split` along the rows. A number of sections must divide them evenly."""
    return _even_split("vsplit", input, indices_or_sections, 0, 2)


@ref()
def dsplit(input: Value, indices_or_sections: int | Sequence[int]) -> tuple[Value, ...]:
    """As `tensor_split` along dim 2. A number of sections must divide it evenly."""
    return _even_split("dsplit", input, indices_or_sections, 2, 3)
