"""Writes one visit to the elements of a segment: a loop over a thread's vectors, and in it one over their elements.

As much as can be is done once for each vector: loads before the inner loop, and stores and accumulation after it.
"""

from dataclasses import dataclass, field

import torch

from executors.cuda.expressions import REGISTER
from executors.cuda.packs import write_elements
from executors.cuda.scope import Scope, accumulator_type, all_of, delinearize, vector_type
from executors.cuda.segment import Run, Segment, address_needs
from executors.cuda.windows import read_windows
from executors.fusion.domain import extent
from executors.lowering.index import ZERO
from executors.lowering.terms import Coverage, Op, Store, Term, loaded_terms, reachable
from executors.passes.accumulators import tracks_position
from prims.sizes import assume_le, divides

_FINISHED_IN_VISIT = (Coverage.SUBROW, Coverage.SCAN)  # accumulators whose results the same visit stores


@dataclass
class Work:
    """What one visit does with each element."""

    stores: list[Store] = field(default_factory=list)
    accumulators: list[Term] = field(default_factory=list)
    keep: list[Term] = field(default_factory=list)  # terms to leave in registers for later visits; bools as bits

    @property
    def needs(self) -> list[Term]:
        """The terms that its stores and accumulators take."""
        needs = [need for store in self.stores if store.coverage not in _FINISHED_IN_VISIT for need in store.needs]
        return needs + [arg for total in self.accumulators for arg in total.args]


def visit(segment: Segment, work: Work, row: Scope, row_ok: str, subrow_threads: int = 1) -> None:
    """`row_ok` is C++ for whether the row exists, or empty if it always does."""
    ends = [*work.keep, *(arg for total in work.accumulators for arg in total.args)]
    for store in work.stores:
        ends += loaded_terms(store.index)
        if store.coverage not in _FINISHED_IN_VISIT:
            ends.append(row.stored_value(store.value, store.buffer.dtype))
    terms = reachable(ends, segment.at_hand)
    row.compute(term for term in terms if term.axes.isdisjoint(segment.inner) and term not in segment.kept)
    kept = {term: _declare_kept(term, segment, row) for term in work.keep}
    with segment.vectors(row, segment.unroll) as scope:
        _Vector(segment, scope, row_ok, subrow_threads).write(work, terms, ends, kept)
    for term, name in kept.items():
        segment.kept[term] = f"{name}[j] >> i & 1" if term.dtype is torch.bool else f"{name}[j][i]"


def _declare_kept(term: Term, segment: Segment, row: Scope) -> str:
    name = row.writer.fresh("keep")
    if term.dtype is torch.bool:
        row.writer.line(f"unsigned {name}[{segment.items}] = {{}};")
    else:
        row.writer.line(f"{REGISTER[term.dtype]} {name}[{segment.items}][{segment.vector}];")
    return name


def _guarded(condition: str, statement: str) -> str:
    return f"if ({condition}) {statement}" if condition else statement


def _grouped(total: Term, inputs: list[str]) -> list[str]:
    """The argument list for each of an accumulator's inputs."""
    arity = total.detail.arity
    return [", ".join(inputs[k : k + arity]) for k in range(0, len(inputs), arity)]


