"""Counting into bins. Each element finds its bin, and a scatter adds its weight there; the last bin is closed."""

import math
from collections.abc import Sequence

import torch

import prims
from prims.elementwise import category
from refs.core.checks import checked
from refs.core.promotion import demote, opmath, to_dtype, widen
from refs.core.registry import implements, ref
from refs.core.value import Value, context
from refs.movement import linspace, searchsorted
from refs.reductions.dims import require_float, reshaped
from refs.reductions.extrema import amax, amin
from refs.reductions.sums import sum


def _count(bins: Sequence[Value], shape: Sequence[int], inside: Value, weights: Value | None) -> Value:
    """The sum of the weights in each cell, or without weights an int64 count, which cannot stall as a float would."""
    weights = to_dtype(inside, torch.int64) if weights is None else prims.where(inside, weights, 0)
    zeros = prims.full(tuple(shape), 0, weights.dtype, weights.device)
    return prims.scatter(zeros, tuple([prims.where(inside, a, 0) for a in bins]), weights, "sum")


def _range(x: Value, given: Sequence[float] | None, margin: float) -> tuple[Value, Value]:
    """The outer edges: those given, else the data's. If they coincide, they move apart by `margin`."""
    if given is None and x.numel():
        low, high = amin(x), amax(x)
        low = checked(low, low.isfinite() & high.isfinite(), "the range of a histogram's data is not finite")
    else:
        given = given or (0, 1)
        if not (math.isfinite(given[0]) and math.isfinite(given[1]) and given[0] <= given[1]):
            raise RuntimeError(f"the range of a histogram must be finite and rising, but is {list(given)}")
        low, high = (prims.full((), edge, x.dtype, x.device) for edge in given)
    same = prims.eq(low, high)
    return prims.where(same, low - margin, low), prims.where(same, high + margin, high)


@ref("histc", out=True)
def histc(input: Value, bins: int = 100, min: float = 0, max: float = 0) -> Value:
    """How many elements lie in each of `bins` equal parts of [min, max]. If those are equal, the data's range."""
    if bins <= 0:
        raise RuntimeError(f"histc: bins must be > 0, but got {bins}")
    if input.device.type == "cpu":
        require_float("histc", input)
    x = reshaped(input, (input.numel(),))
    x = widen(x) if x.dtype.is_floating_point else to_dtype(x, torch.int64)
    low, high = _range(x, None if min == max else (min, max), 1)
    scaled = prims.div((x - low) * bins, prims.broadcast_in_dim(high - low, x.shape, ()))
    inside = (x >= low) & (x <= high)
    position = prims.minimum(to_dtype(prims.where(inside, scaled, 0), torch.int64), bins - 1)
    return to_dtype(_count([position], [bins], inside, None), input.dtype)


def _columns(input: Value, count: int) -> list[Value]:
    """Each coordinate of the points, which lie along the last dim."""
    require_float("histogram", input)
    if input.ndim < 2 or input.shape[-1] != count:
        raise RuntimeError(f"histogramdd needs points of {count} coordinates, but got shape {list(input.shape)}")
    return list(reshaped(input, (math.prod(input.shape[:-1]), count)).unbind(1))


@implements("_histogramdd_bin_edges")
def _edges(input: Value, bins: Sequence[int], *, range: Sequence[float] | None = None, **_: object) -> list[Value]:
    if min(bins, default=1) <= 0 or (range is not None and len(range) != 2 * len(bins)):
        raise RuntimeError(f"a histogram needs bins > 0 and two ends of a range for each, but got {bins} and {range}")
    return [
        linspace(*_range(x, range and range[2 * i : 2 * i + 2], 0.5), n + 1, dtype=x.dtype, device=x.device)
        for i, (x, n) in enumerate(zip(_columns(input, len(bins)), bins))
    ]


@implements("_histogramdd_from_bin_tensors")
def _from_edges(input: Value, bins: Sequence[Value], *, weight: Value | None = None, density: bool = False) -> Value:
    columns = _columns(input, len(bins))
    if any(edges.ndim != 1 or edges.numel() < 2 or edges.dtype is not input.dtype for edges in bins):
        raise RuntimeError(f"bin edges must be {input.dtype} vectors of at least 2 elements, but got {list(bins)}")
    if weight is not None and (weight.shape or (1,), weight.dtype) != (input.shape[:-1], input.dtype):
        raise RuntimeError(f"a histogram of {input} needs one weight of that dtype for each point, but got {weight}")
    shape, cells = [edges.numel() - 1 for edges in bins], []
    inside = prims.full(columns[0].shape, True, torch.bool, input.device)
    for x, edges, n in zip(columns, bins, shape):
        inside = inside & (x >= edges.select(0, 0)) & (x <= edges.select(0, n))
        cells.append((searchsorted(edges, x, right=True) - 1).clamp(0, n - 1))
    counts = _count(cells, shape, inside, None if weight is None else widen(reshaped(weight, inside.shape)))
    counts = to_dtype(counts, opmath(input.dtype))
    if density:
        counts = counts / sum(counts)
        for dim, (edges, n) in enumerate(zip(bins, shape)):
            widths = widen(edges.narrow(0, 1, n)) - widen(edges.narrow(0, 0, n))
            counts = counts / prims.broadcast_in_dim(widths, counts.shape, (dim,))
    return demote(counts, input.dtype)


@implements("_histogramdd_from_bin_cts")
def _from_counts(
    input: Value, bins: Sequence[int], *, range: Sequence[float] | None = None, weight: Value | None = None,
    density: bool = False,
) -> Value:  # fmt: skip
    return _from_edges(input, _edges(input, bins, range=range), weight=weight, density=density)


@implements("histogram")
def _histogram(
    input: Value, bins: int | Value = 100, *, range: Sequence[float] | None = None, weight: Value | None = None,
    density: bool = False,
) -> tuple[Value, Value]:  # fmt: skip
    points = reshaped(input, (input.numel(), 1))
    edges = bins.clone() if isinstance(bins, Value) else _edges(points, [bins], range=range)[0]
    weight = None if weight is None else reshaped(weight, (weight.numel(),))
    return _from_edges(points, [edges], weight=weight, density=density), edges


@implements("bincount")
def _bincount(input: Value, weights: Value | None = None, minlength: int = 0) -> Value:
    if input.ndim != 1 or category(input.dtype) != "i" or (input.numel() and context().item(amin(input) < 0)):
        raise RuntimeError(f"bincount only supports 1-d non-negative integral inputs, but got {input}")
    if minlength < 0 or (weights is not None and weights.shape != input.shape):
        raise RuntimeError(f"bincount needs minlength >= 0 and a weight for each element, got {minlength}, {weights}")
    if not input.numel():
        return prims.full((minlength,), 0, torch.int64, input.device)
    if weights is not None and weights.dtype is not torch.float32:
        weights = to_dtype(weights, torch.float64)
    length = max(int(context().item(amax(input)).real) + 1, minlength)
    everywhere = prims.full(input.shape, True, torch.bool, input.device)
    return _count([to_dtype(input, torch.int64)], [length], everywhere, weights)
