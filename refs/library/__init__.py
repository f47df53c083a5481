"""Matrix products, convolution, attention and sorting: the refs that reach PyTorch's own kernels."""

from refs.library import calls, convolutions, distances  # noqa: F401  (they register operators)
from refs.library.contractions import einsum
from refs.library.products import (
    addbmm,
    addbmm_,
    addmm,
    addmm_,
    addmv,
    addmv_,
    addr,
    addr_,
    baddbmm,
    baddbmm_,
    bmm,
    dot,
    matmul,
    mm,
    mv,
    outer,
    vdot,
)
from refs.library.short_time import istft, stft
from refs.library.sorting import argsort, sort, topk

__all__ = [
    "addbmm", "addbmm_", "addmm", "addmm_", "addmv", "addmv_", "addr", "addr_", "argsort", "baddbmm", "baddbmm_",
    "bmm", "dot", "einsum", "istft", "matmul", "mm", "mv", "outer", "sort", "stft", "topk", "vdot",
]  # fmt: skip
