"""Writes the loops over a thread's vectors of a row, and over the elements of each.

A row is one segment of whole vectors and, if it is peeled, a second of the single elements at its two ends.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import gcd

import torch

from executors.cuda.expressions import REGISTER
from executors.cuda.packs import write_elements
from executors.cuda.scope import Scope, delinearize, vector_type, without
from executors.cuda.windows import read_windows
from executors.fusion.domain import extent
from executors.lowering.index import ZERO, Axis, Index
from executors.lowering.terms import Coverage, Op, Store, Term, loaded_terms, reachable

Access = Term | Store


@dataclass
class Work:
    """What one pass over a segment does with each element."""

    stores: list[Store] = field(default_factory=list)
    accumulators: list[Term] = field(default_factory=list)
    keep: list[Term] = field(default_factory=list)  # terms to leave in registers for later passes; bools as bits


@dataclass
class Segment:
    inner: tuple[Axis, ...]
    vector: int
    items: int
    offset: str  # C++ for a thread's number along the segment at step `j`
    count: str  # C++ for how many there are; those past it repeat the last, and have no effect
    guarded: bool
    start: Index  # the position of a vector's first element, in the variable `v`
    aligned: Callable[[Scope], Index] = lambda scope: ZERO  # an address known to be a multiple of the vector
    remap: str = ""  # C++ that turns the number into `v`
    unroll: int | None = None
    pack: int = 1
    held: dict[Term, str] = field(default_factory=dict)  # C++ for the vector of each load that was fetched ahead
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
            return gcd(first.alignment, term.detail) % self.vector != 0 or self.vector == 1
        return self.lane in index.axes

    def contiguous(self, access: Access, scope: Scope) -> tuple[Index, int] | None:
        """The first address and the widest move, if the vector's elements are neighbours in memory."""
        needs = access.needs if isinstance(access, Term) else loaded_terms(access.index)
        if self.vector > 1 and any(self.varies(need, scope) for need in needs):
            return None
        first = without(scope.place(access.index), self.lane)
        if first is None or (self.vector == 1 and needs):
            return None
        if isinstance(access, Term) and access.op == Op.RANDOM:
            each = min(self.vector, 128 // access.detail.bits)
            aligned = any(index.alignment % each == 0 for index in (first, first - self.aligned(scope)))
            return (first, self.vector) if aligned and not access.args else None
        buffer = access.detail if isinstance(access, Term) else access.buffer
        width = scope.writer.width
        return first, max(width(buffer, first, self.vector), width(buffer, first - self.aligned(scope), self.vector))

    @contextmanager
    def vectors(self, scope: Scope, unroll: int | None) -> Iterator[Scope]:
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
        return term in self.held or term in self.kept or term.axes.isdisjoint(self.inner)

    def run(self, work: Work, row: Scope, row_ok: str, subrow_threads: int = 1) -> None:
        """Writes one pass. `row_ok` is C++ for whether the row exists, or empty if it always does."""
        writer = row.writer
        ends = [*work.keep, *(arg for total in work.accumulators for arg in total.args)]
        for store in work.stores:
            ends += loaded_terms(store.index)
            if store.coverage not in (Coverage.SUBROW, Coverage.SCAN):
                ends.append(row.stored_value(store.value, store.buffer.dtype))
        terms = reachable(ends, self.at_hand)
        row.compute(term for term in terms if term.axes.isdisjoint(self.inner) and term not in self.kept)
        kept = {term: writer.fresh("keep") for term in work.keep}
        for term, name in kept.items():
            array = f"{REGISTER[term.dtype]} {name}[{self.items}][{self.vector}];"
            writer.line(f"unsigned {name}[{self.items}] = {{}};" if term.dtype is torch.bool else array)
        ok = " && ".join(filter(None, [row_ok, "v_ok" * self.guarded]))
        guard = f"if ({ok}) " if ok else ""
        with self.vectors(row, self.unroll) as scope:
            elements = self._prepare(terms, ends, scope)
            arrays: dict[Term, str] = {}

            def collect(term: Term) -> str:
                if term not in arrays:
                    writer.line(f"{REGISTER[term.dtype]} {arrays.setdefault(term, writer.fresh('a'))}[{self.vector}];")
                return arrays[term]

            afterwards, scattered = [], []
            for total in work.accumulators:
                if total.detail.coverage is not Coverage.COLUMN:
                    afterwards += self._accumulate(total, [collect(arg) for arg in total.args], scope, subrow_threads)
            for store in work.stores:
                if store.coverage is Coverage.SUBROW:
                    first = scope.place(store.index).replace({self.lane: ZERO})
                    value = f"{scope.names[store.value.args[0]]}.{store.value.detail}"
                    leader = " && ".join(filter(None, [ok, f"tx % {subrow_threads} == 0"]))
                    afterwards.append(f"if ({leader}) nv::write_one({scope.address(store.buffer, first)}, {value});")
                elif store.combine == "set" and self.pack == 1 and (place := self._whole(store, scope)):
                    scanned = (
                        store.coverage is Coverage.SCAN and store.value.args[0].args[0]
                    )  # its array is scanned in place
                    values = collect(scanned or scope.stored_value(store.value, store.buffer.dtype))
                    afterwards.append(
                        f"{guard}nv::write<{place[1]}>({scope.address(store.buffer, place[0])}, {values});"
                    )
                elif _adds_floats(store) and (place := self._whole(store, scope)) and place[1] == 4:
                    values = collect(store.value)
                    afterwards.append(f"{guard}nv::atomic_sum({scope.address(store.buffer, place[0])}, {values});")
                else:
                    scattered.append(store)
            with writer.loop("i", self.vector):
                lane = scope.child()
                for term, text in elements.items():
                    lane.names[term] = text if term.op == Op.REDUCE else lane.define(REGISTER[term.dtype], "t", text)
                lane.compute(ends)
                for term, name in arrays.items():
                    writer.line(f"{name}[i] = {lane.names[term]};")
                for term in work.keep:
                    if term.dtype is torch.bool:
                        writer.line(f"if ({lane.names[term]}) {kept[term]}[j] |= 1u << i;")
                    else:
                        writer.line(f"{kept[term]}[j][i] = {lane.names[term]};")
                for total in (total for total in work.accumulators if total.detail.coverage is Coverage.COLUMN):
                    for call in _calls(total, [lane.names[arg] for arg in total.args], "add"):
                        writer.line(f"{f'if ({row_ok}) ' if row_ok else ''}{row.names[total]}[j][i].{call};")
                for line in write_elements(scattered, lane, self.pack):
                    writer.line(guard + line)
            for line in afterwards:
                writer.line(line)
        self.kept |= {t: kept[t] + ("[j] >> i & 1" if t.dtype is torch.bool else "[j][i]") for t in work.keep}

    def _prepare(self, terms: list[Term], ends: list[Term], scope: Scope) -> dict[Term, str]:
        """Writes all that is done once a vector. Returns C++ for element `i` of the terms that this provides."""
        elements = {term: self.kept[term] for term in terms if term in self.kept}
        stepped = self._stepped(terms, ends, scope)
        for term in reachable(ends, lambda term: self.at_hand(term) or term in stepped):
            if term in stepped:
                elements[term] = stepped[term]
            elif term in self.held:
                text = self.held[term]
                if "[i]" not in text:
                    text = scope.define(vector_type(term, self.vector), "x", text) + "[i]"
                elements[term] = text
            elif self.at_hand(term) or any(need in elements and not self.varies(need, scope) for need in term.needs):
                continue
            elif not self.varies(term, scope):
                if not any(other in elements for other in reachable([term], scope.names.__contains__)):
                    self.compute_once([term], scope)
            elif term.op in (Op.LOAD, Op.RANDOM) and (whole := self._read_whole(term, scope)):
                elements[term] = scope.define(vector_type(term, self.vector), "x", whole) + "[i]"
        return elements

    def _whole(self, access: Access, scope: Scope) -> tuple[Index, int] | None:
        """As `contiguous`, if all that the address needs is known outside the loop over elements."""
        needs = access.needs if isinstance(access, Term) else loaded_terms(access.index)
        return self.contiguous(access, scope) if all(need in scope.names for need in needs) else None

    def _read_whole(self, term: Term, scope: Scope) -> str | None:
        """C++ for all the vector's elements, if they can be had more cheaply than one by one."""
        if place := self._whole(term, scope):
            return scope.read(term, place[0], self.vector, place[1])
        return read_windows(term, self.lane, scope) if term.op == Op.LOAD else None

    def _stepped(self, terms: list[Term], ends: list[Term], scope: Scope) -> dict[Term, str]:
        """Where a vector may straddle two runs of the last axes, what is constant along a run has just two values."""
        tails = (self.inner[k:] for k in reversed(range(1, len(self.inner))))
        run = next((tail for tail in tails if extent(tail) >= self.vector), None)
        if run is None or extent(run) % self.vector == 0:
            return {}
        steps = {t for t in terms if t.axes.isdisjoint(run) and not t.axes.isdisjoint(self.inner)}
        if any(self.at_hand(term) for term in steps):
            return {}
        steps = {term for term in steps if self.varies(term, scope)}
        users = [need for term in terms if term not in steps and not self.at_hand(term) for need in term.needs]
        wanted = [term for term in dict.fromkeys(users + ends) if term in steps]
        if not wanted:
            return {}
        sides = [scope.child(delinearize(self.start + lane, self.inner)) for lane in (0, self.vector - 1)]
        for side in sides:
            side.compute(wanted)
        left = scope.define("Index", "left", sides[0].show((self.start // extent(run) + 1) * extent(run) - self.start))
        return {term: f"i < {left} ? {sides[0].names[term]} : {sides[1].names[term]}" for term in wanted}

    def _accumulate(self, total: Term, inputs: list[str], scope: Scope, lanes: int) -> list[str]:
        """The statements that follow the loop over elements."""
        if total.detail.coverage is Coverage.SUBROW:
            name = scope.names[total] = scope.writer.fresh("r")
            scope.writer.line(f"{accumulator_type(total)} {name};")
            calls = [f"{name}.{call};" for call in _calls(total, inputs, "add_all")]
            return [*calls, f"nv::combine_lanes<{lanes}>({name});"]
        if total.detail.coverage is Coverage.SCAN:
            return [f"{scope.names[total]}.next({inputs[0]}, {'v_ok' if self.guarded else 'true'});"]
        prefix = f"{'if (v_ok) ' * self.guarded}{scope.names[total]}"
        if not total.detail.merging:
            return [f"{prefix}.{call};" for call in _calls(total, inputs, "add_all")]
        if total.detail.type.startswith("Arg"):
            inputs = ["(Index)" * (k % 2) + name for k, name in enumerate(inputs)]
        elements = ([f"{name}[{i}]" for name in inputs] for i in range(self.vector))
        return [f"{prefix}.merge({{{fields}}});" for element in elements for fields in _grouped(total, element)]


def _adds_floats(store: Store) -> bool:
    return store.combine == "sum" and store.buffer.dtype is torch.float32


def _grouped(total: Term, inputs: list[str]) -> list[str]:
    arity = total.detail.arity
    return [", ".join(inputs[k : k + arity]) for k in range(0, len(inputs), arity)]


def _calls(total: Term, inputs: list[str], method: str) -> list[str]:
    return [f"{method}({arguments})" for arguments in _grouped(total, inputs)]


def accumulator_type(total: Term) -> str:
    return f"nv::{total.detail.type}<{REGISTER[total.dtype]}>"