class _Vector:
    """The body of the loop over vectors."""

    def __init__(self, segment: Segment, scope: Scope, row_ok: str, subrow_threads: int) -> None:
        self.segment, self.scope, self.writer = segment, scope, scope.writer
        self.row_ok, self.subrow_threads = row_ok, subrow_threads
        self.vector_ok = "v_ok" if segment.guarded else ""
        self.ok = all_of(row_ok, self.vector_ok)
        self.arrays: dict[Term, str] = {}  # that the loop over elements fills

    def write(self, work: Work, terms: list[Term], ends: list[Term], kept: dict[Term, str]) -> None:
        """`ends` are the terms that the work takes, and `terms` all that those need. `kept` names arrays to fill."""
        provided = self._provide(terms, ends)
        columns = [total for total in work.accumulators if total.detail.coverage is Coverage.COLUMN]
        afterwards = [line for total in work.accumulators if total not in columns for line in self._accumulate(total)]
        single_stores = []
        for store in work.stores:
            if statement := self._store_whole(store):
                afterwards.append(statement)
            else:
                single_stores.append(store)
        with self.writer.loop("i", self.segment.vector):
            element = self._compute_element(provided, ends)
            self._keep(kept, element)
            self._add_to_columns(columns, element)
            for statement in write_elements(single_stores, element, self.segment.pack):
                self.writer.line(_guarded(self.ok, statement))
        for statement in afterwards:
            self.writer.line(statement)

    # Before the loop over elements.

    def _provide(self, terms: list[Term], ends: list[Term]) -> dict[Term, str]:
        """Writes all that is done once a vector. Returns C++ for element `i` of the terms that this provides."""
        segment, scope = self.segment, self.scope
        provided = {term: segment.kept[term] for term in terms if term in segment.kept}
        stepped = self._stepped(terms, ends)
        for term in reachable(ends, lambda term: segment.at_hand(term) or term in stepped):
            if term in stepped:
                provided[term] = stepped[term]
            elif held := segment.held.get(term):
                provided[term] = held.text if held.is_element else self._element_of(term, held.text)
            elif segment.at_hand(term) or any(n in provided and not segment.varies(n, scope) for n in term.needs):
                continue
            elif not segment.varies(term, scope):
                if not any(other in provided for other in reachable([term], scope.names.__contains__)):
                    segment.compute_once([term], scope)
            elif term.op in (Op.LOAD, Op.RANDOM) and (whole := self._read_whole(term)):
                provided[term] = self._element_of(term, whole)
        return provided

    def _element_of(self, term: Term, vector: str) -> str:
        return self.scope.define(vector_type(term, self.segment.vector), "x", vector) + "[i]"

    def _run(self, transfer: Term | Store) -> Run | None:
        """As `Segment.contiguous`, if all that the address needs is known outside the loop over elements."""
        is_known = all(need in self.scope.names for need in address_needs(transfer))
        return self.segment.contiguous(transfer, self.scope) if is_known else None

    def _read_whole(self, term: Term) -> str | None:
        """C++ for all the vector's elements, if they can be had more cheaply than one by one."""
        if run := self._run(term):
            return self.scope.read(term, run.first, self.segment.vector, run.width)
        return read_windows(term, self.segment.lane, self.scope) if term.op == Op.LOAD else None

    def _stepped(self, terms: list[Term], ends: list[Term]) -> dict[Term, str]:
        """Where a vector may straddle two runs of the last axes, what is constant along a run has just two values."""
        segment, inner, start = self.segment, self.segment.inner, self.segment.start
        tails = (inner[k:] for k in reversed(range(1, len(inner))))
        run = next((tail for tail in tails if assume_le(segment.vector, extent(tail))), None)
        if run is None or divides(segment.vector, extent(run)):
            return {}
        wanted = self._constant_along(run, terms, ends)
        if not wanted:
            return {}
        before, after = (self.scope.child(delinearize(start + lane, inner)) for lane in (0, segment.vector - 1))
        before.compute(wanted)
        after.compute(wanted)
        left = self.scope.define("Index", "left", before.show((start // extent(run) + 1) * extent(run) - start))
        return {term: f"i < {left} ? {before.names[term]} : {after.names[term]}" for term in wanted}

    def _constant_along(self, run: tuple, terms: list[Term], ends: list[Term]) -> list[Term]:
        """The last terms that change only from one run to the next: those that other kinds of term use."""
        segment = self.segment
        steps = {t for t in terms if t.axes.isdisjoint(run) and not t.axes.isdisjoint(segment.inner)}
        if any(map(segment.at_hand, steps)):
            return []
        steps = {term for term in steps if segment.varies(term, self.scope)}
        used = [need for term in terms if term not in steps and not segment.at_hand(term) for need in term.needs]
        return [term for term in dict.fromkeys(used + ends) if term in steps]

    # In the loop.

    def _compute_element(self, provided: dict[Term, str], ends: list[Term]) -> Scope:
        element = self.scope.child()
        for term, text in provided.items():
            element.names[term] = text if term.op == Op.REDUCE else element.define(REGISTER[term.dtype], "t", text)
        element.compute(ends)
        for term, name in self.arrays.items():
            self.writer.line(f"{name}[i] = {element.names[term]};")
        return element

    def _keep(self, kept: dict[Term, str], element: Scope) -> None:
        for term, name in kept.items():
            if term.dtype is torch.bool:
                self.writer.line(f"if ({element.names[term]}) {name}[j] |= 1u << i;")
            else:
                self.writer.line(f"{name}[j][i] = {element.names[term]};")

    def _add_to_columns(self, columns: list[Term], element: Scope) -> None:
        for total in columns:
            for arguments in _grouped(total, [element.names[arg] for arg in total.args]):
                self.writer.line(_guarded(self.row_ok, f"{element.names[total]}[j][i].add({arguments});"))

    # After the loop. These return their statements, and declare at once the arrays that they read.

    def _array(self, term: Term) -> str:
        if term not in self.arrays:
            self.arrays[term] = self.writer.fresh("a")
            self.writer.line(f"{REGISTER[term.dtype]} {self.arrays[term]}[{self.segment.vector}];")
        return self.arrays[term]

    def _accumulate(self, total: Term) -> list[str]:
        inputs, names = [self._array(arg) for arg in total.args], self.scope.names
        if total.detail.coverage is Coverage.SUBROW:
            name = names[total] = self.writer.fresh("r")
            self.writer.line(f"{accumulator_type(total)} {name};")
            calls = [f"{name}.add_all({arguments});" for arguments in _grouped(total, inputs)]
            return [*calls, f"nv::combine_lanes<{self.subrow_threads}>({name});"]
        if total.detail.coverage is Coverage.SCAN:
            return [f"{names[total]}.next({inputs[0]}, {self.vector_ok or 'true'});"]
        if total.detail.merging:
            calls = self._merges(total, inputs)
        else:
            calls = [f"add_all({arguments})" for arguments in _grouped(total, inputs)]
        return [_guarded(self.vector_ok, f"{names[total]}.{call};") for call in calls]

    def _merges(self, total: Term, inputs: list[str]) -> list[str]:
        """The calls that merge other accumulators, whose fields are in the arrays `inputs`."""
        if tracks_position(total.detail.type):  # every second field is a position, which a workspace holds in 64 bits
            inputs = [f"(Index){name}" if k % 2 else name for k, name in enumerate(inputs)]
        elements = ([f"{name}[{i}]" for name in inputs] for i in range(self.segment.vector))
        return [f"merge({{{fields}}})" for element in elements for fields in _grouped(total, element)]

    def _store_whole(self, store: Store) -> str | None:
        """One statement that makes a store for the whole vector, if there is one."""
        scope = self.scope
        if store.coverage is Coverage.SUBROW:
            address = scope.address(store.buffer, scope.place(store.index).replace({self.segment.lane: ZERO}))
            value = f"{scope.names[store.value.args[0]]}.{store.value.detail}"
            return _guarded(all_of(self.ok, f"tx % {self.subrow_threads} == 0"), f"nv::write_one({address}, {value});")
        if store.combine == "set" and self.segment.pack == 1 and (run := self._run(store)):
            if store.coverage is Coverage.SCAN:  # its input's array is scanned in place
                values = self._array(store.value.args[0].args[0])
            else:
                values = self._array(scope.stored_value(store.value, store.buffer.dtype))
            return _guarded(self.ok, f"nv::write<{run.width}>({scope.address(store.buffer, run.first)}, {values});")
        adds_floats = store.combine == "sum" and store.buffer.dtype is torch.float32
        if adds_floats and (run := self._run(store)) and run.width == 4:  # the one vector that has an atomic
            values = self._array(store.value)
            return _guarded(self.ok, f"nv::atomic_sum({scope.address(store.buffer, run.first)}, {values});")
        return None
