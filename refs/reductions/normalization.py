"""Layer, RMS and group norm: one formula over different dims, and its gradient.

Statistics reduce `dims`, and the parameters' gradients reduce `shared`: the dims that a parameter is broadcast over.
Whatever can be worked out once for a row is, so that little is left for each element. No sum waits for another.
"""

import math
from collections.abc import Sequence

import torch

import prims
from prims.layout import Shape
from refs.core.promotion import demote, opmath, to_dtype, widen
from refs.core.registry import implements, ref
from refs.core.shapes import suggested_format, with_format
from refs.core.value import Value
from refs.reductions import sums
from refs.reductions.dims import (
    contiguous,
    extent,
    filled,
    finish,
    reduce,
    require_float,
    require_inexact,
    reshaped,
    spread,
)


def parameter_dtype(name: str, input: Value, *parameters: Value | None) -> torch.dtype:
    """The one dtype of the parameters: the input's, or float32 beside half precision."""
    require_float(name, input)
    present = [a for a in parameters if a is not None]
    dtype = present[0].dtype if present else input.dtype
    for a in present:
        if a.device != input.device:
            raise RuntimeError(f"Expected all tensors to be on the same device, but got {input.device} and {a.device}")
        if a.dtype is not dtype or dtype not in (input.dtype, opmath(input.dtype)):
            dtypes = [a.dtype for a in present]
            raise RuntimeError(f"{name} cannot take {input.dtype} input with parameters of dtypes {dtypes}")
    return dtype


def per_element(count: int) -> float:
    """`1 / count`. As a float it is an argument of the kernel, which then serves other counts too."""
    return 1 / count if count else math.nan


def affine(x: Value, scale: Value | None, shift: Value | None) -> Value:
    if scale is None:
        return x if shift is None else prims.add(x, shift)
    return prims.mul(x, scale) if shift is None else prims.fma(x, scale, shift)


def _over(parameter: Value | None, x: Value, shared: Shape) -> Value | None:
    """A parameter or a statistic, in the dtype and shape of `x`."""
    if parameter is None:
        return None
    shape = [n for dim, n in enumerate(x.shape) if dim not in shared]
    return spread(to_dtype(reshaped(parameter, shape), x.dtype), x, shared)


def _moments(x: Value, dims: Shape, eps: float) -> tuple[Value, Value]:
    mean = prims.mean(x, dims) if extent(x, dims) else filled(x, dims, 0, x.dtype)
    return mean, prims.rsqrt(prims.add(prims.var(x, dims), eps))


def _gradients(
    grad: Value, x: Value, mean: Value | None, rstd: Value, weight: Value | None, dims: Shape, shared: Shape,
    wanted: Sequence[bool],
) -> list[Value | None]:  # fmt: skip
    """The gradients of input, weight and bias, in the computing dtype. RMS norm has no mean."""
    rstd = to_dtype(reshaped(rstd, [n for dim, n in enumerate(x.shape) if dim not in dims]), x.dtype)
    scale = spread(rstd, x, dims)
    normalized = prims.mul(x if mean is None else prims.sub(x, _over(mean, x, dims)), scale)
    results: list[Value | None] = [None, None, None]
    if wanted[0]:
        weighted = affine(grad, _over(weight, x, shared), None)
        factor = -per_element(extent(x, dims))
        slope = spread(prims.mul(prims.sum(prims.mul(weighted, normalized), dims), factor), x, dims)
        if mean is not None:  # before the scale, which is large for a flat row and would magnify a rounding
            weighted = prims.add(weighted, spread(prims.mul(prims.sum(weighted, dims), factor), x, dims))
        results[0] = prims.mul(prims.fma(normalized, slope, weighted), scale)
    if wanted[1]:
        results[1] = reduce(prims.sum, prims.mul(grad, normalized), shared)
    if wanted[2]:
        results[2] = reduce(prims.sum, grad, shared)
    return results


