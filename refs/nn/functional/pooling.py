"""Pooling over windows of one size. The maximum of a window is its last NaN, or else the first of its largest."""

from collections.abc import Sequence
from functools import partial, reduce
from math import prod
from typing import Any

import torch

import prims
from prims.layout import Shape, any_negative, contiguous_strides
from prims.sizes import ceil_div, is_symbolic, smaller
from refs.core.promotion import demote, to_dtype, widen
from refs.core.registry import implements, ref
from refs.core.shapes import suggested_format, with_format
from refs.core.value import Value
from refs.movement.coordinates import affine, coordinate, scatter_sum
from refs.movement.scattering import combined, extreme
from refs.movement.views import reshape, squeeze, unsqueeze
from refs.movement.windows import Window, covering, folded, is_unrolled, per_window, resized, taps, unfolded, window_sum

Ints = int | Sequence[int]


def per_dim(name: str, values: Any, rank: int) -> tuple:
    """An argument that is given either once for all spatial dims, or for each."""
    listed = tuple(values) if isinstance(values, Sequence) else (values,)
    if len(listed) not in (1, rank):
        raise RuntimeError(f"{name} must either be a single int, or a tuple of {rank} ints, but got {values}")
    return listed * (rank // len(listed))


def check_images(a: Value, rank: int) -> None:
    """Channels of `rank` spatial dims, with or without a batch dim. Only that may be empty."""
    if a.ndim not in (rank + 1, rank + 2) or 0 in a.shape[-rank - 1 :]:
        raise RuntimeError(
            f"Expected {rank + 1}D or {rank + 2}D (batch mode) tensor with optional 0 dim batch size for input, "
            f"but got: {list(a.shape)}"
        )
    if a.dtype is torch.bool or a.dtype.is_complex:
        raise NotImplementedError(f"pooling is not implemented for {a.dtype}")


def in_format_of(result: Value, like: Value, rank: int) -> Value:
    """A batch of images keeps channels-last. A batch of sequences is one of images of height 1."""
    if rank == 1 and like.ndim == 3:
        return squeeze(in_format_of(unsqueeze(result, 2), unsqueeze(like, 2), 2), 2)
    return with_format(result, suggested_format(like) if like.ndim == rank + 2 else torch.contiguous_format)


def check_gradient(grad: Value, shape: Shape) -> None:
    if grad.shape != shape:
        raise RuntimeError(f"Expected grad_output to have the output's shape {list(shape)}, but got {list(grad.shape)}")


def _windows(
    a: Value, rank: int, size: Ints, stride: Ints | None, padding: Ints, dilation: Ints, ceil_mode: bool
) -> list[Window]:
    given = {"kernel_size": size, "stride": size if stride in (None, (), []) else stride}
    given |= {"padding": padding, "dilation": dilation}
    settings = list(zip(*[per_dim(name, values, rank) for name, values in given.items()]))
    check_images(a, rank)
    windows = []
    for dim, (k, s, p, d) in enumerate(settings, a.ndim - rank):
        if min(k, s, d) <= 0 or not 0 <= p <= k // 2:
            raise RuntimeError(
                "kernel size, stride and dilation should be greater than zero, and pad should be from zero to half "
                f"of the kernel size, but got {given}"
            )
        length = a.shape[dim]
        number = (length + 2 * p - d * (k - 1) - 1 + (s - 1) * ceil_mode) // s + 1
        if ceil_mode:
            number = smaller(number, ceil_div(length + p, s))  # the last window must start inside
        if number < 1:
            raise RuntimeError(f"Given input size: {list(a.shape)} and {given}, the output size is too small")
        windows.append(Window(dim, length, number, k, s, p, d))
    return windows


def pooled_shape(a: Value, windows: Sequence[Window]) -> Shape:
    return resized(a.shape, {w.dim: w.number for w in windows})


def plane_positions(shape: Shape, rank: int, device: torch.device) -> Value:
    """Each element's row-major position within its last `rank` dims."""
    plane = shape[-rank:]
    positions = prims.view(prims.iota(prod(plane), device), plane)
    return prims.broadcast_in_dim(positions, shape, tuple(range(len(shape) - rank, len(shape))))


def max_of_taps(values: Value, positions: Value, rank: int) -> tuple[Value, Value]:
    """The maximum over the last `rank` dims, and its entry in `positions`, which is -1 where a tap is padding."""
    dims = tuple(range(values.ndim - rank, values.ndim))
    peak = prims.amax(values, dims)
    reaches = prims.eq(values, prims.broadcast_in_dim(peak, values.shape, tuple(range(dims[0]))))
    candidates = prims.where(prims.bitwise_and(reaches, prims.le(0, positions)), positions, 2**62)
    last_nan = prims.amax(prims.where(prims.ne(values, values), positions, -1), dims)
    return peak, prims.where(prims.lt(last_nan, 0), prims.amin(candidates, dims), last_nan)


def _unrolled_max(a: Value, windows: Sequence[Window], lowest: Any) -> tuple[Value, Value]:
    """Tracks the winner's distance from the window's corner in a narrow dtype: a gradient need save only that."""
    shape = pooled_shape(a, windows)
    steps = contiguous_strides(tuple([w.length for w in windows]))
    farthest = sum((w.extent + w.padding) * step for w, step in zip(windows, steps))
    dtypes = [torch.int16, torch.int32, torch.int64]
    if not is_symbolic(farthest):  # a width that varies would soon outgrow it
        dtypes.insert(0, torch.int8)
    narrow = next(dtype for dtype in dtypes if farthest <= torch.iinfo(dtype).max)
    corners, firsts = [], []
    for w, step in zip(windows, steps):
        start = affine(prims.iota(w.number, a.device), w.stride, -w.padding)
        skipped = prims.div(prims.maximum(prims.sub(w.dilation - 1, start), 0), w.dilation)  # taps in the padding
        corners.append(affine(start, step, 0))
        firsts.append(to_dtype(affine(skipped, w.dilation * step, 0), narrow))
    distance = per_window(firsts, windows, shape, prims.add)
    best = prims.broadcast_in_dim(prims.full((), lowest, a.dtype, a.device), shape, ())  # so the taps set the layout
    for tap, value in taps(a, windows, lowest):
        wins = prims.lt(best, value)
        if a.dtype.is_floating_point:
            wins = prims.bitwise_or(wins, prims.ne(value, value))
        best = prims.where(wins, value, best)
        distance = prims.where(wins, sum(t * w.dilation * s for t, w, s in zip(tap, windows, steps)), distance)
    return best, prims.add(per_window(corners, windows, shape, prims.add), to_dtype(distance, torch.int64))


def windowed_max(a: Value, windows: Sequence[Window]) -> tuple[Value, Value]:
    lowest, rank = extreme(a.dtype, high=False), len(windows)
    if is_unrolled(prod([w.size for w in windows])):
        return _unrolled_max(a, windows, lowest)
    positions = unfolded(plane_positions(a.shape, rank, a.device), windows, -1)
    return max_of_taps(unfolded(a, windows, lowest), positions, rank)


def _max_pool(
    rank: int,
    a: Value,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
) -> tuple[Value, Value]:
    values, indices = windowed_max(a, _windows(a, rank, kernel_size, stride, padding, dilation, ceil_mode))
    return in_format_of(values, a, rank), in_format_of(indices, a, rank)


def _by_plane(a: Value, rank: int) -> Value:
    return reshape(a, prod(a.shape[:-rank]), prod(a.shape[-rank:]))


def sent_back(grad: Value, indices: Value, shape: Shape, rank: int) -> Value:
    """A tensor of `shape` in which each element of `grad` is added at its index within its plane."""
    grad, indices = _by_plane(grad, rank), _by_plane(indices, rank)
    planes = coordinate(grad.shape, 0, grad.device)
    return prims.view(scatter_sum((grad.shape[0], prod(shape[-rank:])), (planes, indices), grad), shape)


def _max_pool_backward(rank: int, grad: Value, a: Value, *settings: Any) -> Value:
    windows, indices = _windows(a, rank, *settings[:-1]), settings[-1]
    check_gradient(grad, pooled_shape(a, windows))
    check_gradient(indices, grad.shape)
    if not is_unrolled(prod([w.overlap for w in windows])):
        return in_format_of(sent_back(grad, indices, a.shape, rank), a, rank)
    own, wide = plane_positions(a.shape, rank, a.device), widen(grad)
    terms = [
        prims.where(prims.eq(read(indices, -1), own), read(wide, 0), 0) for read, _ in covering(windows, a.shape, a)
    ]
    return in_format_of(demote(reduce(prims.add, terms), grad.dtype), a, rank)


def _averaged(total: Value, windows: Sequence[Window], count_include_pad: bool, divisor: int | None) -> Value:
    if divisor == 0:
        raise RuntimeError("divisor must be not zero")
    margins = [w.padding if count_include_pad else 0 for w in windows]
    if divisor or all(max(w.padding, w.overhang) <= margin for w, margin in zip(windows, margins)):
        return prims.div(total, divisor or prod([w.size for w in windows]))
    counts = []
    for w, margin in zip(windows, margins):
        start = affine(prims.iota(w.number, total.device), w.stride, -w.padding)
        stop = prims.minimum(prims.add(start, w.size), w.length + margin)
        counts.append(to_dtype(prims.sub(stop, prims.maximum(start, -margin)), total.dtype))
    return prims.div(total, per_window(counts, windows, total.shape, prims.mul))


def _avg_format(result: Value, like: Value, rank: int) -> Value:
    return with_format(result) if rank == 3 else in_format_of(result, like, rank)


def _avg_pool(
    rank: int,
    a: Value,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    windows = _windows(a, rank, kernel_size, stride, padding, 1, ceil_mode)
    if rank == 3 and any(w.length < w.size for w in windows):
        raise RuntimeError(f"input image {list(a.shape[-3:])} smaller than kernel size {kernel_size}")
    mean = _averaged(window_sum(widen(a), windows), windows, count_include_pad, divisor_override)
    return _avg_format(demote(mean, a.dtype), a, rank)


def _avg_pool_backward(
    rank: int,
    grad: Value,
    a: Value,
    kernel_size: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Value:
    windows = _windows(a, rank, kernel_size, stride, padding, 1, ceil_mode)
    check_gradient(grad, pooled_shape(a, windows))
    share = _averaged(widen(grad), windows, count_include_pad, divisor_override)
    each = prims.broadcast_in_dim(share, (*grad.shape, *[w.size for w in windows]), tuple(range(grad.ndim)))
    return _avg_format(demote(folded(each, windows), grad.dtype), a, rank)


def _max_unpool(rank: int, a: Value, indices: Value, output_size: Sequence[int], *settings: Any) -> Value:
    check_images(a, rank)
    if indices.dtype is not torch.int64 or indices.shape != a.shape:
        raise RuntimeError(f"Expected int64 indices of the input's shape {list(a.shape)}, but got {indices}")
    if len(output_size) != rank or any_negative(output_size):
        raise RuntimeError(f"There should be exactly {rank} sizes in output_size, but got {list(output_size)}")
    values, positions = _by_plane(a, rank), _by_plane(indices, rank)
    zeros = prims.full((values.shape[0], prod(output_size)), 0, a.dtype, a.device)
    result = combined(zeros, (coordinate(values.shape, 0, a.device), positions), values, "set")
    result = prims.view(result, (*a.shape[:-rank], *output_size))
    return in_format_of(result, a, rank) if rank == 2 and a.device.type == "cpu" else result


for _rank in (2, 3):
    implements(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    implements(f"max_pool{_rank}d_with_indices_backward")(partial(_max_pool_backward, _rank))
    implements(f"avg_pool{_rank}d")(partial(_avg_pool, _rank))
    implements(f"avg_pool{_rank}d_backward")(partial(_avg_pool_backward, _rank))
    implements(f"max_unpool{_rank}d")(partial(_max_unpool, _rank))


@ref(method=False)
def max_pool1d(
    input: Value,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window over the last dim, and on request its row-major position there."""
    results = _max_pool(1, input, kernel_size, stride, padding, dilation, ceil_mode)
    return results if return_indices else results[0]


@ref(method=False)
def max_pool2d(
    input: Value,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window over the last two dims, and on request its row-major position there."""
    results = _max_pool(2, input, kernel_size, stride, padding, dilation, ceil_mode)
    return results if return_indices else results[0]


@ref(method=False)
def max_pool3d(
    input: Value,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window over the last three dims, and on request its row-major position there."""
    results = _max_pool(3, input, kernel_size, stride, padding, dilation, ceil_mode)
    return results if return_indices else results[0]


@ref(method=False)
def avg_pool1d(
    input: Value,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Value:
    """The mean of each window over the last dim."""
    return _avg_pool(1, input, kernel_size, stride, padding, ceil_mode, count_include_pad)


@ref(out=True, method=False)
def avg_pool2d(
    input: Value,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    """The mean of each window over the last two dims."""
    return _avg_pool(2, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)


@ref(out=True, method=False)
def avg_pool3d(
    input: Value,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    """The mean of each window over the last three dims."""
    return _avg_pool(3, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)
