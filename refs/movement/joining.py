"""Joining tensors. The result is a new tensor of the promoted dtype, in the memory format that all operands share."""

import functools
from collections.abc import Sequence

import torch

import prims
from refs.core.promotion import to_dtype
from refs.core.registry import implements, ref
from refs.core.shapes import canonical_dim, suggested_format, with_format
from refs.core.value import Value
from refs.movement.copies import pad_dim
from refs.movement.reshaping import at_least
from refs.movement.views import reshape, unsqueeze


def _common_dtype(tensors: Sequence[Value]) -> torch.dtype:
    return functools.reduce(torch.promote_types, {a.dtype for a in tensors})


@ref("cat", out=True)
def cat(tensors: Sequence[Value], dim: int = 0) -> Value:
    """The tensors joined along `dim`. An empty vector may stand beside tensors of any shape."""
    if not tensors:
        raise ValueError("torch.cat(): expected a non-empty list of Tensors")
    for i, a in enumerate(tensors):
        if not a.shape:
            raise RuntimeError(f"zero-dimensional tensor (at position {i}) cannot be concatenated")
        if a.device != tensors[0].device:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but got {tensors[0].device}, {a.device}"
            )
    dtype = _common_dtype(tensors)
    parts = tuple([to_dtype(a, dtype) for a in tensors if a.shape != (0,)])
    if not parts:
        return prims.full((0,), 0, dtype, tensors[0].device)
    result = prims.cat(parts, canonical_dim(dim, parts[0].ndim))
    formats = {suggested_format(a) for a in tensors}
    return with_format(result, formats.pop() if len(formats) == 1 else torch.contiguous_format)


@ref("stack", out=True)
def stack(tensors: Sequence[Value], dim: int = 0) -> Value:
    """Tensors of one shape, joined along a new dim."""
    if not tensors:
        raise RuntimeError("stack expects a non-empty TensorList")
    shape = tensors[0].shape
    dim = canonical_dim(dim, len(shape) + 1)
    for i, a in enumerate(tensors):
        if a.shape != shape:
            raise RuntimeError(
                f"stack expects each tensor to be equal size, but got {list(shape)} at entry 0 "
                f"and {list(a.shape)} at entry {i}"
            )
    result = cat([unsqueeze(a, dim) for a in tensors], dim)
    if dim == len(shape):
        return result
    # Eager joins along the old dim and then splits it, so the operands' own memory format decides.
    if len(shape) in (4, 5) and {suggested_format(a) for a in tensors} != {torch.contiguous_format}:
        return prims.view(cat(tensors, dim), result.shape)
    return with_format(result)


def _each(name: str, tensors: Sequence[Value], rank: int) -> list[Value]:
    if not tensors:
        raise RuntimeError(f"{name} expects a non-empty TensorList")
    return [at_least(a, rank) for a in tensors]


@ref(out=True)
def hstack(tensors: Sequence[Value]) -> Value:
    """The tensors side by side: vectors end to end, others along dim 1."""
    parts = _each("hstack", tensors, 1)
    return cat(parts, int(parts[0].ndim > 1))


@ref(out=True)
def vstack(tensors: Sequence[Value]) -> Value:
    """The tensors one above the other. A vector is a row."""
    return cat(_each("vstack", tensors, 2), 0)


@ref(out=True)
def dstack(tensors: Sequence[Value]) -> Value:
    """The tensors joined along dim 2."""
    return cat(_each("dstack", tensors, 3), 2)


@ref(out=True)
def column_stack(tensors: Sequence[Value]) -> Value:
    """The tensors side by side. A vector is a column."""
    return cat([a if a.ndim > 1 else reshape(a, a.numel(), 1) for a in _each("column_stack", tensors, 1)], 1)


@ref()
def block_diag(*tensors: Value) -> Value:
    """The matrix with these blocks on its diagonal, and zeros elsewhere."""
    if not tensors:
        return prims.full((1, 0), 0, torch.get_default_dtype(), torch.device("cpu"))
    for i, a in enumerate(tensors):
        if a.ndim > 2:
            raise RuntimeError(f"block_diag: Input tensors must have 2 or fewer dimensions. Input {i} has {a.ndim}")
    blocks = [at_least(a, 2) for a in tensors]
    rows, before, width = [], 0, sum(block.shape[1] for block in blocks)
    for block in blocks:
        rows.append(prims.pad(block, ((0, 0), (before, width - before - block.shape[1])), 0))
        before += block.shape[1]
    return cat(rows)


@implements("block_diag")
def _block_diag(tensors: Sequence[Value]) -> Value:
    return block_diag(*tensors)


@implements("_chunk_cat")
def _chunk_cat(tensors: Sequence[Value], dim: int, num_chunks: int) -> Value:
    """Each tensor is padded to `num_chunks` equal chunks along `dim`. Row `i` is then chunk `i` of each, flattened."""
    if num_chunks < 1 or not tensors or any(0 in a.shape or a.dtype is not tensors[0].dtype for a in tensors):
        raise RuntimeError(f"_chunk_cat expects chunks of non-empty tensors of one dtype: {num_chunks} of {tensors}")
    if len({a.ndim for a in tensors}) == 1:
        dim = canonical_dim(dim, tensors[0].ndim)
    leading, rows = tensors[0].shape[:dim], []
    for a in tensors:
        if not 0 <= dim < a.ndim or a.shape[:dim] != leading:
            raise RuntimeError(f"_chunk_cat expects a dim {dim}, and the same sizes before it, in all of {tensors}")
        rows.append(reshape(pad_dim(a, dim, 0, -a.shape[dim] % num_chunks), *leading, num_chunks, -1))
    return with_format(cat(rows, dim + 1))
