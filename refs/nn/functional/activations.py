"""Smooth activations, each beside the backward operator that autograd calls for it. NaN takes eager's branch."""

import math

import prims
from refs.core.checks import check_fits
from refs.core.promotion import demote, elementwise, widen
from refs.core.registry import honours_inplace, implements, in_place, ref
from refs.core.shapes import canonical_dim, with_format
from refs.core.value import Value
from refs.pointwise.complex_numbers import conj_physical
from refs.pointwise.operands import require

_activation = elementwise("input")
_backward = elementwise("grad", "input")

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805
# GELU's tanh form is `x * sigmoid(x * (LINEAR + CUBIC * x * x))`, since `1 + tanh(u) == 2 * sigmoid(2 * u)`.
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


@implements("elu")
@_activation
def _elu(input: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    require("elu", "f", input)
    check_fits(input.dtype, alpha, scale, input_scale)
    negative = prims.mul(prims.expm1(prims.mul(input, input_scale)), alpha * scale)
    return prims.where(prims.lt(0, input), prims.mul(input, scale), negative)


@implements("elu_backward")
@_backward
def _elu_backward(grad: Value, alpha: float, scale: float, input_scale: float, is_result: bool, input: Value) -> Value:
    if is_result and alpha < 0:
        raise RuntimeError("the backward of an in-place elu needs an alpha that is not negative")
    slope = input + alpha * scale if is_result else alpha * scale * prims.exp(input * input_scale)
    return grad * prims.where(prims.le(input, 0), slope * input_scale, scale)


@ref(method=False)
@honours_inplace
def elu(input: Value, alpha: float = 1.0, inplace: bool = False) -> Value:
    """The input where it is positive, else `alpha * expm1(input)`."""
    return _elu(input, alpha)


@ref("celu", method=False)
@honours_inplace
def celu(input: Value, alpha: float = 1.0, inplace: bool = False) -> Value:
    """The input where it is positive, else `alpha * expm1(input / alpha)`."""
    if alpha == 0:
        raise RuntimeError("ZeroDivisionError: alpha cannot be 0 for CELU")
    return _elu(input, alpha, 1, 1 / alpha)


@ref(method=False)
@honours_inplace
def selu(input: Value, inplace: bool = False) -> Value:
    """`elu`, with the constants that keep a unit normal's mean and variance."""
    return _elu(input, SELU_ALPHA, SELU_SCALE)


def _uses_tanh(approximate: str) -> bool:
    if approximate not in ("none", "tanh"):
        raise RuntimeError("approximate argument must be either none or tanh.")
    return approximate == "tanh"


def _gelu_gate(input: Value, approximate: str) -> Value:
    if _uses_tanh(approximate):
        return prims.sigmoid(prims.mul(input, prims.fma(prims.mul(input, input), _GELU_CUBIC, _GELU_LINEAR)))
    return prims.fma(prims.erf(prims.mul(input, math.sqrt(0.5))), 0.5, 0.5)


@ref("gelu", out=True, method=False)
@_activation
def gelu(input: Value, approximate: str = "none") -> Value:
    """The input times the normal distribution function, or its "tanh" approximation."""
    return prims.mul(input, _gelu_gate(input, approximate))


@implements("gelu_backward")
@_backward
def _gelu_backward(grad: Value, input: Value, approximate: str = "none") -> Value:
    gate, square = _gelu_gate(input, approximate), prims.mul(input, input)
    if _uses_tanh(approximate):
        density = prims.mul(prims.mul(gate, prims.sub(1, gate)), prims.fma(square, 3 * _GELU_CUBIC, _GELU_LINEAR))
    else:
        density = prims.mul(prims.exp(prims.mul(square, -0.5)), 1 / math.sqrt(2 * math.pi))
    return prims.mul(grad, prims.fma(input, density, gate))


@ref("silu", method=False)
@honours_inplace
@_activation
def silu(input: Value, inplace: bool = False) -> Value:
    """`input * sigmoid(input)`."""
    return prims.mul(input, prims.sigmoid(input))


@implements("silu_backward")
@_backward
def _silu_backward(grad: Value, input: Value) -> Value:
    gate = prims.sigmoid(input)
    if input.dtype.is_complex:
        return grad * conj_physical(gate * (1 + input * (1 - gate)))
    return prims.mul(prims.mul(grad, gate), prims.fma(input, prims.sub(1, gate), 1))


@implements("sigmoid_backward")
@elementwise("grad", "output")
def _sigmoid_backward(grad: Value, output: Value) -> Value:
    output = conj_physical(output)
    return prims.mul(prims.mul(grad, prims.sub(1, output)), output)


@implements("tanh_backward")
@elementwise("grad", "output")
def _tanh_backward(grad: Value, output: Value) -> Value:
    if output.dtype.is_complex:
        return grad * conj_physical(1 - output * output)
    return prims.mul(grad, prims.fma(prims.neg(output), output, 1))


@ref("softplus", out=True, method=False)
@_activation
def softplus(input: Value, beta: float = 1, threshold: float = 20) -> Value:
    """`log1p(exp(beta * input)) / beta`, or the input itself where `beta * input` is above the threshold."""
    require("softplus", "f", input)
    check_fits(input.dtype, beta, threshold)
    scaled = prims.mul(input, beta)
    return prims.where(prims.lt(threshold, scaled), input, prims.div(prims.log1p(prims.exp(scaled)), beta))


@implements("softplus_backward")
@_backward
def _softplus_backward(grad: Value, input: Value, beta: float, threshold: float) -> Value:
    scaled = prims.mul(input, beta)
    return prims.where(prims.lt(threshold, scaled), grad, prims.mul(grad, prims.sigmoid(scaled)))


def _mish_gate(input: Value) -> Value:
    """`tanh(log1p(e))` is `n / (n + 2)` for `n = e * (e + 2)`. From 20 on it rounds to 1, even in float64."""
    require("mish", "f", input)
    e = prims.exp(prims.minimum(input, 20))
    n = prims.mul(e, prims.add(e, 2))
    return prims.div(n, prims.add(n, 2))


@ref("mish", method=False)
@honours_inplace
@_activation
def mish(input: Value, inplace: bool = False) -> Value:
    """`input * tanh(softplus(input))`."""
    return prims.mul(input, _mish_gate(input))


@implements("mish_backward")
@_backward
def _mish_backward(grad: Value, input: Value) -> Value:
    gate = _mish_gate(input)
    return grad * (gate + input * prims.sigmoid(input) * (1 - gate * gate))


@ref(out=True, method=False)
@_activation
def logsigmoid(input: Value) -> Value:
    """`log(sigmoid(input))`, without underflow."""
    require("logsigmoid", "f", input)
    return prims.sub(prims.minimum(input, 0), prims.log1p(prims.exp(prims.neg(prims.abs(input)))))


@implements("log_sigmoid_forward")
def _logsigmoid_and_buffer(input: Value) -> tuple[Value, Value]:
    """Only the CPU's own backward kernel reads the buffer."""
    result = logsigmoid(input)
    if input.device.type == "cuda":
        return result, prims.full((0,), 0, input.dtype, input.device)
    return with_format(result), with_format(prims.exp(-abs(input)))


@implements("log_sigmoid_backward")
@elementwise("input", "grad")
def _logsigmoid_backward(grad: Value, input: Value, buffer: Value) -> Value:
    return prims.mul(grad, prims.sigmoid(prims.neg(input)))


@ref(method=False)
def tanhshrink(input: Value) -> Value:
    """`input - tanh(input)`."""
    return input - input.tanh()


def _halves(input: Value, dim: int) -> tuple[Value, Value]:
    require("glu", "f", input)
    if not input.ndim:
        raise RuntimeError("glu does not support 0-dimensional tensors")
    dim = canonical_dim(dim, input.ndim)
    half, odd = divmod(input.shape[dim], 2)
    if odd:
        raise RuntimeError(f"Halving dimension must be even, but dimension {dim} is size {input.shape[dim]}")
    return prims.slice_in_dim(input, dim, 0, half, 1), prims.slice_in_dim(input, dim, half, 2 * half, 1)


@ref("glu", method=False)
def glu(input: Value, dim: int = -1) -> Value:
    """The first half along `dim`, times the sigmoid of the second."""
    value, gate = _halves(input, dim)
    return demote(prims.mul(widen(value), prims.sigmoid(widen(gate))), input.dtype)


@implements("glu_backward")
def _glu_backward(grad: Value, input: Value, dim: int) -> Value:
    value, gate = map(widen, _halves(input, dim))
    gate = prims.sigmoid(gate)
    first = widen(grad) * gate
    return demote(prims.cat((first, first * (1 - gate) * value), canonical_dim(dim, input.ndim)), input.dtype)


celu_ = in_place(celu, method=False)
elu_ = in_place(elu, method=False)
mish_ = in_place(mish, method=False)
selu_ = in_place(selu, method=False)
