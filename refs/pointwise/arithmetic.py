"""Sums, products, quotients and powers. Beside half precision, a number stays in float32, as it does in eager."""

import math
from typing import Any

import torch

import prims
from prims.elementwise import category
from refs.core.checks import check_fits, checked, parameter_dtype
from refs.core.promotion import Promotion, elementwise, is_host_scalar, opmath, result_dtype, to_dtype
from refs.core.registry import implements, in_place, ref
from refs.core.shapes import with_format
from refs.core.value import Operand, Value
from refs.pointwise.operands import (
    as_tensors,
    binary,
    constant,
    first_tensor,
    is_one,
    operand_category,
    scalar,
)


def _is_default(alpha: Operand) -> bool:
    return type(alpha) is int and alpha == 1


def _check_alpha(alpha: Operand, input: Operand, other: Operand) -> None:
    if _is_default(alpha):
        return
    kind, dtype = operand_category(alpha), result_dtype(input, other)
    if kind == "b" and dtype is not torch.bool:
        raise RuntimeError("Boolean alpha only supported for Boolean results.")
    if kind == "f" and category(dtype) in "bi":
        raise RuntimeError("For integral input tensors, argument alpha must not be a floating point number.")
    if kind == "c" and not dtype.is_complex:
        raise RuntimeError("For non-complex input tensors, argument alpha must not be a complex number.")
    if isinstance(input, Value) or isinstance(other, Value):
        check_fits(parameter_dtype(dtype, first_tensor(input, other).device), alpha)


def multiply_add(a: Any, b: Any, c: Any) -> Value:
    """`a * b + c` on a formula's operands, with one rounding where eager's kernels have one."""
    like = first_tensor(a, b, c)
    if like.dtype.is_floating_point:
        return prims.fma(a, b, c)
    return prims.add(prims.mul(a, b) if isinstance(a, Value) or isinstance(b, Value) else a * b, c)


@elementwise("input", "other")
def _add(input: Operand, other: Operand, alpha: Operand) -> Value:
    if _is_default(alpha):
        return prims.add(input, other)
    return multiply_add(other, scalar(alpha, first_tensor(input, other)), input)


@ref("add", out=True)
def add(input: Operand, other: Operand, alpha: Operand = 1) -> Value:
    """`input + alpha * other`."""
    _check_alpha(alpha, input, other)
    return _add(input, other, alpha)


@elementwise("input", "other")
def _subtract(input: Operand, other: Operand, alpha: Operand) -> Value:
    if _is_default(alpha):
        return prims.sub(input, other)
    return multiply_add(other, scalar(-alpha, first_tensor(input, other)), input)


@ref("sub", out=True)
def sub(input: Operand, other: Operand, alpha: Operand = 1) -> Value:
    """`input - alpha * other`."""
    if "b" in (operand_category(input), operand_category(other)):
        raise NotImplementedError("Subtraction, the `-` operator, with a bool tensor is not supported. Use `^` or `~`.")
    _check_alpha(alpha, input, other)
    return _subtract(input, other, alpha)


@ref("rsub")
def rsub(input: Operand, other: Operand, alpha: Operand = 1) -> Value:
    """`other - alpha * input`."""
    return sub(other, input, alpha)


@ref("mul", out=True)
@elementwise("input", "other")
def mul(input: Operand, other: Operand) -> Value:
    """`input * other`."""
    return prims.mul(input, other)


def _quotient(a: Any, b: Any) -> Value:
    """On a GPU, eager multiplies by the reciprocal of a divisor that comes from the host."""
    if isinstance(a, Value) and a.device.type == "cuda":
        if not isinstance(b, Value):
            return prims.mul(a, 1 / b if b else math.copysign(math.inf, b.real))
        if is_host_scalar(b):
            return prims.mul(a, prims.div(1, b))
    return prims.div(a, b)


@ref(out=True)
@elementwise("input", "other", promotion=Promotion.INT_TO_FLOAT)
def true_divide(input: Operand, other: Operand) -> Value:
    """`input / other`, which is never an integer."""
    return _quotient(input, other)


def _divisor(divisor: Any, like: Value) -> Any:
    """On the CPU, eager refuses to divide an integer by zero. On a GPU it gives some number."""
    if category(like.dtype) != "i" or like.device.type != "cpu":
        return divisor
    if isinstance(divisor, Value):
        return checked(divisor, prims.ne(divisor, 0), "ZeroDivisionError")
    if divisor == 0 and like.numel():
        raise RuntimeError("ZeroDivisionError")
    return divisor


