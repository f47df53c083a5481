"""Reducing bags of a table's rows, with no tensor of all those rows in between.

The three extra results exist only for the gradient. They have eager's shapes, so either backward can read them.
"""

from functools import partial

import torch

import prims
from refs.core.promotion import demote, to_dtype, widen
from refs.core.registry import implements
from refs.core.shapes import with_format
from refs.core.value import NoRef, Value
from refs.movement.coordinates import coordinate, scatter_sum
from refs.movement.gathering import long_index
from refs.movement.searching import bisect
from refs.nn.functional.embedding import across_rows, row_indices, table_gradient

_SUM, _MEAN, _MAX = range(3)


def _bag_of_each(offsets: Value, count: int) -> Value:
    starts = to_dtype(offsets, torch.int64)
    return prims.sub(bisect(starts, prims.iota(count, offsets.device), right=True), 1)


def _largest(values: Value, used: Value, rows: Value, bags: Value, sizes: Value) -> tuple[Value, Value]:
    """Each bag's maximum and its row. As in eager, the first of equals wins, and a NaN only as a bag's first row."""
    (count, width), shape = values.shape, (sizes.shape[0], values.shape[1])
    places, position = row_indices(bags, width), coordinate(values.shape, 0, values.device)

    def first(chosen: Value) -> Value:
        none = prims.full(shape, count - 1, torch.int64, values.device)
        return prims.scatter(none, places, prims.where(chosen, position, count - 1), "amin")

    lowest = prims.full(shape, -torch.inf, values.dtype, values.device)
    peak = prims.scatter(lowest, places, prims.where(used & (values == values), values, -torch.inf), "amax")
    leading_nan = (values != values) & (position == prims.gather(first(used), places))
    winner = first(used & (leading_nan | (values == prims.gather(peak, places))))
    filled = across_rows(sizes > 0, width)
    best = prims.gather(values, (winner, coordinate(shape, 1, values.device)))
    return prims.where(filled, best, 0), prims.where(filled, prims.gather(rows, (winner,)), 0)


def _embedding_bag(
    for_gradient: bool,
    weight: Value,
    indices: Value,
    offsets: Value,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Value | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Value, ...]:
    if (weight.ndim, indices.ndim, offsets.ndim) != (2, 1, 1) or not weight.dtype.is_floating_point:
        raise NoRef("the table is no floating-point matrix, or the indices or offsets are no vectors")
    number, width, device = offsets.shape[0] - include_last_offset, weight.shape[1], weight.device
    if number < 1 or 0 in (*indices.shape, *weight.shape):
        raise NoRef("there are no bags or no rows")
    scales = per_sample_weights
    if scales is not None and (mode != _SUM or (scales.dtype, scales.shape) != (weight.dtype, indices.shape)):
        raise RuntimeError(f"per_sample_weights needs mode='sum' and one {weight.dtype} for each index, got {scales}")
    rows, bags = long_index("embedding_bag", indices, weight), _bag_of_each(offsets, indices.shape[0])
    counted = (rows != padding_idx) & (bags < number) if padding_idx >= 0 else bags < number
    bags = prims.minimum(bags, number - 1)
    sizes = scatter_sum((number,), [bags], to_dtype(counted, torch.int64))
    values, used = widen(prims.gather(weight, row_indices(rows, width))), across_rows(counted, width)
    on_cpu = device.type == "cpu"
    winners = prims.full((number if on_cpu else 0,), 0, torch.int64, device)
    if mode == _MAX:
        result, winners = _largest(values, used, rows, bags, sizes)
    else:
        values = values if scales is None else values * across_rows(widen(scales), width)
        result = scatter_sum((number, width), row_indices(bags, width), prims.where(used, values, 0))
        if mode == _MEAN:
            result = result / across_rows(prims.maximum(sizes, 1), width)
    if on_cpu and mode == _SUM:
        sizes = prims.full((number if for_gradient else offsets.shape[0],), 0, torch.int64, device)
        dense = weight.strides[1] == 1 and (scales is None or scales.strides[0] == 1)
        if dense and padding_idx < 0 and weight.dtype is not torch.float64:
            bags = prims.full((0,), 0, torch.int64, device)
    elif not on_cpu and include_last_offset:  # there is a size for each offset, and the last is not used
        sizes = prims.pad(sizes, ((0, 1),), 0)
    index_dtype = torch.promote_types(indices.dtype, offsets.dtype)
    extras = [with_format(to_dtype(a, index_dtype)) for a in (bags, sizes, winners)]
    return (with_format(demote(result, weight.dtype)), *extras)


implements("_embedding_bag")(partial(_embedding_bag, True))
implements("_embedding_bag_forward_only")(partial(_embedding_bag, False))


def _gradient_by_index(grad: Value, indices: Value, offsets: Value) -> tuple[Value, Value]:
    """Each index's bag, and that bag's gradient. An index past the last bag has none."""
    bags = _bag_of_each(offsets, indices.shape[0])
    inside, bags = across_rows(bags < grad.shape[0], grad.shape[1]), prims.minimum(bags, grad.shape[0] - 1)
    return bags, prims.where(inside, widen(prims.gather(grad, row_indices(bags, grad.shape[1]))), 0)


@implements("_embedding_bag_backward")
def _embedding_bag_backward(
    grad: Value,
    indices: Value,
    offsets: Value,
    bag_of_each: Value,
    sizes: Value,
    winners: Value,
    count: int,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Value | None,
    padding_idx: int = -1,
) -> Value:
    if sparse or scale_grad_by_freq or 0 in (*grad.shape, *indices.shape) or indices.ndim != 1:
        raise NoRef("the gradient is sparse, scaled by frequency, or of no bags")
    width, sizes = grad.shape[1], to_dtype(sizes, torch.int64)
    if mode == _MAX:
        filled = across_rows(prims.slice_in_dim(sizes, 0, 0, grad.shape[0], 1) > 0, width)
        places = (prims.where(filled, to_dtype(winners, torch.int64), 0), coordinate(grad.shape, 1, grad.device))
        return scatter_sum((count, width), places, prims.where(filled, grad, 0))
    bags, shares = _gradient_by_index(grad, indices, offsets)
    if mode == _MEAN:
        shares = shares / across_rows(prims.maximum(prims.gather(sizes, (bags,)), 1), width)
    if per_sample_weights is not None:
        shares = shares * across_rows(widen(per_sample_weights), width)
    return demote(table_gradient(shares, indices, count, padding_idx, False), grad.dtype)


@implements("_embedding_bag_per_sample_weights_backward")
def _per_sample_weights_backward(
    grad: Value, weight: Value, indices: Value, offsets: Value, bag_of_each: Value, mode: int, padding_idx: int = -1
) -> Value:
    if 0 in (*grad.shape, *indices.shape):
        raise NoRef("there are no bags or no rows")
    rows = to_dtype(indices, torch.int64)
    products = _gradient_by_index(grad, indices, offsets)[1] * prims.gather(weight, row_indices(rows, grad.shape[1]))
    return demote(prims.where(rows == padding_idx, 0, prims.sum(products, (1,))), grad.dtype)
