"""Variance and standard deviation. The mean and the variance reduce the very same value, so one pass gives both."""

import math

import prims
from refs.core.promotion import widen
from refs.core.registry import ref
from refs.core.value import Value
from refs.reductions.dims import Dims, extent, finish, reduce, reduced_dims, require_inexact, root
from refs.reductions.sums import mean


def corrected(variance: Value, count: int, correction: float) -> Value:
    """A mean of `count` squared distances, divided by `count - correction` instead."""
    if correction == 0 and count:
        return variance
    return prims.mul(variance, count / (count - correction) if count > correction else math.inf)


def _spread(
    input: Value, dim: Dims, unbiased: bool | None, keepdim: bool, correction: float | None, deviation: bool
) -> Value:
    if isinstance(dim, bool):  # the old form, `var(input, unbiased)`
        dim, unbiased = None, dim
    if unbiased is not None and correction is not None:
        raise TypeError("give unbiased or correction, not both")
    if correction is None:
        correction = 1 if unbiased is None else int(unbiased)
    require_inexact("std" if deviation else "var", input.dtype)
    dims, wide = reduced_dims(input, dim), widen(input)
    if input.dtype.is_complex:
        variance = prims.add(reduce(prims.var, wide.real(), dims), reduce(prims.var, wide.imag(), dims))
    else:
        variance = reduce(prims.var, wide, dims)
    variance = corrected(variance, extent(input, dims), correction)
    return finish(root(variance) if deviation else variance, input, dims, keepdim, input.dtype.to_real())


@ref("var", out=True)
def var(
    input: Value, dim: Dims = None, unbiased: bool | None = None, keepdim: bool = False, *,
    correction: float | None = None,
) -> Value:  # fmt: skip
    """The sum of squared distances from the mean, over `count - correction`. The correction defaults to 1."""
    return _spread(input, dim, unbiased, keepdim, correction, False)


@ref("std", out=True)
def std(
    input: Value, dim: Dims = None, unbiased: bool | None = None, keepdim: bool = False, *,
    correction: float | None = None,
) -> Value:  # fmt: skip
    """The square root of `var`."""
    return _spread(input, dim, unbiased, keepdim, correction, True)


@ref("var_mean", out=True)
def var_mean(
    input: Value, dim: Dims = None, unbiased: bool | None = None, keepdim: bool = False, *,
    correction: float | None = None,
) -> tuple[Value, Value]:  # fmt: skip
    """`var` and `mean`, in one pass."""
    variance = _spread(input, dim, unbiased, keepdim, correction, False)
    return variance, mean(input, None if isinstance(dim, bool) else dim, keepdim)


@ref("std_mean", out=True)
def std_mean(
    input: Value, dim: Dims = None, unbiased: bool | None = None, keepdim: bool = False, *,
    correction: float | None = None,
) -> tuple[Value, Value]:  # fmt: skip
    """`std` and `mean`, in one pass."""
    deviation = _spread(input, dim, unbiased, keepdim, correction, True)
    return deviation, mean(input, None if isinstance(dim, bool) else dim, keepdim)
