"""Losses that compare an input with a target element by element."""

import math

import prims
from refs.core.checks import checked
from refs.core.promotion import to_dtype
from refs.core.registry import implements, ref
from refs.core.shapes import broadcast_shape
from refs.core.value import Value
from refs.nn.functional.losses_reduction import MEAN, loss, loss_gradient, reduced, reduction_code
from refs.pointwise import where
from refs.reductions import mean, sum
from refs.reductions.dims import require_float, reshaped


def _require_same_shape(input: Value, target: Value) -> None:
    if input.shape != target.shape:
        raise ValueError(f"Target size ({list(target.shape)}) must be the same as input size ({list(input.shape)})")


def _weighted(losses: Value, weight: Value | None) -> Value:
    if weight is not None and broadcast_shape(losses.shape, weight.shape) != losses.shape:
        raise RuntimeError(f"a weight of shape {list(weight.shape)} does not fit losses of shape {list(losses.shape)}")
    return losses if weight is None else losses * weight


def _weighted_mean(losses: Value, weight: Value, reduction: int) -> Value:
    _require_same_shape(losses, weight)
    return sum(losses * weight) / sum(weight) if reduction == MEAN else reduced(losses * weight, reduction)


def _log_sigmoid(x: Value) -> Value:
    return prims.minimum(x, 0) - prims.log1p(prims.exp(-prims.abs(x)))


@implements("mse_loss")
def _mse(input: Value, target: Value, reduction: int = MEAN) -> Value:
    return loss("mse_loss", lambda x, y: (x - y).square(), reduction, input, target)


@implements("mse_loss_backward")
def _mse_backward(grad_output: Value, input: Value, target: Value, reduction: int) -> Value:
    return loss_gradient(lambda x, y: 2 * (x - y), reduction, grad_output, input, target)


@ref(method=False)
def mse_loss(
    input: Value, target: Value, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean",
    weight: Value | None = None,
) -> Value:  # fmt: skip
    """`(input - target) ** 2`."""
    code = reduction_code(reduction, size_average, reduce)
    return _mse(input, target, code) if weight is None else _weighted_mean((input - target).square(), weight, code)


@ref(method=False)
def l1_loss(
    input: Value, target: Value, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean",
    weight: Value | None = None,
) -> Value:  # fmt: skip
    """`abs(input - target)`."""
    code, losses = reduction_code(reduction, size_average, reduce), abs(input - target)
    return reduced(losses, code) if weight is None else _weighted_mean(losses, weight, code)


@implements("smooth_l1_loss")
def _smooth_l1(input: Value, target: Value, reduction: int = MEAN, beta: float = 1.0) -> Value:
    if beta < 0:
        raise RuntimeError(f"smooth_l1_loss does not support negative values for beta, but got {beta}")

    def formula(x: Value, y: Value) -> Value:
        error = abs(x - y)
        return prims.where(error < beta, error * error * (0.5 / beta), error - 0.5 * beta) if beta else error

    return loss("smooth_l1_loss", formula, reduction, input, target)


@implements("smooth_l1_loss_backward")
def _smooth_l1_backward(grad_output: Value, input: Value, target: Value, reduction: int, beta: float) -> Value:
    def derivative(x: Value, y: Value) -> Value:
        return ((x - y) / beta).clamp(-1, 1) if beta else (x - y).sign()

    return loss_gradient(derivative, reduction, grad_output, input, target)


@ref(method=False)
def smooth_l1_loss(
    input: Value, target: Value, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean",
    beta: float = 1.0,
) -> Value:  # fmt: skip
    """`error ** 2 / (2 * beta)` where the absolute error is below `beta`, else `error - beta / 2`."""
    if beta == 0:
        return l1_loss(input, target, size_average, reduce, reduction)
    return _smooth_l1(input, target, reduction_code(reduction, size_average, reduce), beta)


@implements("huber_loss")
def _huber(input: Value, target: Value, reduction: int = MEAN, delta: float = 1.0) -> Value:
    if delta <= 0:
        raise RuntimeError(f"huber_loss does not support non-positive values for delta, but got {delta}")

    def formula(x: Value, y: Value) -> Value:
        error = abs(x - y)
        return prims.where(error < delta, 0.5 * error * error, delta * (error - 0.5 * delta))

    return loss("huber_loss", formula, reduction, input, target)


@implements("huber_loss_backward")
def _huber_backward(grad_output: Value, input: Value, target: Value, reduction: int, delta: float) -> Value:
    return loss_gradient(lambda x, y: (x - y).clamp(-delta, delta), reduction, grad_output, input, target)


@ref(method=False)
def huber_loss(
    input: Value, target: Value, reduction: str = "mean", delta: float = 1.0, weight: Value | None = None
) -> Value:
    """`error ** 2 / 2` where the absolute error is below `delta`, else `delta * (error - delta / 2)`."""
    if weight is None:
        return _huber(input, target, reduction_code(reduction), delta)
    _require_same_shape(input, weight)
    return reduced(huber_loss(input, target, "none", delta) * weight, reduction_code(reduction))


@implements("soft_margin_loss")
def _soft_margin(input: Value, target: Value, reduction: int = MEAN) -> Value:
    losses = loss("soft_margin_loss", lambda x, y: prims.log1p(prims.exp(-x * y)), reduction, input, target)
    return to_dtype(losses, input.dtype)


