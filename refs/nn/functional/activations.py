"""Activations, each beside the backward operator that autograd calls for it. NaN takes eager's branch."""

import functools
import inspect
import math
from typing import Any

import torch

import prims
from prims.elementwise import category
from refs.core.mutation import store_in_place
from refs.core.promotion import Promotion, demote, elementwise, to_dtype, widen
from refs.core.registry import Ref, implements, in_place, ref
from refs.core.shapes import canonical_dim, format_strides, with_format, with_strides
from refs.core.value import Value
from refs.pointwise.complex_numbers import conj_physical
from refs.pointwise.operands import require
from refs.pointwise.selection import clamp
from refs.sampling.draws import check_generator, uniform_like

_activation = elementwise("input")
_backward = elementwise("grad", "input")

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805
# GELU's tanh form is `x * sigmoid(x * (LINEAR + CUBIC * x * x))`, since `1 + tanh(u) == 2 * sigmoid(2 * u)`.
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def honours_inplace(function: Ref) -> Ref:
    """Writes the result into the input when the function's `inplace` argument is true."""
    place = list(inspect.signature(function).parameters).index("inplace")

    @functools.wraps(function)
    def wrapper(input: Value, *args: Any, **kwargs: Any) -> Value:
        result = function(input, *args, **kwargs)
        inplace = args[place - 1] if len(args) >= place else kwargs.get("inplace")
        return store_in_place(input, result) if inplace and result is not input else result

    return wrapper


@ref("relu")
@honours_inplace
@_activation
def relu(input: Value, inplace: bool = False) -> Value:
    """`max(input, 0)`."""
    require("relu", "if", input)
    return prims.maximum(input, 0)


def _at_most(input: Value, limit: float) -> Value:
    """Eager rounds the limit to a half-precision dtype on the GPU only."""
    if category(input.dtype) == "i":
        return prims.le(input, int(limit))
    return prims.le(input if input.device.type == "cuda" and limit != 0 else widen(input), limit)


@ref("threshold", method=False)
@honours_inplace
@elementwise("input", promotion=Promotion.EXACT)
def threshold(input: Value, threshold: float, value: float, inplace: bool = False) -> Value:
    """`value` where the input is at most `threshold`, else the input."""
    return prims.where(_at_most(input, threshold), int(value) if category(input.dtype) == "i" else value, input)


@implements("threshold_backward")
@elementwise("input", "grad", promotion=Promotion.EXACT)
def _threshold_backward(grad: Value, input: Value, threshold: float) -> Value:
    return prims.where(_at_most(input, threshold), 0, grad)


@implements("hardtanh")
def _hardtanh(input: Value, min_val: float = -1, max_val: float = 1) -> Value:
    require("hardtanh", "if", input)
    if category(input.dtype) == "i":
        min_val, max_val = int(min_val), int(max_val)
        if not input.dtype.is_signed and min(min_val, max_val) < 0:
            raise RuntimeError("cannot do hardtanh on an unsigned type with negative limits")
    return clamp(input, min_val, max_val)


