"""Writing at positions that a tensor gives. Each ref returns a changed copy; half precision accumulates in float32."""

import math
from collections.abc import Sequence

import torch

import prims
from refs.core.checks import check_fits
from refs.core.promotion import demote, to_dtype, widen
from refs.core.registry import implements, in_place, ref
from refs.core.shapes import broadcast, broadcast_shape, canonical_dim, format_strides, with_format, with_strides
from refs.core.value import NoRef, Number, Operand, Value
from refs.movement.coordinates import along, coordinate, wrapped
from refs.movement.copies import contiguous_copy
from refs.movement.factories import filled
from refs.movement.gathering import bounds_as_runtime_error, flat_index, indices_along, long_index
from refs.movement.reshaping import at_least
from refs.movement.views import reshape


def combined(a: Value, indices: Sequence[Value], source: Value, combine: str) -> Value:
    """`prims.scatter` for every dtype."""
    if 0 in source.shape:
        return contiguous_copy(a)
    if combine == "set":
        return prims.scatter(a, tuple(indices), source, combine)
    if a.dtype is torch.bool:
        combine = {"sum": "amax", "prod": "amin"}.get(combine, combine)
    return demote(prims.scatter(widen(a), tuple(indices), widen(source), combine), a.dtype)


def extreme(dtype: torch.dtype, high: bool) -> Number:
    """The value that no other of this dtype exceeds, or that none falls below."""
    if dtype is torch.bool:
        return high
    if dtype.is_complex:
        raise NotImplementedError(f"{dtype} has no order")
    if dtype.is_floating_point:
        return math.inf if high else -math.inf
    return torch.iinfo(dtype).max if high else torch.iinfo(dtype).min


def _reduced(a: Value, indices: Sequence[Value], source: Value, reduce: str, include_self: bool) -> Value:
    combine = "sum" if reduce == "mean" else reduce
    if not include_self:
        identity = extreme(a.dtype, reduce == "amin") if reduce in ("amax", "amin") else int(reduce == "prod")
        a = combined(a, indices, filled(source.shape, identity, a.dtype, a.device), "set")
    if reduce != "mean":
        return combined(a, indices, source, combine)
    if a.dtype is torch.bool:
        raise NotImplementedError("the mean of bools is not implemented")
    total = combined(widen(a), indices, widen(source), "sum")
    start = prims.full(a.shape, int(include_self), torch.int32, a.device)
    count = combined(start, indices, prims.full(source.shape, 1, torch.int32, a.device), "sum")
    divisor = to_dtype(prims.maximum(count, 1), total.dtype)
    if a.dtype.is_floating_point or a.dtype.is_complex:
        return demote(prims.div(total, divisor), a.dtype)
    rounded_up = to_dtype(prims.lt(prims.fmod(total, divisor), 0), a.dtype)
    return prims.sub(prims.div(total, divisor), rounded_up)


def _shaped_like(result: Value, a: Value) -> Value:
    return result if a.shape else prims.view(result, ())


def _check_source(name: str, a: Value, source: Value) -> None:
    if source.dtype is not a.dtype:
        raise RuntimeError(f"{name}(): Expected self.dtype ({a.dtype}) to be equal to src.dtype ({source.dtype})")


def _scatter(input: Value, dim: int, index: Value, src: Operand, reduce: str, include_self: bool = True) -> Value:
    dim = canonical_dim(dim, input.ndim)
    if isinstance(src, Value) and not src.weak:
        _check_source("scatter", input, src)
    if 0 in index.shape:
        return contiguous_copy(input)
    a, index = at_least(input, 1), at_least(long_index("scatter", index, input), 1)
    indices = indices_along("scatter", a, dim, index)
    if isinstance(src, Value) and not src.weak:
        source = at_least(src, 1)
        if source.ndim != index.ndim or any(n > limit for n, limit in zip(index.shape, source.shape)):
            raise RuntimeError(f"Expected index {list(index.shape)} to be no larger than src {list(source.shape)}")
        for d, n in enumerate(index.shape):
            source = source if source.shape[d] == n else prims.slice_in_dim(source, d, 0, n, 1)
    else:
        source = filled(index.shape, src, a.dtype, a.device)
    with bounds_as_runtime_error("scatter"):
        return _shaped_like(_reduced(a, indices, source, reduce, include_self), input)


