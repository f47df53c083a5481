"""What all losses share: they are computed and reduced in the wide dtype, and rounded once, at the end."""

from collections.abc import Callable
from typing import Any

import torch

from refs.core.promotion import demote, opmath, result_dtype, to_dtype
from refs.core.value import Value
from refs.reductions import mean, sum
from refs.reductions.dims import contiguous, require_float

NONE, MEAN, SUM = 0, 1, 2  # as ATen numbers the reductions


def reduction_code(reduction: str, size_average: bool | None = None, reduce: bool | None = None) -> int:
    """ATen's number for a reduction. The two deprecated flags win where either is given."""
    if size_average is not None or reduce is not None:
        return NONE if reduce is False else SUM if size_average is False else MEAN
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"{reduction} is not a valid value for reduction; use 'none', 'mean' or 'sum'")
    return ("none", "mean", "sum").index(reduction)


def reduced(losses: Value, reduction: int, dtype: torch.dtype | None = None) -> Value:
    result = mean(losses) if reduction == MEAN else sum(losses) if reduction == SUM else losses
    return result if dtype is None else demote(result, dtype)


def _widened(operands: tuple[Value | None, ...]) -> tuple[torch.dtype, list[Any]]:
    dtype = result_dtype(*[a for a in operands if a is not None])
    return dtype, [None if a is None else to_dtype(a, opmath(dtype)) for a in operands]


def loss(name: str, formula: Callable[..., Value], reduction: int, *operands: Value | None) -> Value:
    """An elementwise formula of the promoted operands, reduced."""
    dtype, wide = _widened(operands)
    require_float(name, wide[0])
    return reduced(formula(*wide), reduction, dtype)


def loss_gradient(
    derivative: Callable[..., Value], reduction: int, grad: Value, input: Value, *others: Value | None
) -> Value:
    """The gradient of `loss` for its input, from the derivative of the formula."""
    _, wide = _widened((input, *others))
    grad = to_dtype(grad, wide[0].dtype)
    if reduction == MEAN and input.numel():
        grad = grad * (1 / input.numel())
    return contiguous(demote(derivative(*wide) * grad, input.dtype))
