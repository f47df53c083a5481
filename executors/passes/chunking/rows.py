"""Where the rows of a product lie in a tensor that is computed from it row by row."""

from math import prod
from typing import Any, NamedTuple

import prims
from prims.graph import Node
from prims.layout import Shape, contiguous_strides
from prims.sizes import hint, identical


class Window(NamedTuple):
    """Some of the rows, as in `logits[:, :-1]`: seen in `shape`, those from `start` to `stop` along `axis`."""

    shape: Shape
    axis: int
    start: int
    stop: int

    @property
    def kept(self) -> Shape:
        return (*self.shape[: self.axis], self.stop - self.start, *self.shape[self.axis + 1 :])

    def widths(self, rank: int) -> tuple[tuple[int, int], ...]:
        """The padding that restores the other rows."""
        missing = (self.start, self.shape[self.axis] - self.stop)
        return tuple(missing if dim == self.axis else (0, 0) for dim in range(rank))


class Rows(NamedTuple):
    """`dims` count the rows, the major one first. All others but the `column` have size 1.

    The *flat* form of such a tensor has one dim for all the product's rows, then the column if there is one.
    """

    dims: tuple[int, ...]
    column: int | None
    window: Window | None = None

    @property
    def order(self) -> tuple[int, ...]:
        return self.dims if self.column is None else (*self.dims, self.column)

    def sizes(self, shape: Shape) -> Shape:
        return tuple(shape[dim] for dim in self.dims)

    def width(self, shape: Shape) -> Shape:
        """The flat form's shape, without its rows."""
        return () if self.column is None else (shape[self.column],)

    def moved(self, place: dict[int, int]) -> "Rows":
        """`place` has the new position of each dim that remains."""
        column = None if self.column is None else place.get(self.column)
        return Rows(tuple(place[dim] for dim in self.dims), column, self.window)


def same(a: Any, b: Any) -> bool:
    """Whether sizes, or nested tuples of them, are equal. Only then does it guard: `s0 * s1` may be `s2 * s3`."""
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return hint(a) == hint(b) and a == b


def long_dims(shape: Shape) -> list[int]:
    return [dim for dim, size in enumerate(shape) if not identical(size, 1)]


def reshaped(rows: Rows, old: Shape, new: Shape) -> Rows | None:
    """None if the new shape mixes rows with columns."""
    before, after = long_dims(old), long_dims(new)
    if same(tuple(old[dim] for dim in before), tuple(new[dim] for dim in after)):
        return rows.moved(dict(zip(before, after)))
    if list(rows.order) != before:
        return None
    if rows.column is None:
        return Rows(tuple(after), None, rows.window)
    return Rows(tuple(after[:-1]), after[-1], rows.window) if same(new[after[-1]], old[rows.column]) else None


def windowed(rows: Rows, shape: Shape, dim: int, start: int, stop: int) -> Rows | None:
    """The rows outside a window are computed and dropped. So None, unless it has most of them."""
    if rows.window is not None or 2 * hint(stop - start) <= hint(shape[dim]):
        return None
    return rows._replace(window=Window(rows.sizes(shape), rows.dims.index(dim), start, stop))


def _dense(node: Node) -> Node:
    return Node(prims.clone, (node, contiguous_strides(node.shape)))


def _with_units(rows: Rows, rank: int) -> list[int]:
    return [*rows.order, *(dim for dim in range(rank) if dim not in rows.order)]


def flattened(node: Node, rows: Rows) -> Node:
    """The flat form, with zeros outside the window. Kernels read through it: nothing is copied."""
    width = rows.width(node.shape)
    flat = _dense(Node(prims.transpose, (node, tuple(_with_units(rows, len(node.shape))))))
    if window := rows.window:
        flat = Node(prims.view, (flat, (*window.kept, *width)))
        flat = Node(prims.pad, (flat, window.widths(len(flat.shape)), 0))
    return Node(prims.view, (flat, (prod(window.shape if window else rows.sizes(node.shape)), *width)))


def unflattened(flat: Node, rows: Rows, like: Node) -> Node:
    """The inverse, in the spec of `like`."""
    if window := rows.window:
        flat = Node(prims.view, (flat, (*window.shape, *flat.shape[1:])))
        flat = _dense(Node(prims.slice_in_dim, (flat, window.axis, window.start, window.stop, 1)))
    order = _with_units(rows, len(like.shape))
    node = Node(prims.view, (flat, tuple(like.shape[dim] for dim in order)))
    node = Node(prims.transpose, (node, tuple(map(order.index, range(len(order))))))
    return Node(prims.clone, (node, like.spec.strides), like.spec, like.origin)