@elementwise("input", "other")
def _truncated_quotient(input: Operand, other: Operand, rounded_to: torch.dtype | None) -> Value:
    other = _divisor(other, first_tensor(input, other))
    quotient = (
        _quotient(input, other) if first_tensor(input, other).dtype.is_floating_point else prims.div(input, other)
    )
    if category(quotient.dtype) == "i":
        return quotient
    return prims.trunc(to_dtype(to_dtype(quotient, rounded_to or quotient.dtype), quotient.dtype))


@ref(out=True)
def trunc_divide(input: Operand, other: Operand) -> Value:
    """`input / other`, rounded towards zero."""
    # Eager rounds the quotient of two half-precision tensors before it truncates, which can reach the next integer.
    dtype = result_dtype(input, other)
    rounds = opmath(dtype) is not dtype and isinstance(other, Value) and not is_host_scalar(other)
    return _truncated_quotient(input, other, dtype if rounds else None)


def _wraps(rest: Value, divisor: Any) -> Value:
    """Where a truncated division's remainder has the wrong sign for a floored one."""
    if isinstance(divisor, int):
        return prims.lt(rest, 0) if divisor > 0 else prims.lt(0, rest)
    return prims.bitwise_and(prims.ne(rest, 0), prims.ne(prims.lt(rest, 0), prims.lt(divisor, 0)))


@ref("floor_divide", out=True)
@elementwise("input", "other")
def floor_divide(input: Operand, other: Operand) -> Value:
    """`input // other`, as Python computes it."""
    a, b = as_tensors(input, _divisor(other, first_tensor(input, other)))
    rest = prims.fmod(a, b)
    if category(a.dtype) == "i":
        fits = isinstance(other, int) and torch.iinfo(a.dtype).min <= other <= torch.iinfo(a.dtype).max
        return prims.sub(prims.div(a, b), to_dtype(_wraps(rest, other if fits else b), a.dtype))
    # `floor(a / b)` is one too high where the quotient rounds up to a whole number. This one is nearly whole.
    nearly = prims.sub(prims.div(prims.sub(a, rest), b), to_dtype(_wraps(rest, b), a.dtype))
    below, plain = prims.floor(nearly), prims.div(a, b)
    whole = prims.where(prims.lt(0.5, prims.sub(nearly, below)), prims.add(below, 1), below)
    return prims.where(prims.eq(b, 0), plain, prims.where(prims.eq(nearly, 0), prims.copysign(0, plain), whole))


@ref("div", out=True)
def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Value:
    """`input / other`, exact or rounded by "trunc" or "floor"."""
    if rounding_mode is None:
        return true_divide(input, other)
    if rounding_mode not in ("trunc", "floor"):
        raise RuntimeError(f"div expected rounding_mode to be None, 'trunc', or 'floor' but found {rounding_mode!r}")
    return trunc_divide(input, other) if rounding_mode == "trunc" else floor_divide(input, other)


@binary()
def _rest(input: Value, other: Value, given: Operand, floored: bool) -> Value:
    """`given` is the divisor as the caller had it. If that is a number, the kernel need not test it."""
    divisor = _divisor(other if isinstance(given, Value) else given, input)
    rest = prims.fmod(input, divisor if isinstance(given, Value) else other)
    return prims.where(_wraps(rest, other), prims.add(rest, other), rest) if floored else rest


@ref("fmod", out=True)
def fmod(input: Operand, other: Operand) -> Value:
    """The remainder of a truncated division, which has the sign of `input`."""
    return _rest(input, other, given=other, floored=False)


@ref("remainder", out=True)
def remainder(input: Operand, other: Operand) -> Value:
    """The remainder of a floored division, which has the sign of `other`."""
    return _rest(input, other, given=other, floored=True)


_SIMPLE_POWERS: dict[Any, Any] = {
    0: lambda a: constant(1, a),
    1: lambda a: a,
    2: lambda a: prims.mul(a, a),
    3: lambda a: prims.mul(prims.mul(a, a), a),
    0.5: prims.sqrt,
    -0.5: prims.rsqrt,
    -1: lambda a: prims.div(1, a),
    -2: lambda a: prims.div(1, prims.mul(a, a)),
}


@elementwise("input", "exponent")
def _simple_power(input: Operand, exponent: Any) -> Value:
    return _SIMPLE_POWERS[exponent](input)


@binary()
def _power(input: Value, exponent: Value) -> Value:
    return prims.pow(input, exponent)


