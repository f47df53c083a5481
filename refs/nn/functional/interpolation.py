"""Resizing images. A mode gives each dim its taps, and the result and its gradient both follow from those.

Source positions are computed in eager's precision, since their rounding decides which element is nearest.
"""

import math
import struct
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial, reduce
from typing import Any, NamedTuple

import torch

import prims
from prims.layout import Shape
from prims.sizes import assume_le, hint, identical, is_symbolic
from refs.core.promotion import demote, opmath, to_dtype, widen
from refs.core.registry import implements, ref
from refs.core.shapes import suggested_format, with_format
from refs.core.value import NoRef, Value
from refs.movement.coordinates import along, clamped, coordinates, remap, scatter_sum, unmap
from refs.movement.copies import contiguous_copy
from refs.movement.joining import stack
from refs.movement.windows import Window, resized, window_sum
from refs.nn.functional.pooling import check_gradient
from refs.nn.functional.pooling_adaptive import adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d


class _Axis(NamedTuple):
    dim: int
    length: int
    target: int
    scale: float  # the step in the input for one in the output
    align_corners: bool


def _float32(number: float) -> float:
    return struct.unpack("f", struct.pack("f", number))[0]


def _proportion(a: int, b: int) -> Fraction | None:
    """`a / b`, if that is the same for all values of symbolic sizes."""
    ratio = Fraction(hint(a), hint(b))
    return ratio if identical(a * ratio.denominator, b * ratio.numerator) else None


def _axes(rank: int, shape: Shape, size: Sequence[int], align_corners: bool, factors: Sequence) -> list[_Axis]:
    if len(size) != rank or len(shape) != rank + 2:
        raise RuntimeError(f"Expected a {rank + 2}D input and {rank} sizes, but got {list(shape)} and {list(size)}")
    if any(n <= 0 for n in (*shape[1:], *size)):
        raise RuntimeError(f"Input and output sizes should be greater than 0, but got {list(shape)} and {list(size)}")
    axes = []
    for dim, target, factor in zip(range(2, rank + 2), size, [*factors, *[None] * rank]):
        if align_corners:
            scale = (shape[dim] - 1) / (target - 1) if target > 1 else 0.0
        elif factor and factor > 0:
            scale = 1 / factor
        else:
            scale = float(ratio) if (ratio := _proportion(shape[dim], target)) else shape[dim] / target
        if not is_symbolic(scale) and scale != 1 and target == shape[dim] > 1:
            raise NoRef("eager's kernels differ on whether a scale factor counts when the size stays")
        axes.append(_Axis(dim, shape[dim], target, scale, align_corners))
    return axes


def _resized(shape: Shape, axes: Sequence[_Axis]) -> Shape:
    return resized(shape, {axis.dim: axis.target for axis in axes})


def _formatted(result: Value, like: Value) -> Value:
    return with_format(result, suggested_format(like))


def _whole_ratio(axis: _Axis, exact: bool) -> int | None:
    """`r` if the nearest source of each position `i` is `i // r`, which then needs no index in memory."""
    proportion = _proportion(axis.target, axis.length)
    if proportion is None or proportion.denominator != 1:
        return None
    ratio = proportion.numerator
    if _float32(axis.scale) != _float32(1 / ratio) or axis.target > 2**22:
        return None
    if exact or ratio & (ratio - 1) == 0:
        return ratio
    if is_symbolic(axis.length):
        return None
    return ratio if all(int(_float32(i * ratio * _float32(axis.scale))) == i for i in range(axis.length)) else None


def _nearest_sources(axes: Sequence[_Axis], exact: bool, device: torch.device) -> dict[int, Value]:
    sources: dict[int, Value] = {}
    for axis in _changing(axes):
        odd_factor = not is_symbolic(axis.scale) and axis.scale != 0.5
        if device.type == "cpu" and not exact and odd_factor and axis.target == 2 * axis.length:
            raise NoRef("eager's kernels differ on whether a scale factor counts when the size doubles")
        position = prims.iota(axis.target, device)
        if ratio := _whole_ratio(axis, exact):
            sources[axis.dim] = prims.div(position, ratio)
        else:
            centre = to_dtype(position, torch.float32)
            source = prims.mul(prims.add(centre, 0.5) if exact else centre, axis.scale)
            sources[axis.dim] = prims.minimum(to_dtype(source, torch.int64), axis.length - 1)
    return sources