@implements("soft_margin_loss_backward")
def _soft_margin_backward(grad_output: Value, input: Value, target: Value, reduction: int) -> Value:
    return loss_gradient(lambda x, y: -y * prims.sigmoid(-x * y), reduction, grad_output, input, target)


@ref(method=False)
def soft_margin_loss(
    input: Value, target: Value, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
) -> Value:
    """`log(1 + exp(-input * target))`."""
    return _soft_margin(input, target, reduction_code(reduction, size_average, reduce))


@implements("binary_cross_entropy")
def _binary(input: Value, target: Value, weight: Value | None = None, reduction: int = MEAN) -> Value:
    if input.dtype is not target.dtype or input.numel() != target.numel():
        raise RuntimeError(f"binary_cross_entropy needs a target like the input, but got {input} and {target}")

    def formula(p: Value, y: Value, w: Value | None) -> Value:
        p, y = (checked(a, (a >= 0) & (a <= 1), "input and target should be between 0 and 1") for a in (p, y))
        return _weighted((y - 1) * prims.log1p(-p).clamp_min(-100) - y * prims.log(p).clamp_min(-100), w)

    losses = loss("binary_cross_entropy", formula, reduction, input, reshaped(target, input.shape), weight)
    return to_dtype(losses, input.dtype)


@implements("binary_cross_entropy_backward")
def _binary_backward(
    grad_output: Value, input: Value, target: Value, weight: Value | None = None, reduction: int = MEAN
) -> Value:
    def derivative(p: Value, y: Value, w: Value | None) -> Value:
        return _weighted((p - y) / ((1 - p) * p).clamp_min(1e-12), w)

    return loss_gradient(derivative, reduction, grad_output, input, reshaped(target, input.shape), weight)


@ref(method=False)
def binary_cross_entropy(
    input: Value, target: Value, weight: Value | None = None, size_average: bool | None = None,
    reduce: bool | None = None, reduction: str = "mean",
) -> Value:  # fmt: skip
    """`-target * log(input) - (1 - target) * log(1 - input)`, with each logarithm at least -100."""
    _require_same_shape(input, target)
    return _binary(input, target, weight, reduction_code(reduction, size_average, reduce))


@implements("binary_cross_entropy_with_logits")
def _binary_with_logits(
    input: Value, target: Value, weight: Value | None = None, pos_weight: Value | None = None, reduction: int = MEAN
) -> Value:
    def formula(x: Value, y: Value, w: Value | None, positive: Value | None) -> Value:
        logs = _weighted(_log_sigmoid(x), None if positive is None else (positive - 1) * y + 1)
        return _weighted((1 - y) * x - logs, w)

    require_float("binary_cross_entropy_with_logits", input, target)
    losses = loss("binary_cross_entropy_with_logits", formula, reduction, input, target, weight, pos_weight)
    return to_dtype(losses, target.dtype)


@ref(method=False)
def binary_cross_entropy_with_logits(
    input: Value, target: Value, weight: Value | None = None, size_average: bool | None = None,
    reduce: bool | None = None, reduction: str = "mean", pos_weight: Value | None = None,
) -> Value:  # fmt: skip
    """`binary_cross_entropy` of `sigmoid(input)`, without its overflow. `pos_weight` scales the positive term."""
    _require_same_shape(input, target)
    return _binary_with_logits(input, target, weight, pos_weight, reduction_code(reduction, size_average, reduce))


@ref(method=False)
def multilabel_soft_margin_loss(
    input: Value, target: Value, weight: Value | None = None, size_average: bool | None = None,
    reduce: bool | None = None, reduction: str = "mean",
) -> Value:  # fmt: skip
    """The mean over the last dim of `binary_cross_entropy_with_logits`."""

    def formula(x: Value, y: Value, w: Value | None) -> Value:
        losses = -(y * _log_sigmoid(x) + (1 - y) * _log_sigmoid(-x))
        return mean(losses if w is None else losses * w, -1)

    code = reduction_code(reduction, size_average, reduce)
    return loss("multilabel_soft_margin_loss", formula, code, input, target, weight)


@ref(method=False)
def kl_div(
    input: Value, target: Value, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean",
    log_target: bool = False,
) -> Value:  # fmt: skip
    """`target * (log(target) - input)`. The reduction `"batchmean"` divides the sum by the size of dim 0."""

    def formula(x: Value, y: Value) -> Value:
        return prims.exp(y) * (y - x) if log_target else y.xlogy(y) - y * x

    require_float("kl_div", input, target)
    per_batch = reduction == "batchmean"
    code = reduction_code("sum" if per_batch else reduction, size_average, reduce)
    result = loss("kl_div", formula, code, input, target)
    return result / input.shape[0] if per_batch and input.ndim else result


@ref(method=False)
def poisson_nll_loss(
    input: Value, target: Value, log_input: bool = True, full: bool = False, size_average: bool | None = None,
    eps: float = 1e-8, reduce: bool | None = None, reduction: str = "mean",
) -> Value:  # fmt: skip
    """The negative log likelihood of a Poisson count. `full` adds Stirling's term for `log(target!)`."""
    losses = input.exp() - target * input if log_input else input - target * (input + eps).log()
    if full:
        stirling = target * target.log() - target + 0.5 * (2 * math.pi * target).log()
        losses = losses + where(target <= 1, 0, stirling)
    return reduced(losses, reduction_code(reduction, size_average, reduce))
