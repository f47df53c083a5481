"""Prims that move elements without changing them: views first, then those that copy."""

from math import prod
from typing import Any

import torch

from prims.elementwise import number
from prims.layout import Shape, any_negative, is_nested, span, view_strides
from prims.prim import Kind, Spec, declare
from prims.sizes import ceil_div


def _broadcast_in_dim(a: torch.Tensor, shape: Shape, dims: Shape) -> torch.Tensor:
    for dim in range(len(shape)):
        if dim not in dims:
            a = a.unsqueeze(dim)
    return a.expand(shape)


@declare(Kind.VIEW, _broadcast_in_dim)
def broadcast_in_dim(a: Spec, shape: Shape, dims: Shape) -> Spec:
    """A view of the given shape, in which dim `i` of `a` is dim `dims[i]`."""
    if len(dims) != len(a.shape) or list(dims) != sorted(set(dims)) or not all(0 <= d < len(shape) for d in dims):
        raise RuntimeError(f"broadcast_in_dim needs an ascending position in {shape} for each of {a.shape}, got {dims}")
    strides = [0] * len(shape)
    for dim, n, stride in zip(dims, a.shape, a.strides):
        if n == shape[dim]:
            strides[dim] = stride
        elif n != 1:
            raise RuntimeError(f"cannot broadcast shape {a.shape} to {tuple(shape)}: size {n} against {shape[dim]}")
    return Spec(tuple(shape), a.dtype, a.device, tuple(strides), a.offset)


@declare(Kind.VIEW, torch.permute)
def transpose(a: Spec, permutation: Shape) -> Spec:
    """A view whose dim `i` is dim `permutation[i]` of `a`."""
    if sorted(permutation) != list(range(len(a.shape))):
        raise RuntimeError(f"{permutation} is not a permutation of the dims of shape {a.shape}")
    shape, strides = (tuple([values[dim] for dim in permutation]) for values in (a.shape, a.strides))
    return Spec(shape, a.dtype, a.device, strides, a.offset)


def _view(a: torch.Tensor, shape: Shape, units: Shape = ()) -> torch.Tensor:
    return a.as_strided(shape, view.meta(Spec.of(a), shape, units).strides) if units else a.view(shape)


@declare(Kind.VIEW, _view)
def view(a: Spec, shape: Shape, units: Shape = ()) -> Spec:
    """The same elements in row-major order, in another shape. The strides must allow it.

    Dims of size 1 take their strides from `units`, if given. Those move no element, but eager orders results by them.
    """
    if prod(shape) != prod(a.shape) or any_negative(shape):
        raise RuntimeError(f"shape {list(shape)} is invalid for input of size {prod(a.shape)}")
    strides = view_strides(a.shape, a.strides, tuple(shape))
    if strides is None:
        raise RuntimeError(f"cannot view shape {a.shape} with strides {a.strides} as {shape}; use reshape")
    if units:
        strides = tuple([unit if n == 1 else stride for n, stride, unit in zip(shape, strides, units, strict=True)])
    return Spec(tuple(shape), a.dtype, a.device, strides, a.offset)


@declare(Kind.VIEW, torch.ops.aten.slice.Tensor)
def slice_in_dim(a: Spec, dim: int, start: int, stop: int, step: int) -> Spec:
    """A view of `start:stop:step` along `dim`, with `0 <= start <= stop <= size` and a positive step."""
    if not (0 <= dim < len(a.shape) and 0 <= start <= stop <= a.shape[dim] and step > 0):
        raise RuntimeError(f"slice {start}:{stop}:{step} is outside dim {dim} of shape {a.shape}")
    shape, strides = list(a.shape), list(a.strides)
    shape[dim], strides[dim] = ceil_div(stop - start, step), strides[dim] * step
    return Spec(tuple(shape), a.dtype, a.device, tuple(strides), a.offset + start * a.strides[dim])


@declare(Kind.VIEW, lambda a, shape, strides, shift: a.as_strided(shape, strides, a.storage_offset() + shift))
def as_strided(a: Spec, shape: Shape, strides: Shape, shift: int) -> Spec:
    """Any view of the storage of `a`, starting `shift` elements after `a` does."""
    if len(shape) != len(strides) or any_negative((*shape, *strides, a.offset + shift)):
        raise RuntimeError(f"as_strided got shape {shape}, strides {strides} and storage offset {a.offset + shift}")
    return Spec(tuple(shape), a.dtype, a.device, tuple(strides), a.offset + shift)


@declare(Kind.MOVEMENT, lambda a, strides: a.new_empty_strided(a.shape, strides).copy_(a))
def clone(a: Spec, strides: Shape) -> Spec:
    """A copy with these strides. Inside a kernel it costs nothing."""
    if len(strides) != len(a.shape) or not is_nested(a.shape, strides):
        raise RuntimeError(f"cannot lay out shape {a.shape} with strides {strides}: elements would overlap")
    return Spec(a.shape, a.dtype, a.device, tuple(strides))


def _overlay(a: torch.Tensor, source: torch.Tensor, strides: Shape, shift: int) -> torch.Tensor:
    result = a.new_empty_strided(a.shape, a.stride()).copy_(a)
    result.as_strided(source.shape, strides, shift).copy_(source)
    return result


