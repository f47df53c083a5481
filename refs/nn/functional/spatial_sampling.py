"""Sampling images on a grid. Each dim has its taps, and the result and both gradients follow from those."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

import torch

import prims
from refs.core.promotion import demote, to_dtype, widen
from refs.core.registry import implements, ref
from refs.core.shapes import broadcast, with_format
from refs.core.value import Value
from refs.movement.coordinates import along, coordinate, scatter_sum
from refs.movement.joining import stack
from refs.movement.ranges import linspace
from refs.movement.views import select, unsqueeze
from refs.nn.functional.interpolation import cubic_weights

_MODES = ("bilinear", "nearest", "bicubic")
_PADDINGS = ("zeros", "border", "reflection")


class _Tap(NamedTuple):
    position: Value  # always in range
    inside: Value  # whether the tap really lies there
    weight: Value
    slope: Value  # of the weight, with respect to the grid's coordinate


def _confined(x: Value, length: int, padding: str, align_corners: bool) -> tuple[Value, Value]:
    """A coordinate after the padding mode has brought it into the image, and its derivative."""
    slope = prims.full(x.shape, 1, x.dtype, x.device)
    if padding == "reflection":
        low, span = (0, length - 1) if align_corners else (-0.5, length)
        if span == 0:
            return prims.full(x.shape, 0, x.dtype, x.device), slope * 0
        distance = abs(x - low)
        extra, mirrored = prims.fmod(distance, span), prims.fmod(prims.floor(distance / span), 2) != 0
        slope = prims.where(mirrored ^ (x < low), -slope, slope)
        x = prims.where(mirrored, span - extra, extra) + low
    if padding != "zeros":
        slope = prims.where((x > 0) & (x < length - 1), slope, 0)
        x = prims.minimum(prims.where(x > 0, x, 0), length - 1)
    return x, slope


def _cubic_slopes(t: Value) -> list[Value]:
    def near(x: Value) -> Value:
        return (3.75 * x - 4.5) * x

    def far(x: Value) -> Value:
        return (7.5 - 2.25 * x) * x - 6

    return [far(t + 1), near(t), -near(1 - t), -far(2 - t)]


def _taps(grid: Value, length: int, mode: str, padding: str, align_corners: bool) -> list[_Tap]:
    scale = (length - 1) / 2 if align_corners else length / 2
    x = (grid + 1) * scale if align_corners else (grid + 1) * scale - 0.5

    def tap(place: Value, weight: Value, slope: Value) -> _Tap:
        inside = (place >= 0) & (place < length)
        return _Tap(to_dtype(prims.where(inside, place, 0), torch.int64), inside, weight, slope)

    if mode == "bicubic":
        left = prims.floor(x)
        places = [_confined(left + i, length, padding, align_corners)[0] for i in range(-1, 3)]
        return [tap(p, w, s * scale) for p, w, s in zip(places, cubic_weights(x - left), _cubic_slopes(x - left))]
    x, slope = _confined(x, length, padding, align_corners)
    if mode == "nearest":
        return [tap(prims.round(x), prims.full(x.shape, 1, x.dtype, x.device), slope * 0)]
    left = prims.floor(x)
    return [tap(left, left + 1 - x, slope * -scale), tap(left + 1, x - left, slope * scale)]


def _corners(
    a: Value, grid: Value, mode: int, padding: int, align_corners: bool
) -> Iterator[tuple[tuple[Value, ...], Value, Sequence[_Tap]]]:
    """For each choice of one tap in every dim: its indices into `a`, whether it lies inside, and the taps."""
    rank = a.ndim - 2
    if rank not in (2, 3) or grid.ndim != a.ndim or grid.shape[0] != a.shape[0] or grid.shape[-1] != rank:
        raise RuntimeError(f"grid_sampler(): a grid of shape {list(grid.shape)} does not fit input {list(a.shape)}")
    if 0 in a.shape[2:] or (rank == 3 and _MODES[mode] == "bicubic"):
        raise RuntimeError(f"grid_sampler(): cannot sample {list(a.shape)}: it is empty, or bicubic and not 4D")
    if (a.dtype, a.device) != (grid.dtype, grid.device):
        raise RuntimeError(f"grid_sampler(): expected the same dtype and device, but got {a} and {grid}")
    if not a.dtype.is_floating_point:
        raise NotImplementedError(f"grid_sampler() is not implemented for {a.dtype}")
    shape, grid = (*a.shape[:2], *grid.shape[1:-1]), unsqueeze(widen(grid), 1)
    planes = [coordinate(shape, dim, a.device) for dim in (0, 1)]
    by_dim = [
        _taps(select(grid, -1, rank - 1 - i), length, _MODES[mode], _PADDINGS[padding], align_corners)
        for i, length in enumerate(a.shape[2:])
    ]
    for taps in product(*by_dim):
        inside = broadcast(reduce(prims.bitwise_and, [tap.inside for tap in taps]), shape)
        yield (*planes, *[broadcast(tap.position, shape) for tap in taps]), inside, taps


def _weight(taps: Sequence[_Tap]) -> Value:
    return reduce(prims.mul, [tap.weight for tap in taps])


@implements("grid_sampler_2d", "grid_sampler_3d", "cudnn_grid_sampler")
def _grid_sampler(a: Value, grid: Value, mode: int = 0, padding: int = 0, align_corners: bool = True) -> Value:
    terms = [
        prims.where(inside, widen(prims.gather(a, indices)), 0) * _weight(taps)
        for indices, inside, taps in _corners(a, grid, mode, padding, align_corners)
    ]
    return with_format(demote(reduce(prims.add, terms), a.dtype))


@implements("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def _grid_sampler_backward(
    grad: Value, a: Value, grid: Value, mode: int, padding: int, align_corners: bool, wanted: Sequence[bool]
) -> tuple[Value | None, Value]:
    corners, grad = list(_corners(a, grid, mode, padding, align_corners)), widen(grad)
    values = [prims.where(inside, widen(prims.gather(a, indices)), 0) for indices, inside, _ in corners]
    slopes = []
    for i in reversed(range(a.ndim - 2)):
        terms = [v * (taps[i].slope * _weight([*taps[:i], *taps[i + 1 :]])) for v, (*_, taps) in zip(values, corners)]
        slopes.append(prims.sum(grad * reduce(prims.add, terms), (1,)))
    for_grid = with_format(demote(stack(slopes, -1), grid.dtype))
    if not wanted[0]:
        return None, for_grid
    shares = stack([prims.where(inside, grad * _weight(taps), 0) for _, inside, taps in corners])
    places = [stack([indices[dim] for indices, *_ in corners]) for dim in range(2, a.ndim)]
    planes = [coordinate(shares.shape, dim, a.device) for dim in (1, 2)]
    return demote(scatter_sum(a.shape, [*planes, *places], shares), a.dtype), for_grid


@implements("cudnn_grid_sampler_backward")
def _cudnn_grid_sampler_backward(a: Value, grid: Value, grad: Value) -> tuple[Value | None, Value]:
    return _grid_sampler_backward(grad, a, grid, 0, 0, True, (True, True))


@ref(method=False)
def grid_sample(
    input: Value, grid: Value, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Value:
    """The images' values at the grid's points, whose coordinates (x first) run from -1 to 1."""
    if mode not in _MODES or padding_mode not in _PADDINGS:
        raise ValueError(f"expected a mode in {_MODES} and a padding_mode in {_PADDINGS}, got {mode}, {padding_mode}")
    return _grid_sampler(input, grid, _MODES.index(mode), _PADDINGS.index(padding_mode), bool(align_corners))


@ref("affine_grid_generator", method=False)
def affine_grid(theta: Value, size: Sequence[int], align_corners: bool | None = None) -> Value:
    """The grid for `grid_sample` that applies a batch of affine maps to images of the given size."""
    rank = len(size) - 2
    if rank not in (2, 3) or theta.shape != (size[0], rank, rank + 1) or not theta.dtype.is_floating_point:
        raise ValueError(f"Expected a floating-point batch of 2x3 or 3x4 matrices for size {list(size)}, got {theta}")
    shape, wide = (size[0], *size[2:], rank), widen(theta)
    columns = [prims.broadcast_in_dim(select(wide, 2, i), shape, (0, rank + 1)) for i in range(rank + 1)]
    total = columns[rank]
    for column, dim in zip(columns, range(rank, 0, -1)):
        n = shape[dim]
        edge = (n - 1) / n if not align_corners or n == 1 else 1.0
        total = total + column * along(linspace(-edge, edge, n, dtype=wide.dtype, device=theta.device), shape, dim)
    return with_format(demote(total, theta.dtype))
