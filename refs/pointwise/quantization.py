"""Quantisation as arithmetic on ordinary tensors: `q = clamp(round(x * (1 / scale)) + zero_point)`, and back."""

from typing import Any

import torch

import prims
from refs.core.promotion import to_dtype, widen
from refs.core.registry import implements, ref
from refs.core.shapes import canonical_dim, format_strides, with_strides
from refs.core.value import NoRef, Operand, Value


def _along(parameter: Value, input: Value, axis: int) -> Value:
    """One number for each index of an axis, spread over the input."""
    axis = canonical_dim(axis, input.ndim)
    if parameter.shape != input.shape[axis : axis + 1]:
        raise RuntimeError(f"scale and zero-point need the shape {input.shape[axis : axis + 1]}, not {parameter.shape}")
    return prims.broadcast_in_dim(parameter, input.shape, (axis,))


def _single(parameter: Value) -> Value:
    return prims.view(parameter, ())


def _as_float32(number: float, like: Value) -> Value:
    return prims.full((), number, torch.float32, like.device)


def _fake(input: Value, scale: Value, zero_point: Operand, low: int, high: int) -> tuple[Value, Value]:
    """The input after a round trip, and where it was not clamped."""
    if low > high:
        raise RuntimeError("`quant_min` should be less than or equal to `quant_max`.")
    if not input.dtype.is_floating_point:
        raise NotImplementedError(f"fake quantisation is not implemented for {input.dtype}")
    scale = to_dtype(scale, torch.float32)
    steps = widen(input) * scale.reciprocal()
    if isinstance(zero_point, Value) and zero_point.dtype.is_floating_point:
        level = (steps + zero_point).round()
    else:
        level = steps.round() + zero_point
    clamped = to_dtype(level.fmax(low).fmin(high), torch.float32)
    result, inside = to_dtype((clamped - zero_point) * scale, input.dtype), (level >= low) & (level <= high)
    strides = format_strides(input, None)
    return with_strides(result, strides), with_strides(inside, strides)


@implements("fake_quantize_per_tensor_affine_cachemask")
def _per_tensor(input: Value, scale: float, zero_point: int, quant_min: int, quant_max: int) -> tuple[Value, Value]:
    if not quant_min <= zero_point <= quant_max:
        raise RuntimeError("`zero_point` must be between `quant_min` and `quant_max`.")
    return _fake(input, _as_float32(scale, input), zero_point, quant_min, quant_max)


@implements("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams")
def _per_tensor_if_enabled(
    input: Value, scale: Value, zero_point: Value, enabled: Value, quant_min: int, quant_max: int
) -> tuple[Value, Value]:
    result, inside = _fake(input, _single(scale), to_dtype(_single(zero_point), torch.int32), quant_min, quant_max)
    off = _single(enabled) == 0
    return off.where(input, result), off | inside


@implements("fake_quantize_per_channel_affine_cachemask")
def _per_channel(
    input: Value, scale: Value, zero_point: Value, axis: int, quant_min: int, quant_max: int
) -> tuple[Value, Value]:
    if scale.dtype not in (torch.float32, torch.bfloat16):
        raise RuntimeError(f"Scale must be Float or BFloat16, found {scale.dtype}")
    if zero_point.dtype not in (torch.int32, torch.float32, torch.float16):
        raise RuntimeError(f"Zero-point must be Int32, Float or Half, found {zero_point.dtype}")
    return _fake(input, _along(scale, input, axis), _along(zero_point, input, axis), quant_min, quant_max)


@ref()
def fake_quantize_per_tensor_affine(
    input: Value, scale: float | Value, zero_point: int | Value, quant_min: int, quant_max: int
) -> Value:
    """The input, quantised to the integers from `quant_min` to `quant_max` and dequantised again."""
    if isinstance(scale, Value) and isinstance(zero_point, Value):
        return _fake(input, _single(scale), to_dtype(_single(zero_point), torch.int32), quant_min, quant_max)[0]
    if isinstance(scale, Value) or isinstance(zero_point, Value):
        raise TypeError("scale and zero_point must both be tensors or both be numbers")
    return _per_tensor(input, scale, zero_point, quant_min, quant_max)[0]


@ref()
def fake_quantize_per_channel_affine(
    input: Value, scale: Value, zero_point: Value, axis: int, quant_min: int, quant_max: int
) -> Value:
    """As `fake_quantize_per_tensor_affine`, with a scale and a zero point for each index of `axis`."""
    return _per_channel(input, scale, zero_point, axis, quant_min, quant_max)[0]


def _learnt(input: Value, scale: Value, zero_point: Value, low: int, high: int) -> Value:
    return _fake(input, scale, to_dtype(zero_point.round().clamp(low, high), torch.int32), low, high)[0]