@ref(method=False)
@honours_inplace
def hardtanh(input: Value, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Value:
    """The input, clamped."""
    if min_val > max_val:
        raise ValueError("min_val cannot be greater than max_val")
    return _hardtanh(input, min_val, max_val)


@implements("hardtanh_backward")
@_backward
def _hardtanh_backward(grad: Value, input: Value, min_val: float, max_val: float) -> Value:
    return prims.where(prims.bitwise_or(prims.le(input, min_val), prims.le(max_val, input)), 0, grad)


@ref(method=False)
@honours_inplace
def relu6(input: Value, inplace: bool = False) -> Value:
    """The input, clamped to [0, 6]."""
    return _hardtanh(input, 0, 6)


@ref("leaky_relu", method=False)
@honours_inplace
@_activation
def leaky_relu(input: Value, negative_slope: float = 0.01, inplace: bool = False) -> Value:
    """The input where it is positive, else `negative_slope * input`."""
    require("leaky_relu", "f", input)
    return prims.where(prims.lt(0, input), input, prims.mul(input, negative_slope))


@implements("leaky_relu_backward")
@elementwise("input", "grad")
def _leaky_relu_backward(grad: Value, input: Value, negative_slope: float, is_result: bool) -> Value:
    if is_result and negative_slope < 0:
        raise RuntimeError("the backward of an in-place leaky_relu needs a slope that is not negative")
    return prims.where(prims.lt(0, input), grad, prims.mul(grad, negative_slope))


@implements("_prelu_kernel")
@elementwise("input", "weight")
def _prelu(input: Value, weight: Value) -> Value:
    require("prelu", "f", input)
    return prims.where(prims.lt(0, input), input, prims.mul(input, weight))


@implements("_prelu_kernel_backward")
def _prelu_backward(grad: Value, input: Value, weight: Value) -> tuple[Value, Value]:
    positive = input > 0
    return positive.where(grad, weight * grad), positive.where(0, input * grad)


@ref(method=False)
def prelu(input: Value, weight: Value) -> Value:
    """As `leaky_relu`, with one learnt slope or one for each channel."""
    if input.dtype is not weight.dtype:
        raise RuntimeError(f"prelu: Type promoting not supported. Got {input.dtype} and {weight.dtype}")
    channels = input.shape[1] if input.ndim > 1 else 1
    if weight.ndim > 1 or weight.numel() not in (1, channels):
        raise RuntimeError(f"prelu needs a scalar or 1D weight of 1 or {channels} numbers, but got {weight.shape}")
    return _prelu(input, prims.view(weight, tuple(weight.numel() if dim == 1 else 1 for dim in range(input.ndim))))


@implements("rrelu_with_noise_functional")
def _rrelu_and_noise(
    input: Value,
    noise: Value,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: Any = None,
) -> tuple[Value, Value]:
    if lower > upper:
        raise RuntimeError(f"Lower bound should be less than or equal to the upper bound, but got {lower} and {upper}")
    if not training:
        return with_format(leaky_relu(input, (lower + upper) / 2)), noise.clone()
    require("rrelu", "f", input)
    check_generator(generator)
    slopes = to_dtype((input <= 0).where(uniform_like(input) * (upper - lower) + lower, 1), input.dtype)
    return with_format(input * slopes), with_strides(slopes, format_strides(noise, None))


@implements("rrelu_with_noise")
def _rrelu(input: Value, noise: Value, *args: Any, **kwargs: Any) -> Value:
    result, slopes = _rrelu_and_noise(input, noise, *args, **kwargs)
    store_in_place(noise, slopes)
    return result


@implements("rrelu_with_noise_backward")
def _rrelu_backward(
    grad: Value, input: Value, noise: Value, lower: float, upper: float, training: bool, is_result: bool
) -> Value:
    return noise * grad if training else _leaky_relu_backward(grad, input, (lower + upper) / 2, is_result)


@implements("elu")
@_activation
def _elu(input: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    require("elu", "f", input)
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


@ref("gelu", method=False)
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


@ref("softplus", method=False)
@_activation
def softplus(input: Value, beta: float = 1, threshold: float = 20) -> Value:
    """`log1p(exp(beta * input)) / beta`, or the input itself where `beta * input` is above the threshold."""
    require("softplus", "f", input)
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


@ref(method=False)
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


def _ramp(input: Value) -> Value:
    require("hardsigmoid and hardswish", "f", input)
    return prims.minimum(prims.maximum(prims.add(input, 3), 0), 6)


@ref("hardsigmoid", method=False)
@honours_inplace
@_activation
def hardsigmoid(input: Value, inplace: bool = False) -> Value:
    """`relu6(input + 3) / 6`."""
    return _ramp(input) / 6


@implements("hardsigmoid_backward")
@_backward
def _hardsigmoid_backward(grad: Value, input: Value) -> Value:
    return prims.where(prims.lt(prims.abs(input), 3), grad / 6, 0)


@ref("hardswish", method=False)
@honours_inplace
@_activation
def hardswish(input: Value, inplace: bool = False) -> Value:
    """`input * relu6(input + 3) / 6`."""
    return prims.mul(input, _ramp(input)) / 6


@implements("hardswish_backward")
@_backward
def _hardswish_backward(grad: Value, input: Value) -> Value:
    return prims.where(input <= -3, 0, prims.where(input < 3, grad * (input / 3 + 0.5), grad))


@ref("hardshrink", method=False)
@elementwise("input", promotion=Promotion.EXACT)
def hardshrink(input: Value, lambd: float = 0.5) -> Value:
    """Zero where the magnitude is at most `lambd`, else the input."""
    require("hardshrink", "f", input)
    return prims.where(prims.le(prims.abs(input), lambd), 0, input)


@ref("softshrink", method=False)
@_activation
def softshrink(input: Value, lambd: float = 0.5) -> Value:
    """The input, moved towards zero by at most `lambd`."""
    require("softshrink", "f", input)
    if not 0 <= lambd <= torch.finfo(input.dtype).max:
        raise RuntimeError(f"lambda must be in range [0, {torch.finfo(input.dtype).max}], but found {lambd}")
    return prims.where(prims.le(prims.abs(input), lambd), input * 0, input - prims.copysign(lambd, input))


@implements("hardshrink_backward", "softshrink_backward")
@elementwise("grad", "input", promotion=Promotion.EXACT)
def _shrink_backward(grad: Value, input: Value, lambd: float) -> Value:
    return prims.where(prims.le(prims.abs(input), lambd), 0, grad)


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
hardtanh_ = in_place(hardtanh, method=False)
leaky_relu_ = in_place(leaky_relu, method=False)
mish_ = in_place(mish, method=False)
relu_ = in_place(relu)
selu_ = in_place(selu, method=False)
threshold_ = in_place(threshold, method=False)
