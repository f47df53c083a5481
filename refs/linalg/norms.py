"""Matrix norms. Each is a vector norm: of the elements, of the row or column sums, or of the singular values."""

import math
from collections.abc import Sequence

import torch

import prims
from refs.core.promotion import to_dtype
from refs.core.registry import ref
from refs.core.shapes import canonical_dims
from refs.core.value import Value
from refs.linalg.factorizations import svdvals
from refs.reductions import amax, amin, sum
from refs.reductions.dims import Dims, finish, require_inexact
from refs.reductions.norms import vector_norm


@ref(out=True, method=False)
def matrix_norm(
    A: Value, ord: float | str = "fro", dim: Sequence[int] = (-2, -1), keepdim: bool = False, *,
    dtype: torch.dtype | None = None,
) -> Value:  # fmt: skip
    """The norm of the matrices in two dims: Frobenius, nuclear, or of order 1, 2 or infinity, plus or minus."""
    require_inexact("linalg.matrix_norm", A.dtype)
    if A.ndim < 2 or isinstance(dim, int) or len(dim) != 2:
        raise RuntimeError(f"linalg.matrix_norm needs two dims of a matrix, but got {dim} of shape {list(A.shape)}")
    if ord not in ("fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf):
        raise RuntimeError(f"linalg.matrix_norm: Order {ord} not supported")
    rows, columns = dims = canonical_dims(dim, A.ndim)
    if ord == "fro":
        return vector_norm(A, 2, dims, keepdim, dtype=dtype)
    matrices = prims.transpose(A, (*[d for d in range(A.ndim) if d not in dims], rows, columns))
    if ord in ("nuc", 2, -2):
        candidates = svdvals(to_dtype(matrices, dtype or A.dtype))
    else:
        candidates = vector_norm(matrices, 1, -2 if ord in (1, -1) else -1, dtype=dtype)
    if isinstance(ord, str) or (ord > 0 and candidates.shape[-1] == 0):
        return finish(sum(candidates, -1), A, dims, keepdim)
    return finish((amax if ord > 0 else amin)(candidates, -1), A, dims, keepdim)


@ref(out=True, method=False)
def norm(
    A: Value, ord: float | str | None = None, dim: Dims = None, keepdim: bool = False, *,
    dtype: torch.dtype | None = None,
) -> Value:  # fmt: skip
    """`vector_norm` over one dim and `matrix_norm` over two. With neither order nor dim, the 2-norm of everything."""
    dims = tuple(range(A.ndim)) if dim is None else (dim,) if isinstance(dim, int) else tuple(dim)
    if (dim is not None or ord is not None) and len(dims) not in (1, 2):
        raise RuntimeError(f"linalg.norm needs one or two dims, but got {list(dims)} of shape {list(A.shape)}")
    if ord is not None and (isinstance(ord, str) or len(dims) == 2):
        return matrix_norm(A, ord, dims, keepdim, dtype=dtype)
    return vector_norm(A, 2 if ord is None else ord, dims, keepdim, dtype=dtype)
