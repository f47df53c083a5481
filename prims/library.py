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


LIBRARY_PRIMS: dict[str, Prim] = {}  # by the name of each ATen operator


def _library(name: str, doc: str, operators: str) -> Prim:
    names = operators.split()

    def check(op: Any) -> None:
        if op.namespace != "aten" or op.overloadpacket.__name__ not in names or op._schema.is_mutable:
            raise ValueError(f"prims.{name} stands for the functional overloads of {', '.join(names)}; not for {op}")

    def meta(op: Any, args: tuple, keywords: tuple) -> tuple:
        check(op)
        return infer(call, op, args, keywords)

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
sort = _library("sort", "Sorting, whole or of the first k.", "sort topk")
reinterpret = _library(
    "reinterpret", "Views that change the dtype or set a bit.", "view view_as_real view_as_complex _conj _neg_view"
)
transfer = _library("transfer", "A copy to another device.", "_to_copy")
