"""Products of vectors and matrices. Matrix by matrix is a library call; the rest is bound by memory, so it fuses."""

import math

import torch

import prims
from prims.elementwise import category
from prims.layout import view_strides
from refs.core.promotion import demote, opmath, result_dtype, to_dtype, widen
from refs.core.registry import in_place, library_call, ref
from refs.core.shapes import broadcast, broadcast_shape
from refs.core.value import Number, Value
from refs.reductions.dims import contiguous, reshaped

aten = torch.ops.aten


def _require_alike(name: str, first: Value, *others: Value) -> None:
    for other in others:
        if (other.dtype, other.device) != (first.dtype, first.device):
            raise RuntimeError(f"{name}: expected tensors of the same dtype and device, but got {first} and {other}")
    if first.dtype is torch.bool:
        raise NotImplementedError(f"{name} is not implemented for torch.bool")


def _times_vector(name: str, a: Value, ndim: int, vector: Value) -> Value:
    """In the computing dtype."""
    if a.ndim != ndim or vector.shape != a.shape[-1:]:
        raise RuntimeError(f"{name} needs a {ndim}-D tensor and a vector of its width, got {a.shape}, {vector.shape}")
    _require_alike(name, a, vector)
    return prims.sum(prims.mul(widen(a), broadcast(widen(vector), a.shape)), (ndim - 1,))


def _plus_scaled(product: Value, input: Value, beta: Number, alpha: Number) -> Value:
    """`beta * input + alpha * product`. With a zero `beta`, NaN in the input does not spread."""
    if broadcast_shape(input.shape, product.shape) != product.shape:
        raise RuntimeError(f"size mismatch: cannot add shape {list(input.shape)} to {list(product.shape)}")
    if category(product.dtype) in "bi":
        beta, alpha = (bool(a) if product.dtype is torch.bool else int(a.real) for a in (beta, alpha))
    product = product if alpha == 1 else prims.mul(product, alpha)
    if beta == 0:
        return product
    input = broadcast(to_dtype(input, product.dtype), product.shape)
    return prims.add(input if beta == 1 else prims.mul(input, beta), product)


@ref("dot", out=True)
def dot(input: Value, tensor: Value) -> Value:
    """The sum of the products of two vectors' elements."""
    return demote(_times_vector("dot", input, 1, tensor), input.dtype)


@ref("vdot", out=True)
def vdot(input: Value, other: Value) -> Value:
    """`dot`, with the first vector conjugated."""
    return dot(input.conj_physical() if input.dtype.is_complex else input, other)


@ref("mv", out=True)
def mv(input: Value, vec: Value) -> Value:
    """A matrix times a vector."""
    return demote(_times_vector("mv", input, 2, vec), input.dtype)


@ref("addmv", out=True)
def addmv(input: Value, mat: Value, vec: Value, *, beta: Number = 1, alpha: Number = 1) -> Value:
    """`beta * input + alpha * mv(mat, vec)`."""
    _require_alike("addmv", input, mat)
    return demote(_plus_scaled(_times_vector("addmv", mat, 2, vec), input, beta, alpha), input.dtype)


@ref(out=True)
def outer(input: Value, vec2: Value) -> Value:
    """The matrix of all products of an element of one vector and one of the other."""
    if input.ndim != 1 or vec2.ndim != 1:
        raise RuntimeError(f"outer and addr need 1-D vectors, but got shapes {input.shape} and {vec2.shape}")
    return reshaped(input, (*input.shape, 1)) * vec2


@ref("addr", out=True)
def addr(input: Value, vec1: Value, vec2: Value, *, beta: Number = 1, alpha: Number = 1) -> Value:
    """`beta * input + alpha * outer(vec1, vec2)`."""
    dtype = result_dtype(input, vec1, vec2)
    for name, factor in (("beta", beta), ("alpha", alpha)):
        if isinstance(factor, bool) and dtype is not torch.bool:
            raise RuntimeError(f"Boolean {name} only supported for Boolean results.")
        if not isinstance(factor, int) and category(dtype) in "bi":
            raise RuntimeError(f"For integral input tensors, argument {name} must not be a floating point number.")
    product = outer(to_dtype(vec1, opmath(dtype)), to_dtype(vec2, opmath(dtype)))
    return demote(_plus_scaled(product, input, beta, alpha), dtype)


