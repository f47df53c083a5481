"""A kernel scans each row in one block. So a few long rows are first cut into many short ones."""

from collections.abc import Callable
from math import inf, prod

import torch

import prims
from executors.passes.accumulators import FOLDS
from executors.passes.legalize import Sweep
from executors.passes.precision import HALF
from prims.graph import Node
from prims.layout import Shape, contiguous_strides
from prims.sizes import ceil_div, hints

# Along memory a block takes a row, and across it a thread does: the rows that fill a GPU, and a piece's length.
_ALONG, _ACROSS = (64, 4096), (32768, 64)


def _combine(name: str, a: Node, b: Node, make: Callable[..., Node]) -> Node:
    if name in FOLDS:
        return make(FOLDS[name], a, b)
    high, low = make(prims.maximum, a, b), make(prims.minimum, a, b)
    gap = make(prims.where, make(prims.eq, a, b), 0, make(prims.sub, low, high))
    return make(prims.add, high, make(prims.log1p, make(prims.exp, gap)))


def _identity(name: str, dtype: torch.dtype) -> float:
    if name in ("sum", "prod"):
        return int(name == "prod")
    if dtype is torch.bool:
        return name == "amin"
    if dtype.is_floating_point:
        return inf if name == "amin" else -inf
    return torch.iinfo(dtype).max if name == "amin" else torch.iinfo(dtype).min


def _limits(shape: Shape, dim: int) -> tuple[int, int]:
    return _ALONG if prod(shape[dim + 1 :]) == 1 else _ACROSS


def _needs_pieces(shape: Shape, dim: int) -> bool:
    enough_rows, piece = _limits(shape, dim)
    now = hints(shape)
    return shape[dim] == 1 or (prod(now) < enough_rows * now[dim] and now[dim] > 8 * piece)


def _scan_in_pieces(source: Node, dim: int, name: str, make: Callable[..., Node]) -> Node:
    """Scans each piece, then the pieces' totals, and combines the two."""

    def padded(node: Node, before: int, after: int) -> Node:
        widths = tuple((before, after) if d == dim else (0, 0) for d in range(len(node.shape)))
        return make(prims.pad, node, widths, _identity(name, node.dtype))

    def contiguous(node: Node) -> Node:
        return make(prims.clone, node, contiguous_strides(node.shape))

    shape, length = source.shape, source.shape[dim]
    if not _needs_pieces(shape, dim):
        return make(prims.scan, source, dim, name)
    if length == 1:
        return contiguous(source)
    piece = _limits(shape, dim)[1]
    count = ceil_div(length, piece)
    whole = contiguous(padded(source, 0, count * piece - length))
    pieces = make(prims.scan, make(prims.view, whole, (*shape[:dim], count, piece, *shape[dim + 1 :])), dim + 1, name)
    totals = _scan_in_pieces(make(prims.slice_in_dim, pieces, dim + 1, piece - 1, piece, 1), dim, name, make)
    before = padded(make(prims.slice_in_dim, totals, dim, 0, count - 1, 1), 1, 0)
    before = make(prims.broadcast_in_dim, before, pieces.shape, tuple(range(len(pieces.shape))))
    result = make(prims.view, contiguous(_combine(name, before, pieces, make)), whole.shape)
    return contiguous(make(prims.slice_in_dim, result, dim, 0, length, 1))


def cut_long_scan(old: Node, node: Node, sweep: Sweep) -> Node | None:
    if node.prim is not prims.scan:
        return None
    source, dim, combine = node.args
    if not _needs_pieces(source.shape, dim):
        return None
    source = sweep.cast(source, torch.float32 if node.dtype in HALF else node.dtype)
    return sweep.cast(_scan_in_pieces(source, dim, combine, sweep.make), node.dtype)
