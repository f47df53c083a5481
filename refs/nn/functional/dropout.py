"""Dropout. The mask is a function of a seed, so a backward pass can compute it again and need not keep it."""

import ctypes
import math

import torch

import prims
from refs.core.promotion import demote, opmath, to_dtype, widen
from refs.core.registry import honours_inplace, implements, ref
from refs.core.shapes import format_strides, with_strides
from refs.core.value import Value
from refs.nn.functional.activations import SELU_ALPHA, SELU_SCALE
from refs.pointwise.copies import clone
from refs.pointwise.operands import require
from refs.sampling.draws import dropout_numbers, uniform_like


@implements("native_dropout_backward", "_masked_scale")
def _masked_scale(input: Value, mask: Value, scale: float) -> Value:
    """Multiplying by zero keeps a dropped NaN, as eager does."""
    if not (input.dtype.is_floating_point or input.dtype.is_complex):
        return input * mask * scale
    kept = to_dtype(mask, torch.bool)
    return demote(widen(input) * kept.where(prims.full((), scale, opmath(input.dtype), input.device), 0), input.dtype)


def _check_probability(p: float, error: type[Exception]) -> None:
    if not 0 <= p <= 1:
        raise error(f"dropout probability has to be between 0 and 1, but got {p}")


@implements("native_dropout")
def _dropout_and_mask(input: Value, p: float, train: bool | None) -> tuple[Value, Value]:
    if train is False:
        everywhere = prims.full(input.shape, True, torch.bool, input.device)
        return clone(input), prims.clone(everywhere, format_strides(input, None))
    _check_probability(p, RuntimeError)
    if p == 1:
        mask = prims.clone(prims.full(input.shape, False, torch.bool, input.device), format_strides(input, None))
        return input.zero() if input.device.type == "cuda" else _masked_scale(input, mask, 0.0), mask
    # With 16 bits the share that is kept is off by at most 2^-17, far less than half precision rounds the scale by.
    drawn = dropout_numbers(input, coarse=input.dtype.itemsize == 2 and 2**-8 <= p <= 0.5)
    wide = input.dtype is torch.float64
    mask = with_strides(prims.lt(to_dtype(drawn, input.dtype) if wide else drawn, 1 - p), format_strides(input, None))
    kept = ctypes.c_float(1 - p).value if input.device.type == "cuda" and not wide else 1 - p
    return _masked_scale(input, mask, 1 / kept), mask


@ref(method=False)
@honours_inplace
def dropout(input: Value, p: float = 0.5, training: bool = True, inplace: bool = False) -> Value:
    """In training, zeroes each element with probability `p` and scales the rest to keep the mean."""
    _check_probability(p, ValueError)
    if not training or p == 0 or not input.numel():
        return input
    return input * 0 if p == 1 else _dropout_and_mask(input, p, True)[0]


@ref(method=False)
@honours_inplace
def alpha_dropout(input: Value, p: float = 0.5, training: bool = False, inplace: bool = False) -> Value:
    """Dropout for `selu`: a dropped element takes its lowest value, and the mean and variance are then restored."""
    _check_probability(p, ValueError)
    if not training or p == 0 or not input.numel():
        return input
    require("alpha_dropout", "f", input)
    if p == 1:
        return input * 0
    depth = SELU_ALPHA * SELU_SCALE
    gain = 1 / math.sqrt((1 - p) * (1 + p * depth**2))
    kept = to_dtype(prims.lt(uniform_like(input, torch.float32), 1 - p), opmath(input.dtype))
    return demote(gain * (widen(input) * kept + depth * (kept - (1 - p))), input.dtype)
