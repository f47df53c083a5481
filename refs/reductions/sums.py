"""Sums, products and means. Half precision accumulates in float32, and integers in int64 unless told otherwise."""

import torch

import prims
from prims.prim import Prim
from refs.core.promotion import to_dtype, widen
from refs.core.registry import ref
from refs.core.shapes import sizes
from refs.core.value import Value
from refs.reductions.dims import (
    Dims,
    accumulator_dtype,
    dtype_from_out,
    extent,
    finish,
    reduce,
    reduced_dims,
    require_inexact,
    reshaped,
)


def _accumulate(prim: Prim, input: Value, dim: Dims, keepdim: bool, dtype: torch.dtype | None) -> Value:
    dims, dtype = reduced_dims(input, dim), accumulator_dtype(input, dtype)
    terms = to_dtype(input, dtype)
    terms = to_dtype(terms, torch.int64) if dtype is torch.bool else widen(terms)
    return finish(reduce(prim, terms, dims), input, dims, keepdim, dtype)


@ref("sum", "sum.IntList_out", "sum.out")
@dtype_from_out
def sum(input: Value, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Value:
    """The sum over `dim`, or over everything. The input is first cast to `dtype`."""
    return _accumulate(prims.sum, input, dim, keepdim, dtype)


@ref("prod", "prod.int_out", "prod.out")
@dtype_from_out
def prod(input: Value, dim: int | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Value:
    """The product over `dim`, or over everything. The input is first cast to `dtype`."""
    return _accumulate(prims.prod, input, dim, keepdim, dtype)


@ref("nansum", "nansum.out")
@dtype_from_out
def nansum(input: Value, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Value:
    """As `sum`, with each NaN counted as zero."""
    if input.dtype.is_floating_point or input.dtype.is_complex:
        input = prims.where(prims.ne(input, input), 0, input)
    return _accumulate(prims.sum, input, dim, keepdim, dtype)


@ref("mean", "mean.out", "mean.dtype_out")
@dtype_from_out
def mean(input: Value, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Value:
    """The mean over `dim`, or over everything. The mean of nothing is NaN."""
    dims, dtype = reduced_dims(input, dim), dtype or input.dtype
    require_inexact("mean", dtype)
    terms = widen(to_dtype(input, dtype))
    if dtype.is_complex:
        result = prims.div(reduce(prims.sum, terms, dims), extent(input, dims))
    else:
        result = reduce(prims.mean, terms, dims)
    return finish(result, input, dims, keepdim, dtype)


@ref(out=True)
def nanmean(input: Value, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Value:
    """The mean of the elements that are not NaN."""
    require_inexact("nanmean", input.dtype)
    return nansum(input, dim, keepdim, dtype=dtype) / sum(prims.eq(input, input), dim, keepdim)


@ref("count_nonzero")
def count_nonzero(input: Value, dim: Dims = None) -> Value:
    """How many elements are not zero, over `dim` or over everything."""
    return sum(to_dtype(input, torch.bool), dim)


@ref("trace")
def trace(input: Value) -> Value:
    """The sum of a matrix's diagonal."""
    if input.ndim != 2:
        raise RuntimeError(f"trace: expected a matrix, but got tensor with dim {input.ndim}")
    return sum(input.diagonal())


@ref()
def sum_to_size(input: Value, *size: int) -> Value:
    """Undoes a broadcast from `size` by summing. If there was none, this is `input` itself."""
    shape = sizes(size)
    leading = input.ndim - len(shape)
    if leading < 0 or any(n not in (1, m) for n, m in zip(shape, input.shape[leading:])):
        raise RuntimeError(f"size {list(shape)} is not expandable to size {list(input.shape)}")
    dims = [dim for dim, n in enumerate(input.shape) if dim < leading or shape[dim - leading] != n]
    return reshaped(sum(input, dims), shape) if dims or not shape else input
