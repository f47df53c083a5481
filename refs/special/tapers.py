"""The window functions of signal processing. A periodic one is the symmetric one of one more point, less its last."""

import math
from collections.abc import Callable
from typing import Any

import torch

import prims
from refs.core.promotion import opmath, to_dtype
from refs.core.registry import implements
from refs.core.value import Value
from refs.movement.options import canonical_device, factory
from refs.special.bessel import i0


def _window(name: str) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """The formula gets each point's position, from -1 to 1, and the operator's further arguments."""

    def register(formula: Callable[..., Value]) -> Callable[..., Value]:
        @implements(name)
        @factory
        def window(length: int, periodic: bool = True, *shape: float, dtype: Any = None, device: Any = None) -> Value:
            dtype, device = dtype or torch.get_default_dtype(), canonical_device(device)
            if not (dtype.is_floating_point or dtype.is_complex) or length < 0:
                raise RuntimeError(f"{name} needs a floating point dtype and a length of at least 0: {dtype}, {length}")
            if dtype.is_complex:
                raise NotImplementedError(f"{name} is not implemented for {dtype}")
            if length < 2:
                return prims.full((length,), 1, dtype, device)
            steps = length if periodic else length - 1
            position = to_dtype(prims.iota(length, device) * 2 - steps, opmath(dtype)) / steps
            return to_dtype(formula(position, *shape), dtype)

        return formula

    return register


@_window("hamming_window")
def _hamming(x: Value, alpha: float = 0.54, beta: float = 0.46) -> Value:
    return alpha + beta * prims.cos(x * math.pi)


@_window("hann_window")
def _hann(x: Value) -> Value:
    return _hamming(x, 0.5, 0.5)


@_window("blackman_window")
def _blackman(x: Value) -> Value:
    return _hamming(x, 0.42, 0.5) + 0.08 * prims.cos(x * (2 * math.pi))


@_window("bartlett_window")
def _bartlett(x: Value) -> Value:
    return 1 - abs(x)


@_window("kaiser_window")
def _kaiser(x: Value, beta: float = 12.0) -> Value:
    return i0(beta * prims.sqrt(abs((1 - x) * (1 + x)))) / i0(prims.full((), beta, x.dtype, x.device))
