"""Sliding windows, as pooling and `unfold` use them. Every position here follows from the shape alone."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import product
from math import prod
from typing import NamedTuple

import prims
from prims.layout import Shape
from prims.sizes import at_most, identical, is_symbolic, larger
from refs.core.promotion import demote, widen
from refs.core.registry import implements
from refs.core.shapes import canonical_dim, suggested_format, with_format
from refs.core.value import Number, Value
from refs.movement.coordinates import affine, along, coordinates, scatter_sum
from refs.movement.copies import contiguous_copy

# Up to this many terms are written out, and fuse as elementwise work. More become a reduction or a scatter.
UNROLLED = 32


class Window(NamedTuple):
    """Along `dim`, tap `t` of window `w` lies at `w * stride + t * dilation - padding`."""

    dim: int
    length: int  # of the dim
    number: int  # of windows
    size: int
    stride: int
    padding: int = 0
    dilation: int = 1

    @property
    def extent(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the end. If the length varies, the most that it may."""
        return larger(at_most((self.number - 1) * self.stride + self.extent - self.padding - self.length), 0)

    @property
    def overlap(self) -> int:
        """The most windows that reach over one position."""
        return -(-self.extent // self.stride)


def is_unrolled(count: int) -> bool:
    return not is_symbolic(count) and count <= UNROLLED


def resized(shape: Shape, sizes: dict[int, int]) -> Shape:
    return tuple([sizes.get(dim, n) for dim, n in enumerate(shape)])


def _padded(a: Value, widths: dict[int, tuple[int, int]], fill: Number) -> Value:
    if all(identical(pair, (0, 0)) for pair in widths.values()):
        return a
    padded = prims.pad(a, tuple([widths.get(dim, (0, 0)) for dim in range(a.ndim)]), fill)
    return with_format(padded, suggested_format(a))  # so that what is saved of it lies in the order that it is read in


def taps(a: Value, windows: Sequence[Window], fill: Number) -> Iterator[tuple[Shape, Value]]:
    """Each tap in row-major order, with its element of every window. Outside `a` lies `fill`."""
    padded = _padded(a, {w.dim: (w.padding, w.overhang) for w in windows}, fill)
    for tap in product(*[range(w.size) for w in windows]):
        part = padded
        for w, t in zip(windows, tap):
            start = t * w.dilation
            part = prims.slice_in_dim(part, w.dim, start, start + (w.number - 1) * w.stride + 1, w.stride)
        yield tap, part


def _tap_indices(shape: Shape, windows: Sequence[Window], like: Value) -> list[Value]:
    rank = len(shape) - len(windows)
    indices = coordinates(shape, like.device)
    for w, tap in zip(windows, indices[rank:]):
        indices[w.dim] = prims.add(affine(indices[w.dim], w.stride, 0), affine(tap, w.dilation, 0))
    return indices[:rank]


def unfolded(a: Value, windows: Sequence[Window], fill: Number) -> Value:
    """All windows at once: each window's dim counts them, and a new last dim for each runs through its taps."""
    shape = (*resized(a.shape, {w.dim: w.number for w in windows}), *[w.size for w in windows])
    padded = _padded(a, {w.dim: (w.padding, w.overhang) for w in windows}, fill)
    return prims.gather(padded, tuple(_tap_indices(shape, windows, a)))


def window_sum(a: Value, windows: Sequence[Window]) -> Value:
    """The sum of each window, as a new value."""
    count = prod([w.size for w in windows])
    if is_unrolled(count) and count > 1:
        return prims.add(reduce(prims.add, [part for _, part in taps(a, windows, 0)]), 0)  # a sum is never -0.0
    return prims.sum(unfolded(a, windows, 0), tuple(range(a.ndim, a.ndim + len(windows))))


def covering(
    windows: Sequence[Window], shape: Shape, like: Value
) -> Iterator[tuple[Callable[..., Value], list[Value]]]:
    """Each window that may reach over a position of `shape`, in turn, for all positions at once.

    Yields a function that reads a tensor at that window (`fill` where there is none, and trailing dims at the given
    indices), and the position's distance from the window's start.
    """
    missing = [at_most((w.length - 1 + w.padding) // w.stride + 1 - w.number) for w in windows]
    widths = {w.dim: (w.overlap - 1, larger(after, 0)) for w, after in zip(windows, missing)}
    for choice in product(*[range(w.overlap) for w in windows]):
        indices, distances = coordinates(shape, like.device), []
        for w, later in zip(windows, choice):
            position = affine(indices[w.dim], 1, w.padding)
            indices[w.dim] = affine(position if w.stride == 1 else prims.div(position, w.stride), 1, later)
            distances.append(affine(prims.fmod(position, w.stride), 1, (w.overlap - 1 - later) * w.stride))

        def read(a: Value, fill: Number, *trailing: Value, indices: list[Value] = indices) -> Value:
            return prims.gather(_padded(a, widths, fill), (*indices, *trailing))

        yield read, distances


def folded(a: Value, windows: Sequence[Window]) -> Value:
    """The gradient of `unfolded`, as a new value: each position gets the sum of all the taps that lie on it."""
    rank = a.ndim - len(windows)
    shape = resized(a.shape[:rank], {w.dim: w.length for w in windows})
    if 0 in a.shape or 0 in shape:
        return prims.full(shape, 0, a.dtype, a.device)
    if not is_unrolled(prod([w.overlap for w in windows])):
        whole = resized(shape, {w.dim: w.padding + w.length + w.overhang for w in windows})
        total = scatter_sum(whole, _tap_indices(a.shape, windows, a), a)
        for w in windows:
            total = prims.slice_in_dim(total, w.dim, w.padding, w.padding + w.length, 1)
        return contiguous_copy(total)
    reach = {rank + i: (0, (w.overlap * w.stride - 1) // w.dilation + 1 - w.size) for i, w in enumerate(windows)}
    source, terms = _padded(widen(a), reach, 0), []
    for read, distances in covering(windows, shape, a):
        term = read(
            source, 0, *[d if w.dilation == 1 else prims.div(d, w.dilation) for w, d in zip(windows, distances)]
        )
        for w, distance in zip(windows, distances):
            if w.dilation > 1:
                term = prims.where(prims.eq(prims.fmod(distance, w.dilation), 0), term, 0)
        terms.append(term)
    return demote(reduce(prims.add, terms), a.dtype)


def per_window(vectors: Sequence[Value], windows: Sequence[Window], shape: Shape, combine: Callable) -> Value:
    """Combines one vector for each window's dim over the whole shape."""
    return reduce(combine, [along(vector, shape, w.dim) for vector, w in zip(vectors, windows)])


@implements("unfold_backward")
def _unfold_backward(grad: Value, input_sizes: Sequence[int], dim: int, size: int, step: int) -> Value:
    if step <= 0:
        raise RuntimeError(f"step is {step} but must be > 0")
    dim, shape = canonical_dim(dim, len(input_sizes)), tuple(input_sizes)
    if not shape:
        return prims.view(folded(prims.view(grad, (1, size)), [Window(0, 1, 1, size, step)]), ())
    return folded(grad, [Window(dim, shape[dim], grad.shape[dim], size, step)])