@ref("scatter", out=True)
def scatter(
    input: Value,
    dim: int,
    index: Value,
    src: Operand | None = None,
    *,
    value: Operand | None = None,
    reduce: str | None = None,
) -> Value:
    """The inverse of `gather`: a copy with a tensor's elements, or a number, put, added or multiplied in."""
    if reduce not in (None, "add", "multiply"):
        raise RuntimeError("reduce argument must be either add or multiply.")
    source = value if src is None else src
    if source is None:
        raise TypeError("scatter() needs a tensor `src` or a number `value`")
    return _scatter(input, dim, index, source, {None: "set", "add": "sum", "multiply": "prod"}[reduce])


@ref("scatter_add", out=True)
def scatter_add(input: Value, dim: int, index: Value, src: Value) -> Value:
    """As `scatter`, but adds."""
    return _scatter(input, dim, index, src, "sum")


def _reduction(reduce: str, allowed: tuple[str, ...]) -> str:
    name = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    if name not in allowed:
        raise RuntimeError(f"reduce argument must be one of {', '.join(allowed)}, got {reduce}")
    return name


@ref("scatter_reduce", out=True)
def scatter_reduce(
    input: Value, dim: int, index: Value, src: Value, reduce: str, *, include_self: bool = True
) -> Value:
    """As `scatter`, but combines all that meets at a position by sum, prod, mean, amax or amin."""
    return _scatter(input, dim, index, src, _reduction(reduce, ("sum", "prod", "mean", "amax", "amin")), include_self)


def _slices(name: str, input: Value, dim: int, index: Value, source: Value) -> tuple[Value, list[Value], Value]:
    """`input` and `source` with at least one dim, and the indices that send slice `i` to position `index[i]`."""
    dim = canonical_dim(dim, input.ndim)
    if index.ndim > 1:
        raise IndexError(f"{name}(): Index is supposed to be a vector, but got dim: {index.ndim}")
    _check_source(name, input, source)
    a, source = at_least(input, 1), at_least(source, 1)
    index = at_least(long_index(name, index, a, narrow_ok=name != "index_copy"), 1)
    if source.ndim != a.ndim or source.shape[dim] != index.shape[0]:
        error = (
            IndexError if name == "index_copy" or (name == "index_reduce" and source.ndim == a.ndim) else RuntimeError
        )
        raise error(f"{name}(): source {list(source.shape)} needs {a.ndim} dims, and {index.shape[0]} slices at {dim}")
    if any(d != dim and n != m for d, (n, m) in enumerate(zip(a.shape, source.shape))):
        raise RuntimeError(f"{name}(): source {list(source.shape)} must match self {list(a.shape)} but at dim {dim}")
    shape = source.shape
    return a, [along(index, shape, d) if d == dim else coordinate(shape, d, a.device) for d in range(a.ndim)], source


@ref("index_add", out=True)
def index_add(input: Value, dim: int, index: Value, source: Value, *, alpha: Operand = 1) -> Value:
    """A copy in which slice `i` of `source`, times `alpha`, is added at position `index[i]` along `dim`."""
    a, indices, source = _slices("index_add", input, dim, index, source)
    check_fits(a.dtype, alpha)
    source = widen(source)
    if isinstance(alpha, Value) or alpha != 1:
        source = prims.mul(source, filled(source.shape, alpha, source.dtype, source.device))
    if a.dtype in (torch.float16, torch.bfloat16) and 0 < 4 * source.numel() <= a.numel():
        # Widening all of `a` would cost more than the sums do. So each is rounded, as eager's are.
        return _shaped_like(prims.scatter(a, tuple(indices), demote(source, a.dtype), "sum"), input)
    return _shaped_like(demote(combined(widen(a), indices, source, "sum"), a.dtype), input)


@ref("index_copy", out=True)
def index_copy(input: Value, dim: int, index: Value, source: Value) -> Value:
    """A copy with slice `i` of `source` at position `index[i]` along `dim`."""
    return _shaped_like(combined(*_slices("index_copy", input, dim, index, source), "set"), input)


@ref("index_reduce", out=True)
def index_reduce(
    input: Value, dim: int, index: Value, source: Value, reduce: str, *, include_self: bool = True
) -> Value:
    """As `index_copy`, but combines all that meets at a position by prod, mean, amax or amin."""
    reduce = _reduction(reduce, ("prod", "mean", "amax", "amin"))
    return _shaped_like(_reduced(*_slices("index_reduce", input, dim, index, source), reduce, include_self), input)


