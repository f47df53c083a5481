"""Distances between all pairs of rows. In a kernel the differences never reach memory."""

import math

import torch

import prims
from refs.core.promotion import demote, widen
from refs.core.registry import implements
from refs.core.value import REFS, Value
from refs.library.products import matmul
from refs.reductions import sum
from refs.reductions.dims import contiguous, filled, require_float
from refs.reductions.norms import p_norm


def _differences(x1: Value, x2: Value) -> Value:
    """Over (..., row of x1, row of x2, column)."""
    if min(x1.ndim, x2.ndim) < 2 or x1.shape[-1] != x2.shape[-1] or x1.dtype is not x2.dtype:
        raise RuntimeError(f"cdist needs matrices of one dtype with the same number of columns, but got {x1}, {x2}")
    require_float("cdist", x1)
    return widen(x1).unsqueeze(-2) - widen(x2).unsqueeze(-3)


def _lengths(differences: Value, p: float, dtype: torch.dtype) -> Value:
    if p < 0:
        raise RuntimeError(f"distances need a non-negative p, but got {p}")
    dims = (differences.ndim - 1,)
    if not differences.shape[-1]:
        return filled(differences, dims, 0, dtype)
    # Unlike the norm of order 0, this count keeps a NaN.
    return demote(p_norm(differences, p, dims) if p else prims.sum(abs(differences).ceil().clamp_max(1), dims), dtype)


@implements("_cdist_forward")
def _cdist(x1: Value, x2: Value, p: float, compute_mode: int | None) -> Value:
    return _lengths(_differences(x1, x2), p, x1.dtype)


@implements("_euclidean_dist")
def _by_matrix_product(x1: Value, x2: Value) -> Value:
    a, b = widen(x1), widen(x2)
    squares = sum(a * a, -1, True) + sum(b * b, -1).unsqueeze(-2) - 2 * matmul(a, b.transpose(-1, -2))
    return contiguous(demote(squares.clamp_min(0).sqrt(), x1.dtype))


@implements("_cdist_backward")
def _cdist_backward(grad: Value, x1: Value, x2: Value, p: float, distances: Value) -> Value:
    if 0 in grad.shape:  # then eager does not broadcast the batch
        return prims.full(x1.shape, 0, x1.dtype, x1.device)
    differences, lengths = _differences(x1, x2), widen(distances).unsqueeze(-1)
    signs, sizes = differences.sign(), differences.abs()
    if p == 0:
        return filled(differences, (differences.ndim - 2,), 0, x1.dtype)
    if p == 1:
        slopes = signs
    elif p == math.inf:
        slopes = prims.where(sizes == lengths, signs, 0)
    else:
        slopes = differences / lengths if p == 2 else signs * (sizes / lengths) ** (p - 1)
        slopes = prims.where((lengths == 0) | (sizes == 0), 0, slopes)
    return demote(sum(slopes * widen(grad).unsqueeze(-1), -2), x1.dtype)


@implements("_pdist_forward")
def pdist(input: Value, p: float = 2.0) -> Value:
    """The distance between each row and each later one."""
    if input.ndim != 2:
        raise RuntimeError(f"pdist only supports 2D tensors, got: {input.ndim}D")
    require_float("pdist", input)
    n, x = input.shape[0], widen(input)
    first, second = REFS["triu_indices"](n, n, 1, device=input.device).unbind(0)
    return _lengths(x.index_select(0, first) - x.index_select(0, second), p, input.dtype)


@implements("_pdist_backward")
def _pdist_backward(grad: Value, input: Value, p: float, distances: Value) -> Value:
    n = input.shape[0]
    if n < 2:
        return prims.full(input.shape, 0, input.dtype, input.device)
    i, j = (prims.broadcast_in_dim(prims.iota(n, input.device), (n, n), (dim,)) for dim in (0, 1))
    low, high, apart = prims.minimum(i, j), prims.maximum(i, j), prims.ne(i, j)
    pair = prims.where(apart, prims.div(low * (2 * n - 1 - low), 2) + high - low - 1, 0)
    grad, distances = (prims.where(apart, prims.gather(a, (pair,)), 0) for a in (grad, distances))
    return _cdist_backward(grad, input, input, p, distances)
