"""Polynomials for the smooth pieces of special functions.

No coefficient is written down. Each piece is fitted, when it is first used, to its definition in high precision,
and keeps as many terms as its dtype can tell.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

import prims
from refs.core.value import Value

Definition = Callable[[Any, Any], Any]  # takes an mpmath context and a point
_NODES = {torch.float32: 20, torch.float64: 36}


@functools.cache
def _chebyshev_coefficients(definition: Definition, low: float, high: float, dtype: torch.dtype) -> list[float]:
    import mpmath  # here, as most programs never need it

    mp = mpmath.mp.clone()
    mp.dps = 30
    count = _NODES[dtype]
    angles = [mp.pi * (i + 0.5) / count for i in range(count)]
    values = [definition(mp, low + (high - low) * (mp.cos(angle) + 1) / 2) for angle in angles]
    series = [float(mp.fdot(values, [mp.cos(k * angle) for angle in angles]) * 2 / count) for k in range(count)]
    series[0] /= 2
    negligible = max(map(abs, series)) * torch.finfo(dtype).eps / 32
    while len(series) > 2 and abs(series[-1]) < negligible:
        series.pop()
    return series


def fitted(definition: Definition, low: float, high: float) -> Callable[[Value], Value]:
    """A function that equals `definition` between `low` and `high`, by Clenshaw's sum of its Chebyshev series."""

    def evaluate(x: Value) -> Value:
        first, *middle, last = _chebyshev_coefficients(definition, low, high, x.dtype)
        twice = prims.fma(x, 4 / (high - low), -2 * (high + low) / (high - low))
        current: Any = last
        previous: Any = 0.0
        for coefficient in reversed(middle):
            current, previous = prims.fma(twice, current, _less(coefficient, previous)), current
        return prims.fma(prims.mul(twice, 0.5), current, _less(first, previous))

    return evaluate


def _less(number: float, other: Value | float) -> Value | float:
    return prims.sub(number, other) if isinstance(other, Value) else number - other


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """By Horner's rule. There are two coefficients or more, and the constant one comes first."""
    result: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        result = prims.fma(x, result, coefficient)
    return result
