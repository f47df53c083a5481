"""Changes of shape that PyTorch composes from the basic views. None copies unless `reshape` has to."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch

import prims
from prims.layout import any_negative
from refs.core.registry import ref
from refs.core.shapes import broadcast, broadcast_shape, canonical_dim, canonical_dims, sizes, with_format
from refs.core.value import Value
from refs.movement.views import expand, reshape, transpose, view


@ref()
def flatten(input: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
    """The dims from `start_dim` to `end_dim` merged into one."""
    start, end, shape = canonical_dim(start_dim, input.ndim), canonical_dim(end_dim, input.ndim), input.shape
    if start > end:
        raise RuntimeError("flatten() has invalid args: start_dim cannot come after end_dim")
    if start == end and shape:
        return input
    return reshape(input, (*shape[:start], prod(shape[start : end + 1]), *shape[end + 1 :]))


@ref()
def unflatten(input: Value, dim: int, sizes: Sequence[int]) -> Value:
    """A view with `dim` split into dims of these sizes, of which one may be -1."""
    dim = canonical_dim(dim, input.ndim)
    if not sizes or not input.shape:
        raise RuntimeError("unflatten needs a tensor with dims, and sizes must be non-empty")
    product = prod(sizes)
    if list(sizes).count(-1) == 1 and product:
        sizes = [input.shape[dim] // -product if n == -1 else n for n in sizes]
    if prod(sizes) != input.shape[dim] or any_negative(sizes):
        raise RuntimeError(f"unflatten: sizes {list(sizes)} don't multiply up to dim {dim} of {list(input.shape)}")
    return prims.view(input, (*input.shape[:dim], *sizes, *input.shape[dim + 1 :]))


@ref()
def ravel(input: Value) -> Value:
    """All elements, as a contiguous vector."""
    return prims.view(with_format(input), (input.numel(),))


@ref()
def view_as(input: Value, other: Value) -> Value:
    """A view in the shape of `other`."""
    return view(input, other.shape)


@ref()
def reshape_as(input: Value, other: Value) -> Value:
    """`input` reshaped to the shape of `other`."""
    return reshape(input, other.shape)


@ref()
def expand_as(input: Value, other: Value) -> Value:
    """A view expanded to the shape of `other`."""
    return expand(input, other.shape)


@ref()
def broadcast_to(input: Value, size: Sequence[int]) -> Value:
    """A view expanded to `size`."""
    return expand(input, size)


@ref()
def broadcast_shapes(*shapes: int | Sequence[int]) -> torch.Size:
    """The shape to which all of these broadcast."""
    listed = [(shape,) if isinstance(shape, int) else shape for shape in shapes]
    if any(n < 0 for shape in listed for n in shape):
        raise RuntimeError(f"Trying to create tensor with negative dimension: {listed}")
    return torch.Size(broadcast_shape(*listed))


def _unpacked(tensors: tuple) -> tuple[Value, ...]:
    """The tensors of a call written either as `f(a, b)` or as `f([a, b])`."""
    return tuple(tensors[0]) if len(tensors) == 1 and isinstance(tensors[0], Sequence) else tensors


@ref()
def broadcast_tensors(*tensors: Any) -> tuple[Value, ...]:
    """Views of all the tensors in their common shape."""
    tensors = _unpacked(tensors)
    shape = broadcast_shape(*[a.shape for a in tensors])
    return tuple([broadcast(a, shape) for a in tensors])


@ref()
def movedim(input: Value, source: int | Sequence[int], destination: int | Sequence[int]) -> Value:
    """A view in which the `source` dims lie at `destination`, and the others keep their order."""
    if len(sizes([source])) != len(sizes([destination])):
        raise RuntimeError(f"movedim: source ({source}) and destination ({destination}) differ in their number of dims")
    moved = dict(zip(canonical_dims(destination, input.ndim), canonical_dims(source, input.ndim)))
    rest = (dim for dim in range(input.ndim) if dim not in moved.values())
    return prims.transpose(input, tuple([moved[dim] if dim in moved else next(rest) for dim in range(input.ndim)]))


@ref()
def swap_axes(input: Value, axis0: int, axis1: int) -> Value:
    """A view with two dims exchanged."""
    return transpose(input, axis0, axis1)


@ref()
def T(input: Value) -> Value:
    """A view with all dims in reverse order."""
    return prims.transpose(input, tuple(reversed(range(input.ndim))))


def at_least(a: Value, rank: int) -> Value:
    """`a` with dims of size 1 added as NumPy adds them, up to a rank of 1, 2 or 3."""
    if a.ndim >= rank:
        return a
    leading = (1,) * (min(rank, 2) - a.ndim)
    return prims.view(a, (*leading, *a.shape, *(1,) * (rank - 2)))


def _each_at_least(tensors: tuple, rank: int) -> Any:
    if len(tensors) == 1 and isinstance(tensors[0], Value):
        return at_least(tensors[0], rank)
    return tuple([at_least(a, rank) for a in _unpacked(tensors)])


@ref()
def atleast_1d(*tensors: Any) -> Any:
    """Each tensor, viewed with at least one dim."""
    return _each_at_least(tensors, 1)


@ref()
def atleast_2d(*tensors: Any) -> Any:
    """Each tensor, viewed with at least two dims."""
    return _each_at_least(tensors, 2)


@ref()
def atleast_3d(*tensors: Any) -> Any:
    """Each tensor, viewed with at least three dims."""
    return _each_at_least(tensors, 3)


@ref()
def meshgrid(*tensors: Any, indexing: str | None = None) -> tuple[Value, ...]:
    """Views of the vectors over their joint grid. With `indexing="xy"` the first two dims are exchanged."""
    tensors = _unpacked(tensors)
    if not tensors:
        raise RuntimeError("meshgrid expects a non-empty TensorList")
    if indexing not in (None, "ij", "xy"):
        raise RuntimeError(f'torch.meshgrid: indexing must be one of "xy" or "ij", but received: {indexing}')
    if len({(a.dtype, a.device) for a in tensors}) > 1 or any(a.ndim > 1 for a in tensors):
        raise RuntimeError(f"meshgrid expects 0D or 1D tensors of the same dtype and device, but got {tensors}")
    dims = list(range(len(tensors)))
    if indexing == "xy":
        dims[:2] = reversed(dims[:2])
    shape = tuple([tensors[dim].numel() for dim in dims])
    return tuple([prims.broadcast_in_dim(at_least(a, 1), shape, (dim,)) for a, dim in zip(tensors, dims)])
