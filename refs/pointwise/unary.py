"""Functions of one tensor. Those with real results turn bools and integers into the default float dtype."""

import math
from collections.abc import Callable

import torch

import prims
from prims.elementwise import category
from prims.prim import Prim
from refs.core.promotion import Promotion, elementwise, to_dtype
from refs.core.registry import Ref, in_place, ref
from refs.core.signatures import Public
from refs.core.value import Value
from refs.pointwise.operands import require

to_float = elementwise("input", promotion=Promotion.INT_TO_FLOAT)


def _declare(prim: Prim, doc: str, promote: Callable[[Ref], Ref], formula: Ref) -> Public[Value]:
    formula.__name__ = formula.__qualname__ = prim.name
    formula.__doc__ = doc
    return ref(prim.name, out=True)(promote(formula))


def _real_valued(prim: Prim, doc: str) -> Public[Value]:
    return _declare(prim, doc, to_float, lambda input: prim(input))


def _rounding(prim: Prim, doc: str) -> Public[Value]:
    return _declare(
        prim, doc, elementwise("input"), lambda input: input if category(input.dtype) == "i" else prim(input)
    )


acos = _real_valued(prims.acos, "The inverse cosine.")
acosh = _real_valued(prims.acosh, "The inverse hyperbolic cosine.")
asin = _real_valued(prims.asin, "The inverse sine.")
asinh = _real_valued(prims.asinh, "The inverse hyperbolic sine.")
atan = _real_valued(prims.atan, "The inverse tangent.")
atanh = _real_valued(prims.atanh, "The inverse hyperbolic tangent.")
cos = _real_valued(prims.cos, "The cosine.")
cosh = _real_valued(prims.cosh, "The hyperbolic cosine.")
erf = _real_valued(prims.erf, "The error function.")
erfc = _real_valued(prims.erfc, "`1 - erf(input)`, accurate in the tail.")
erfinv = _real_valued(prims.erfinv, "The inverse of `erf`.")
exp = _real_valued(prims.exp, "e to the power of each element.")
exp2 = _real_valued(prims.exp2, "2 to the power of each element.")
expm1 = _real_valued(prims.expm1, "`exp(input) - 1`, accurate near zero.")
lgamma = _real_valued(prims.lgamma, "The logarithm of the gamma function's magnitude.")
log = _real_valued(prims.log, "The natural logarithm.")
log10 = _real_valued(prims.log10, "The logarithm to base 10.")
log1p = _real_valued(prims.log1p, "`log(1 + input)`, accurate near zero.")
log2 = _real_valued(prims.log2, "The logarithm to base 2.")
rsqrt = _real_valued(prims.rsqrt, "`1 / sqrt(input)`.")
sigmoid = _real_valued(prims.sigmoid, "`1 / (1 + exp(-input))`.")
sin = _real_valued(prims.sin, "The sine.")
sinh = _real_valued(prims.sinh, "The hyperbolic sine.")
sqrt = _real_valued(prims.sqrt, "The square root.")
tan = _real_valued(prims.tan, "The tangent.")
tanh = _real_valued(prims.tanh, "The hyperbolic tangent.")
ceil = _rounding(prims.ceil, "The nearest whole number above.")
floor = _rounding(prims.floor, "The nearest whole number below.")
trunc = _rounding(prims.trunc, "The nearest whole number towards zero.")


@ref("round", out=True)
@elementwise("input")
def round(input: Value, *, decimals: int = 0) -> Value:
    """The nearest multiple of `10 ** -decimals`, ties to even."""
    if not decimals:
        return input if category(input.dtype) == "i" else prims.round(input)
    require("round", "f", input)
    if decimals > 0:
        return prims.div(prims.round(prims.mul(input, 10.0**decimals)), 10.0**decimals)
    return prims.mul(prims.round(prims.div(input, 10.0**-decimals)), 10.0**-decimals)


@ref("frac", out=True)
@elementwise("input")
def frac(input: Value) -> Value:
    """The fractional part, with the sign of the input."""
    return prims.sub(input, prims.trunc(input))


@ref("abs", out=True)
@elementwise("input")
def abs(input: Value) -> Value:
    """The magnitude, which is real for a complex input."""
    return input if input.dtype is torch.bool and input.device.type == "cuda" else prims.abs(input)


@ref("neg", out=True)
@elementwise("input")
def neg(input: Value) -> Value:
    """`-input`."""
    return prims.neg(input)


@ref()
def positive(input: Value) -> Value:
    """The input itself."""
    require("positive", "ifc", input)
    return input


@ref("reciprocal", out=True)
@to_float
def reciprocal(input: Value) -> Value:
    """`1 / input`."""
    return prims.div(1, input)


@ref(out=True)
@elementwise("input", promotion=Promotion.BOOL_TO_LONG)
def square(input: Value) -> Value:
    """`input * input`."""
    return prims.mul(input, input)


@ref("sign", out=True)
@elementwise("input")
def sign(input: Value) -> Value:
    """-1, 0 or 1. The sign of NaN is 0."""
    if input.dtype is torch.bool:
        return input
    return prims.sub(to_dtype(prims.lt(0, input), input.dtype), to_dtype(prims.lt(input, 0), input.dtype))


@ref("sgn", out=True)
@elementwise("input")
def sgn(input: Value) -> Value:
    """As `sign`, and for a complex input the point of the unit circle in its direction."""
    if not input.dtype.is_complex:
        return sign(input)
    return prims.where(prims.eq(input, 0), 0, input / prims.abs(input))


@ref("sinc", out=True)
@to_float
def sinc(input: Value) -> Value:
    """`sin(pi * input) / (pi * input)`, and 1 at zero."""
    angle = prims.mul(input, math.pi)
    return prims.where(prims.eq(input, 0), 1, prims.div(prims.sin(angle), angle))


@ref("deg2rad", out=True)
@to_float
def deg2rad(input: Value) -> Value:
    """Degrees as radians."""
    require("deg2rad", "f", input)
    return prims.mul(input, math.pi / 180)


@ref("rad2deg", out=True)
@to_float
def rad2deg(input: Value) -> Value:
    """Radians as degrees."""
    require("rad2deg", "f", input)
    return prims.mul(input, 180 / math.pi)


abs_ = in_place(abs)
acos_ = in_place(acos)
acosh_ = in_place(acosh)
asin_ = in_place(asin)
asinh_ = in_place(asinh)
atan_ = in_place(atan)
atanh_ = in_place(atanh)
ceil_ = in_place(ceil)
cos_ = in_place(cos)
cosh_ = in_place(cosh)
deg2rad_ = in_place(deg2rad)
erf_ = in_place(erf)
erfc_ = in_place(erfc)
erfinv_ = in_place(erfinv)
exp_ = in_place(exp)
exp2_ = in_place(exp2)
expm1_ = in_place(expm1)
floor_ = in_place(floor)
frac_ = in_place(frac)
lgamma_ = in_place(lgamma)
log_ = in_place(log)
log10_ = in_place(log10)
log1p_ = in_place(log1p)
log2_ = in_place(log2)
neg_ = in_place(neg)
rad2deg_ = in_place(rad2deg)
reciprocal_ = in_place(reciprocal)
round_ = in_place(round)
rsqrt_ = in_place(rsqrt)
sgn_ = in_place(sgn)
sigmoid_ = in_place(sigmoid)
sign_ = in_place(sign)
sin_ = in_place(sin)
sinc_ = in_place(sinc)
sinh_ = in_place(sinh)
sqrt_ = in_place(sqrt)
square_ = in_place(square)
tan_ = in_place(tan)
tanh_ = in_place(tanh)
trunc_ = in_place(trunc)
