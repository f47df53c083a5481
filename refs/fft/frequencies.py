"""Which frequency each element of a spectrum stands for, and the shifts that put zero in the middle."""

from typing import Any

import torch

import prims
from refs.core.promotion import demote, opmath, to_dtype
from refs.core.registry import ref
from refs.core.shapes import canonical_dim
from refs.core.value import REFS, Value
from refs.reductions.dims import Dims, require_inexact


def _frequencies(count: int, n: int, d: float, wraps: bool, dtype: torch.dtype | None, options: dict) -> Value:
    dtype = dtype or torch.get_default_dtype()
    require_inexact("fftfreq", dtype)
    steps = REFS["arange"](count, **options)
    steps = prims.where(steps < (n + 1) // 2, steps, steps - n) if wraps else steps
    return demote(to_dtype(steps, opmath(dtype)) * (1 / (n * d) if n * d else float("inf")), dtype)


@ref("fft_fftfreq", out=True, method=False)
def fftfreq(n: int, d: float = 1.0, *, dtype: torch.dtype | None = None, **options: Any) -> Value:
    """The frequencies of `fft` for `n` samples that lie `d` apart. The options are those of `arange`."""
    return _frequencies(n, n, d, True, dtype, options)


@ref("fft_rfftfreq", out=True, method=False)
def rfftfreq(n: int, d: float = 1.0, *, dtype: torch.dtype | None = None, **options: Any) -> Value:
    """The frequencies of `rfft` for `n` samples that lie `d` apart. The options are those of `arange`."""
    return _frequencies(n // 2 + 1, n, d, False, dtype, options)


def _shift(input: Value, dim: Dims, inverse: bool) -> Value:
    named = range(input.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    dims = [canonical_dim(d, input.ndim) for d in named]
    return input.roll([(input.shape[d] + inverse) // 2 for d in dims], dims)


@ref(method=False)
def fftshift(input: Value, dim: Dims = None) -> Value:
    """Rolls a spectrum so that its frequencies rise, with zero in the middle."""
    return _shift(input, dim, False)


@ref(method=False)
def ifftshift(input: Value, dim: Dims = None) -> Value:
    """Undoes `fftshift`."""
    return _shift(input, dim, True)
