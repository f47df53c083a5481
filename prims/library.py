"""Library prims: operations that PyTorch's own kernels compute on every executor.

Each stands for a closed list of ATen operators. `prims.matmul(aten.mm.default, (a, b), ())` takes the overload,
its arguments and its keywords as pairs, and returns a flat tuple of all its results.
"""

from contextlib import suppress
from functools import lru_cache
from typing import Any

import torch

from prims.prim import Kind, Prim, Spec, substitute
from prims.shape_rules import ATTENTION, results_by_hand
from prims.sizes import Symbolic, is_symbolic
from prims.sizes.symint import SYMBOLIC_TYPES, from_torch, to_torch
from prims.torch_hooks import fake_tensors


def flatten(result: Any) -> tuple:
    if isinstance(result, (tuple, list)):
        return tuple([leaf for part in result for leaf in flatten(part)])
    return (result,)


def call(op: Any, args: tuple, keywords: tuple) -> tuple:
    return flatten(op(*args, **dict(keywords)))


def infer(function: Any, op: Any, args: tuple, keywords: tuple) -> tuple:
    """The specs of `function(op, args, keywords)`, by PyTorch's own shape rules.

    If the rule does not take symbolic sizes, the call holds for their present values only.
    """
    if is_symbolic((args, keywords)):
        with suppress(Exception):
            return _fake_call(function, op, args, keywords)
        args, keywords = substitute((args, keywords), (Spec, Symbolic), _specialized)
    settings = (torch.get_default_dtype(), torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled)
    return _infer(function, op, args, keywords, repr((args, keywords)), settings)  # the text tells 1 from 1.0


def _specialized(leaf: Spec | Symbolic) -> Any:
    return Spec(*substitute(tuple(leaf), Symbolic, _specialized)) if isinstance(leaf, Spec) else leaf.specialize()


@lru_cache(maxsize=4096)
def _infer(function: Any, op: Any, args: tuple, keywords: tuple, text: str, settings: tuple) -> tuple:
    return _fake_call(function, op, args, keywords)


def _fake_call(function: Any, op: Any, args: tuple, keywords: tuple) -> tuple:
    def fake(leaf: Spec | Symbolic) -> Any:
        if isinstance(leaf, Symbolic):
            return to_torch(leaf)
        shape, strides = substitute((leaf.shape, leaf.strides), Symbolic, to_torch)
        return torch.empty_strided(shape, strides, dtype=leaf.dtype, device=leaf.device)

    def described(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return from_torch(leaf)
        shape, strides = (tuple(map(from_torch, sizes)) for sizes in (leaf.shape, leaf.stride()))
        return Spec(shape, leaf.dtype, leaf.device, strides, from_torch(leaf.storage_offset()))

    with fake_tensors(is_symbolic((args, keywords))):
        results = function(op, *substitute((args, keywords), (Spec, Symbolic), fake))
        return substitute(results, (torch.Tensor, *SYMBOLIC_TYPES), described)


LIBRARY_PRIMS: dict[str, Prim] = {}  # by the name of each ATen operator


def _library(name: str, doc: str, operators: str) -> Prim:
    names = operators.split()

    def check(op: Any) -> None:
        if op.namespace != "aten" or op.overloadpacket.__name__ not in names or op._schema.is_mutable:
            raise ValueError(f"prims.{name} stands for the functional overloads of {', '.join(names)}; not for {op}")

    def meta(op: Any, args: tuple, keywords: tuple) -> tuple:
        check(op)
        return results_by_hand(op, args, keywords) or infer(call, op, args, keywords)

    def aten(op: Any, args: tuple, keywords: tuple) -> tuple:
        check(op)
        return call(op, args, keywords)

    prim = Prim(name, Kind.LIBRARY, meta, aten, doc)
    LIBRARY_PRIMS.update(dict.fromkeys(names, prim))
    return prim


matmul = _library("matmul", "Matrix products.", "mm bmm addmm baddbmm _int_mm _scaled_mm _grouped_mm")
convolution = _library("convolution", "Convolution, plain or transposed.", "convolution")
convolution_backward = _library("convolution_backward", "The gradients of convolution.", "convolution_backward")
attention = _library("attention", "PyTorch's fused attention kernels.", " ".join(ATTENTION))
attention_backward = _library("attention_backward", "Their gradients.", " ".join(f"{n}_backward" for n in ATTENTION))
fft = _library("fft", "Discrete Fourier transforms.", "_fft_c2c _fft_r2c _fft_c2r")
sort = _library("sort", "Sorting, and selecting by rank or by count.", "sort topk kthvalue median nanmedian mode")
factorize = _library(
    "factorize",
    "Matrix factorisations, and the products that unpack them.",
    "_linalg_det _linalg_slogdet _linalg_eigh _linalg_eigvals _linalg_svd linalg_eig linalg_cholesky_ex cholesky "
    "linalg_ldl_factor_ex linalg_lu linalg_lu_factor_ex lu_unpack linalg_qr geqrf linalg_householder_product ormqr "
    "linalg_polar linalg_matrix_sqrth",
)
solve = _library(
    "solve",
    "Linear systems, inverses and least squares.",
    "_linalg_solve_ex linalg_lu_solve linalg_ldl_solve linalg_solve_triangular triangular_solve cholesky_solve "
    "linalg_inv_ex cholesky_inverse linalg_pinv linalg_lstsq _linalg_check_errors",
)
matrix_exp = _library("matrix_exp", "The matrix exponential, whose steps depend on the data.", "linalg_matrix_exp")
ctc = _library("ctc", "Connectionist temporal classification and its gradient.", "_ctc_loss _ctc_loss_backward")
reinterpret = _library(
    "reinterpret", "Views that change the dtype or set a bit.", "view view_as_real view_as_complex _conj _neg_view"
)
transfer = _library("transfer", "A copy to another device.", "_to_copy")
sample = _library(
    "sample",
    "Random draws that loop or check their data. Like `seed`, they move the device's generator on.",
    "multinomial poisson binomial _standard_gamma _sample_dirichlet randperm",
)