def _delivered(gradient: Value | None, like: Value | None) -> Value | None:
    return None if gradient is None or like is None else contiguous(demote(gradient, like.dtype))


def _split(input: Value, normalized_shape: Sequence[int], *parameters: Value | None) -> tuple[Shape, Shape]:
    """The trailing dims, which are normalised, and the leading ones."""
    shape = tuple(normalized_shape)
    if not shape:
        raise RuntimeError("Expected normalized_shape to be at least 1-dimensional, but it is empty")
    for a in parameters:
        if a is not None and a.shape != shape:
            raise RuntimeError(f"Expected weight and bias of the normalized_shape {list(shape)}, got {list(a.shape)}")
    if input.shape[-len(shape) :] != shape:
        raise RuntimeError(f"Given normalized_shape={list(shape)}, the input must end so, but is {list(input.shape)}")
    axis = input.ndim - len(shape)
    return tuple(range(axis, input.ndim)), tuple(range(axis))


@ref("native_layer_norm")
def native_layer_norm(
    input: Value, normalized_shape: Sequence[int], weight: Value | None, bias: Value | None, eps: float
) -> tuple[Value, Value, Value]:
    """Layer norm over the trailing dims, with each row's mean and reciprocal standard deviation."""
    dims, shared = _split(input, normalized_shape, weight, bias)
    saved = parameter_dtype("layer_norm", input, weight, bias)
    x = widen(input)
    mean, rstd = _moments(x, dims, eps)
    normalized = prims.mul(prims.sub(x, spread(mean, x, dims)), spread(rstd, x, dims))
    output = demote(affine(normalized, _over(weight, x, shared), _over(bias, x, shared)), input.dtype)
    saved = saved if input.device.type == "cpu" else x.dtype
    return contiguous(output), finish(mean, x, dims, True, saved), finish(rstd, x, dims, True, saved)


@implements("native_layer_norm_backward")
def _layer_norm_backward(
    grad_out: Value, input: Value, normalized_shape: Sequence[int], mean: Value, rstd: Value, weight: Value | None,
    bias: Value | None, output_mask: Sequence[bool],
) -> tuple[Value | None, ...]:  # fmt: skip
    dims, shared = _split(input, normalized_shape, weight, bias)
    gradients = _gradients(widen(grad_out), widen(input), mean, rstd, weight, dims, shared, output_mask)
    return tuple(map(_delivered, gradients, (input, weight, bias)))


def rms_normalize(
    input: Value, normalized_shape: Sequence[int], weight: Value | None = None, eps: float | None = None
) -> tuple[Value, Value]:
    """RMS norm in the layout of the input, and each row's reciprocal root mean square."""
    dims, shared = _split(input, normalized_shape, weight)
    require_inexact("rms_norm", input.dtype)
    x = widen(input)
    rstd = prims.rsqrt(prims.add(sums.mean(prims.mul(x, x), dims), torch.finfo(x.dtype).eps if eps is None else eps))
    output = affine(prims.mul(x, spread(rstd, x, dims)), _over(weight, x, shared), None)
    return demote(output, input.dtype), finish(rstd, x, dims, True)


@implements("_fused_rms_norm.default")  # by overload, since builds without CUDA define it only as a composite
def _fused_rms_norm(
    input: Value, normalized_shape: Sequence[int], weight: Value | None, eps: float | None
) -> tuple[Value, Value]:
    output, rstd = rms_normalize(input, normalized_shape, weight, eps)
    return contiguous(output), rstd


@implements("_fused_rms_norm_backward")
def _rms_norm_backward(
    grad_out: Value, input: Value, normalized_shape: Sequence[int], rstd: Value, weight: Value | None,
    output_mask: Sequence[bool],
) -> tuple[Value | None, ...]:  # fmt: skip
    dims, shared = _split(input, normalized_shape, weight)
    gradients = _gradients(widen(grad_out), widen(input), None, rstd, weight, dims, shared, (*output_mask, False))
    return tuple(map(_delivered, gradients, (input, weight)))