@declare(Kind.MOVEMENT, _overlay)
def overlay(a: Spec, source: Spec, strides: Shape, shift: int) -> Spec:
    """A copy of `a`, strides and all, in which the view `as_strided(a, source.shape, strides, shift)` is `source`."""
    if source.dtype != a.dtype or not (is_nested(a.shape, a.strides) and is_nested(source.shape, strides)):
        raise RuntimeError(f"overlay needs one dtype and no overlap, but got {a} and {source} at strides {strides}")
    if 0 not in source.shape and not 0 <= shift <= span(a.shape, a.strides) - span(source.shape, strides):
        raise RuntimeError(f"a view of shape {source.shape}, strides {strides} and offset {shift} is outside {a.shape}")
    return a._replace(offset=0)


def _pad(a: torch.Tensor, widths: tuple, value: Any) -> torch.Tensor:
    shape = [low + n + high for n, (low, high) in zip(a.shape, widths)]
    result = number(value, a.dtype, a.device).expand(shape).clone(memory_format=torch.contiguous_format)
    result[tuple(slice(low, low + n) for n, (low, _) in zip(a.shape, widths))] = a
    return result


@declare(Kind.MOVEMENT, _pad)
def pad(a: Spec, widths: tuple[tuple[int, int], ...], value: Any) -> Spec:
    """`a` with a number all round it: for each dim, so many elements before and after."""
    if len(widths) != len(a.shape) or any(map(any_negative, widths)):
        raise RuntimeError(f"prims.pad needs a pair of widths of at least 0 for each of {a.shape}, but got {widths}")
    return Spec.contiguous(tuple([low + n + high for n, (low, high) in zip(a.shape, widths)]), a.dtype, a.device)


@declare(Kind.MOVEMENT, torch.cat)
def cat(tensors: tuple[Spec, ...], dim: int) -> Spec:
    """Tensors of one dtype, joined along `dim`."""
    first = tensors[0]
    before, after = first.shape[:dim], first.shape[dim + 1 :]
    for a in tensors:
        if (len(a.shape), a.shape[:dim], a.shape[dim + 1 :]) != (len(first.shape), before, after):
            raise RuntimeError(f"Sizes of tensors must match except in dimension {dim}: {first.shape} and {a.shape}")
        if (a.dtype, a.device) != (first.dtype, first.device):
            raise RuntimeError(f"cat got {first.dtype} on {first.device} and {a.dtype} on {a.device}")
    return Spec.contiguous((*before, sum(a.shape[dim] for a in tensors), *after), first.dtype, first.device)


def _check_indices(name: str, a: Spec, indices: tuple[Spec, ...]) -> Shape:
    if not indices or len(indices) != len(a.shape):
        raise RuntimeError(f"prims.{name} needs an index for each dim of {a.shape}, but got {len(indices)}")
    if any((i.shape, i.dtype, i.device) != (indices[0].shape, torch.int64, a.device) for i in indices):
        raise RuntimeError(f"prims.{name} needs int64 indices of one shape on {a.device}, but got {indices}")
    if 0 in a.shape and 0 not in indices[0].shape:
        raise IndexError(f"cannot index into a tensor of shape {a.shape}, which has no elements")
    return indices[0].shape


def _flat_index(a: torch.Tensor, indices: tuple[torch.Tensor, ...]) -> torch.Tensor:
    """Row-major positions. One with an index out of range lies past the end, where PyTorch's own check finds it."""
    flat, inside = torch.zeros_like(indices[0]), torch.ones_like(indices[0], dtype=torch.bool)
    for n, index in zip(a.shape, indices):
        flat, inside = flat * n + index, inside & (index >= 0) & (index < n)
    return flat.where(inside, a.numel()).reshape(-1)


@declare(Kind.MOVEMENT, lambda a, indices: a.reshape(-1)[_flat_index(a, indices)].view(indices[0].shape))
def gather(a: Spec, indices: tuple[Spec, ...]) -> Spec:
    """`result[i] = a[indices[0][i], indices[1][i], ...]`. An index outside `0 <= index < size` is an error.

    An index made from `iota` by integer arithmetic costs nothing in a kernel.
    """
    return Spec.contiguous(_check_indices("gather", a, indices), a.dtype, a.device)


def _scatter(a: torch.Tensor, indices: tuple, source: torch.Tensor, combine: str) -> torch.Tensor:
    flat, index, values = a.reshape(-1), _flat_index(a, indices), source.reshape(-1)
    if combine in ("set", "sum"):
        return flat.index_put((index,), values, accumulate=combine == "sum").view(a.shape)
    if a.dtype is torch.bool:  # CUDA has no such kernel for bools
        return flat.byte().scatter_reduce(0, index, values.byte(), combine).bool().view(a.shape)
    return flat.scatter_reduce(0, index, values, combine).view(a.shape)


@declare(Kind.MOVEMENT, _scatter)
def scatter(a: Spec, indices: tuple[Spec, ...], source: Spec, combine: str) -> Spec:
    """A copy of `a` with `source[i]` put at `indices[0][i], indices[1][i], ...` by set, sum, prod, amax or amin."""
    if (source.shape, source.dtype, source.device) != (_check_indices("scatter", a, indices), a.dtype, a.device):
        raise RuntimeError(f"prims.scatter needs {a.dtype} values of shape {indices[0].shape}, but got {source}")
    if combine not in ("set", "sum", "prod", "amax", "amin"):
        raise ValueError(f"prims.scatter combines by set, sum, prod, amax or amin, not by {combine!r}")
    return Spec.contiguous(a.shape, a.dtype, a.device)
