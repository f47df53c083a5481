"""Refs for `torch.linalg`."""

from refs.linalg.factorizations import lu_factor, lu_solve, svd, svdvals
from refs.linalg.norms import matrix_norm, norm
from refs.linalg.vectors import cross, diagonal, vecdot
from refs.reductions.norms import vector_norm

__all__ = [
    "cross", "diagonal", "lu_factor", "lu_solve", "matrix_norm", "norm", "svd", "svdvals", "vecdot", "vector_norm",
]  # fmt: skip