def _grouped(a: Value, batch: int, channels: int, area: int, groups: int) -> Value:
    if groups <= 0 or channels % groups:
        raise RuntimeError(f"Expected the {channels} channels to be divisible by a positive num_groups, got {groups}")
    if a.numel() != batch * channels * area:
        raise RuntimeError(f"group_norm: shape {list(a.shape)} is not N={batch}, C={channels} and HxW={area}")
    return widen(reshaped(a, (batch, groups, channels // groups, area)))


def _ungrouped(a: Value, input: Value) -> Value:
    """Only the CPU kernels keep channels_last."""
    memory_format = suggested_format(input) if input.device.type == "cpu" else torch.contiguous_format
    return with_format(reshaped(demote(a, input.dtype), input.shape), memory_format)


@ref("native_group_norm")
def native_group_norm(
    input: Value, weight: Value | None, bias: Value | None, N: int, C: int, HxW: int, group: int, eps: float
) -> tuple[Value, Value, Value]:
    """Group norm, with the mean and reciprocal standard deviation of each sample's each group."""
    for a in (weight, bias):
        if a is not None and a.shape != (C,):
            raise RuntimeError(f"Expected weight and bias to be vectors of {C} channels, but got {list(a.shape)}")
    saved = parameter_dtype("group_norm", input, weight, bias)
    x = _grouped(input, N, C, HxW, group)
    mean, rstd = _moments(x, (2, 3), eps)
    if weight is None:
        scale = spread(rstd, x, (2, 3))
    else:
        channels = prims.broadcast_in_dim(rstd, x.shape[:3], (0, 1))
        scale = spread(prims.mul(channels, _over(weight, channels, (0,))), x, (3,))
    output = affine(prims.sub(x, spread(mean, x, (2, 3))), scale, _over(bias, x, (0, 3)))
    return _ungrouped(output, input), demote(mean, saved), demote(rstd, saved)


@implements("native_group_norm_backward")
def _group_norm_backward(
    grad_out: Value, input: Value, mean: Value, rstd: Value, weight: Value | None, N: int, C: int, HxW: int,
    group: int, output_mask: Sequence[bool],
) -> tuple[Value | None, ...]:  # fmt: skip
    grad, x = _grouped(grad_out, N, C, HxW, group), _grouped(input, N, C, HxW, group)
    of_input, *of_parameters = _gradients(grad, x, mean, rstd, weight, (2, 3), (0, 3), output_mask)
    dtype = (mean if weight is None else weight).dtype
    return (
        None if of_input is None else _ungrouped(of_input, input),
        *[None if a is None else reshaped(demote(a, dtype), (C,)) for a in of_parameters],
    )


@implements("_weight_norm_interface")
def _weight_norm(v: Value, g: Value, dim: int = 0) -> tuple[Value, Value]:
    x, dims = widen(v), tuple([d for d in range(v.ndim) if d != dim])
    norms = prims.sqrt(reduce(prims.sum, prims.mul(x, x), dims))
    scale = prims.div(widen(reshaped(g, norms.shape)), norms)
    return contiguous(demote(prims.mul(x, spread(scale, x, dims)), v.dtype)), reshaped(norms, g.shape)


@implements("_weight_norm_interface_backward")
def _weight_norm_backward(grad_w: Value, v: Value, g: Value, saved_norms: Value, dim: int) -> tuple[Value | None, ...]:
    grad, x, dims = widen(grad_w), widen(v), tuple([d for d in range(v.ndim) if d != dim])
    along = reduce(prims.sum, prims.mul(grad, x), dims)
    norms = widen(reshaped(saved_norms, along.shape))
    scale, of_g = widen(reshaped(g, along.shape)) / norms, along / norms
    of_v = grad * spread(scale, x, dims) - x * spread(scale * of_g / norms, x, dims)
    return _delivered(of_v, v), _delivered(reshaped(of_g, g.shape), g)
