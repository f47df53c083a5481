"""Reading at positions that a tensor gives. A position out of range is an error when the data is there to see."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

import prims
from refs.core.promotion import to_dtype
from refs.core.registry import ref
from refs.core.shapes import broadcast, broadcast_shape, canonical_dim
from refs.core.value import Value
from refs.movement.coordinates import coordinate, remap, wrapped
from refs.movement.reshaping import at_least
from refs.movement.views import reshape


@contextmanager
def bounds_as_runtime_error(name: str) -> Iterator[None]:
    """A prim that runs at once reports a position out of range as `IndexError`. Some operators do not."""
    try:
        yield
    except IndexError as error:
        raise RuntimeError(f"{name}(): an index is out of bounds") from error


def long_index(name: str, index: Value, a: Value, narrow_ok: bool = True) -> Value:
    """An index for `a`, checked and as int64."""
    if index.dtype is not torch.int64 and not (narrow_ok and index.dtype is torch.int32):
        raise RuntimeError(f"{name}(): Expected dtype {'int32/' * narrow_ok}int64 for index, but got {index.dtype}")
    if index.device != a.device:
        raise RuntimeError(f"Expected all tensors to be on the same device, but got {a.device} and {index.device}")
    return to_dtype(index, torch.int64)


def indices_along(name: str, a: Value, dim: int, index: Value) -> tuple[Value, ...]:
    """An index for each dim of `a`: `index` for `dim`, and each element's own position for the others."""
    if index.ndim != a.ndim:
        raise RuntimeError(f"{name}(): Index tensor must have the same number of dimensions as input tensor")
    if any(d != dim and n > limit for d, (n, limit) in enumerate(zip(index.shape, a.shape))):
        raise RuntimeError(
            f"{name}(): Expected index {list(index.shape)} to be no larger than self {list(a.shape)} "
            f"apart from dimension {dim}"
        )
    if a.shape[dim] == 0:
        raise RuntimeError(f"{name}(): every index is out of bounds for dimension {dim} with size 0")
    return tuple([index if d == dim else coordinate(index.shape, d, a.device) for d in range(a.ndim)])


@ref("gather", out=True)
def gather(input: Value, dim: int, index: Value, *, sparse_grad: bool = False) -> Value:
    """The elements whose position along `dim` is given by `index`, and along other dims is that in `index`."""
    dim = canonical_dim(dim, input.ndim)
    if 0 in index.shape:
        return prims.full(index.shape, 0, input.dtype, input.device)
    a, positions = at_least(input, 1), at_least(long_index("gather", index, input), 1)
    with bounds_as_runtime_error("gather"):
        result = prims.gather(a, indices_along("gather", a, dim, positions))
    return result if index.shape else prims.view(result, ())


@ref("index_select", out=True)
def index_select(input: Value, dim: int, index: Value) -> Value:
    """The slices at the given positions along `dim`."""
    dim = canonical_dim(dim, input.ndim)
    if index.ndim > 1:
        raise IndexError("index_select(): Index is supposed to be a vector")
    if not input.shape and index.numel() != 1:
        raise RuntimeError(f"index_select(): Index to scalar can have only 1 value, got {index.numel()} value(s)")
    if input.shape and input.shape[dim] == 0 and index.numel():
        raise RuntimeError("index_select(): self indexing axis dim should be positive")
    result = remap(at_least(input, 1), {dim: at_least(long_index("index_select", index, input), 1)})
    return result if input.shape else prims.view(result, ())


def flat_index(name: str, a: Value, index: Value) -> Value:
    """Row-major positions in `a`, of which negative ones count from the end."""
    index = long_index(name, index, a, narrow_ok=False)
    if 0 in a.shape and 0 not in index.shape:
        raise IndexError(f"{name}(): the tensor is empty, so every index is out of range")
    return wrapped(index, a.numel())


@ref("take", out=True)
def take(input: Value, index: Value) -> Value:
    """The elements at the given row-major positions, in the shape of `index`."""
    return prims.gather(reshape(input, input.numel()), (flat_index("take", input, index),))


@ref(out=True)
def take_along_dim(input: Value, indices: Value, dim: int | None = None) -> Value:
    """As `gather`, but the other dims broadcast. With no dim, both tensors are flattened."""
    indices = long_index("take_along_dim", indices, input, narrow_ok=False)
    if dim is None:
        return gather(reshape(input, input.numel()), 0, reshape(indices, indices.numel()))
    if input.ndim != indices.ndim:
        raise RuntimeError("torch.take_along_dim(): input and indices should have the same number of dimensions")
    dim = canonical_dim(dim, input.ndim)
    if not input.shape:
        return gather(input, dim, indices)
    others = broadcast_shape(*[a.shape[:dim] + a.shape[dim + 1 :] for a in (input, indices)])
    positions = wrapped(indices, input.shape[dim])
    input, positions = (broadcast(a, (*others[:dim], a.shape[dim], *others[dim:])) for a in (input, positions))
    return gather(input, dim, positions)
