"""Factorisations, and the solver that uses one. Each is a library call."""

from typing import Any

import torch

import prims
from refs.core.registry import library_call, ref
from refs.core.value import Value
from refs.library.calls import check_errors

aten = torch.ops.aten


@ref(out=True, method=False)
def svd(A: Value, full_matrices: bool = True, *, driver: str | None = None) -> Any:
    """`U`, `S` and `Vh` such that `A = U @ diag(S) @ Vh`, with the singular values `S` falling."""
    factors = library_call(prims.factorize, aten._linalg_svd.default, A, full_matrices, True, driver=driver)
    return torch.return_types.linalg_svd(factors)  # type: ignore[attr-defined]


@ref(out=True, method=False)
def svdvals(A: Value, *, driver: str | None = None) -> Value:
    """The singular values, falling."""
    return library_call(prims.factorize, aten._linalg_svd.default, A, False, False, driver=driver)[1]


@ref(out=True, method=False)
def lu_factor(A: Value, *, pivot: bool = True) -> Any:
    """The two triangular factors of `A` packed in one matrix, and the row swaps, counted from 1."""
    packed, pivots, info = library_call(prims.factorize, aten.linalg_lu_factor_ex.default, A, pivot=pivot)
    check_errors(info, "torch.linalg.lu_factor", is_matrix=A.ndim == 2)
    return torch.return_types.linalg_lu_factor((packed, pivots))  # type: ignore[attr-defined]


@ref(out=True, method=False)
def lu_solve(LU: Value, pivots: Value, B: Value, *, left: bool = True, adjoint: bool = False) -> Value:
    """Solves `A @ X = B`, or `X @ A = B` unless `left`, from `lu_factor(A)`. With `adjoint`, `A.mH` stands for `A`."""
    return library_call(prims.solve, aten.linalg_lu_solve.default, LU, pivots, B, left=left, adjoint=adjoint)
