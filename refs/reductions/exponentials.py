"""The softmax family. `amax` and `sum_exp` reduce the very same value, so one pass gives both."""

import math

import torch

import prims
from prims.elementwise import category
from prims.layout import Shape
from refs.core.promotion import demote, to_dtype, widen
from refs.core.registry import implements, ref
from refs.core.value import Value
from refs.reductions.dims import (
    Dims,
    contiguous,
    extent,
    filled,
    finish,
    reduce,
    reduced_dims,
    require_float,
    spread,
)


def _peak_and_total(x: Value, dims: Shape) -> tuple[Value, Value]:
    """Each row's maximum, and its sum of `exp(x - maximum)`, which is NaN where the maximum is infinite."""
    peak = reduce(prims.amax, x, dims)
    return peak, reduce(prims.sum_exp, x, dims)


def _normalize(input: Value, dim: int, dtype: torch.dtype, log: bool = False, safe: bool = False) -> Value:
    dims = reduced_dims(input, dim)
    if 0 in input.shape:
        return prims.convert_element_type(input, dtype)
    require_float("log_softmax" if log else "softmax", input)
    x = widen(input)
    peak, total = _peak_and_total(x, dims)
    if safe:
        masked = prims.eq(peak, -math.inf)
        peak, total = prims.where(masked, 0, peak), prims.where(masked, 1, total)
    shifted = prims.sub(x, spread(peak, x, dims))
    if log:
        result = prims.sub(shifted, spread(prims.log(total), x, dims))
    else:
        result = prims.mul(prims.exp(shifted), spread(prims.div(1, total), x, dims))
    return contiguous(demote(result, dtype))


@ref("softmax", out=True)
def softmax(input: Value, dim: int, dtype: torch.dtype | None = None) -> Value:
    """`exp(input)`, scaled to sum to 1 along `dim`. The input is first cast to `dtype`."""
    dtype = dtype or input.dtype
    return _normalize(to_dtype(input, dtype), dim, dtype)


@ref("log_softmax", out=True)
def log_softmax(input: Value, dim: int, dtype: torch.dtype | None = None) -> Value:
    """The logarithm of `softmax`, without its underflow."""
    dtype = dtype or input.dtype
    return _normalize(to_dtype(input, dtype), dim, dtype, log=True)


@implements("_softmax")
def _softmax(input: Value, dim: int, half_to_float: bool) -> Value:
    return _normalize(input, dim, torch.float32 if half_to_float else input.dtype)


@implements("_log_softmax")
def _log_softmax(input: Value, dim: int, half_to_float: bool) -> Value:
    return _normalize(input, dim, torch.float32 if half_to_float else input.dtype, log=True)


@implements("_safe_softmax")
def safe_softmax(input: Value, dim: int, dtype: torch.dtype | None = None) -> Value:
    """A row that is all minus infinity gives zeros."""
    dtype = dtype or input.dtype
    return _normalize(to_dtype(input, dtype), dim, dtype, safe=True)


def _gradient_dtype(grad: Value, input_dtype: torch.dtype) -> torch.dtype:
    """Only CUDA has a softmax from float16 to float32, whose gradient goes back to float16."""
    narrowed = grad.device.type != "cpu" and (grad.dtype, input_dtype) == (torch.float32, torch.float16)
    return input_dtype if narrowed else grad.dtype


@implements("_softmax_backward_data")
def _softmax_backward(grad_output: Value, output: Value, dim: int, input_dtype: torch.dtype) -> Value:
    dims, grad, y = reduced_dims(output, dim), widen(grad_output), widen(output)
    along = reduce(prims.sum, prims.mul(grad, y), dims)
    result = prims.mul(prims.sub(grad, spread(along, y, dims)), y)
    return contiguous(demote(result, _gradient_dtype(grad_output, input_dtype)))


@implements("_log_softmax_backward_data")
def _log_softmax_backward(grad_output: Value, output: Value, dim: int, input_dtype: torch.dtype) -> Value:
    dims, grad = reduced_dims(output, dim), widen(grad_output)
    minus_total = prims.neg(reduce(prims.sum, grad, dims))
    result = prims.fma(prims.exp(widen(output)), spread(minus_total, grad, dims), grad)
    return contiguous(demote(result, _gradient_dtype(grad_output, input_dtype)))


@ref("logsumexp", out=True)
def logsumexp(input: Value, dim: Dims, keepdim: bool = False) -> Value:
    """`log(sum(exp(input)))` over `dim`, without overflow."""
    dims = reduced_dims(input, dim)
    dtype = input.dtype if category(input.dtype) in "fc" else torch.get_default_dtype()
    x = widen(to_dtype(input, dtype))
    if extent(x, dims) == 0:
        result = filled(x, dims, -math.inf, dtype)
    elif dtype.is_complex:
        peak = reduce(prims.amax, x.real(), dims)
        peak = to_dtype(prims.where(peak.isinf(), 0, peak), x.dtype)
        result = prims.log(reduce(prims.sum, prims.exp(x - spread(peak, x, dims)), dims)) + peak
    else:
        peak, total = _peak_and_total(x, dims)
        result = prims.where(peak.isinf(), peak, prims.add(prims.log(total), peak))
    return finish(result, input, dims, keepdim, dtype)
