"""Batch norm. It reduces every dim but 1, and all of ATen's spellings of it are this one forward and backward."""

from collections.abc import Sequence
from typing import Any

import torch

import prims
from prims.layout import Shape, contiguous_strides
from refs.core.mutation import assign
from refs.core.promotion import demote, to_dtype, widen
from refs.core.registry import implements, ref
from refs.core.shapes import format_strides, suggested_format, with_format, with_strides
from refs.core.value import Value
from refs.reductions.dims import extent, reshaped, spread
from refs.reductions.normalization import affine, parameter_dtype, per_element
from refs.reductions.variance import corrected

Maybe = Value | None


def _dims(input: Value) -> Shape:
    if input.ndim < 2:
        raise IndexError(f"batch norm needs a batch dim and a channel dim, but got shape {list(input.shape)}")
    return (0, *range(2, input.ndim))


def _channels(parameter: Value, x: Value) -> Value:
    if parameter.numel() != x.shape[1]:
        raise RuntimeError(f"batch norm needs parameters of {x.shape[1]} elements, but got {list(parameter.shape)}")
    return to_dtype(reshaped(parameter, x.shape[1:2]), x.dtype)


def _saved_dtype(input: Value, *parameters: Maybe) -> torch.dtype:
    if input.device.type == "cpu":
        return parameter_dtype("batch_norm", input, *parameters)
    # CUDA lets the statistics have another dtype than weight and bias.
    parameter_dtype("batch_norm", input, *parameters[:2])
    parameter_dtype("batch_norm", input, *parameters[2:])
    return torch.promote_types(input.dtype, torch.float32)


def _update(running: Maybe, statistic: Value, x: Value, momentum: float) -> None:
    if running is not None:
        with torch.no_grad():  # a ref called on tensors runs above autograd, and a buffer must stay out of the graph
            moved = prims.add(prims.mul(statistic, momentum), prims.mul(_channels(running, x), 1 - momentum))
            assign(running, reshaped(moved, running.shape))


def _batch_statistics(x: Value, running_mean: Maybe, running_var: Maybe, momentum: float) -> tuple[Value, Value]:
    dims = _dims(x)
    if 0 in x.shape:
        raise RuntimeError(f"batch norm cannot train on no elements, but got shape {list(x.shape)}")
    mean, variance = prims.mean(x, dims), prims.var(x, dims)
    _update(running_mean, mean, x, momentum)
    _update(running_var, corrected(variance, extent(x, dims), 1), x, momentum)
    return mean, variance


@ref("native_batch_norm", "_native_batch_norm_legit.default", out=True)
def native_batch_norm(
    input: Value, weight: Maybe, bias: Maybe, running_mean: Maybe, running_var: Maybe, training: bool,
    momentum: float, eps: float,
) -> tuple[Value, Value, Value]:  # fmt: skip
    """Batch norm, with the mean and reciprocal standard deviation that it used.

    Training uses the batch's statistics, and moves the running ones towards them in place, by `momentum` and with
    the unbiased variance. Inference uses the running ones; on the CPU it returns an empty pair.
    """
    if (running_mean is None) != (running_var is None):
        raise ValueError("running_mean and running_var must either both be None or neither be None")
    dims, saved = _dims(input), _saved_dtype(input, weight, bias, running_mean, running_var)
    x, on_cpu = widen(input), input.device.type == "cpu"
    gain, shift, *_ = (None if a is None else _channels(a, x) for a in (weight, bias, running_mean, running_var))
    if training:
        mean, variance = _batch_statistics(x, running_mean, running_var, momentum)
    elif running_mean is None or running_var is None:
        raise RuntimeError("running_mean and running_var must be defined in evaluation mode")
    else:
        mean, variance = prims.clone(_channels(running_mean, x), (1,)), _channels(running_var, x)
    invstd = prims.rsqrt(prims.add(variance, eps))
    if training and on_cpu and eps == 0:  # there a constant channel gives zeros, not NaN
        invstd = prims.where(prims.eq(variance, 0), 0, invstd)
    scale = spread(affine(invstd, gain, None), x, dims)
    output = affine(prims.sub(x, spread(mean, x, dims)), scale, None if shift is None else spread(shift, x, dims))
    strides = format_strides(input, suggested_format(input) if on_cpu else torch.preserve_format)
    output = with_strides(demote(output, input.dtype), strides)
    if on_cpu and not training:
        return output, _nothing(input, saved), _nothing(input, saved)
    return output, demote(mean, saved), demote(invstd, saved)


def _nothing(like: Value, dtype: torch.dtype = torch.uint8) -> Value:
    """An empty tensor; by default, in place of cuDNN's workspace."""
    return prims.full((0,), 0, dtype, like.device)


@implements("_native_batch_norm_legit.no_stats")
def _without_statistics(input: Value, weight: Maybe, bias: Maybe, training: bool, momentum: float, eps: float) -> tuple:
    return native_batch_norm(input, weight, bias, None, None, training, momentum, eps)


