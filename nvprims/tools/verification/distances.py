"""How far apart two tensors are, and how far is too far."""

import math

import torch

SLACK = 4  # times the error of the reference, or of eager, that ours may have
_NOISE = {torch.float64: 1e-11, torch.float32: 1e-5}


def noise(dtype: torch.dtype) -> float:
    """The relative error that says nothing in this dtype."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0.0
    return _NOISE.get(dtype.to_real(), torch.finfo(dtype).eps)


def finite_distance(a: torch.Tensor, b: torch.Tensor, among: torch.Tensor) -> float:
    """The L2 distance relative to `b`, over the elements `among`."""
    a, b = a[among], b[among]
    scale = b.abs().max().clamp_min(1e-300) if b.numel() else 1.0
    return ((a - b).div(scale).norm() / (b / scale).norm().clamp_min(1.0)).item()


def alike_in_kind(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Where both are finite, both are NaN, or they are the same infinity."""
    return (a == b) | (a.isnan() & b.isnan()) | (a.isfinite() & b.isfinite())


def distance(got: torch.Tensor, expected: torch.Tensor) -> float:
    """Relative L2, or for integers the share that differ. It is infinite if they differ in more than values."""
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return math.inf
    if not noise(got.dtype):
        return (got != expected).sum().item() / max(got.numel(), 1)
    wide = torch.complex128 if got.is_complex() else torch.float64
    got, expected = got.to(wide), expected.to(wide)
    return finite_distance(got, expected, got.isfinite()) if alike_in_kind(got, expected).all() else math.inf
