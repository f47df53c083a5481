"""Functions of two tensors beyond arithmetic, and the taking apart of a float. Each keeps eager's special values."""

import math
from collections.abc import Callable
from typing import Any

import torch

import prims
from prims.elementwise import category
from refs.core.promotion import Promotion, demote, to_dtype, widen
from refs.core.registry import in_place, ref
from refs.core.value import Value
from refs.pointwise.complex_numbers import parts
from refs.pointwise.operands import binary, require

_SAME_WIDTH = {2: torch.int16, 4: torch.int32, 8: torch.int64}


@ref("atan2", out=True)
@binary(Promotion.INT_TO_FLOAT)
def atan2(input: Value, other: Value) -> Value:
    """The angle of the point `(other, input)`."""
    return prims.atan2(input, other)


@ref("hypot", out=True)
@binary()
def hypot(input: Value, other: Value) -> Value:
    """`sqrt(input ** 2 + other ** 2)`, without overflow on the way."""
    return prims.hypot(input, other)


@ref("copysign", out=True)
@binary(Promotion.INT_TO_FLOAT)
def copysign(input: Value, other: Value) -> Value:
    """The magnitude of `input` with the sign bit of `other`."""
    return prims.copysign(input, other)


@ref("nextafter", out=True)
@binary(Promotion.EXACT)
def nextafter(input: Value, other: Value) -> Value:
    """The dtype's next value after `input` in the direction of `other`."""
    return prims.nextafter(input, other)


def _log_of_sum(a: Value, b: Value, exp: Callable[[Value], Value], per_nat: float) -> Value:
    if a.dtype.is_complex:
        first = parts(a)[0] >= parts(b)[0]
        high, low = prims.where(first, a, b), prims.where(first, b, a)
        return prims.where(parts(high)[0].isinf(), prims.log(exp(a) + exp(b)), high + prims.log1p(exp(low - high)))
    require("logaddexp", "f", a)
    high = prims.maximum(a, b)
    excess = prims.log1p(exp(prims.sub(prims.minimum(a, b), high)))
    return prims.where(prims.eq(prims.abs(high), math.inf), high, prims.fma(excess, per_nat, high))


@ref("logaddexp", out=True)
@binary()
def logaddexp(input: Value, other: Value) -> Value:
    """`log(exp(input) + exp(other))`, without overflow."""
    return _log_of_sum(input, other, prims.exp, 1)


@ref("logaddexp2", out=True)
@binary()
def logaddexp2(input: Value, other: Value) -> Value:
    """`log2(2 ** input + 2 ** other)`, without overflow."""
    require("logaddexp2", "f", input)
    return _log_of_sum(input, other, prims.exp2, 1 / math.log(2))


def times_logarithm(x: Value, y: Value, log: Callable[[Value], Value]) -> Value:
    """`x * log(y)`, but zero where `x` is, unless `y` is NaN."""
    require("xlogy", "f", x)
    return prims.where(prims.bitwise_and(prims.eq(x, 0), prims.eq(y, y)), 0, prims.mul(x, log(y)))


@ref("xlogy", out=True)
@binary(Promotion.INT_TO_FLOAT)
def xlogy(input: Value, other: Value) -> Value:
    """`input * log(other)`, and zero where `input` is."""
    return times_logarithm(input, other, prims.log)


@ref("gcd", out=True)
@binary()
def gcd(input: Value, other: Value) -> Value:
    """The greatest common divisor."""
    require("gcd", "i", input)
    a, b = prims.abs(input), prims.abs(other)
    # Euclid's algorithm is slowest on Fibonacci numbers, which grow by the golden ratio.
    for _ in range(math.ceil(math.log(torch.iinfo(a.dtype).max, (1 + math.sqrt(5)) / 2)) + 2):
        done = prims.eq(b, 0)
        a, b = prims.where(done, a, b), prims.fmod(a, prims.where(done, 1, b))
    return a


@ref("lcm", out=True)
@binary()
def lcm(input: Value, other: Value) -> Value:
    """The least common multiple."""
    divisor = gcd(input, other)
    reduced = prims.div(input, prims.where(prims.eq(divisor, 0), 1, divisor))
    if input.dtype.itemsize < 4:  # C takes the magnitude before it narrows the product
        return to_dtype(prims.abs(to_dtype(reduced, torch.int32) * to_dtype(other, torch.int32)), input.dtype)
    return prims.abs(prims.mul(reduced, other))


def _encoding(dtype: torch.dtype) -> tuple[int, int]:
    """The number of stored fraction bits, and the exponent's bias."""
    limits = torch.finfo(dtype)
    return round(-math.log2(limits.eps)), 1 - round(math.log2(limits.tiny))


@ref("ldexp", out=True)
def ldexp(input: Value, other: Value) -> Value:
    """`input * 2 ** other`."""
    if not input.dtype.is_floating_point or category(other.dtype) not in "bi":
        base = 2.0 if input.dtype is torch.float32 or category(input.dtype) in "bi" else input.new_full((), 2)
        return input * base**other
    # The power alone may overflow where the product does not, so it is applied in three parts.
    count = to_dtype(other, torch.int64).clamp(-2200, 2200)
    third, result = prims.div(count, 3), to_dtype(input, torch.float64)
    for part in (third, third, count - 2 * third):
        result = result * prims.bitcast(prims.shift_left(part + 1023, 52), torch.float64)
    return to_dtype(result, input.dtype)


@ref("frexp", out=True)
def frexp(input: Value) -> torch.return_types.frexp:
    """A mantissa whose magnitude is in [0.5, 1) and an int32 exponent, with `input == mantissa * 2 ** exponent`."""
    require("frexp", "f", input)
    x = widen(input)
    width, bias = _encoding(x.dtype)
    subnormal = abs(x) < torch.finfo(x.dtype).tiny
    bits = prims.bitcast(prims.where(subnormal, x * 2.0**width, x), _SAME_WIDTH[x.dtype.itemsize])
    field = (2 * bias + 1) << width
    mantissa = prims.bitcast((bits & ~field) | ((bias - 1) << width), x.dtype)
    exponent = to_dtype((bits & field) >> width, torch.int32) - (bias - 1)
    exponent = prims.where(subnormal, exponent - width, exponent)
    regular = x.isfinite() & (x != 0)
    results: Any = demote(prims.where(regular, mantissa, x), input.dtype), prims.where(regular, exponent, 0)
    return torch.return_types.frexp(results)


atan2_ = in_place(atan2)
copysign_ = in_place(copysign)
gcd_ = in_place(gcd)
hypot_ = in_place(hypot)
lcm_ = in_place(lcm)
ldexp_ = in_place(ldexp)
nextafter_ = in_place(nextafter)
xlogy_ = in_place(xlogy)
