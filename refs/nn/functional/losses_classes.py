"""Losses whose target names classes. A class out of range is an error, raised by the gather that reads it."""

from math import prod
from typing import Any

import torch

import prims
from prims.layout import Shape
from prims.sizes import equal
from refs.core.promotion import demote, to_dtype, widen
from refs.core.registry import implements, ref
from refs.core.value import Value
from refs.nn.functional.linear import linear
from refs.nn.functional.losses_reduction import MEAN, NONE, reduced, reduction_code
from refs.reductions import log_softmax, sum
from refs.reductions.dims import contiguous, reduce, require_float, reshaped, spread


def _positions(shape: Shape, dim: int, device: torch.device) -> Value:
    return prims.broadcast_in_dim(prims.iota(shape[dim], device), shape, (dim,))


def _class_dim(input: Value) -> int:
    return int(input.ndim > 1)


def _pick(input: Value, classes: Value) -> Value:
    """Each sample's element for its class."""
    indices = [_positions(classes.shape, dim, input.device) for dim in range(classes.ndim)]
    indices.insert(_class_dim(input), classes)
    return prims.gather(input, tuple(indices))


def _is_class(input: Value, classes: Value) -> Value:
    """True where `_pick` reads."""
    dim = _class_dim(input)
    dtype = torch.int32 if input.shape[dim] < 2**31 else torch.int64  # a GPU compares 64 bits in two steps
    every = prims.broadcast_in_dim(to_dtype(prims.iota(input.shape[dim], input.device), dtype), input.shape, (dim,))
    return prims.eq(every, spread(to_dtype(classes, dtype), input, (dim,)))


def _check_weight(input: Value, weight: Value | None) -> None:
    count = input.shape[_class_dim(input)]
    if weight is not None and (weight.shape != (count,) or weight.dtype is not input.dtype):
        raise RuntimeError(
            f"weight should be {input.dtype} and defined for all {count} classes or none, "
            f"but is {weight.dtype} of shape {list(weight.shape)}"
        )


def _targets(input: Value, target: Value, weight: Value | None, ignore_index: int) -> tuple[Value, Value, Any]:
    """Each sample's class (0 where it is ignored), whether it counts, and its weight or None."""
    require_float("nll_loss", input)
    if target.dtype not in (torch.int64, torch.uint8):
        raise RuntimeError(f"expected target dtype to be Long or Byte, but got {target.dtype}")
    if input.ndim == 1 and target.shape == (1,):
        target = reshaped(target, ())
    if not input.ndim or target.shape != (input.shape[:1] + input.shape[2:] if input.ndim > 1 else ()):
        raise RuntimeError(f"size mismatch (got input: {list(input.shape)}, target: {list(target.shape)})")
    _check_weight(input, weight)
    target = to_dtype(target, torch.int64)
    counts = prims.ne(target, ignore_index)
    classes = prims.where(counts, target, 0)
    return classes, counts, None if weight is None else widen(prims.gather(weight, (classes,)))


@implements("nll_loss_forward", "nll_loss2d_forward")
def _nll(input: Value, target: Value, weight: Value | None, reduction: int, ignore_index: int) -> tuple[Value, Value]:
    classes, counts, weights = _targets(input, target, weight, ignore_index)
    losses = prims.neg(widen(_pick(input, classes)))
    losses = prims.where(counts, losses if weights is None else prims.mul(losses, weights), 0)
    if reduction == NONE and input.ndim > 1:
        return contiguous(demote(losses, input.dtype)), prims.full((), 0, input.dtype, input.device)
    dims = tuple(range(losses.ndim))
    total = reduce(prims.sum, losses, dims)
    weights = to_dtype(counts, total.dtype) if weights is None else prims.where(counts, weights, 0)
    total_weight = reduce(prims.sum, weights, dims)
    total = prims.div(total, total_weight) if reduction == MEAN else total
    return demote(total, input.dtype), demote(total_weight, input.dtype)


@implements("nll_loss_backward", "nll_loss2d_backward")
def _nll_backward(
    grad_output: Value, input: Value, target: Value, weight: Value | None, reduction: int, ignore_index: int,
    total_weight: Value,
) -> Value:  # fmt: skip
    classes, counts, weights = _targets(input, target, weight, ignore_index)
    grad = prims.neg(widen(reshaped(grad_output, classes.shape if reduction == NONE else ())))
    if reduction == MEAN:
        grad = prims.div(grad, widen(reshaped(total_weight, ())))
    if reduction != NONE:
        grad = prims.broadcast_in_dim(grad, classes.shape, ())
    grad = prims.where(counts, grad if weights is None else prims.mul(grad, weights), 0)
    result = prims.where(_is_class(input, classes), spread(grad, input, (_class_dim(input),)), 0)
    return contiguous(demote(result, input.dtype))