@implements("_fake_quantize_learnable_per_tensor_affine")
def _learnt_per_tensor(input: Value, scale: Value, zero_point: Value, low: int, high: int, factor: float = 1) -> Value:
    return _learnt(input, _single(scale), _single(zero_point), low, high)


@implements("_fake_quantize_learnable_per_channel_affine")
def _learnt_per_channel(
    input: Value, scale: Value, zero_point: Value, axis: int, low: int, high: int, factor: float = 1
) -> Value:
    return _learnt(input, _along(scale, input, axis), _along(zero_point, input, axis), low, high)


def _learnt_gradients(
    grad: Value, input: Value, scale: Value, zero_point: Value, low: int, high: int, factor: float
) -> tuple[Value, Value, Value]:
    """For each element. The rounding passes gradients straight through, and the clamp passes them to the zero point."""
    if input.dtype is not torch.float32:
        raise NoRef("eager's kernels differ on the dtypes of these gradients")
    inverse = scale.reciprocal()
    level = (input * inverse).round() + zero_point
    inside, steps = (level >= low) & (level <= high), level.clamp(low, high) - zero_point
    of_scale = grad * inside.where((steps * scale - input) * inverse, steps) * factor
    of_input = with_strides(grad * inside, format_strides(input, None))
    return of_input, of_scale, inside.where(0, -grad * scale * factor)


@implements("_fake_quantize_learnable_per_tensor_affine_backward")
def _learnt_per_tensor_backward(
    grad: Value, input: Value, scale: Value, zero_point: Value, low: int, high: int, factor: float = 1
) -> tuple[Value, ...]:
    whole = (_single(zero_point) + 0.5).clamp(low, high).trunc()  # as eager rounds it, in backward only
    of_input, *others = _learnt_gradients(grad, input, _single(scale), whole, low, high, factor)
    return of_input, *[a.sum().unsqueeze(0) for a in others]


@implements("_fake_quantize_learnable_per_channel_affine_backward")
def _learnt_per_channel_backward(
    grad: Value, input: Value, scale: Value, zero_point: Value, axis: int, low: int, high: int, factor: float = 1
) -> tuple[Value, ...]:
    whole = _along(zero_point.round().clamp(low, high), input, axis)
    of_input, *others = _learnt_gradients(grad, input, _along(scale, input, axis), whole, low, high, factor)
    rest = [dim for dim in range(input.ndim) if dim != axis % input.ndim]
    return of_input, *[a.sum(rest) if rest else a for a in others]


# The operators that PyTorch's quantisation workflows export. They keep the integers in ordinary tensors.


def _quantize(input: Value, scale: Operand, zero_point: Operand, low: int, high: int, dtype: torch.dtype) -> Value:
    if widen(input).dtype is not torch.float32:
        raise NoRef(f"quantisation takes float32 or half precision, not {input.dtype}")
    return to_dtype(((widen(input) * (1 / scale)).round() + zero_point).clamp(low, high), dtype)


@implements("quantized_decomposed::quantize_per_tensor.default")
def _quantize_per_tensor(input: Value, scale: float, zero_point: int, low: int, high: int, dtype: torch.dtype) -> Value:
    return _quantize(input, scale, zero_point, low, high, dtype)


@implements("quantized_decomposed::quantize_per_tensor.tensor")
def _quantize_by_tensors(input: Value, scale: Value, zero_point: Value, *rest: Any) -> Value:
    return _quantize(input, to_dtype(_single(scale), torch.float64), _single(zero_point), *rest)


@implements("quantized_decomposed::dequantize_per_tensor.tensor")
def _dequantize_by_tensors(
    input: Value, scale: Value, zero_point: Value, *limits: object, out_dtype: torch.dtype | None = None
) -> Value:
    dtype = out_dtype or torch.float32
    return to_dtype((to_dtype(input, dtype) - _single(zero_point)) * _single(scale), dtype)


@implements("quantized_decomposed::quantize_per_channel.default")
def _quantize_per_channel(
    input: Value, scales: Value, zero_points: Value, axis: int, low: int, high: int, dtype: torch.dtype
) -> Value:
    return _quantize(input, _along(scales, input, axis), _along(zero_points, input, axis), low, high, dtype)


@implements("quantized_decomposed::dequantize_per_tensor.default")
def _dequantize_per_tensor(
    input: Value, scale: float, zero_point: int, *limits: object, out_dtype: torch.dtype | None = None
) -> Value:
    return (to_dtype(input, out_dtype or torch.float32) - zero_point) * scale


@implements("quantized_decomposed::dequantize_per_channel.default")
def _dequantize_per_channel(
    input: Value,
    scales: Value,
    zero_points: Value | None,
    axis: int,
    *limits: object,
    out_dtype: torch.dtype | None = None,
) -> Value:
    centred = input if zero_points is None else input - _along(zero_points, input, axis)
    return to_dtype(centred * _along(scales, input, axis), out_dtype or torch.float32)