def _nearest(exact: bool, rank: int, a: Value, size: Sequence[int], *factors: float | None) -> Value:
    axes = _axes(rank, a.shape, size, False, factors)
    if not a.dtype.is_floating_point and a.dtype is not torch.uint8:
        raise NotImplementedError(f"interpolation is not implemented for {a.dtype}")
    return _formatted(remap(a, _nearest_sources(axes, exact, a.device)), a)


def _nearest_backward(exact: bool, rank: int, grad: Value, size: Sequence[int], shape: Shape, *factors: Any) -> Value:
    shape = tuple(shape)
    axes = _axes(rank, shape, size, False, factors)
    check_gradient(grad, _resized(shape, axes))
    ratios = [_whole_ratio(axis, exact) for axis in axes]
    windows = [Window(axis.dim, axis.target, axis.length, r, r) for axis, r in zip(axes, ratios) if r]
    if len(windows) == rank:
        result = demote(window_sum(widen(grad), windows), grad.dtype)
    else:
        result = unmap(grad, _nearest_sources(axes, exact, grad.device), shape)
    return with_format(result) if rank == 3 else _formatted(result, grad)


Taps = list[tuple[Value, Value]]  # vectors: for each position of the result, a source position and its weight


def _source(axis: _Axis, dtype: torch.dtype, device: torch.device) -> Value:
    position = to_dtype(prims.iota(axis.target, device), dtype)
    if axis.align_corners:
        return prims.mul(position, axis.scale)
    return prims.fma(prims.add(position, 0.5), axis.scale, -0.5)


def _linear_taps(axis: _Axis, dtype: torch.dtype, device: torch.device) -> Taps:
    source = prims.maximum(_source(axis, dtype, device), 0)
    left = prims.minimum(to_dtype(source, torch.int64), axis.length - 1)
    fraction = prims.minimum(prims.sub(source, to_dtype(left, dtype)), 1)
    return [(left, prims.sub(1, fraction)), (prims.minimum(prims.add(left, 1), axis.length - 1), fraction)]


def _cubic_near(x: Value, a: float) -> Value:
    return ((a + 2) * x - (a + 3)) * x * x + 1


def _cubic_far(x: Value, a: float) -> Value:
    return ((a * x - 5 * a) * x + 8 * a) * x - 4 * a


def cubic_weights(t: Value) -> list[Value]:
    """Keys' cubic convolution with a = -0.75, for the four neighbours of a point `t` past the second."""
    return [_cubic_far(t + 1, -0.75), _cubic_near(t, -0.75), _cubic_near(1 - t, -0.75), _cubic_far(2 - t, -0.75)]


def _cubic_taps(axis: _Axis, dtype: torch.dtype, device: torch.device) -> Taps:
    source = _source(axis, dtype, device)
    whole = prims.floor(source)
    left, weights = to_dtype(whole, torch.int64), cubic_weights(prims.sub(source, whole))
    return [(clamped(prims.add(left, i), 0, axis.length - 1), weight) for i, weight in enumerate(weights, -1)]


def _triangle(x: Value) -> Value:
    return prims.maximum(1 - x, 0)


def _bell(x: Value) -> Value:
    return prims.where(x < 1, _cubic_near(x, -0.5), prims.where(x < 2, _cubic_far(x, -0.5), 0))


def _antialiased_taps(
    kernel: Callable[[Value], Value], radius: int, axis: _Axis, dtype: torch.dtype, device: torch.device
) -> tuple[Value, Value]:
    """Matrices with a row of taps for each position. When shrinking, the kernel is stretched to cover the input."""
    stretch = max(axis.scale, 1.0)
    support = radius * stretch
    reach = math.ceil(hint(support))
    if is_symbolic(support):  # spare taps have no weight, and let the scale double
        reach *= 2
        assume_le(support, reach)
    position, tap = coordinates((axis.target, 2 * reach + 1), device)
    centre = (to_dtype(position, dtype) + 0.5) * axis.scale
    source = prims.maximum(to_dtype(centre - support + 0.5, torch.int64), 0) + tap
    stop = prims.minimum(to_dtype(centre + support + 0.5, torch.int64), axis.length)
    weights = prims.where(source < stop, kernel(abs(to_dtype(source, dtype) - centre + 0.5) / stretch), 0)
    total = along(prims.sum(weights, (1,)), weights.shape, 0)
    return clamped(prims.minimum(source, stop - 1), 0, axis.length - 1), weights / prims.where(total == 0, 1, total)


def _changing(axes: Sequence[_Axis]) -> list[_Axis]:
    return [axis for axis in axes if axis.length != axis.target]


