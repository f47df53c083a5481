"""Convolution and its gradients, as library calls.

Around cuDNN, eager copies the operands into one memory format and handles the bias in kernels of its own. On CUDA
those steps are written out here, where they fuse with their neighbours. The CPU's kernels do them inside.
"""

from collections.abc import Sequence
from typing import Any

import torch

import prims
from refs.core.registry import implements, library_call
from refs.core.shapes import suggested_format, with_format, with_strides
from refs.core.value import Value
from refs.reductions import sum
from refs.reductions.dims import reshaped

aten = torch.ops.aten


def _uses_cudnn(input: Value, weight: Value) -> bool:
    """Whether the call is an ordinary one on CUDA. Any other goes to the library as it is, and fails there."""
    ordinary = input.ndim == weight.ndim > 2 and input.dtype.is_floating_point and 0 not in input.shape
    return ordinary and input.device.type == "cuda" and torch.backends.cudnn.enabled


def _in_one_format(input: Value, weight: Value, *others: Value) -> list[Value]:
    """Channels-last if the input or the weight is, which also makes the results so; never for float64."""
    if input.dtype is torch.float64 or input.ndim == 3:
        return [input, weight, *others]
    formats = [f for f in (suggested_format(input), suggested_format(weight)) if f is not torch.contiguous_format]
    return [with_format(a, *formats[:1]) for a in (input, weight, *others)]


def _adds_bias_itself(input: Value, weight: Value, transposed: bool, groups: int) -> bool:
    """PyTorch has its own kernel for a depthwise convolution that is not channels-last. It rounds after the bias."""
    contiguous = suggested_format(input) is suggested_format(weight) is torch.contiguous_format
    return groups == input.shape[1] > 1 and contiguous and not transposed


@implements("convolution.default")
def convolution(input: Value, weight: Value, bias: Value | None, *geometry: Any) -> Value:
    """`geometry` is stride, padding, dilation, transposed, output padding and groups."""
    apart = _uses_cudnn(input, weight)
    if apart and bias is not None:
        apart = (bias.ndim, bias.dtype) == (1, input.dtype) and not _adds_bias_itself(input, weight, *geometry[3::2])
    if not apart:
        return library_call(prims.convolution, aten.convolution.default, input, weight, bias, *geometry)
    output = library_call(prims.convolution, aten.convolution.default, *_in_one_format(input, weight), None, *geometry)
    if bias is None:
        return output
    if bias.shape[0] != output.shape[1]:
        raise RuntimeError(f"expected a bias of {output.shape[1]} elements, but got shape {list(bias.shape)}")
    return with_strides(output + reshaped(bias, bias.shape + (1,) * (output.ndim - 2)), output.strides)


@implements("_convolution.default")
def _with_backend_flags(input: Value, weight: Value, bias: Value | None, *rest: Any) -> Value:
    return convolution(input, weight, bias, *rest[:6])


@implements("convolution_backward.default")
def _backward(grad: Value, input: Value, weight: Value, bias_sizes: Sequence[int] | None, *rest: Any) -> tuple:
    op, (*geometry, mask) = aten.convolution_backward.default, rest
    if not _uses_cudnn(input, weight):
        results = library_call(prims.convolution_backward, op, grad, input, weight, bias_sizes, *rest)
        return tuple([result if wanted else None for result, wanted in zip(results, mask)])
    input, weight, grad = _in_one_format(input, weight, grad)
    results = (None, None)
    if mask[0] or mask[1]:
        without_bias = (mask[0], mask[1], False)
        results = library_call(prims.convolution_backward, op, grad, input, weight, None, *geometry, without_bias)
    of_input, of_weight = (result if wanted else None for result, wanted in zip(results, mask[:2]))
    return of_input, of_weight, sum(grad, (0, *range(2, grad.ndim))) if mask[2] else None
