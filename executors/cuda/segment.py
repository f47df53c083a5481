"""A stretch of a row that a thread covers with equal vectors, and what is known about the terms along it.

A row is one segment of whole vectors and, if it is peeled, a second of the single elements at its two ends.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from executors.cuda.scope import Scope, delinearize, without
from executors.lowering.index import ZERO, Axis, Index
from executors.lowering.terms import Op, Store, Term, loaded_terms, reachable
from prims.sizes import constant_factor

_PHILOX_BITS = 128  # that one step of the generator gives


class Run(NamedTuple):
    """A vector whose elements are neighbours in memory."""

    first: Index  # the address of its first element
    width: int  # how many elements one access can move


class Held(NamedTuple):
    """C++ for a load that was fetched ahead: its vector at item `j`, or that vector's element `i`."""

    text: str
    is_element: bool = False


def address_needs(transfer: Term | Store) -> tuple[Term, ...]:
    """The terms that decide where, and whether, a load or store happens."""
    return transfer.needs if isinstance(transfer, Term) else loaded_terms(transfer.index)


@dataclass
class Segment:
    inner: tuple[Axis, ...]
    vector: int
    items: int
    offset: str  # C++ for a thread's number along the segment at item `j`
    count: str  # C++ for how many there are; those past it repeat the last, and have no effect
    guarded: bool
    start: Index  # the position of a vector's first element, in the variable `v`
    aligned: Callable[[Scope], Index] = lambda scope: ZERO  # an address known to be a multiple of the vector
    remap: str = ""  # C++ that turns the number into `v`
    unroll: int | None = None
    pack: int = 1
    held: dict[Term, Held] = field(default_factory=dict)
    kept: dict[Term, str] = field(default_factory=dict)  # C++ for one element of each term that is in registers

    def __post_init__(self) -> None:
        self.lane = Axis("i", self.vector)
        self.coordinates = delinearize(self.start + self.lane.index, self.inner)
        self.first = delinearize(self.start, self.inner)
        self._varies: dict[Term, bool] = {}

    def varies(self, term: Term, scope: Scope) -> bool:
        """Whether it differs between the elements of one vector."""
        if term not in self._varies:
            for other in reachable([term], lambda t: t in self._varies or t.axes.isdisjoint(self.inner)):
                if other not in self._varies:
                    self._varies[other] = not other.axes.isdisjoint(self.inner) and self._varies_itself(other, scope)
        return self._varies[term]

    def _varies_itself(self, term: Term, scope: Scope) -> bool:
        if term.op == Op.REDUCE or any(self._varies[need] for need in term.needs):
            return True
        if term.index is None:
            return False
        index = scope.place(term.index)
        if term.op == Op.INSIDE and (first := without(index, self.lane)) is not None:
            return constant_factor(first.alignment, term.detail) % self.vector != 0 or self.vector == 1
        return self.lane in index.axes

    def contiguous(self, transfer: Term | Store, scope: Scope) -> Run | None:
        """The run that a load, a store or a random term covers for one vector, if it covers one."""
        needs = address_needs(transfer)
        if self.vector > 1 and any(self.varies(need, scope) for need in needs):
            return None
        first = without(scope.place(transfer.index), self.lane)
        if first is None or (self.vector == 1 and needs):
            return None
        starts = (first, first - self.aligned(scope))  # either may show how it is aligned
        if isinstance(transfer, Term) and transfer.op == Op.RANDOM:
            each = min(self.vector, _PHILOX_BITS // transfer.detail.bits)
            is_aligned = any(start.alignment % each == 0 for start in starts)
            return Run(first, self.vector) if is_aligned and not transfer.args else None
        buffer = transfer.detail if isinstance(transfer, Term) else transfer.buffer
        return Run(first, max(scope.writer.width(buffer, start, self.vector) for start in starts))

    @contextmanager
    def vectors(self, scope: Scope, unroll: int | None) -> Iterator[Scope]:
        """The loop over a thread's vectors. It defines `j`, `v` and, if it is guarded, `v_ok`."""
        writer = scope.writer
        with writer.loop("j", self.items, unroll):
            number = "n" if self.remap else "v"
            if self.guarded:
                writer.line(f"const bool v_ok = {self.offset} < {self.count};")
                writer.line(f"const Index {number} = v_ok ? {self.offset} : {self.count} - 1;")
            else:
                writer.line(f"const Index {number} = {self.offset};")
            if self.remap:
                writer.line(f"const Index v = {self.remap};")
            yield scope.child(self.coordinates)

    def compute_once(self, terms: list[Term], scope: Scope) -> None:
        """Computes terms that are the same for all elements of a vector."""
        scope.moved(self.first).compute(terms)

    def at_hand(self, term: Term) -> bool:
        """Whether a visit need not compute it."""
        return term in self.held or term in self.kept or term.axes.isdisjoint(self.inner)
