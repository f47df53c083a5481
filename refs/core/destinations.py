"""The tensors that eager refuses to write to, although the result would be well defined.

These rules differ by operator, and no schema states them. An operator that is not named here takes any
destination that its result can be cast to.
"""

import functools
from typing import Any

import torch

from prims.layout import is_dense
from refs.core.mutation import check_distinct_elements
from refs.core.value import Value, context, leaves_of


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_EXACT_DTYPE = _names("""addbmm addmm addmv amax amin argmax argmin avg_pool2d avg_pool3d baddbmm bmm bucketize ceil
    conj_physical cross diag_embed dot floor frac gather gelu hardshrink heaviside histc index_add index_copy
    index_reduce index_select isin isneginf isposinf logcumsumexp mm multinomial mv nan_to_num neg renorm round
    scatter scatter_add scatter_reduce searchsorted sgn sign signbit slice_scatter softplus softshrink take tril triu
    trunc vdot vector_norm where alias_copy as_strided_copy diagonal_copy expand_copy narrow_copy permute_copy
    split_with_sizes_copy squeeze_copy t_copy transpose_copy unbind_copy unfold_copy unsqueeze_copy view_copy
    histogram lu_solve lu_unpack ormqr qr triangular_solve _linalg_svd svd
    """)
_EXACT_DTYPES_IF_SEVERAL = _names("aminmax cummax cummin frexp kthvalue max min mode sort topk")

# The destination must be clear of the first argument.
_NO_OVERLAP = _names("cat cross gather index_select kthvalue take")
# It may be an operand exactly, but no other part of one. The same goes for what PyTorch tags as pointwise...
_NO_PARTIAL_OVERLAP = _names(
    """copy floor_divide gelu hardshrink index_add index_copy index_reduce scatter scatter_add scatter_reduce softplus
    softshrink stack where"""
)
# ...but for these, which read an operand before they write, or are reductions by the same name.
_BUFFERED = _names("float_power ldexp masked_fill max min mvlgamma")


def _short(name: str) -> str:
    return name.removeprefix("linalg_").removeprefix("special_")


@functools.cache
def _refuses_partial_overlap(name: str) -> bool:
    packets = [getattr(torch.ops.aten, prefix + name, None) for prefix in ("", "special_")]
    overloads = [getattr(packet, overload) for packet in packets if packet for overload in packet.overloads()]
    pointwise = any(torch.Tag.pointwise in op.tags for op in overloads)
    return name in _NO_PARTIAL_OVERLAP or name in _NO_OVERLAP or (pointwise and name not in _BUFFERED)


def _overlaps(a: Value, b: Value, unless_equal: bool) -> bool:
    """Like eager, this looks only at gapless tensors."""
    if not (context().share_storage(a, b) and is_dense(a.shape, a.strides) and is_dense(b.shape, b.strides)):
        return False
    (start, end), (other_start, other_end) = (
        (v.spec.offset * v.dtype.itemsize, (v.spec.offset + v.numel()) * v.dtype.itemsize) for v in (a, b)
    )
    if unless_equal and (start, end, a.strides) == (other_start, other_end, b.strides):
        return False
    return max(start, other_start) < min(end, other_end)


def check_overlap(name: str, destination: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    """`name` is that of the functional operator, which is given these arguments."""
    name = _short(name)
    if not _refuses_partial_overlap(name):
        return
    apart = leaves_of(args[:1], Value) if name in _NO_OVERLAP else []
    for target in leaves_of(destination, Value):
        partly = any(_overlaps(target, a, True) for a in leaves_of((args, kwargs), Value) if a is not target)
        if partly or any(_overlaps(target, a, False) for a in apart):
            raise RuntimeError(
                "unsupported operation: some elements of the input tensor and the written-to tensor refer to a "
                "single memory location. Please clone() the tensor before performing the operation."
            )


def check_out(name: str, out: Any, result: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    """Raises if eager would refuse `out` for this result of these arguments."""
    check_overlap(name, out, args, kwargs)
    if name == "index_select":  # it looks before it resizes
        for target in leaves_of(out, Value):
            check_distinct_elements(target)
    name = _short(name)
    exact = name in _EXACT_DTYPE or (name in _EXACT_DTYPES_IF_SEVERAL and not isinstance(result, Value))
    exact = exact or (name == "abs" and not any(a.dtype.is_complex for a in leaves_of((args, kwargs), Value)))
    for target, value in zip(leaves_of(out, Value), leaves_of(result, Value)):
        truth = name in ("all", "any") and target.dtype not in (torch.bool, torch.uint8)
        if truth or (exact and target.dtype is not value.dtype):
            raise RuntimeError(f"Expected out tensor to have dtype {value.dtype}, but got {target.dtype} instead")