@implements("_native_batch_norm_legit.out")
def _into(*args: Any, out: Value, save_mean: Value, save_invstd: Value) -> Any:
    return native_batch_norm(*args, out=(out, save_mean, save_invstd))


@implements("_native_batch_norm_legit_no_training")
def _inference(input: Value, weight: Maybe, bias: Maybe, mean: Maybe, var: Maybe, momentum: float, eps: float) -> tuple:
    return native_batch_norm(input, weight, bias, mean, var, False, momentum, eps)


@implements("_native_batch_norm_legit_functional")
def _functional(
    input: Value, weight: Maybe, bias: Maybe, mean: Value, var: Value, training: bool, momentum: float, eps: float
) -> tuple:
    mean, var = (prims.clone(a, contiguous_strides(a.shape)) for a in (mean, var))
    return (*native_batch_norm(input, weight, bias, mean, var, training, momentum, eps), mean, var)


@implements("_batch_norm_with_update.default")
def _training(input: Value, weight: Maybe, bias: Maybe, mean: Maybe, var: Maybe, momentum: float, eps: float) -> tuple:
    return (*native_batch_norm(input, weight, bias, mean, var, True, momentum, eps), _nothing(input))


@implements("_batch_norm_with_update_functional")
def _with_update_functional(
    input: Value, weight: Maybe, bias: Maybe, mean: Value, var: Value, momentum: float, eps: float
) -> tuple:
    *results, mean, var = _functional(input, weight, bias, mean, var, True, momentum, eps)
    return (*results, _nothing(input), mean, var)


@implements("_batch_norm_no_update")
def _no_update(input: Value, weight: Maybe, bias: Maybe, mean: Maybe, var: Maybe, momentum: float, eps: float) -> tuple:
    return (*native_batch_norm(input, weight, bias, mean, var, False, momentum, eps), _nothing(input))


@implements("cudnn_batch_norm.default")
def _cudnn(
    input: Value, weight: Value, bias: Maybe, mean: Maybe, var: Maybe, training: bool, momentum: float, eps: float
) -> tuple:
    output, mean, invstd = native_batch_norm(input, weight, bias, mean, var, training, momentum, eps)
    saved = (mean, invstd) if training else (_nothing(input, weight.dtype), _nothing(input, weight.dtype))
    return with_format(output, suggested_format(input)), *saved, _nothing(input)


@implements("batch_norm_update_stats.default")
def _update_statistics(input: Value, running_mean: Maybe, running_var: Maybe, momentum: float) -> tuple:
    saved = _saved_dtype(input, None, None, running_mean, running_var)
    return tuple([demote(a, saved) for a in _batch_statistics(widen(input), running_mean, running_var, momentum)])


@implements("native_batch_norm_backward", "batch_norm_backward")
def _backward(
    grad_out: Value, input: Value, weight: Maybe, running_mean: Maybe, running_var: Maybe, save_mean: Maybe,
    save_invstd: Maybe, train: bool, eps: float, output_mask: Sequence[bool], reserve: Maybe = None,
) -> tuple[Maybe, ...]:  # fmt: skip
    dims, grad, x = _dims(input), widen(grad_out), widen(input)
    if not train and running_mean is not None and running_var is not None:
        mean, invstd = running_mean, prims.rsqrt(prims.add(_channels(running_var, x), eps))
    elif save_mean is not None and save_invstd is not None:
        mean, invstd = save_mean, _channels(save_invstd, x)
    else:
        raise RuntimeError("the gradient of batch norm needs the statistics that the forward pass used")
    centered = prims.sub(x, spread(_channels(mean, x), x, dims))
    of_bias = prims.sum(grad, dims)
    of_weight = prims.mul(prims.sum(prims.mul(grad, centered), dims), invstd)
    of_input = None
    if output_mask[0]:
        scale = invstd if weight is None else prims.mul(invstd, _channels(weight, x))
        if train:  # the mean goes before the scale, which is large for a flat channel and would magnify a rounding
            factor = -per_element(extent(x, dims))
            slope, offset = prims.mul(prims.mul(of_weight, invstd), factor), prims.mul(of_bias, factor)
            grad = prims.fma(centered, spread(slope, x, dims), prims.add(grad, spread(offset, x, dims)))
        of_input = prims.mul(grad, spread(scale, x, dims))
        of_input = with_format(demote(of_input, input.dtype), suggested_format(input))
    dtype = (mean if weight is None else weight).dtype
    return of_input, *[demote(a, dtype) if wanted else None for a, wanted in zip((of_weight, of_bias), output_mask[1:])]


@implements("cudnn_batch_norm_backward")
def _cudnn_backward(
    input: Value, grad_output: Value, weight: Value, running_mean: Maybe, running_var: Maybe, save_mean: Maybe,
    save_invstd: Maybe, eps: float, reserve: Maybe,
) -> tuple[Maybe, ...]:  # fmt: skip
    return _backward(grad_output, input, weight, None, None, save_mean, save_invstd, True, eps, (True, True, True))