@ref(method=False)
def nll_loss(
    input: Value, target: Value, weight: Value | None = None, size_average: bool | None = None,
    ignore_index: int = -100, reduce: bool | None = None, reduction: str = "mean",
) -> Value:  # fmt: skip
    """`-input[target] * weight[target]`, with classes along dim 1. The mean divides by the weights that count."""
    if not input.ndim:
        raise ValueError("Expected 1 or more dimensions (got 0)")
    if input.ndim > 1 and target.shape[:1] != input.shape[:1]:
        raise ValueError(f"Expected input batch_size ({input.shape[0]}) to match target shape {list(target.shape)}")
    return _nll(input, target, weight, reduction_code(reduction, size_average, reduce), ignore_index)[0]


@ref(method=False)
def cross_entropy(
    input: Value, target: Value, weight: Value | None = None, size_average: bool | None = None,
    ignore_index: int = -100, reduce: bool | None = None, reduction: str = "mean", label_smoothing: float = 0.0,
) -> Value:  # fmt: skip
    """`nll_loss` of `log_softmax`. The target holds classes, or probabilities in the shape of the input."""
    if label_smoothing > 1:
        raise RuntimeError(f"label_smoothing must be between 0.0 and 1.0. Got: {label_smoothing}")
    code, dim = reduction_code(reduction, size_average, reduce), _class_dim(input)
    logs = log_softmax(widen(input), dim)
    _check_weight(input, weight)
    count, weight = input.shape[dim], None if weight is None else widen(weight)
    weighted = logs if weight is None else logs * prims.broadcast_in_dim(weight, logs.shape, (dim,))
    if equal(target.shape, input.shape) and (input.ndim > 1 or target.dtype.is_floating_point):
        if not target.dtype.is_floating_point or ignore_index >= 0:
            raise RuntimeError("a target of class probabilities must be floating point, and has no ignore_index")
        smoothed = widen(target) * (1 - label_smoothing) + label_smoothing / count if label_smoothing > 0 else target
        return reduced(-sum(weighted * smoothed, dim), code, torch.promote_types(input.dtype, target.dtype))
    result = nll_loss(logs, target, weight, size_average, ignore_index, reduce, reduction)
    if label_smoothing > 0:
        uniform = prims.where(_targets(logs, target, weight, ignore_index)[1], -sum(weighted, dim), 0)
        uniform = uniform if code == NONE else sum(uniform)
        if code == MEAN:
            uniform = uniform / _nll(logs, target, weight, MEAN, ignore_index)[1]
        result = result * (1 - label_smoothing) + uniform * (label_smoothing / count)
    return demote(result, input.dtype)


@ref(method=False)
def linear_cross_entropy(
    input: Value, linear_weight: Value, target: Value, *, linear_bias: Value | None = None, weight: Value | None = None,
    reduction: str = "mean", ignore_index: int | None = None, label_smoothing: float = 0.0, options: Any = None,
) -> Value:  # fmt: skip
    """`cross_entropy` of `linear`. The executor decides on chunks, so `options` has no effect."""
    if input.ndim not in (1, 2) or linear_weight.ndim < 2 or input.shape[-1] != linear_weight.shape[-1]:
        raise RuntimeError(f"input {list(input.shape)} does not fit linear_weight {list(linear_weight.shape)}")
    scores = linear_weight.shape[:-1]  # the classes, then any positions that have a loss of their own
    if linear_bias is not None and not equal(linear_bias.shape, scores):
        raise RuntimeError(f"expected a linear_bias of {list(scores)}, got {list(linear_bias.shape)}")
    if len(scores) > input.ndim == 1:
        raise RuntimeError(f"a linear_weight of {list(linear_weight.shape)} needs a batch of inputs")
    shape = (*input.shape[:-1], *scores)
    if ignore_index is not None and equal(target.shape, shape):
        raise RuntimeError("a target of class probabilities has no ignore_index")
    matrix = reshaped(linear_weight, (prod(scores), input.shape[-1]))
    logits = linear(input, matrix, None if linear_bias is None else reshaped(linear_bias, matrix.shape[:1]))
    ignored = -100 if ignore_index is None else ignore_index
    return cross_entropy(reshaped(logits, shape), target, weight, None, ignored, None, reduction, label_smoothing)


def _rows(name: str, input: Value) -> Value:
    """The input as a matrix with a row for each sample."""
    require_float(name, input)
    if input.ndim > 2 or input.shape[-1:] == (0,):
        raise RuntimeError(f"Expected non-empty vector or matrix with optional 0-dim batch size, got {input.shape}")
    return widen(reshaped(input, (1,) * (2 - input.ndim) + input.shape))


def _margins(input: Value, target: Value, p: float, margin: float, weight: Value | None) -> tuple[Value, Value, Any]:
    """By how much each other class comes too near the target's, where the target is, and each sample's factor."""
    x = _rows("multi_margin_loss", input)
    if p not in (1, 2):
        raise RuntimeError(f"multi_margin_loss: only p == 1 and p == 2 supported, but got {p}")
    if target.ndim > 1 or target.numel() != x.shape[0]:
        raise RuntimeError(f"inconsistent target size, expected {x.shape[0]} but got {list(target.shape)}")
    if weight is not None and (weight.ndim > 1 or weight.numel() != x.shape[1]):
        raise RuntimeError(f"inconsistent weight size, expected {x.shape[1]} but got {list(weight.shape)}")
    classes = reshaped(target, x.shape[:1])
    is_target, excess = _is_class(x, classes), spread(margin - _pick(x, classes), x, (1,)) + x
    factor: Any = 1 / x.shape[1]
    if weight is not None:
        factor = widen(prims.gather(reshaped(weight, x.shape[1:]), (classes,))) * factor
    return prims.where((excess > 0) & ~is_target, excess, 0), is_target, factor


