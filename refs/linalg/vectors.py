"""Products of vectors that lie along one dim, and diagonals. All of them fuse."""

import prims
from refs.core.promotion import demote, widen
from refs.core.registry import ref
from refs.core.shapes import broadcast, broadcast_shape, canonical_dim
from refs.core.value import Value
from refs.reductions import sum
from refs.reductions.dims import contiguous, require_inexact


@ref("linalg_cross", out=True, method=False)
def cross(input: Value, other: Value, *, dim: int = -1) -> Value:
    """The cross product of the 3-vectors along `dim`. The other dims broadcast."""
    if input.ndim != other.ndim or input.dtype is not other.dtype:
        raise RuntimeError(f"linalg.cross: inputs must have the same rank and dtype, but got {input} and {other}")
    dim = canonical_dim(dim, input.ndim)
    if not input.ndim or input.shape[dim] != 3 or other.shape[dim] != 3:
        raise RuntimeError(f"linalg.cross: inputs dimension {dim} must have length 3, got {input.shape}, {other.shape}")
    shape = broadcast_shape(input.shape, other.shape)
    wide = [broadcast(widen(x), shape) for x in (input, other)]
    a, b = ([prims.slice_in_dim(x, dim, i, i + 1, 1) for i in range(3)] for x in wide)
    components = [a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return contiguous(demote(prims.cat(tuple(components), dim), input.dtype))


@ref(out=True, method=False)
def vecdot(x: Value, y: Value, *, dim: int = -1) -> Value:
    """The sum of `conj(x) * y` along `dim`."""
    require_inexact("linalg.vecdot", x.dtype)
    if x.dtype is not y.dtype:
        raise RuntimeError(f"linalg.vecdot: Expected x and y to have the same dtype, but found {x.dtype} and {y.dtype}")
    return demote(sum(widen(x.conj_physical() if x.dtype.is_complex else x) * widen(y), dim), x.dtype)


@ref(method=False)
def diagonal(A: Value, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Value:
    """`torch.diagonal`, by default of the last two dims."""
    return A.diagonal(offset, dim1, dim2)