def _check_float(a: Value) -> None:
    if a.dtype is torch.uint8:
        raise NoRef("eager interpolates uint8 in fixed point")
    if not a.dtype.is_floating_point:
        raise NotImplementedError(f"interpolation is not implemented for {a.dtype}")


def _weighted(taps: Callable[..., Taps], rank: int, a: Value, size: Sequence[int], align: bool, *factors: Any) -> Value:
    axes = _changing(_axes(rank, a.shape, size, align, factors))
    _check_float(a)
    by_dim = [(axis.dim, taps(axis, opmath(a.dtype), a.device)) for axis in axes]

    def blend(depth: int, sources: dict[int, Value]) -> Value:
        if depth == len(by_dim):  # every tap reads the input itself, so no partial result is ever stored
            return widen(remap(a, sources))
        dim, pairs = by_dim[depth]
        parts = [(blend(depth + 1, sources | {dim: source}), weight) for source, weight in pairs]
        return reduce(prims.add, [prims.mul(part, along(weight, part.shape, dim)) for part, weight in parts])

    return _formatted(demote(blend(0, {}), a.dtype), a)


def _tap_indices(shape: Shape, dim: int, sources: Value, weights: Value) -> tuple[list[Value], Value]:
    """Indices and weights over `shape` and one more dim, which runs through the taps."""
    whole = (*resized(shape, {dim: sources.shape[0]}), sources.shape[1])
    indices = coordinates(whole, sources.device)[:-1]
    indices[dim] = prims.broadcast_in_dim(sources, whole, (dim, len(shape)))
    return indices, prims.broadcast_in_dim(weights, whole, (dim, len(shape)))


def _antialiased(taps: Callable, rank: int, a: Value, size: Sequence[int], align: bool, *factors: Any) -> Value:
    axes = _changing(_axes(rank, a.shape, size, align, factors))
    _check_float(a)
    result = widen(a)
    for axis in reversed(axes):
        indices, weights = _tap_indices(result.shape, axis.dim, *taps(axis, result.dtype, a.device))
        result = prims.sum(prims.mul(prims.gather(result, tuple(indices)), weights), (a.ndim,))
    return _formatted(demote(result, a.dtype) if axes else contiguous_copy(a), a)


_LONG_AXIS = 2**16


def _reach(axis: _Axis, radius: int) -> range | None:
    """Which positions of the result may read source `j`, counted from `j * target // length`. None if too many."""
    if is_symbolic((axis.length, axis.target)):  # in fixed proportion, a long axis's reach covers a shorter one's
        ratio = _proportion(axis.target, axis.length)
        if ratio is None or is_symbolic(axis.scale) or axis.scale != float(1 / ratio):
            return None
        times = _LONG_AXIS // ratio.denominator
        longer = axis._replace(length=times * ratio.denominator, target=times * ratio.numerator)
        return _reach(longer, radius) if assume_le(axis.length, longer.length) else None
    shift = 0 if axis.align_corners else (axis.scale - 1) / 2
    if not axis.scale or (axis.target - 1) * axis.scale + shift > axis.length:
        return None
    centres = [(j - shift) / axis.scale - j * axis.target / axis.length for j in (0, axis.length - 1)]
    half = (radius + axis.length * 2**-22) / axis.scale  # with room for the rounding of float32 positions
    start, stop = math.ceil(min(centres) - half), math.floor(max(centres) + half) + 1 + bool(axis.target % axis.length)
    return range(start, stop) if (stop - start) * axis.length <= 8 * radius * max(axis.target, axis.length) else None


def _collected(grad: Value, axis: _Axis, reach: range, sources: Value, weights: Value) -> Value:
    """Each source sums its own shares of the gradient, which needs no atomics. A weight of zero passes on no NaN."""
    before, after, ratio = max(-reach.start, 0), max(reach.stop, 0), _proportion(axis.target, axis.length)
    assert ratio is not None

    def positions(step: Value, j: Value) -> Value:
        first = prims.div(prims.mul(j, ratio.numerator), ratio.denominator)
        return prims.add(prims.add(first, step), reach.start + before)

    def padded(a: Value, dim: int) -> Value:
        return prims.pad(a, tuple((before, after) if d == dim else (0, 0) for d in range(a.ndim)), 0)

    tap, step, j = coordinates((sources.shape[1], len(reach), axis.length), grad.device)
    sources, weights = (prims.gather(padded(a, 0), (positions(step, j), tap)) for a in (sources, weights))
    weights = prims.sum(prims.where(prims.eq(sources, j), weights, 0), (0,))
    whole = (len(reach), *resized(grad.shape, {axis.dim: axis.length}))
    step, *indices = coordinates(whole, grad.device)
    indices[axis.dim] = positions(step, indices[axis.dim])
    weights = prims.broadcast_in_dim(weights, whole, (0, axis.dim + 1))
    shares = prims.mul(prims.gather(padded(grad, axis.dim), tuple(indices)), weights)
    return prims.sum(prims.where(prims.eq(weights, 0), 0, shares), (0,))


