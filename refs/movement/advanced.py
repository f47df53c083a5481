"""Indexing by a list of tensors, as in `a[i, :, j]`. Reading and writing share one account of where elements lie."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import torch

import prims
from prims.layout import Shape, contiguous_strides, elementwise_strides
from refs.core.mutation import to_device
from refs.core.promotion import demote, fitted, to_dtype, widen
from refs.core.registry import implements, in_place, ref
from refs.core.shapes import broadcast, broadcast_shape, format_strides, with_strides
from refs.core.value import NoRef, Number, Value
from refs.movement.coordinates import clamped, coordinate, wrapped
from refs.movement.scattering import combined

Indices = Sequence[Value | None]
_MASKS = (torch.bool, torch.uint8)


class _Selection(NamedTuple):
    shape: Shape
    indices: tuple[Value, ...]  # one of that shape for each dim of the indexed tensor
    strides: Shape  # those that eager gives the selected elements


def _given(a: Value, indices: Indices) -> dict[int, Value]:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    for index in given.values():
        if index.dtype not in (torch.int64, torch.int32, *_MASKS):
            raise IndexError("tensors used as indices must be long, int, byte or bool tensors")
        if index.device.type != "cpu" and index.device != a.device:
            raise RuntimeError(f"indices should be either on cpu or on the same device as the tensor ({a.device})")
    if len(indices) > a.ndim:
        raise IndexError(f"too many indices for tensor of dimension {a.ndim} (got {len(indices)})")
    if not given:
        raise NoRef("no index is given")
    return given


def _select(a: Value, indices: Indices) -> _Selection:
    """The indices' common shape stands where the indexed dims stood if those are adjacent, and otherwise first."""
    given = _given(a, indices)
    if any(index.dtype in _MASKS for index in given.values()):
        raise NoRef("the number of elements that a mask selects depends on its data")
    try:
        common = broadcast_shape(*[index.shape for index in given.values()])
    except RuntimeError:
        shapes = ", ".join(str(list(index.shape)) for index in given.values())
        raise IndexError(
            f"shape mismatch: indexing tensors could not be broadcast together with shapes {shapes}"
        ) from None
    if 0 not in common and any(a.shape[dim] == 0 for dim in given):
        raise IndexError("index is out of bounds for dimension with size 0")
    place = min(given) if max(given) - min(given) < len(given) else 0
    end = place + len(common)
    rest = [dim for dim in range(a.ndim) if dim not in given]

    def around(values: Shape, middle: Shape) -> Shape:
        others = [values[dim] for dim in rest]
        return (*others[:place], *middle, *others[place:])

    shape, full, layouts = around(a.shape, common), {}, [around(a.strides, (0,) * len(common))]
    for dim, index in given.items():
        spread = [s if n > 1 else 0 for n, s in zip(index.shape, index.strides)]
        layouts.append((0,) * (end - index.ndim) + (*spread, *(0,) * (len(shape) - end)))
        position = wrapped(to_device(index, a.device), a.shape[dim])
        full[dim] = prims.broadcast_in_dim(position, shape, tuple(range(end - index.ndim, end)))
    for i, dim in enumerate(rest):
        full[dim] = coordinate(shape, i if i < place else i + len(common), a.device)
    return _Selection(shape, tuple([full[dim] for dim in range(a.ndim)]), elementwise_strides(shape, tuple(layouts)))


@implements("index", "_unsafe_index")
def index(input: Value, indices: Indices) -> Value:
    selection = _select(input, indices)
    return with_strides(prims.gather(input, selection.indices), selection.strides)


def _spread(values: Value, shape: Shape, a: Value) -> Value:
    extra = max(values.ndim - len(shape), 0)
    if extra or any(n not in (1, m) for n, m in zip(reversed(values.shape), reversed(shape))):
        raise RuntimeError(
            f"shape mismatch: value tensor of shape {list(values.shape)} cannot be broadcast to "
            f"indexing result of shape {list(shape)}"
        )
    if values.device != a.device and values.shape:
        raise RuntimeError(f"Expected all tensors to be on the same device, but got {a.device} and {values.device}")
    return broadcast(to_device(values, a.device), shape)


