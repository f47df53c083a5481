"""Comparisons and tests. Operands are compared in their promoted dtype, to which a number is rounded first."""

import math

import torch

import prims
from refs.core.promotion import Promotion, elementwise, to_dtype
from refs.core.registry import in_place, ref
from refs.core.value import Operand, Value
from refs.pointwise.complex_numbers import parts
from refs.pointwise.operands import constant, require

_comparison = elementwise("input", "other", promotion=Promotion.EXACT)
_test = elementwise("input")


@ref("eq", out=True)
@_comparison
def eq(input: Operand, other: Operand) -> Value:
    """`input == other`."""
    return prims.eq(input, other)


@ref("ne", out=True)
@_comparison
def ne(input: Operand, other: Operand) -> Value:
    """`input != other`."""
    return prims.ne(input, other)


@ref("lt", out=True)
@_comparison
def lt(input: Operand, other: Operand) -> Value:
    """`input < other`."""
    return prims.lt(input, other)


@ref("le", out=True)
@_comparison
def le(input: Operand, other: Operand) -> Value:
    """`input <= other`."""
    return prims.le(input, other)


@ref("gt", out=True)
@_comparison
def gt(input: Operand, other: Operand) -> Value:
    """`input > other`."""
    return prims.lt(other, input)


@ref("ge", out=True)
@_comparison
def ge(input: Operand, other: Operand) -> Value:
    """`input >= other`."""
    return prims.le(other, input)


def _never(input: Value) -> Value:
    return prims.full(input.shape, False, torch.bool, input.device)


@ref("isnan")
@_test
def isnan(input: Value) -> Value:
    """Where an element, or either part of it, is NaN."""
    return prims.ne(input, input)


@ref("isinf")
@_test
def isinf(input: Value) -> Value:
    """Where an element, or either part of it, is infinite."""
    if input.dtype.is_complex:
        return prims.bitwise_or(*map(isinf, parts(input)))
    return prims.eq(prims.abs(input), math.inf) if input.dtype.is_floating_point else _never(input)


@ref("isposinf", out=True)
@_test
def isposinf(input: Value) -> Value:
    """Where an element is positive infinity."""
    require("isposinf", "bif", input)
    return prims.eq(input, math.inf) if input.dtype.is_floating_point else _never(input)


@ref("isneginf", out=True)
@_test
def isneginf(input: Value) -> Value:
    """Where an element is negative infinity."""
    require("isneginf", "bif", input)
    return prims.eq(input, -math.inf) if input.dtype.is_floating_point else _never(input)


@ref()
@_test
def isfinite(input: Value) -> Value:
    """Where an element is neither infinite nor NaN."""
    if input.dtype.is_complex:
        return prims.bitwise_and(*map(isfinite, parts(input)))
    return prims.lt(prims.abs(input), math.inf) if input.dtype.is_floating_point else ~_never(input)


@ref()
@_test
def isreal(input: Value) -> Value:
    """Where the imaginary part is zero."""
    return prims.eq(parts(input)[1], 0) if input.dtype.is_complex else ~_never(input)


@ref("signbit", out=True)
@_test
def signbit(input: Value) -> Value:
    """Where the sign bit is set, as it is in -0.0."""
    require("signbit", "bif", input)
    return prims.signbit(input) if input.dtype.is_floating_point else prims.lt(input, constant(0, input))


@ref()
def isclose(input: Value, other: Value, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Value:
    """Where `abs(input - other) <= atol + rtol * abs(other)`. An infinity is close only to itself."""
    if input.dtype is not other.dtype:
        raise RuntimeError(f"{input.dtype} did not match {other.dtype}")
    if rtol < 0 or atol < 0:
        raise RuntimeError(f"rtol and atol must be greater than or equal to zero, but got {rtol} and {atol}")
    same = eq(input, other)
    if equal_nan:
        same = same | (isnan(input) & isnan(other))
    if rtol == 0 and atol == 0:
        return same
    if not (input.dtype.is_floating_point or input.dtype.is_complex):
        input, other = (to_dtype(a, torch.get_default_dtype()) for a in (input, other))
    error = abs(input - other)
    return same | (isfinite(error) & (error <= atol + abs(rtol * other)))


eq_ = in_place(eq)
ge_ = in_place(ge)
gt_ = in_place(gt)
le_ = in_place(le)
lt_ = in_place(lt)
ne_ = in_place(ne)
