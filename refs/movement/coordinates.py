"""Index tensors. Those made here from `iota` and Python ints alone cost nothing in a kernel."""

from collections.abc import Sequence

import torch

import prims
from prims.layout import Shape, contiguous_strides
from refs.core.promotion import demote, to_dtype, widen
from refs.core.value import Value


def along(vector: Value, shape: Sequence[int], dim: int) -> Value:
    """A view of the given shape that runs through `vector` along `dim`."""
    return prims.broadcast_in_dim(vector, tuple(shape), (dim,))


def coordinate(shape: Sequence[int], dim: int, device: torch.device) -> Value:
    """Each element's position along `dim`."""
    return along(prims.iota(shape[dim], device), shape, dim)


def coordinates(shape: Sequence[int], device: torch.device) -> list[Value]:
    return [coordinate(shape, dim, device) for dim in range(len(shape))]


def affine(index: Value, scale: int, shift: int) -> Value:
    """`index * scale + shift`, with no prim that changes nothing."""
    index = index if scale == 1 else prims.mul(index, scale)
    return prims.add(index, shift) if shift else index


def clamped(index: Value, low: int, high: int) -> Value:
    return prims.minimum(prims.maximum(index, low), high)


def within(index: Value, length: int) -> Value:
    """Whether `0 <= index < length`."""
    return prims.bitwise_and(prims.le(0, index), prims.lt(index, length))


def wrapped(index: Value, length: int) -> Value:
    """An int64 index in which negative positions count from the end."""
    index = to_dtype(index, torch.int64)
    return prims.where(prims.lt(index, 0), prims.add(index, length), index)


def unravelled(flat: Value, shape: Shape) -> tuple[Value, ...]:
    """Row-major positions as an index for each dim. A position out of range leaves one of them out of range."""
    indices = []
    for dim, (n, stride) in enumerate(zip(shape, contiguous_strides(shape))):
        index = flat if stride == 1 else prims.div(flat, stride)
        indices.append(prims.fmod(index, max(n, 1)) if dim else index)
    return tuple(indices)


def remap(a: Value, sources: dict[int, Value]) -> Value:
    """A copy in which position `i` of each given dim is position `sources[dim][i]` of `a`."""
    shape = tuple([sources[dim].shape[0] if dim in sources else n for dim, n in enumerate(a.shape)])
    vectors = [sources[dim] if dim in sources else prims.iota(n, a.device) for dim, n in enumerate(shape)]
    return prims.gather(a, tuple([along(vector, shape, dim) for dim, vector in enumerate(vectors)]))


def unmap(a: Value, sources: dict[int, Value], shape: Sequence[int]) -> Value:
    """The gradient of `remap`: a tensor of `shape` in which each element of `a` is added where it came from."""
    vectors = [sources[dim] if dim in sources else prims.iota(n, a.device) for dim, n in enumerate(a.shape)]
    return scatter_sum(shape, [along(vector, a.shape, dim) for dim, vector in enumerate(vectors)], a)


def scatter_sum(shape: Sequence[int], indices: Sequence[Value], source: Value) -> Value:
    """Zeros to which `source` is added at `indices`. Half precision is summed in float32 and rounded once."""
    wide = widen(source)
    zeros = prims.full(tuple(shape), 0, wide.dtype, wide.device)
    return demote(prims.scatter(zeros, tuple(indices), wide, "sum"), source.dtype)
