"""Library prims: operations that PyTorch's own kernels compute on every executor.

Each stands for a closed list of ATen operators. `prims.matmul(aten.mm.default, (a, b), ())` takes the overload,
its arguments and its keywords as pairs, and returns a flat tuple of all its results.
"""

from functools import lru_cache
from typing import Any

import torch

from prims.prim import Kind, Prim, Spec, substitute
from prims.torch_hooks import fake_tensors


def flatten(result: Any) -> tuple:
    if isinstance(result, (tuple, list)):
        return tuple([leaf for part in result for leaf in flatten(part)])
    return (result,)


def call(op: Any, args: tuple, keywords: tuple) -> tuple:
    return flatten(op(*args, **dict(keywords)))


def infer(function: Any, op: Any, args: tuple, keywords: tuple) -> tuple:
    """The specs of `function(op, args, keywords)`, by PyTorch's own shape rules."""
    settings = (torch.get_default_dtype(), torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled)
    return _infer(function, op, args, keywords, repr((args, keywords)), settings)  # the text tells 1 from 1.0


@lru_cache(maxsize=4096)
def _infer(function: Any, op: Any, args: tuple, keywords: tuple, text: str, settings: tuple) -> tuple:
    def fake(spec: Spec) -> torch.Tensor:
        return torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=spec.device)

    with fake_tensors():
        return substitute(function(op, *substitute((args, keywords), Spec, fake)), torch.Tensor, Spec.of)


def _plain_product(op: Any, args: tuple) -> tuple | None:
    """The spec of a well-formed matrix product. PyTorch's own rule costs a second of imports when first used."""
    rank = {"mm": 2, "addmm": 2, "bmm": 3, "baddbmm": 3}.get(op.name().removeprefix("aten::"))
    if rank is None or not all(type(arg) is Spec for arg in args):
        return None
    *bias, a, b = args
    if not (len(a.shape) == len(b.shape) == rank and (a.shape[:-2], a.shape[-1]) == (b.shape[:-2], b.shape[-2])):
        return None
    shape = (*a.shape[:-1], b.shape[-1])
    fits = all(c.shape in (shape, shape[-1:]) for c in bias)
    if fits and a.dtype.is_floating_point and all((c.dtype, c.device) == (a.dtype, a.device) for c in args):
        return (Spec.contiguous(shape, a.dtype, a.device),)
    return None


def _plain_pairs(op: Any, args: tuple) -> tuple | None:
    """Likewise for a well-formed view of complex numbers as pairs of reals, or the reverse."""
    a, name = args[0], op.name()
    if name == "aten::view_as_real" and a.dtype.is_complex:
        return (Spec((*a.shape, 2), a.dtype.to_real(), a.device, (*(2 * stride for stride in a.strides), 1)),)
    if name != "aten::view_as_complex" or a.dtype not in (torch.float32, torch.float64):
        return None
    if a.offset % 2:
        raise RuntimeError(f"view_as_complex needs an even storage offset, but got {a.offset}")
    if (a.shape[-1:], a.strides[-1:]) == ((2,), (1,)) and not any(stride % 2 for stride in a.strides[:-1]):
        return (Spec(a.shape[:-1], a.dtype.to_complex(), a.device, tuple(stride // 2 for stride in a.strides[:-1])),)
    return None


LIBRARY_PRIMS: dict[str, Prim] = {}  # by the name of each ATen operator


def _library(name: str, doc: str, operators: str) -> Prim:
    names = operators.split()

    def check(op: Any) -> None:
        if op.namespace != "aten" or op.overloadpacket.__name__ not in names or op._schema.is_mutable:
            raise ValueError(f"prims.{name} stands for the functional overloads of {', '.join(names)}; not for {op}")

    def meta(op: Any, args: tuple, keywords: tuple) -> tuple:
        check(op)
        return _plain_product(op, args) or _plain_pairs(op, args) or infer(call, op, args, keywords)

    def aten(op: Any, args: tuple, keywords: tuple) -> tuple:
        check(op)
        return call(op, args, keywords)

    prim = Prim(name, Kind.LIBRARY, meta, aten, doc)
    LIBRARY_PRIMS.update(dict.fromkeys(names, prim))
    return prim


_ATTENTION = [
    f"_scaled_dot_product_{kernel}"
    for kernel in ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
]

matmul = _library("matmul", "Matrix products.", "mm bmm addmm baddbmm _int_mm _scaled_mm _grouped_mm")
convolution = _library("convolution", "Convolution, plain or transposed.", "convolution")
convolution_backward = _library("convolution_backward", "The gradients of convolution.", "convolution_backward")
attention = _library("attention", "PyTorch's fused attention kernels.", " ".join(_ATTENTION))
attention_backward = _library("attention_backward", "Their gradients.", " ".join(f"{n}_backward" for n in _ATTENTION))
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
