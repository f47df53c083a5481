"""Dims, broadcasting and memory formats, by eager's rules and with its exception types."""

from collections.abc import Sequence
from typing import Any

import torch

import prims
from prims.layout import (
    Shape,
    channels_last_strides,
    contiguous_strides,
    elementwise_strides,
    is_dense,
    same_strides,
    suggests_channels_last,
)
from prims.sizes import equal
from refs.core.value import Value


def canonical_dim(dim: int, ndim: int) -> int:
    """A dim counted from the front. A 0-dim tensor accepts 0 and -1."""
    rank = max(ndim, 1)
    if not -rank <= dim < rank:
        raise IndexError(f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], but got {dim})")
    return dim % rank


def canonical_dims(dims: int | Sequence[int], ndim: int) -> Shape:
    """Distinct dims counted from the front, in the order given."""
    result = tuple(canonical_dim(dim, ndim) for dim in ([dims] if isinstance(dims, int) else dims))
    if len(set(result)) < len(result):
        raise RuntimeError(f"a dim appears multiple times in the list of dims {list(result)}")
    return result


def sizes(args: Sequence[Any]) -> Shape:
    """The sizes of a call written either as `f(2, 3)` or as `f((2, 3))`."""
    return tuple(args[0] if len(args) == 1 and isinstance(args[0], Sequence) else args)


def broadcast_shape(*shapes: Sequence[int]) -> Shape:
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for dim, n in enumerate(shape, len(result) - len(shape)):
            if result[dim] == 1:
                result[dim] = n
            elif n not in (1, result[dim]):
                raise RuntimeError(
                    f"The size of tensor a ({result[dim]}) must match the size of tensor b ({n}) "
                    f"at non-singleton dimension {dim}"
                )
    return tuple(result)


def broadcast(a: Value, shape: Sequence[int]) -> Value:
    """`a` itself if it has the shape, else a view with trailing dims aligned."""
    shape = tuple(shape)
    if equal(a.shape, shape):
        return a
    return prims.broadcast_in_dim(a, shape, tuple(range(len(shape) - a.ndim, len(shape))))


def result_strides(shape: Shape, operands: Sequence[Value]) -> Shape:
    """The strides of an elementwise result of these operands, which are not yet broadcast."""
    if all(equal(a.shape, shape) for a in operands):
        contiguous = contiguous_strides(shape)
        if all(same_strides(shape, a.strides, contiguous) for a in operands):
            return contiguous
        if is_dense(shape, operands[0].strides) and all(equal(a.strides, operands[0].strides) for a in operands):
            return operands[0].strides

    def broadcast_strides(a: Value) -> Shape:
        missing = len(shape) - a.ndim
        return (0,) * missing + tuple([s if n == m else 0 for n, m, s in zip(a.shape, shape[missing:], a.strides)])

    return elementwise_strides(shape, tuple([broadcast_strides(a) for a in operands]))


def suggested_format(a: Value) -> torch.memory_format:
    if not suggests_channels_last(a.shape, a.strides):
        return torch.contiguous_format
    return torch.channels_last if a.ndim == 4 else torch.channels_last_3d


def format_strides(a: Value, memory_format: torch.memory_format | None) -> Shape:
    """The strides of a new tensor like `a`. None means `torch.preserve_format`."""
    if memory_format in (None, torch.preserve_format):
        return a.strides if is_dense(a.shape, a.strides) else elementwise_strides(a.shape, (a.strides,))
    if memory_format is torch.contiguous_format:
        return contiguous_strides(a.shape)
    rank = 4 if memory_format is torch.channels_last else 5
    if a.ndim != rank:
        raise RuntimeError(f"required rank {rank} tensor to use {memory_format}, but got rank {a.ndim}")
    return channels_last_strides(a.shape)


def with_strides(a: Value, strides: Shape) -> Value:
    """`a` itself if it lies so in memory, else a copy that does."""
    return a if same_strides(a.shape, a.strides, strides) else prims.clone(a, strides)


def with_format(a: Value, memory_format: torch.memory_format = torch.contiguous_format) -> Value:
    return with_strides(a, format_strides(a, memory_format))