def _put_by_mask(a: Value, first: int, mask: Value, values: Value, accumulate: bool) -> Value:
    """Where the values are the same for every selected position, their number does not matter."""
    end = first + mask.ndim
    if mask.shape != a.shape[first:end]:
        raise IndexError(f"The shape of the mask {list(mask.shape)} does not match the indexed tensor {list(a.shape)}")
    after = a.ndim - end
    if values.ndim > after and values.shape[-after - 1] != 1:
        raise NoRef("the number of elements that a mask selects depends on its data")
    values = _spread(values, (*a.shape[:first], 1, *a.shape[end:]), a)
    values = broadcast(prims.view(values, (*a.shape[:first], *(1,) * mask.ndim, *a.shape[end:])), a.shape)
    if accumulate:
        values = demote(prims.add(widen(a), widen(values)), a.dtype)
    selected = to_dtype(to_device(mask, a.device), torch.bool)
    return prims.where(prims.broadcast_in_dim(selected, a.shape, tuple(range(first, end))), values, a)


@ref("index_put", "_unsafe_index_put")
def index_put(input: Value, indices: Indices, values: Value, accumulate: bool = False) -> Value:
    """A copy of `input` after `input[indices] = values`, or with `accumulate` after adding each value there."""
    given = _given(input, indices)
    first, mask = next(iter(given.items()))
    by_mask = len(given) == 1 and mask.dtype in _MASKS
    if by_mask and not accumulate and values.numel() == 1:  # eager then fills, with a number of any dtype
        values = to_dtype(prims.view(values, ()), input.dtype)
    if values.dtype is not input.dtype:
        raise RuntimeError(
            "Index put requires the source and destination dtypes match, "
            f"got {input.dtype} for the destination and {values.dtype} for the source."
        )
    if by_mask:
        result = _put_by_mask(input, first, mask, values, accumulate)
    else:
        selection = _select(input, indices)
        source = _spread(values, selection.shape, input)
        result = combined(input, selection.indices, source, "sum" if accumulate else "set")
    return with_strides(result, format_strides(input, None))


index_put_ = in_place(index_put)


@implements("_index_put_impl")
def _index_put_impl(a: Value, indices: Indices, values: Value, accumulate: bool = False, unsafe: bool = False) -> Value:
    return index_put(a, indices, values, accumulate)


def _in_range(a: Value, indices: Indices) -> Indices:
    return [None if i is None else clamped(to_dtype(i, torch.int64), -n, n - 1) for i, n in zip(indices, a.shape)]


@implements("_unsafe_masked_index")
def _masked_index(a: Value, mask: Value, indices: Indices, fill: Number) -> Value:
    if 0 in a.shape:
        stand_in = prims.full(
            tuple([max(n, 1) if i is not None else n for n, i in zip_longest(a.shape, indices)]), 0, a.dtype, a.device
        )
        return prims.full(_select(stand_in, indices).shape, fitted(fill, a.dtype), a.dtype, a.device)
    found = index(a, _in_range(a, indices))
    shape = broadcast_shape(found.shape, mask.shape)
    result = prims.where(broadcast(mask, shape), broadcast(found, shape), fitted(fill, a.dtype))
    return with_strides(result, contiguous_strides(shape))


@implements("_unsafe_masked_index_put_accumulate")
def _masked_index_add(a: Value, mask: Value, indices: Indices, values: Value) -> Value:
    if 0 in a.shape:
        return prims.clone(a, format_strides(a, None))
    shape = broadcast_shape(values.shape, mask.shape)
    return index_put(a, _in_range(a, indices), prims.where(broadcast(mask, shape), broadcast(values, shape), 0), True)
