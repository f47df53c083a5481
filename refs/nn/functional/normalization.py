"""The normalisation layers as functions. Each checks what `torch.nn.functional` checks, and drops the statistics."""

import math
from collections.abc import Sequence

import torch

import prims
from prims.layout import contiguous_strides
from refs import reductions
from refs.core.mutation import assign
from refs.core.registry import ref
from refs.core.value import Value
from refs.reductions.dims import Dims, reshaped
from refs.reductions.normalization import rms_normalize
from refs.reductions.norms import vector_norm
from refs.torch_hooks import RELEASE


@ref(method=False)
def layer_norm(
    input: Value, normalized_shape: Sequence[int], weight: Value | None = None, bias: Value | None = None,
    eps: float = 1e-5,
) -> Value:  # fmt: skip
    """`(input - mean) / sqrt(variance + eps) * weight + bias`, with statistics over the trailing dims."""
    return reductions.native_layer_norm(input, normalized_shape, weight, bias, eps)[0]


@ref(method=False)
def rms_norm(
    input: Value, normalized_shape: Sequence[int], weight: Value | None = None, eps: float | None = None
) -> Value:
    """`input / sqrt(mean(input ** 2) + eps) * weight`, with the mean over the trailing dims."""
    return rms_normalize(input, normalized_shape, weight, eps)[0]


@ref(method=False)
def group_norm(
    input: Value, num_groups: int, weight: Value | None = None, bias: Value | None = None, eps: float = 1e-5
) -> Value:
    """As `layer_norm` over each sample's each group of channels, with a weight and a bias for each channel."""
    if input.ndim < 2:
        raise RuntimeError(f"Expected at least 2 dimensions for input tensor but received {input.ndim}")
    batch, channels, *space = input.shape
    if channels == 0 and RELEASE >= (2, 14):
        raise RuntimeError("Expected number of channels to be greater than 0, got 0")
    return reductions.native_group_norm(input, weight, bias, batch, channels, math.prod(space), num_groups, eps)[0]


@ref(method=False)
def batch_norm(
    input: Value, running_mean: Value | None, running_var: Value | None, weight: Value | None = None,
    bias: Value | None = None, training: bool = False, momentum: float = 0.1, eps: float = 1e-5,
) -> Value:  # fmt: skip
    """The output of `native_batch_norm`. An empty input leaves the running statistics alone."""
    if training and math.prod(input.shape[:1] + input.shape[2:]) == 1:
        raise ValueError(f"Expected more than 1 value per channel when training, got input size {list(input.shape)}")
    if 0 in input.shape:
        return prims.clone(input, contiguous_strides(input.shape))
    return reductions.native_batch_norm(input, weight, bias, running_mean, running_var, training, momentum, eps)[0]


@ref(method=False)
def instance_norm(
    input: Value, running_mean: Value | None = None, running_var: Value | None = None, weight: Value | None = None,
    bias: Value | None = None, use_input_stats: bool = True, momentum: float = 0.1, eps: float = 1e-5,
) -> Value:  # fmt: skip
    """Batch norm of each sample alone. The running statistics move towards the mean over the samples."""
    batch, channels, *space = input.shape
    if use_input_stats and math.prod(space) == 1:
        raise ValueError(f"Expected more than 1 spatial element when training, got input size {list(input.shape)}")
    mean, var, gain, shift = (None if a is None else a.repeat(batch) for a in (running_mean, running_var, weight, bias))
    merged = reshaped(input.contiguous(), (1, batch * channels, *space))
    output = batch_norm(merged, mean, var, gain, shift, use_input_stats, momentum, eps)
    for running, repeated in ((running_mean, mean), (running_var, var)):
        if use_input_stats and running is not None and repeated is not None:
            assign(running, reductions.mean(reshaped(repeated, (batch, channels)), 0))
    return reshaped(output, input.shape)


@ref(out=True, method=False)
def normalize(input: Value, p: float = 2.0, dim: Dims = 1, eps: float = 1e-12) -> Value:
    """`input` over its norm of order `p` along `dim`, or over `eps` if that is larger."""
    return input / vector_norm(input, p, dim, True).clamp_min(eps)


def _softmax_dim(input: Value, dim: int | None) -> int:
    """Without a dim, torch guesses the channel dim from the rank."""
    return int(input.ndim not in (0, 1, 3)) if dim is None else dim


@ref(method=False)
def softmax(input: Value, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> Value:
    """`exp(input)`, scaled to sum to 1 along `dim`."""
    return reductions.softmax(input, _softmax_dim(input, dim), dtype)


@ref(method=False)
def softmin(input: Value, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> Value:
    """`softmax(-input)`."""
    return reductions.softmax(-input, _softmax_dim(input, dim), dtype)


@ref(method=False)
def log_softmax(input: Value, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> Value:
    """The logarithm of `softmax`, without its underflow."""
    return reductions.log_softmax(input, _softmax_dim(input, dim), dtype)
