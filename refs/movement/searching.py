"""Finding positions. The size of every result follows from the arguments, never from their data."""

import torch

import prims
from prims.sizes import hint, is_symbolic
from refs.core.mutation import to_device
from refs.core.promotion import result_dtype, to_dtype
from refs.core.registry import implements, library_call, ref
from refs.core.shapes import with_format, with_strides
from refs.core.value import NoRef, Operand, Value
from refs.movement.coordinates import along, coordinate, unravelled
from refs.movement.factories import filled
from refs.movement.gathering import gather
from refs.movement.scattering import compacted
from refs.movement.views import reshape

# Up to this many candidates, comparing with each is less work than the launches of a sort.
_FEW_CANDIDATES = 256


def _operand(a: Operand, dtype: torch.dtype, device: torch.device) -> Value:
    if not isinstance(a, Value):
        return prims.full((), a, dtype, device)
    return to_dtype(a, dtype) if a.shape else to_device(to_dtype(a, dtype), device)


def _probes(length: int) -> int:
    """Enough to search so many elements. Spare probes change nothing, and let a symbolic length grow 16-fold."""
    count = hint(length).bit_length() + (4 if is_symbolic(length) else 0)
    return count if length < 2**count else 64  # always the former, but the comparison guards


def bisect(sequence: Value, values: Value, right: bool) -> Value:
    """Binary search in the last dim. It probes as eager does, so the two agree even on NaNs and unsorted rows."""
    length, shape = sequence.shape[-1], values.shape
    rows = [coordinate(shape, dim, values.device) for dim in range(sequence.ndim - 1)]
    low, high = (prims.full(shape, bound, torch.int64, values.device) for bound in (0, length))
    for _ in range(_probes(length)):
        middle = prims.shift_right(prims.add(low, high), 1)
        probe = prims.gather(sequence, (*rows, prims.minimum(middle, length - 1)))
        before = (prims.lt if right else prims.le)(values, probe)
        low = prims.where(before, low, prims.minimum(prims.add(middle, 1), high))
        high = prims.where(before, middle, high)
    return with_format(low)


@ref("searchsorted", out=True)
def searchsorted(
    sorted_sequence: Value,
    input: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    """Where each value would go in the last dim of `sorted_sequence`: before its equals, or with `right` after."""
    if side not in (None, "left", "right"):
        raise RuntimeError(f"torch.searchsorted(): side can only be 'left' or 'right' but got {side}")
    if side == "left" and right:
        raise RuntimeError("torch.searchsorted(): side and right can't be set to opposites")
    dtype = result_dtype(sorted_sequence, input)
    sequence, values = to_dtype(sorted_sequence, dtype), _operand(input, dtype, sorted_sequence.device)
    if sequence.ndim != 1 and (not sequence.shape or sequence.shape[:-1] != values.shape[:-1]):
        raise RuntimeError(
            "torch.searchsorted(): boundaries tensor should be 1 dimension or the first N-1 dimensions of boundaries "
            f"tensor and input value tensor must match, but we got {list(sequence.shape)} and {list(values.shape)}"
        )
    if sorter is not None:
        if sorter.shape != sequence.shape or sorter.dtype is not torch.int64:
            raise RuntimeError(f"torch.searchsorted(): sorter must be int64 of shape {sequence.shape}, got {sorter}")
        sequence = gather(sequence, -1, sorter)
    return to_dtype(bisect(sequence, values, right or side == "right"), torch.int32 if out_int32 else torch.int64)


@ref("bucketize", out=True)
def bucketize(input: Operand, boundaries: Value, *, out_int32: bool = False, right: bool = False) -> Value:
    """The bucket that each value falls in, between ascending boundaries."""
    if boundaries.ndim != 1:
        raise RuntimeError(f"boundaries tensor must be 1 dimension, but got dim({boundaries.ndim})")
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)


@ref("isin", out=True)
def isin(elements: Operand, test_elements: Operand, *, assume_unique: bool = False, invert: bool = False) -> Value:
    """Whether each element equals one of `test_elements`."""
    tensors = [a for a in (elements, test_elements) if isinstance(a, Value)]
    if any(a.dtype is torch.bool or a.dtype.is_complex for a in tensors):
        raise RuntimeError(f"Unsupported input type encountered for isin(): {[a.dtype for a in tensors]}")
    dtype, device = result_dtype(elements, test_elements), tensors[0].device
    values, candidates = _operand(elements, dtype, device), _operand(test_elements, dtype, device)
    count = candidates.numel()
    if count == 0:
        return filled(values.shape, invert, torch.bool, device)
    candidates = reshape(candidates, count)
    if count <= _FEW_CANDIDATES or values.numel() <= _FEW_CANDIDATES:
        shape = (*values.shape, count)
        each = prims.broadcast_in_dim(values, shape, tuple(range(values.ndim)))
        found = prims.amax(prims.eq(each, along(candidates, shape, values.ndim)), (values.ndim,))
    else:
        found = _among_sorted(values, library_call(prims.sort, torch.ops.aten.sort.default, candidates)[0])
    return with_format(prims.bitwise_not(found) if invert else found)


def _among_sorted(values: Value, ordered: Value) -> Value:
    keys = ordered
    if ordered.dtype.is_floating_point:  # NaNs sort last, and the search must see them there
        keys = prims.where(prims.ne(ordered, ordered), torch.inf, ordered)
    place = prims.minimum(bisect(keys, values, right=False), ordered.shape[0] - 1)
    return prims.eq(prims.gather(ordered, (place,)), values)


@implements("repeat_interleave.Tensor")
def _repeated_positions(repeats: Value, *, output_size: int | None = None) -> Value:
    if repeats.ndim != 1 or repeats.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"repeats has to be a vector of int32 or int64, but got {repeats}")
    if 0 in repeats.shape:
        return prims.full((0,), 0, repeats.dtype, repeats.device)
    if not output_size:
        raise NoRef("the size of the result depends on the data of repeats")
    counts = to_dtype(repeats, torch.int64)
    # Bad counts become an index out of range, which is how a kernel reports an error.
    valid = prims.bitwise_and(prims.eq(prims.sum(counts, (0,)), output_size), prims.le(0, prims.amin(counts, (0,))))
    position = prims.iota(output_size, repeats.device)
    position = prims.where(prims.broadcast_in_dim(valid, position.shape, ()), position, output_size)
    owners = bisect(prims.scan(counts, 0, "sum"), prims.iota(output_size, repeats.device), right=True)
    return to_dtype(prims.gather(owners, (position,)), repeats.dtype)


@implements("nonzero_static")
def _nonzero_static(input: Value, *, size: int, fill_value: int = -1) -> Value:
    if size < 0:
        raise RuntimeError("nonzero_static: 'size' must be an non-negative integer")
    strides = (input.ndim, 1) if input.device.type == "cpu" else (1, size)
    if not input.shape or 0 in input.shape:
        return with_strides(prims.full((size, input.ndim), fill_value, torch.int64, input.device), strides)
    selected = to_dtype(reshape(input, -1), torch.bool)
    flat = compacted(prims.iota(input.numel(), input.device), selected, size, -1)
    columns = [prims.where(prims.lt(flat, 0), fill_value, index) for index in unravelled(flat, input.shape)]
    return with_strides(prims.cat(tuple([prims.view(column, (size, 1)) for column in columns]), 1), strides)
