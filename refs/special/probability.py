"""The normal distribution, log-odds and entropy. Each stays accurate in its tails."""

import math

import torch

import prims
from refs.core.promotion import Promotion, elementwise
from refs.core.registry import implements, in_place, ref
from refs.core.value import Value
from refs.pointwise.binary import times_logarithm
from refs.pointwise.operands import binary, require
from refs.pointwise.unary import to_float


@ref("special_erfcx", out=True, method=False)
@to_float
def erfcx(input: Value) -> Value:
    """`exp(input ** 2) * erfc(input)`."""
    return prims.erfcx(input)


@ref(out=True, method=False)
@to_float
def ndtr(input: Value) -> Value:
    """The standard normal distribution function."""
    return prims.erfc(input * -math.sqrt(0.5)) * 0.5


@ref("special_log_ndtr", out=True, method=False)
@to_float
def log_ndtr(input: Value) -> Value:
    """`log(ndtr(input))`."""
    t = input * math.sqrt(0.5)
    return prims.where(input < -1, (prims.erfcx(-t) * 0.5).log() - t * t, (prims.erfc(t) * -0.5).log1p())


@ref("special_ndtri", out=True, method=False)
@to_float
def ndtri(input: Value) -> Value:
    """The inverse of `ndtr`."""
    centre = prims.erfinv(2 * input - 1)
    # In a tail, `2 * p - 1` has lost the digits of p. There Newton's method solves `log(erfc(t) / 2) = log(p)`.
    tail = prims.minimum(input, 1 - input)
    depth = -tail.log()
    t = (depth - 0.5 * (4 * math.pi * depth).log()).sqrt()
    for _ in range(4 if input.dtype is torch.float64 else 3):
        scaled = prims.erfcx(t)
        t = t + ((scaled * 0.5).log() + (depth - t * t)) * scaled * (math.sqrt(math.pi) / 2)
    return math.sqrt(2) * prims.where((tail != 0) & (tail < 0.05), prims.copysign(t, centre), centre)


@ref("logit", out=True)
@to_float
def logit(input: Value, eps: float | None = None) -> Value:
    """`log(input / (1 - input))`, with the input first clamped to [eps, 1 - eps] if `eps` is given."""
    require("logit", "f", input)
    if eps is not None and eps >= 0:
        input = prims.where(input < eps, eps, prims.minimum(input, 1 - eps))
    return (input / (1 - input)).log()


@implements("logit_backward")
@elementwise("grad", "input")
def _logit_backward(grad: Value, input: Value, eps: float | None = None) -> Value:
    low, outside = (0, math.nan) if eps is None or eps < 0 else (eps, 0)
    return prims.where((input < low) | (input > 1 - low), outside, grad / (input * (1 - input)))


@ref("special_entr", out=True, method=False)
@to_float
def entr(input: Value) -> Value:
    """`-input * log(input)`: zero at zero, and minus infinity below."""
    return prims.where(input < 0, -math.inf, prims.where(input == 0, 0, -input * input.log()))


@ref("special_xlog1py", out=True, method=False)
@binary(Promotion.INT_TO_FLOAT)
def xlog1py(input: Value, other: Value) -> Value:
    """`input * log1p(other)`, and zero where `input` is."""
    return times_logarithm(input, other, prims.log1p)


logit_ = in_place(logit)