@implements("multi_margin_loss")
def _multi_margin(
    input: Value, target: Value, p: float = 1, margin: float = 1, weight: Value | None = None, reduction: int = MEAN
) -> Value:
    excess, _, factor = _margins(input, target, p, margin, weight)
    losses = sum(excess if p == 1 else excess * excess, 1) * factor
    return reduced(reshaped(losses, target.shape), reduction, input.dtype)


def _sample_gradients(grad_output: Value, samples: int, reduction: int) -> Value:
    grad = widen(reshaped(grad_output, (samples,) if reduction == NONE else ()))
    grad = grad * (1 / samples) if reduction == MEAN and samples else grad
    return grad if reduction == NONE else prims.broadcast_in_dim(grad, (samples,), ())


@implements("multi_margin_loss_backward")
def _multi_margin_backward(
    grad_output: Value, input: Value, target: Value, p: float, margin: float, weight: Value | None = None,
    reduction: int = MEAN,
) -> Value:  # fmt: skip
    excess, is_target, factor = _margins(input, target, p, margin, weight)
    slopes = to_dtype(excess > 0, excess.dtype) if p == 1 else 2 * excess
    slopes = prims.where(is_target, spread(-sum(slopes, 1), slopes, (1,)), slopes)
    grad = _sample_gradients(grad_output, excess.shape[0], reduction) * factor
    return reshaped(contiguous(demote(slopes * spread(grad, slopes, (1,)), input.dtype)), input.shape)


@ref(method=False)
def multi_margin_loss(
    input: Value, target: Value, p: int = 1, margin: float = 1.0, weight: Value | None = None,
    size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean",
) -> Value:  # fmt: skip
    """The mean over the classes of `max(0, margin - input[target] + input[other]) ** p`."""
    if p not in (1, 2) or (weight is not None and weight.ndim != 1):
        raise ValueError("multi_margin_loss takes p == 1 or p == 2, and a one-dimensional weight")
    return _multi_margin(input, target, p, margin, weight, reduction_code(reduction, size_average, reduce))


def _label_margins(input: Value, target: Value) -> tuple[Value, Value, Value]:
    """Over (sample, label, class): by how much the class comes too near, and whether it is the label's own.

    Then, over (sample, class), whether it is any label's. A sample's labels end at the first negative one.
    """
    x = _rows("multilabel_margin_loss", input)
    if target.ndim > max(input.ndim, 1) or target.numel() != x.numel() or (input.ndim == 2 and target.shape != x.shape):
        raise RuntimeError(f"inconsistent target size: {list(target.shape)} for input of size: {list(input.shape)}")
    labels, cube = reshaped(target, x.shape), (*x.shape, x.shape[1])
    given = prims.scan(labels, 1, "amin") >= 0
    scores = prims.gather(x, (_positions(x.shape, 0, x.device), prims.where(given, labels, 0)))
    given, labels, scores = (prims.broadcast_in_dim(a, cube, (0, 1)) for a in (given, labels, scores))
    is_own = given & (labels == _positions(cube, 2, x.device))
    is_label = prims.amax(is_own, (1,))
    excess = 1 - scores + spread(x, is_own, (1,))
    return prims.where(given & (excess > 0) & ~spread(is_label, is_own, (1,)), excess, 0), is_own, is_label


@implements("multilabel_margin_loss_forward")
def _multilabel_margin(input: Value, target: Value, reduction: int) -> tuple[Value, Value]:
    excess, _, is_label = _label_margins(input, target)
    losses = reshaped(sum(excess, (1, 2)) / excess.shape[2], input.shape[:-1])
    return reduced(losses, reduction, input.dtype), reshaped(to_dtype(is_label, input.dtype), target.shape)


@implements("multilabel_margin_loss_backward")
def _multilabel_margin_backward(
    grad_output: Value, input: Value, target: Value, reduction: int, is_target: Value
) -> Value:
    excess, is_own, _ = _label_margins(input, target)
    active = to_dtype(excess > 0, excess.dtype)
    slopes = sum(active, 1) - sum(prims.where(is_own, spread(sum(active, 2), active, (2,)), 0), 1)
    grad = _sample_gradients(grad_output, excess.shape[0], reduction) / excess.shape[2]
    return reshaped(contiguous(demote(slopes * spread(grad, slopes, (1,)), input.dtype)), input.shape)


@ref(method=False)
def multilabel_margin_loss(
    input: Value, target: Value, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
) -> Value:
    """`max(0, 1 - input[label] + input[other])`, summed over all such pairs and divided by the number of classes."""
    return _multilabel_margin(input, target, reduction_code(reduction, size_average, reduce))[0]