@ref("index_fill")
def index_fill(input: Value, dim: int, index: Value, value: Operand) -> Value:
    """A copy with `value` all over the slices at the given positions along `dim`."""
    if index.dtype is not torch.int64:
        raise IndexError("index_fill_(): Expected dtype int64 for index.")
    if index.ndim > 1:
        raise RuntimeError("Index has to be a vector/scalar")
    if isinstance(value, Value) and value.dtype.is_complex and not input.dtype.is_complex:
        raise RuntimeError("index_fill_(): Converting complex Scalar to non-complex type is not supported")
    a, dim = at_least(input, 1), canonical_dim(dim, input.ndim)
    if 0 in a.shape[:dim] + a.shape[dim + 1 :]:  # the slices are empty, and eager then checks no index
        return prims.clone(input, format_strides(input, None))
    positions = wrapped(at_least(long_index("index_fill", index, a), 1), a.shape[dim])
    untouched = prims.full((a.shape[dim],), False, torch.bool, a.device)
    chosen = combined(untouched, [positions], prims.full(positions.shape, True, torch.bool, a.device), "set")
    result = prims.where(along(chosen, a.shape, dim), filled(a.shape, value, a.dtype, a.device), a)
    return with_strides(_shaped_like(result, input), format_strides(input, None))


@ref("put")
def put(input: Value, index: Value, source: Value, accumulate: bool = False) -> Value:
    """The inverse of `take`: a copy with `source` put, or added, at the given row-major positions."""
    positions = reshape(flat_index("put", input, index), index.numel())
    _check_source("put", input, source)
    if source.numel() != index.numel():
        raise IndexError(f"put_(): source has {source.numel()} elements, but index has {index.numel()}")
    flat, values = reshape(input, input.numel()), reshape(source, source.numel())
    result = prims.view(combined(flat, [positions], values, "sum" if accumulate else "set"), input.shape)
    return with_strides(result, format_strides(input, None))


def ranks(mask: Value) -> Value:
    """For each true element of a vector, the number of true ones before it."""
    return prims.sub(prims.scan(to_dtype(mask, torch.int64), 0, "sum"), 1)


@ref("masked_scatter")
def masked_scatter(input: Value, mask: Value, source: Value) -> Value:
    """A copy in which the elements under the mask are, in row-major order, the first elements of `source`."""
    _check_source("masked_scatter", input, source)
    if mask.dtype is not torch.bool:
        raise RuntimeError(f"masked_scatter_ only supports boolean masks, but got mask with dtype {mask.dtype}")
    shape = broadcast_shape(input.shape, mask.shape)
    if 0 in shape:
        return prims.full(shape, 0, input.dtype, input.device)
    if 0 in source.shape:
        raise NoRef("whether an empty source is enough depends on the mask's data")
    selected = reshape(broadcast(mask, shape), -1)
    with bounds_as_runtime_error("masked_scatter"):
        values = prims.gather(reshape(source, -1), (prims.where(selected, ranks(selected), 0),))
    return with_format(prims.where(broadcast(mask, shape), prims.view(values, shape), broadcast(input, shape)))


def compacted(values: Value, mask: Value, length: int, fill: Number) -> Value:
    """The first `length` elements of a vector that are under the mask, and then `fill`."""
    places = prims.where(mask, prims.minimum(ranks(mask), length), length)  # one spare place takes all the others
    result = combined(filled((length + 1,), fill, values.dtype, values.device), [places], values, "set")
    return contiguous_copy(prims.slice_in_dim(result, 0, 0, length, 1))


@implements("masked_scatter_backward")
def _masked_scatter_backward(grad: Value, mask: Value, sizes: Sequence[int]) -> Value:
    shape = broadcast_shape(grad.shape, mask.shape)
    values, selected = (reshape(broadcast(a, shape), math.prod(shape)) for a in (grad, mask))
    return prims.view(compacted(values, selected, math.prod(sizes), 0), tuple(sizes))


index_add_ = in_place(index_add)
index_copy_ = in_place(index_copy)
index_fill_ = in_place(index_fill)
masked_scatter_ = in_place(masked_scatter)
scatter_ = in_place(scatter)
scatter_add_ = in_place(scatter_add)