@ref(out=True)
def mm(input: Value, mat2: Value) -> Value:
    """The product of two matrices."""
    return library_call(prims.matmul, aten.mm.default, input, mat2)


@ref(out=True)
def bmm(input: Value, mat2: Value) -> Value:
    """The products of two batches of matrices, pair by pair."""
    return library_call(prims.matmul, aten.bmm.default, input, mat2)


@ref(out=True)
def addmm(input: Value, mat1: Value, mat2: Value, *, beta: Number = 1, alpha: Number = 1) -> Value:
    """`beta * input + alpha * mm(mat1, mat2)`."""
    return library_call(prims.matmul, aten.addmm.default, input, mat1, mat2, beta=beta, alpha=alpha)


@ref(out=True)
def baddbmm(input: Value, batch1: Value, batch2: Value, *, beta: Number = 1, alpha: Number = 1) -> Value:
    """`beta * input + alpha * bmm(batch1, batch2)`."""
    return library_call(prims.matmul, aten.baddbmm.default, input, batch1, batch2, beta=beta, alpha=alpha)


@ref("addbmm", out=True)
def addbmm(input: Value, batch1: Value, batch2: Value, *, beta: Number = 1, alpha: Number = 1) -> Value:
    """`beta * input + alpha * bmm(batch1, batch2).sum(0)`, as one product whose inner dim takes in the batch."""
    if batch1.ndim != 3 or batch2.ndim != 3 or batch1.shape[::2] != batch2.shape[:2]:
        raise RuntimeError(f"addbmm cannot multiply batches of shapes {batch1.shape} and {batch2.shape}")
    batch, rows, inner = batch1.shape
    left = reshaped(prims.transpose(batch1, (1, 0, 2)), (rows, batch * inner))
    return addmm(input, left, reshaped(batch2, (batch * inner, batch2.shape[2])), beta=beta, alpha=alpha)


addmv_ = in_place(addmv)
addr_ = in_place(addr)
addmm_ = in_place(addmm)
baddbmm_ = in_place(baddbmm)
addbmm_ = in_place(addbmm)


def folded(a: Value) -> Value | None:
    """`a` as one matrix with its last dim for columns, if a view can be that."""
    shape = (math.prod(a.shape[:-1]), a.shape[-1])
    return None if view_strides(a.shape, a.strides, shape) is None else reshaped(a, shape)


@ref(out=True)
def matmul(input: Value, other: Value) -> Value:
    """The matrix product, with batch dims broadcast. They fold into one `mm` only where that copies nothing."""
    if not input.ndim or not other.ndim:
        raise RuntimeError(f"both arguments to matmul need to be at least 1D, but are {input.ndim}D and {other.ndim}D")
    if input.shape[-1] != other.shape[-2 if other.ndim > 1 else 0]:
        raise RuntimeError(f"shapes {list(input.shape)} and {list(other.shape)} cannot be multiplied")
    if other.ndim == 1:
        return demote(_times_vector("matmul", input, input.ndim, other), input.dtype)
    if other.ndim == 2 and (matrix := folded(input)) is not None:
        return reshaped(mm(matrix, other), (*input.shape[:-1], other.shape[1]))
    left = reshaped(input, (1, *input.shape)) if input.ndim == 1 else input
    batch = broadcast_shape(left.shape[:-2], other.shape[:-2])
    stacks = [reshaped(broadcast(a, batch + a.shape[-2:]), (math.prod(batch), *a.shape[-2:])) for a in (left, other)]
    return contiguous(reshaped(bmm(*stacks), (*batch, *input.shape[-2:-1], other.shape[-1])))
