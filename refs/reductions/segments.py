"""Reductions over runs of a dim, whose lengths are data. Each element finds its run, and is scattered there."""

import math
from typing import Any

import torch

import prims
from refs.core.checks import checked
from refs.core.promotion import demote, to_dtype, widen
from refs.core.registry import implements
from refs.core.shapes import canonical_dim, with_format
from refs.core.value import NoRef, Number, Value
from refs.movement.coordinates import coordinate, coordinates
from refs.movement.copies import pad_dim
from refs.movement.searching import bisect
from refs.reductions.dims import require_float

_COMBINE = {"sum": "sum", "mean": "sum", "prod": "prod", "max": "amax", "amax": "amax", "min": "amin", "amin": "amin"}
_IDENTITY = {"sum": 0, "prod": 1, "amax": -math.inf, "amin": math.inf}


def _leading(a: Value, shape: tuple[int, ...]) -> Value:
    return prims.broadcast_in_dim(a, shape, tuple(range(a.ndim)))


@implements("segment_reduce")
def _segment_reduce(
    data: Value, reduce: str, *, lengths: Value | None = None, indices: Any = None, offsets: Value | None = None,
    axis: int = 0, unsafe: bool = False, initial: Number | None = None,
) -> Value:  # fmt: skip
    axis, given = canonical_dim(axis, data.ndim), lengths if offsets is None else offsets
    if given is None or indices is not None or reduce not in _COMBINE:
        raise RuntimeError(f"segment_reduce needs lengths or offsets, no indices, and one of {', '.join(_COMBINE)}")
    if axis != given.ndim - 1 or data.ndim < given.ndim:
        raise RuntimeError(f"segment_reduce: axis {axis} must be the last dim of the lengths or offsets, {given}")
    if given.shape[:-1] != data.shape[:axis] or 0 in given.shape:
        raise NoRef("the segments do not cover the leading dims")
    require_float("segment_reduce", data)
    bounds, size = to_dtype(given, torch.int64), data.shape[axis]
    if offsets is None:
        if not unsafe:
            valid = (bounds.amin() >= 0) & (bounds.sum(-1) == size).all()
            bounds = checked(bounds, valid.expand(bounds.shape), f"lengths must be non-negative and sum to {size}")
        bounds = pad_dim(prims.scan(bounds, axis, "sum"), axis, 1, 0)
    count, combine = bounds.shape[axis] - 1, _COMBINE[reduce]
    # Two spare runs take whatever lies before the first offset or after the last.
    runs = bisect(bounds, coordinate(data.shape[: axis + 1], axis, data.device), right=True)
    places, x = coordinates(data.shape, data.device), widen(data)
    places[axis] = _leading(runs, data.shape)
    shape = (*data.shape[:axis], count + 2, *data.shape[axis + 1 :])
    start = prims.full(shape, _IDENTITY[combine] if initial is None else initial, x.dtype, x.device)
    result = (prims.scatter(start, tuple(places), x, combine) if x.numel() else start).narrow(axis, 1, count)
    if reduce == "mean":
        sizes = _leading(bounds.narrow(axis, 1, count) - bounds.narrow(axis, 0, count), result.shape)
        result = result / (sizes if initial is None else sizes.clamp_min(1))
    return with_format(demote(result, data.dtype).clone())