def _backward(taps: Callable, rank: int, grad: Value, size: Any, shape: Shape, align: bool, *factors: Any) -> Value:
    axes = _axes(rank, tuple(shape), size, align, factors)
    check_gradient(grad, _resized(tuple(shape), axes))
    dims = range(grad.ndim)
    order = tuple(dims) if suggested_format(grad) is torch.contiguous_format else (0, *dims[2:], 1)
    result = contiguous_copy(prims.transpose(widen(grad), order))
    for axis in (axis._replace(dim=order.index(axis.dim)) for axis in _changing(axes)):
        found = taps(axis, result.dtype, grad.device)
        matrices = [stack(vectors, 1) for vectors in zip(*found)] if isinstance(found, list) else found
        if isinstance(found, list) and (reach := _reach(axis, len(found) // 2)):
            result = _collected(result, axis, reach, *matrices)
            continue
        indices, weights = _tap_indices(result.shape, axis.dim, *matrices)
        shares = prims.mul(prims.broadcast_in_dim(result, weights.shape, tuple(range(grad.ndim))), weights)
        result = scatter_sum(resized(result.shape, {axis.dim: axis.length}), indices, shares)
    result = demote(prims.transpose(result, tuple(map(order.index, dims))), grad.dtype)
    return with_format(result) if taps is _cubic_taps else _formatted(result, grad)


_OPERATORS: dict[str, Callable[..., Value]] = {}


def _declare(name: str, forward: Callable, backward: Callable, mode: Any, rank: int) -> None:
    _OPERATORS[name] = implements(name)(partial(forward, mode, rank))
    implements(f"{name}_backward")(partial(backward, mode, rank))


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    _declare(f"upsample_nearest{_rank}d", _nearest, _nearest_backward, False, _rank)
    _declare(f"_upsample_nearest_exact{_rank}d", _nearest, _nearest_backward, True, _rank)
    _declare(f"upsample_{_linear}{_rank}d", _weighted, _backward, _linear_taps, _rank)
_declare("upsample_bicubic2d", _weighted, _backward, _cubic_taps, 2)
_declare("_upsample_bilinear2d_aa", _antialiased, _backward, partial(_antialiased_taps, _triangle, 1), 2)
_declare("_upsample_bicubic2d_aa", _antialiased, _backward, partial(_antialiased_taps, _bell, 2), 2)


@ref(method=False)
def interpolate(
    input: Value,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Value:
    """A batch of images resized to `size` or by `scale_factor`.

    The modes are nearest, nearest-exact, linear, bilinear, trilinear, bicubic and area.
    """
    rank, given = input.ndim - 2, scale_factor if size is None else size
    if (size is None) == (scale_factor is None) or (recompute_scale_factor and size is not None):
        raise ValueError("exactly one of size and scale_factor should be defined, and only the latter recomputed")
    if align_corners is not None and mode in ("nearest", "nearest-exact", "area"):
        raise ValueError(f"align_corners option can only be set with the interpolating modes, not with {mode}")
    if antialias and (mode not in ("bilinear", "bicubic") or rank != 2):
        raise ValueError("Anti-alias option is restricted to bilinear and bicubic modes and requires a 4-D tensor")
    values: list = list(given) if isinstance(given, Sequence) else [given] * rank
    if len(values) != rank:
        raise ValueError(f"the input has {rank} spatial dimensions, but size or scale_factor is {given}")
    sizes = values if size is not None else [int(n * factor) for n, factor in zip(input.shape[2:], values)]
    factors = values if size is None and not recompute_scale_factor else []
    if mode == "area" and 1 <= rank <= 3:
        return (adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d)[rank - 1](input, sizes)
    name = f"{'_' * (antialias or mode == 'nearest-exact')}upsample_{mode.replace('-', '_')}{rank}d{'_aa' * antialias}"
    if name not in _OPERATORS:
        raise NotImplementedError(f"Got {input.ndim}D input, which mode {mode!r} does not support")
    return _OPERATORS[name](input, sizes, *([] if mode.startswith("nearest") else [bool(align_corners)]), *factors)