@ref("pow", out=True)
def pow(input: Operand, exponent: Operand) -> Value:
    """`input ** exponent`."""
    if not isinstance(exponent, Value):
        if isinstance(exponent, int) and exponent < 0 and operand_category(input) in "bi":
            raise RuntimeError("Integers to negative integer powers are not allowed.")
        if exponent in _SIMPLE_POWERS:
            return _simple_power(input, exponent)
        check_fits(result_dtype(input, exponent), exponent)
    elif not isinstance(input, Value):
        return with_format(_power(input, exponent))
    return _power(input, exponent)


@ref(out=True)
def float_power(input: Operand, exponent: Operand) -> Value:
    """`input ** exponent` in double precision."""
    dtype = torch.complex128 if result_dtype(input, exponent).is_complex else torch.float64
    return pow(*[to_dtype(a, dtype) if isinstance(a, Value) else a for a in (input, exponent)])


@ref()
def float_power_(input: Value, exponent: Operand) -> Value:
    """As `float_power`, but writes the result into its first argument, which must have double precision."""
    dtype = torch.complex128 if result_dtype(input, exponent).is_complex else torch.float64
    if input.dtype is not dtype:
        raise RuntimeError(f"the base given to float_power_ has dtype {input.dtype} but the result requires {dtype}")
    return pow_(input, exponent)


@ref()
def rpow(input: Operand, other: Operand) -> Value:
    """`other ** input`."""
    return pow(other, input)


@ref()
def rtruediv(input: Operand, other: Operand) -> Value:
    """`other / input`."""
    return true_divide(other, input)


@ref()
def rfloordiv(input: Operand, other: Operand) -> Value:
    """`other // input`."""
    return floor_divide(other, input)


@ref("addcmul", out=True)
@elementwise("input", "tensor1", "tensor2")
def addcmul(input: Value, tensor1: Value, tensor2: Value, *, value: Operand = 1) -> Value:
    """`input + value * tensor1 * tensor2`."""
    check_fits(input.dtype, value)
    if is_one(value):
        return multiply_add(tensor1, tensor2, input)
    return multiply_add(prims.mul(tensor1, tensor2), scalar(value, input), input)


@elementwise("input", "tensor1", "tensor2")
def _add_quotient(input: Value, tensor1: Value, tensor2: Value, value: Operand) -> Value:
    check_fits(input.dtype, value)
    quotient = prims.div(tensor1, tensor2)
    return prims.add(input, quotient) if is_one(value) else multiply_add(quotient, scalar(value, input), input)


@ref("addcdiv", out=True)
def addcdiv(input: Value, tensor1: Value, tensor2: Value, *, value: Operand = 1) -> Value:
    """`input + value * tensor1 / tensor2`."""
    if category(tensor1.dtype) in "bi" and category(tensor2.dtype) in "bi":
        raise RuntimeError("Integer division with addcdiv is not supported. Convert one of the tensors to float.")
    return _add_quotient(input, tensor1, tensor2, value)


@elementwise("input", "end", "weight")
def _interpolate(input: Value, end: Value, weight: Operand) -> Value:
    # Starting from the nearer end makes the weights 0 and 1 exact.
    fraction = constant(weight, input)
    near_start = prims.lt(prims.abs(fraction), 0.5)
    step = prims.where(near_start, fraction, prims.sub(fraction, 1))
    return multiply_add(step, prims.sub(end, input), prims.where(near_start, input, end))


@ref("lerp", out=True)
def lerp(input: Value, end: Value, weight: Operand) -> Value:
    """`input + weight * (end - input)`."""
    for name, a in (("end", end), ("weight", weight)):
        if isinstance(a, Value) and a.dtype is not input.dtype and (a.shape or name == "end"):
            raise RuntimeError(f"expected dtype {input.dtype} for `{name}` but got dtype {a.dtype}")
    if category(input.dtype) in "bi":
        raise NotImplementedError(f"lerp is not implemented for {input.dtype}")
    check_fits(opmath(input.dtype), weight)
    return _interpolate(input, end, weight)


@implements("prims::fma")  # torch.compile spells `addcmul_` with it
@elementwise("a", "b", "c")
def _fma(a: Operand, b: Operand, c: Operand) -> Value:
    return multiply_add(a, b, c)


@implements("_add_relu")
def _add_relu(input: Value, other: Operand, alpha: Operand = 1) -> Value:
    return add(input, other, alpha).clamp_min(0)


add_ = in_place(add)
addcdiv_ = in_place(addcdiv)
addcmul_ = in_place(addcmul)
div_ = in_place(div)
floor_divide_ = in_place(floor_divide)
fmod_ = in_place(fmod)
lerp_ = in_place(lerp)
mul_ = in_place(mul)
pow_ = in_place(pow)
remainder_ = in_place(remainder)
sub_ = in_place(sub)
true_divide_ = in_place(true_divide)
