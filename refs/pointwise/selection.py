"""Operations whose every result element is one of their operands' elements, unchanged."""

import math
from typing import Any

import torch

import prims
from prims.elementwise import category
from prims.layout import contiguous_strides
from refs.core.checks import check_fits, parameter_dtype
from refs.core.promotion import Promotion, elementwise, is_host_scalar, result_dtype, to_dtype
from refs.core.registry import in_place, ref
from refs.core.shapes import broadcast, broadcast_shape, result_strides, with_strides
from refs.core.value import NoRef, Operand, Value
from refs.pointwise.complex_numbers import complex, parts
from refs.pointwise.operands import binary, first_tensor, require

_selecting = elementwise("input", "other", promotion=Promotion.EXACT)


def _select(condition: Value, a: Operand, b: Operand, dtype: torch.dtype) -> Value:
    """`prims.where` on operands of any shapes and dtypes."""
    tensors = [x for x in (condition, a, b) if isinstance(x, Value)]
    shape, device = broadcast_shape(*[x.shape for x in tensors]), first_tensor(*tensors).device
    if len(tensors) == 1:
        a = prims.full((), a, dtype, device)

    def prepare(x: Any, dtype: torch.dtype) -> Any:
        if not isinstance(x, Value):
            return x
        x = to_dtype(x, dtype)
        return x if is_host_scalar(x) and x.device != device else broadcast(x, shape)

    return prims.where(prepare(condition, torch.bool), prepare(a, dtype), prepare(b, dtype))


@ref("where", out=True)
def where(condition: Value, input: Operand | None = None, other: Operand | None = None) -> Value:
    """`input` where the condition holds, else `other`."""
    if input is None or other is None:
        raise NoRef("the shape of where(condition) depends on data; it is nonzero(condition, as_tuple=True)")
    if condition.dtype not in (torch.bool, torch.uint8):
        raise RuntimeError(f"where expected condition to be a boolean tensor, but got dtype {condition.dtype}")
    dtype = result_dtype(input, other)
    result = _select(condition, input, other, dtype)
    tensors = [x for x in (condition, input, other) if isinstance(x, Value)]
    return with_strides(result, result_strides(result.shape, tensors))


@ref("masked_fill")
def masked_fill(input: Value, mask: Value, value: Operand) -> Value:
    """`input` with `value` where the mask holds."""
    if mask.dtype is not torch.bool:
        raise RuntimeError(f"masked_fill only supports boolean masks, but got mask with dtype {mask.dtype}")
    if isinstance(value, Value) and value.shape:
        raise RuntimeError(f"masked_fill only supports a 0-dimensional value tensor, but got {value.ndim} dimension(s)")
    if isinstance(value, Value) and value.dtype.is_complex and category(input.dtype) in "if":
        raise RuntimeError(f"a complex value cannot be converted to type {input.dtype} without overflow")
    if mask.device != input.device:
        raise RuntimeError(f"expected self and mask to be on the same device, but got {input.device} and {mask.device}")
    if isinstance(value, Value) and not is_host_scalar(value) and value.device != input.device:
        raise RuntimeError(f"masked_fill: Expected inputs to be on same device, but got {input.device}, {value.device}")
    check_fits(input.dtype, value)
    result = _select(mask, value, input, input.dtype)
    return with_strides(result, contiguous_strides(result.shape))


@ref("maximum", out=True)
@_selecting
def maximum(input: Operand, other: Operand) -> Value:
    """The larger of the two, or NaN if either is."""
    return prims.maximum(input, other)


@ref("minimum", out=True)
@_selecting
def minimum(input: Operand, other: Operand) -> Value:
    """The smaller of the two, or NaN if either is."""
    return prims.minimum(input, other)


@ref("fmax", out=True)
@binary(Promotion.EXACT)
def fmax(input: Value, other: Value) -> Value:
    """The larger of the two, passing over NaN."""
    return prims.where(prims.bitwise_or(prims.le(other, input), prims.ne(other, other)), input, other)


@ref("fmin", out=True)
@binary(Promotion.EXACT)
def fmin(input: Value, other: Value) -> Value:
    """The smaller of the two, passing over NaN."""
    return prims.where(prims.bitwise_or(prims.le(input, other), prims.ne(other, other)), input, other)


@ref("clamp", out=True)
@elementwise("input", "min", "max", promotion=Promotion.EXACT)
def clamp(input: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    """`minimum(maximum(input, min), max)`, where either bound may be missing."""
    if min is None and max is None:
        raise RuntimeError("torch.clamp: At least one of 'min' or 'max' must not be None")
    check_fits(parameter_dtype(input.dtype, first_tensor(input, min, max).device), min, max)
    for bound, limit in ((min, prims.maximum), (max, prims.minimum)):
        if bound is not None:
            input = limit(input, bound)
    return input


@ref("clamp_min", out=True)
def clamp_min(input: Value, min: Operand) -> Value:
    """`maximum(input, min)`."""
    return clamp(input, min, None)


@ref("clamp_max", out=True)
def clamp_max(input: Value, max: Operand) -> Value:
    """`minimum(input, max)`."""
    return clamp(input, None, max)


@ref("nan_to_num", out=True)
@elementwise("input", promotion=Promotion.EXACT)
def nan_to_num(
    input: Value, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Value:
    """Replaces NaN and the infinities, by default with zero and the dtype's extremes."""
    if category(input.dtype) in "bi":
        return input
    if input.dtype.is_complex:
        return complex(*[nan_to_num(part, nan, posinf, neginf) for part in parts(input)])
    largest = torch.finfo(input.dtype).max
    result = prims.where(prims.ne(input, input), 0 if nan is None else nan, input)
    result = prims.where(prims.eq(input, math.inf), largest if posinf is None else posinf, result)
    return prims.where(prims.eq(input, -math.inf), -largest if neginf is None else neginf, result)


@binary(Promotion.EXACT)
def _step(input: Value, values: Value) -> Value:
    return prims.where(prims.eq(input, 0), values, to_dtype(prims.lt(0, input), input.dtype))


@ref("heaviside", out=True)
def heaviside(input: Value, values: Value) -> Value:
    """0 below zero, 1 above it, and `values` at it."""
    require("heaviside", "bif", input, values)
    if input.dtype is not values.dtype:
        raise RuntimeError("heaviside is not yet implemented for tensors with different dtypes.")
    return _step(input, values)


clamp_ = in_place(clamp)
clamp_max_ = in_place(clamp_max)
clamp_min_ = in_place(clamp_min)
heaviside_ = in_place(heaviside)
masked_fill_ = in_place(masked_fill)
nan_to_num_ = in_place(nan_to_num)
