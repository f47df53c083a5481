"""Running sums, products and extremes along one dim, each element included."""

from typing import Any

import torch

import prims
from refs.core.promotion import demote, to_dtype, widen
from refs.core.registry import implements, in_place, ref
from refs.core.shapes import canonical_dim
from refs.core.value import Value
from refs.reductions.dims import accumulator_dtype, dtype_from_out, require_inexact


def _scan(a: Value, dim: int, combine: str) -> Value:
    dim = canonical_dim(dim, a.ndim)
    return prims.scan(a, dim, combine) if a.ndim else prims.clone(a, ())


def _accumulate(input: Value, dim: int, dtype: torch.dtype | None, combine: str) -> Value:
    dtype = accumulator_dtype(input, dtype)
    if dtype is torch.bool:
        raise NotImplementedError(f"cum{combine} cannot accumulate in torch.bool")
    return demote(_scan(widen(to_dtype(input, dtype)), dim, combine), dtype)


@ref("cumsum", "cumsum.out")
@dtype_from_out
def cumsum(input: Value, dim: int, *, dtype: torch.dtype | None = None) -> Value:
    """The running sum along `dim`. The input is first cast to `dtype`."""
    return _accumulate(input, dim, dtype, "sum")


@ref("cumprod", "cumprod.out")
@dtype_from_out
def cumprod(input: Value, dim: int, *, dtype: torch.dtype | None = None) -> Value:
    """The running product along `dim`. The input is first cast to `dtype`."""
    return _accumulate(input, dim, dtype, "prod")


cumsum_ = in_place(cumsum)
cumprod_ = in_place(cumprod)


@ref("logcumsumexp", out=True)
def logcumsumexp(input: Value, dim: int) -> Value:
    """`log(cumsum(exp(input)))` along `dim`, without overflow."""
    require_inexact("logcumsumexp", input.dtype)
    return demote(_scan(widen(input), dim, "logsumexp"), input.dtype)


implements("_logcumsumexp")(logcumsumexp)


def _running_extreme(input: Value, dim: int, combine: str) -> Any:
    if input.dtype.is_complex:
        raise NotImplementedError(f"a running {combine} is not defined for {input.dtype}, which has no order")
    values = _scan(input, dim, combine)
    if not input.ndim:
        return values, prims.full((), 0, torch.int64, input.device)
    dim = canonical_dim(dim, input.ndim)
    positions = prims.broadcast_in_dim(prims.iota(input.shape[dim], input.device), input.shape, (dim,))
    is_record = prims.bitwise_or(prims.eq(input, values), prims.ne(input, input))
    return values, prims.scan(prims.where(is_record, positions, 0), dim, "amax")


@ref("cummax", out=True)
def cummax(input: Value, dim: int) -> Any:
    """The running maximum along `dim`, and the last index at which it was met."""
    return torch.return_types.cummax(_running_extreme(input, dim, "amax"))


@ref("cummin", out=True)
def cummin(input: Value, dim: int) -> Any:
    """The running minimum along `dim`, and the last index at which it was met."""
    return torch.return_types.cummin(_running_extreme(input, dim, "amin"))
