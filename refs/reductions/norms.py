"""Vector norms, and the distances that are made of them. A norm is real, whatever it measures."""

import math
from collections.abc import Callable

import torch

import prims
from prims.layout import Shape
from refs.core.promotion import demote, opmath, result_dtype, to_dtype, widen
from refs.core.registry import implements, ref
from refs.core.shapes import canonical_dim, with_format
from refs.core.value import Value
from refs.reductions.dims import Dims, extent, finish, reduce, reduced_dims, require_inexact, root, spread


def power_sum(x: Value, order: float, dims: Shape) -> Value:
    """The sum of `abs(x) ** order`."""
    if order == 2:
        x = prims.abs(x) if x.dtype.is_complex else x
        return reduce(prims.sum, prims.mul(x, x), dims)
    return reduce(prims.sum, prims.abs(x) if order == 1 else prims.abs(x) ** order, dims)


def p_norm(x: Value, order: float, dims: Shape) -> Value:
    """The norm of a value that is already in its computing dtype."""
    if order == 0:
        return reduce(prims.sum, to_dtype(prims.ne(x, 0), x.dtype.to_real()), dims)
    if math.isinf(order):
        return reduce(prims.amax if order > 0 else prims.amin, prims.abs(x), dims)
    if extent(x, dims) == 1:  # the power could overflow where the norm does not
        return reduce(prims.sum, prims.abs(x), dims)
    total = power_sum(x, order, dims)
    return total if order == 1 else root(total, order)


def _measure(
    formula: Callable[..., Value], x: Value, order: float, dim: Dims, keepdim: bool, dtype: torch.dtype | None
) -> Value:
    require_inexact("linalg.vector_norm", x.dtype)
    if isinstance(order, complex):
        raise RuntimeError(f"linalg.vector_norm: Expected a non-complex scalar as the order of norm, but got {order}")
    dims, dtype = reduced_dims(x, dim), dtype or x.dtype
    if dtype.is_complex != x.dtype.is_complex or torch.promote_types(x.dtype, dtype) is not dtype:
        raise RuntimeError(f"linalg.vector_norm: the input's dtype {x.dtype} must convert without loss to {dtype}")
    if extent(x, dims) == 0 and (order < 0 or order == math.inf):
        raise RuntimeError(f"linalg.vector_norm cannot compute the {order} norm of an empty dim: it has no identity")
    return finish(formula(to_dtype(x, opmath(dtype)), order, dims), x, dims, keepdim, dtype.to_real())


@ref("linalg_vector_norm", out=True, method=False)
def vector_norm(
    x: Value, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Value:
    """`sum(abs(x) ** ord) ** (1 / ord)` over `dim`. Order 0 counts nonzeros, and infinite orders take extremes."""
    return _measure(p_norm, x, ord, dim, keepdim, dtype)


@implements("linalg__powsum")
def _powsum(
    x: Value, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Value:
    return _measure(power_sum, x, ord, dim, keepdim, dtype)


@ref("dist")
def dist(input: Value, other: Value, p: float = 2) -> Value:
    """The norm of order `p` of `input - other`."""
    require_inexact("dist", result_dtype(input, other))
    return vector_norm(input - other, p)


@ref("renorm", out=True)
def renorm(input: Value, p: float, dim: int, maxnorm: float) -> Value:
    """`input`, with each slice along `dim` whose norm exceeds `maxnorm` scaled down to it."""
    if isinstance(p, complex) or isinstance(maxnorm, complex) or p <= 0 or maxnorm < 0:
        raise RuntimeError(f"renorm needs a positive real p and a real maxnorm of at least 0, got {p} and {maxnorm}")
    if input.ndim < 2:
        raise RuntimeError(f"renorm: input needs at least 2 dimensions, got {input.ndim}")
    require_inexact("renorm", input.dtype)
    x, dims = widen(input), tuple([d for d in range(input.ndim) if d != canonical_dim(dim, input.ndim)])
    norms = p_norm(x, p, dims)
    factor = prims.where(norms > maxnorm, maxnorm / (norms + 1e-7), 1)
    return with_format(demote(x * spread(factor, x, dims), input.dtype))
