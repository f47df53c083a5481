"""Pooling to a given output size, where windows differ in length or start at random. Even windows are plain ones."""

from collections.abc import Sequence
from functools import partial, reduce
from math import gcd, prod
from typing import Any

import torch

import prims
from prims.layout import Shape, any_negative, contiguous_strides
from prims.sizes import assume_le, ceil_div, divides, is_symbolic
from refs.core.promotion import demote, to_dtype, widen
from refs.core.registry import implements, ref
from refs.core.shapes import with_format
from refs.core.value import Value
from refs.movement.coordinates import affine, along, coordinate, coordinates
from refs.movement.views import unsqueeze
from refs.movement.windows import Window, window_sum
from refs.nn.functional.pooling import (
    check_gradient,
    check_images,
    in_format_of,
    max_of_taps,
    per_dim,
    sent_back,
    windowed_max,
)

Size = int | Sequence[int | None]


def _output_shape(a: Value, rank: int, size: Size) -> Shape:
    if a.ndim not in (rank + 1, rank + 2) or 0 in a.shape[-rank:]:
        raise RuntimeError(f"Expected {rank + 1}D or {rank + 2}D tensor with non-empty images, but got {list(a.shape)}")
    if not a.dtype.is_floating_point:
        raise NotImplementedError(f"adaptive pooling is not implemented for {a.dtype}")
    if isinstance(size, Sequence) and len(size) != rank:
        raise RuntimeError(f"output_size must have {rank} elements, but got {list(size)}")
    sizes = [old if n is None else n for n, old in zip(per_dim("output_size", size, rank), a.shape[-rank:])]
    if any_negative(sizes):
        raise RuntimeError(f"elements of output_size must be greater than or equal to 0, but received {sizes}")
    return (*a.shape[:-rank], *sizes)


def _check_rank(a: Value, rank: int, size: Size) -> None:
    """The check that `torch.nn.functional` makes before the operator's own."""
    if isinstance(size, Sequence) and a.ndim <= len(size):
        raise ValueError(f"Input dimension should be at least {len(size) + 1}, to pool {rank} dims to {list(size)}")


