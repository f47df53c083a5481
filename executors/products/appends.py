"""Appends to a cache from inside the attention kernel.

Each block first stores those of the new elements that lie in the part of the cache which it reads. Blocks that read
the same part all store the same values there, so none has to wait for another.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod

import prims
from executors.lowering.index import Axis, Index, Quotient, coordinates
from executors.lowering.terms import Op, Term, loaded_terms, reachable
from executors.products.fetches import Unpacker
from executors.products.templates import Declined, Draft, variable
from prims.graph import Node, Update, ancestors
from prims.layout import contiguous_strides
from prims.sizes import ceil_div

_MAX_TURNS = 8  # elements that one thread appends


def read_in_place(draft: Draft) -> list[tuple[Node, Node]]:
    """Makes terms read each updated input where they would compute its scatter. Returns the inputs and scatters."""

    def scatter_of(update: Update) -> Node:
        return ancestors([update.value], lambda node: node.prim is prims.scatter)[0]

    found = [(update.target, scatter_of(update)) for update in draft.graph.updates]
    draft.lowering.stored_in.update({scatter: cache for cache, scatter in found})
    return found


def reads_written(draft: Draft, terms: Sequence[Term]) -> bool:
    return any(term.op == Op.LOAD and term.detail in draft.writer.written for term in reachable(terms))


def _takes_every_value(index: Index, size: int) -> bool:
    """Whether it is a variable, or a quotient of one, that runs over all of `range(size)`."""
    if (index.low, index.high, index.constant, list(index.terms.values())) != (0, size - 1, 0, [1]):
        return False
    (atom,) = index.terms
    return type(atom) is Axis or (type(atom) is Quotient and _takes_every_value(atom.inner, atom.inner.high + 1))


class Append:
    """`reads` are the terms that a block computes from the cache. `block_axes` say which block it is."""

    def __init__(
        self, draft: Draft, cache: Node, scatter: Node, reads: Sequence[Term], block_axes: frozenset[Axis], threads: int
    ) -> None:
        self.draft, self.cache, self.threads = draft, cache, threads
        source = scatter.args[2]
        fixed = self._fixed_dims(scatter, reads, block_axes)
        shape = [1 if dim in fixed else n for dim, n in enumerate(source.shape)]
        self.count = prod(shape)
        if self.count > _MAX_TURNS * threads:
            raise Declined("each block would append too much")
        free = coordinates(variable("item", self.count), shape, contiguous_strides(tuple(shape)))
        point = tuple(fixed.get(dim, index) for dim, index in enumerate(free))
        self.value = draft.lowering.value(source, point)
        self.address = draft.lowering.scatter_address(scatter, point)
        needs = [self.value, *loaded_terms(self.address)]
        if reads_written(draft, needs):
            raise Declined("what it appends comes from a cache that it changes")
        self.fetches = draft.fetches(needs, ceil_div(self.count, threads))

    def _fixed_dims(self, scatter: Node, reads: Sequence[Term], block_axes: frozenset[Axis]) -> dict[int, Index]:
        """The dims of the new elements that go straight to a dim of the cache in which a block reads one position."""
        cache, (_, indices, source, _) = self.cache, scatter.args
        loads = [term for term in reachable(reads) if term.op == Op.LOAD and term.detail is cache]
        points = [[i.replace({}) for i in coordinates(load.index, cache.shape, cache.spec.strides)] for load in loads]
        anywhere = tuple(variable(f"new{dim}", n) for dim, n in enumerate(source.shape))
        fixed: dict[int, Index] = {}
        for dim, size in enumerate(cache.shape):
            read = {point[dim] for point in points}
            target = self.draft.lowering.value(indices[dim], anywhere)
            if len(read) != 1 or target.op != Op.INDEX or target.index not in anywhere:
                continue
            (position,), source_dim = read, anywhere.index(target.index)
            is_new_axis = all(position.axes.isdisjoint(other.axes) for other in fixed.values())
            covers_all = source.shape[source_dim] == size and _takes_every_value(position, size)
            if position.axes <= block_axes and is_new_axis and covers_all:
                fixed[source_dim] = position
        return fixed

    @contextmanager
    def _own_items(self) -> Iterator[None]:
        with self.draft.loop("turn", self.fetches.slots):
            self.draft.define(item=f"turn * {self.threads} + threadIdx.x")
            with self.draft.only_if(f"item < {self.count}"):
                yield

    def issue(self, scope: Unpacker, early: bool) -> None:
        if self.fetches.due(early):
            with self._own_items():
                self.fetches.issue(scope, "turn", early)

    def store(self, scope: Unpacker) -> None:
        with self._own_items():
            inner = self.fetches.arrived(scope, "turn")
            for check in loaded_terms(self.address):
                inner.name(check)
            value = inner.name(inner.stored_value(self.value, self.cache.dtype))
            self.draft.line(f"nv::write_one({inner.address(self.cache, self.address)}, {value});")
