"""Reductions and the scan. A reduction takes ascending dims, at least one, drops them, and keeps the dtype."""

from collections.abc import Callable

import torch

from prims.elementwise import category
from prims.layout import Shape
from prims.prim import Kind, Prim, Spec, declare


def _reduction(name: str, accepts: str, aten: Callable, doc: str, empty_ok: bool = True) -> Prim:
    def meta(a: Spec, dims: Shape) -> Spec:
        if not dims or list(dims) != sorted(set(dims)) or dims[0] < 0 or dims[-1] >= len(a.shape):
            raise RuntimeError(f"prims.{name} needs ascending dims of shape {a.shape}, but got {dims}")
        if category(a.dtype) not in accepts:
            raise NotImplementedError(f"{name} is not defined for {a.dtype}")
        if not empty_ok and any(a.shape[dim] == 0 for dim in dims):
            raise IndexError(f"{name} has no identity, so it cannot reduce an empty dim of shape {a.shape}")
        shape = tuple([n for dim, n in enumerate(a.shape) if dim not in dims])
        return Spec.contiguous(shape, torch.int64 if name.startswith("arg") else a.dtype, a.device)

    return Prim(name, Kind.REDUCTION, meta, aten, doc)


def _last(a: torch.Tensor, dims: Shape) -> torch.Tensor:
    """`a` with `dims` merged into its last dim."""
    return a.movedim(dims, tuple(range(-len(dims), 0))).flatten(-len(dims))


def _var(a: torch.Tensor, dims: Shape) -> torch.Tensor:
    return (a - a.mean(dims, keepdim=True)).square().mean(dims)


def _sum_exp(a: torch.Tensor, dims: Shape) -> torch.Tensor:
    return (a - a.amax(dims, keepdim=True)).exp().sum(dims)


sum = _reduction("sum", "ifc", lambda a, dims: a.sum(dims, dtype=a.dtype), "The sum.")
prod = _reduction("prod", "ifc", lambda a, dims: _last(a, dims).prod(-1, dtype=a.dtype), "The product.")
amax = _reduction("amax", "bif", torch.amax, "The largest value, or NaN if there is one.", False)
amin = _reduction("amin", "bif", torch.amin, "The smallest value, or NaN if there is one.", False)
argmax = _reduction(
    "argmax", "if", lambda a, dims: _last(a, dims).argmax(-1), "The first row-major position of `amax`.", False
)
argmin = _reduction(
    "argmin", "if", lambda a, dims: _last(a, dims).argmin(-1), "The first row-major position of `amin`.", False
)
mean = _reduction("mean", "f", torch.mean, "The mean. Beside `var` of the same operand it needs no pass of its own.")
var = _reduction("var", "f", _var, "The mean squared distance from the mean, with no correction.")
sum_exp = _reduction("sum_exp", "f", _sum_exp, "`sum(exp(a - amax(a)))`, which takes one pass.", False)

_SCANS: dict[str, Callable] = {
    "sum": lambda a, dim: a.cumsum(dim, dtype=a.dtype),
    "prod": lambda a, dim: a.cumprod(dim, dtype=a.dtype),
    "amax": lambda a, dim: a.cummax(dim).values,
    "amin": lambda a, dim: a.cummin(dim).values,
    "logsumexp": torch.logcumsumexp,
}


@declare(Kind.SCAN, lambda a, dim, combine: _SCANS[combine](a, dim))
def scan(a: Spec, dim: int, combine: str) -> Spec:
    """The running sum, prod, amax, amin or logsumexp along `dim`, each element included."""
    if combine not in _SCANS or not 0 <= dim < len(a.shape):
        raise ValueError(f"prims.scan takes a dim of {a.shape} and one of {list(_SCANS)}, not {dim} and {combine!r}")
    return Spec.contiguous(a.shape, a.dtype, a.device)