def _even_windows(a: Value, shape: Shape, rank: int) -> list[Window] | None:
    sizes = [(dim, a.shape[dim], shape[dim]) for dim in range(a.ndim - rank, a.ndim)]
    if not all(divides(number, length) for _, length, number in sizes):
        return None
    return [Window(dim, length, number, length // number, length // number) for dim, length, number in sizes]


def _bounds(window: Value, length: int, number: int) -> tuple[Value, Value]:
    """Where each of `number` windows over `length` positions starts and stops."""
    return prims.div(prims.mul(window, length), number), prims.div(affine(window, length, length + number - 1), number)


def _longest(length: int, number: int) -> int:
    """The length of the longest window. For symbolic sizes it may be more."""
    if not is_symbolic((length, number)):
        return ceil_div(length + number - gcd(length, number), number)
    if divides(number, length):
        return length // number
    return 2 if is_symbolic(number) and assume_le(length, number) else ceil_div(length, number) + 1


def _ragged(a: Value, shape: Shape, rank: int) -> tuple[list[Value], Value]:
    """Indices for all taps, along `rank` new last dims, and which are real. A short window repeats its last."""
    dims = range(a.ndim - rank, a.ndim)
    longest = [_longest(a.shape[dim], shape[dim]) for dim in dims]
    indices, real = coordinates((*shape, *longest), a.device), []
    for dim, tap in zip(dims, indices[a.ndim :]):
        start, stop = _bounds(indices[dim], a.shape[dim], shape[dim])
        position = prims.add(start, tap)
        indices[dim] = prims.minimum(position, prims.sub(stop, 1))
        real.append(prims.lt(position, stop))
    return indices[: a.ndim], reduce(prims.bitwise_and, real)


def _adaptive_sum(a: Value, shape: Shape, rank: int) -> Value:
    if windows := _even_windows(a, shape, rank):
        return window_sum(a, windows)
    indices, real = _ragged(a, shape, rank)
    terms = prims.where(real, prims.gather(a, tuple(indices)), 0)
    if terms.numel() == prod(shape):
        return prims.view(with_format(terms), shape)
    return prims.sum(terms, tuple(range(a.ndim, terms.ndim)))


def _per_area(pooled: Value, whole: Shape, rank: int) -> Value:
    dims, shape = range(pooled.ndim - rank, pooled.ndim), pooled.shape
    if all(divides(shape[dim], whole[dim]) for dim in dims):
        return prims.div(pooled, prod([whole[dim] // shape[dim] for dim in dims]))
    lengths = []
    for dim in dims:
        start, stop = _bounds(prims.iota(shape[dim], pooled.device), whole[dim], shape[dim])
        lengths.append(along(to_dtype(prims.sub(stop, start), pooled.dtype), shape, dim))
    return prims.div(pooled, reduce(prims.mul, lengths))


def _formatted(result: Value, like: Value, rank: int) -> Value:
    return with_format(result) if rank == 3 else in_format_of(result, like, rank)


def _adaptive_avg_pool(rank: int, a: Value, output_size: Size) -> Value:
    shape = _output_shape(a, rank, output_size)
    if 0 in shape:
        return prims.full(shape, 0, a.dtype, a.device)
    return _formatted(demote(_per_area(_adaptive_sum(widen(a), shape, rank), a.shape, rank), a.dtype), a, rank)


def _adaptive_avg_pool_backward(rank: int, grad: Value, a: Value) -> Value:
    check_gradient(grad, _output_shape(a, rank, grad.shape[-rank:]))
    if 0 in grad.shape:
        return prims.full(a.shape, 0, a.dtype, a.device)
    share = _per_area(widen(grad), a.shape, rank)
    if windows := _even_windows(a, grad.shape, rank):
        indices = coordinates(a.shape, a.device)
        for w in windows:
            indices[w.dim] = prims.div(indices[w.dim], w.size)
        total = prims.gather(share, tuple(indices))
    else:  # the windows over a position are themselves an adaptive window, with the two sizes exchanged
        total = _adaptive_sum(share, a.shape, rank)
    return _formatted(demote(total, grad.dtype), a, rank)


def _max_at(a: Value, indices: Sequence[Value], rank: int) -> tuple[Value, Value]:
    steps = contiguous_strides(a.shape[-rank:])
    positions = reduce(prims.add, [affine(index, step, 0) for index, step in zip(indices[-rank:], steps)])
    return max_of_taps(prims.gather(a, tuple(indices)), positions, rank)


def _adaptive_max_pool(rank: int, a: Value, output_size: Size) -> tuple[Value, Value]:
    shape = _output_shape(a, rank, output_size)
    check_images(a, rank)
    if 0 in shape:
        return prims.full(shape, 0, a.dtype, a.device), prims.full(shape, 0, torch.int64, a.device)
    windows = _even_windows(a, shape, rank)
    values, indices = windowed_max(a, windows) if windows else _max_at(a, _ragged(a, shape, rank)[0], rank)
    return _formatted(values, a, rank), _formatted(indices, a, rank)


def _adaptive_max_pool_backward(rank: int, grad: Value, a: Value, indices: Value) -> Value:
    check_gradient(grad, indices.shape)
    return _formatted(sent_back(grad, indices, a.shape, rank), a, rank)


def _fractional_starts(sample: Value, length: int, number: int, size: int) -> Value:
    """For each plane's random number, where each window starts. The last always ends at the end."""
    shape = (*sample.shape, number)
    sample = prims.broadcast_in_dim(widen(sample), shape, tuple(range(sample.ndim)))
    window = coordinate(shape, len(shape) - 1, sample.device)
    pace = (length - size) / max(number - 1, 1)
    reached = to_dtype(prims.mul(prims.add(to_dtype(window, sample.dtype), sample), pace), torch.int64)
    start = prims.sub(reached, to_dtype(prims.mul(sample, pace), torch.int64))
    return prims.where(prims.eq(window, number - 1), length - size, start)


def _fractional_max_pool(
    rank: int, a: Value, kernel_size: Sequence[int], output_size: Sequence[int], random_samples: Value
) -> tuple[Value, Value]:
    check_images(a, rank)
    shape, sizes = _output_shape(a, rank, output_size), per_dim("kernel_size", kernel_size, rank)
    batch = a if a.ndim == rank + 2 else unsqueeze(a, 0)
    samples = random_samples
    if samples.dtype is not a.dtype or samples.shape[1:] != (batch.shape[1], rank) or samples.shape[0] < batch.shape[0]:
        raise RuntimeError(f"Expect _random_samples of {a.dtype} and shape {(*batch.shape[:2], rank)}, got {samples}")
    whole = (*batch.shape[:2], *shape[-rank:], *sizes)
    indices = coordinates(whole, a.device)
    for i, size in enumerate(sizes):
        length, number = batch.shape[2 + i], whole[2 + i]
        if size <= 0 or number + size - 1 > length - (rank == 3):
            raise RuntimeError(f"fractional_max_pool: {number} windows of {size} do not fit a dimension of {length}")
        column = rank - 1 - i if rank == 2 else i
        sample = prims.slice_in_dim(prims.slice_in_dim(samples, 0, 0, whole[0], 1), 2, column, column + 1, 1)
        starts = _fractional_starts(prims.view(sample, whole[:2]), length, number, size)
        indices[2 + i] = prims.add(prims.broadcast_in_dim(starts, whole, (0, 1, 2 + i)), indices[2 + rank + i])
    values, positions = _max_at(batch, indices[: 2 + rank], rank)
    return prims.view(with_format(values), shape), prims.view(with_format(positions), shape)


def _fractional_max_pool_backward(
    rank: int, grad: Value, a: Value, size: Any, output_size: Any, indices: Value
) -> Value:
    check_gradient(grad, _output_shape(a, rank, output_size))
    return sent_back(grad, indices, a.shape, rank)


for _rank in (2, 3):
    implements(f"_adaptive_avg_pool{_rank}d")(partial(_adaptive_avg_pool, _rank))
    implements(f"_adaptive_avg_pool{_rank}d_backward")(partial(_adaptive_avg_pool_backward, _rank))
    implements(f"adaptive_max_pool{_rank}d")(partial(_adaptive_max_pool, _rank))
    implements(f"adaptive_max_pool{_rank}d_backward")(partial(_adaptive_max_pool_backward, _rank))
    implements(f"fractional_max_pool{_rank}d")(partial(_fractional_max_pool, _rank))
    implements(f"fractional_max_pool{_rank}d_backward")(partial(_fractional_max_pool_backward, _rank))


@ref(method=False)
def adaptive_avg_pool1d(input: Value, output_size: Size) -> Value:
    """The means of so many windows, which cover the last dim as evenly as they can."""
    return _adaptive_avg_pool(1, input, output_size)


@ref(method=False)
def adaptive_max_pool1d(input: Value, output_size: Size, return_indices: bool = False) -> Any:
    """The maxima of the windows of `adaptive_avg_pool1d`, and on request their row-major positions."""
    results = _adaptive_max_pool(1, input, output_size)
    return results if return_indices else results[0]


@ref(method=False)
def adaptive_avg_pool2d(input: Value, output_size: Size) -> Value:
    """The means of so many windows, which cover the last two dims as evenly as they can."""
    _check_rank(input, 2, output_size)
    return _adaptive_avg_pool(2, input, output_size)


@ref(method=False)
def adaptive_max_pool2d(input: Value, output_size: Size, return_indices: bool = False) -> Any:
    """The maxima of the windows of `adaptive_avg_pool2d`, and on request their row-major positions."""
    _check_rank(input, 2, output_size)
    results = _adaptive_max_pool(2, input, output_size)
    return results if return_indices else results[0]


@ref(method=False)
def adaptive_avg_pool3d(input: Value, output_size: Size) -> Value:
    """The means of so many windows, which cover the last three dims as evenly as they can."""
    _check_rank(input, 3, output_size)
    return _adaptive_avg_pool(3, input, output_size)


@ref(method=False)
def adaptive_max_pool3d(input: Value, output_size: Size, return_indices: bool = False) -> Any:
    """The maxima of the windows of `adaptive_avg_pool3d`, and on request their row-major positions."""
    _check_rank(input, 3, output_size)
    results = _adaptive_max_pool(3, input, output_size)
    return results if return_indices else results[0]
