"""Activations made of pieces that meet at thresholds, each beside its backward operator. NaN takes eager's branch."""

from typing import Any

import torch

import prims
from prims.elementwise import category
from refs.core.checks import check_fits
from refs.core.mutation import store_in_place
from refs.core.promotion import Promotion, elementwise, to_dtype, widen
from refs.core.registry import honours_inplace, implements, in_place, ref
from refs.core.shapes import format_strides, with_format, with_strides
from refs.core.value import Value
from refs.pointwise.operands import require
from refs.pointwise.selection import clamp
from refs.sampling.draws import check_generator, uniform_like

_activation = elementwise("input")
_backward = elementwise("grad", "input")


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
    check_fits(input.dtype, negative_slope)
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


@ref("hardshrink", out=True, method=False)
@elementwise("input", promotion=Promotion.EXACT)
def hardshrink(input: Value, lambd: float = 0.5) -> Value:
    """Zero where the magnitude is at most `lambd`, else the input."""
    require("hardshrink", "f", input)
    check_fits(input.dtype, lambd)
    return prims.where(prims.le(prims.abs(input), lambd), 0, input)


@_activation
def _shrunk(input: Value, lambd: float) -> Value:
    return prims.where(prims.le(prims.abs(input), lambd), input * 0, input - prims.copysign(lambd, input))


@ref("softshrink", out=True, method=False)
def softshrink(input: Value, lambd: float = 0.5) -> Value:
    """The input, moved towards zero by at most `lambd`."""
    require("softshrink", "f", input)
    if not 0 <= lambd <= torch.finfo(input.dtype).max:
        raise RuntimeError(f"lambda must be in range [0, {torch.finfo(input.dtype).max}], but found {lambd}")
    return _shrunk(input, lambd)


@implements("hardshrink_backward", "softshrink_backward")
@elementwise("grad", "input", promotion=Promotion.EXACT)
def _shrink_backward(grad: Value, input: Value, lambd: float) -> Value:
    return prims.where(prims.le(prims.abs(input), lambd), 0, grad)


hardtanh_ = in_place(hardtanh, method=False)
leaky_relu_ = in_place(leaky_relu, method=False)
relu_ = in_place(relu)
threshold_ = in_place(threshold, method=False)
