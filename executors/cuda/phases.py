"""Writes what a kernel computes for each row. A *phase* visits the row's elements, then combines its accumulators."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from executors.cuda.combining import ACCUMULATOR_BYTES, combine_columns, combine_outer, combine_rows
from executors.cuda.fetching import Fetcher
from executors.cuda.geometry import Geometry
from executors.cuda.packs import write_elements
from executors.cuda.scope import Scope, accumulator_type, all_of
from executors.cuda.segment import Segment
from executors.cuda.visit import Work, visit
from executors.lowering.terms import Coverage, Op, Store, Term, reachable
from executors.scheduling.body import Body
from executors.scheduling.schedule import Hold
from prims.graph import INPUT


def _into_phases(totals: list[Term], stores: list[Store]) -> list[Work]:
    """Each accumulator and store goes into the first phase that has all that it needs."""
    starts = {total: max(arg.phase for arg in total.args) for total in totals}
    ready = {store: max(need.phase for need in store.needs) for store in stores}
    phases = [Work() for _ in range(max([*starts.values(), *ready.values()], default=-1) + 1)]
    for total, phase in starts.items():
        phases[phase].accumulators.append(total)
    for store, phase in ready.items():  # an input is overwritten only once nothing will load it again
        phases[-1 if store.buffer.prim is INPUT else phase].stores.append(store)
    return phases


class Phases:
    def __init__(self, geometry: Geometry, fetcher: Fetcher, body: Body) -> None:
        self.geometry, self.fetcher, self.shared, self.body = geometry, fetcher, fetcher.shared, body
        self.schedule, self.domain, self.writer = geometry.schedule, geometry.domain, geometry.writer
        self.main = geometry.segments[0]
        stores = [store for store in body.stores if store.coverage is not Coverage.COLUMN]
        self.row_stores = [store for store in stores if store.axes.isdisjoint(self.domain.inner)]
        along = [store for store in stores if not store.axes.isdisjoint(self.domain.inner)]
        self.phases = _into_phases(geometry.totals, along)

    def declare_columns(self, scope: Scope) -> None:
        s = self.schedule
        for total in self.geometry.columns:
            scope.names[total] = self.writer.fresh("column")
            self.writer.line(f"{accumulator_type(total)} {scope.names[total]}[{s.items}][{s.vector}];")

    def hoist(self, scope: Scope) -> None:
        """Computes before the loop over rows what does not depend on the row."""
        rows, inner = self.domain.rows, self.domain.inner
        ends = [end for work in self.phases for end in work.needs]
        terms = reachable(ends, lambda term: term.axes.isdisjoint(rows) or term.op == Op.REDUCE)
        by_column = [t for t in terms if t.axes.isdisjoint(rows) and not t.axes.isdisjoint(inner) and t.phase == 0]
        if keep := [term for term in by_column if term.op not in (Op.INDEX, Op.INSIDE, Op.REDUCE)]:
            visit(self.main, Work(keep=keep), scope, "")

    def write_row(self, row: Scope) -> None:
        """Writes all phases of one row, and then the stores of its own results."""
        s, geometry = self.schedule, self.geometry
        keeps = [self._to_keep(segment, row) for segment in geometry.segments]
        combining = [total.phase - 1 for total in geometry.totals if total.detail.coverage is Coverage.ROW]
        for number, phase in enumerate(self.phases):
            totals = self._declare_accumulators(phase, row)
            for segment, keep in zip(geometry.segments, keeps):
                work = Work(phase.stores, phase.accumulators, keep[number])
                streams = s.hold is Hold.STREAM and segment is self.main
                with self._each_chunk(work, row, number % 2 == 1) if streams else nullcontext(row) as scope:
                    visit(segment, work, scope, geometry.row_ok, self.body.subrow_threads)
            if totals:
                self._combine(totals)
            if s.cluster > 1 and number == max(combining, default=-1):
                self.writer.line("nv::cluster_arrive();")
        if self.row_stores:
            self._store_row_results(row)
        if s.cluster > 1 and combining:  # a block's shared memory must outlive the others' reads of it
            self.writer.line("nv::cluster_wait();")

    def _declare_accumulators(self, phase: Work, row: Scope) -> dict[Term, str]:
        """Returns the names of those that cover the row."""
        s, writer = self.schedule, self.writer
        totals = {total: writer.fresh("r") for total in phase.accumulators if total.detail.coverage is Coverage.ROW}
        for total, name in totals.items():
            row.names[total] = name
            writer.line(f"{accumulator_type(total)} {name};")
        for total in (total for total in phase.accumulators if total.detail.coverage is Coverage.SCAN):
            scratch = self.shared.allocate(s.threads // 32 * ACCUMULATOR_BYTES if s.threads_x > 32 else 0)
            row.names[total] = writer.fresh("scan")
            writer.line(f"nv::Scan<{accumulator_type(total)}, {s.threads_x}> {row.names[total]}{{{scratch}}};")
        return totals

    def _combine(self, totals: dict[Term, str]) -> None:
        if self.domain.outer:
            statements = combine_outer(totals, self.schedule, self.shared)
        else:
            statements = combine_rows(list(totals.values()), self.schedule, self.shared, self.geometry.loops)
        for statement in statements:
            self.writer.line(statement)

    def _store_row_results(self, row: Scope) -> None:
        s = self.schedule
        first_thread, first_block = "tx == 0" if s.threads_x > 1 else "", "part == 0" if s.cluster > 1 else ""
        with self.writer.block(f"if ({all_of(self.geometry.row_ok, first_thread, first_block) or 'true'})"):
            scope = row.child()
            for store in self.row_stores:  # all loads come before any store, which may be to an input
                scope.compute([scope.stored_value(store.value, store.buffer.dtype), *store.needs[1:]])
            for statement in write_elements(self.row_stores, scope, s.pack):
                self.writer.line(statement)

    def _to_keep(self, segment: Segment, row: Scope) -> list[list[Term]]:
        """For each phase, what a later one would otherwise have to compute again."""
        keep: list[list[Term]] = [[] for _ in self.phases]
        if self.schedule.hold is Hold.STREAM or segment.unroll is not None:
            return keep
        scope = row.child(segment.coordinates)
        computed: dict[Term, int] = {}  # in which phase
        for number, work in enumerate(self.phases):
            for term in reachable(work.needs, lambda term: segment.at_hand(term) or term in computed):
                if term in computed:
                    if term not in keep[computed[term]]:
                        keep[computed[term]].append(term)
                elif (
                    not segment.at_hand(term) and segment.varies(term, scope) and self._is_worth_keeping(term, segment)
                ):
                    computed[term] = number
        return keep

    def _is_worth_keeping(self, term: Term, segment: Segment) -> bool:
        if self.schedule.hold is not Hold.REGISTERS:  # then registers are scarce, but a dropout mask takes one bit
            return term.dtype is torch.bool and any(arg.op == Op.RANDOM for arg in term.args)
        while term.op in ("convert_element_type", "demote") and term.dtype.itemsize >= term.args[0].dtype.itemsize:
            term = term.args[0]
        is_cached = term.op == Op.LOAD and (term.axes.isdisjoint(self.domain.rows) or term in segment.kept)
        return not (is_cached or term in segment.held or term.op in (Op.INDEX, Op.INSIDE))

    @contextmanager
    def _each_chunk(self, work: Work, row: Scope, backwards: bool) -> Iterator[Scope]:
        """The loop of a streamed row. Every second phase runs `backwards`, to start with what the L2 cache has."""
        s, segment, fetcher = self.schedule, self.main, self.fetcher
        segment.held.clear()
        needed = reachable(work.needs, segment.at_hand)
        row.compute(term for term in needed if term.axes.isdisjoint(self.domain.inner))
        size = s.items * s.threads_x
        stride = self.writer.parameters.size(size * s.parts)
        first, end = f"part * {size}" if self.geometry.has_parts else "0", segment.count
        if backwards:
            first += f" + ({end} - 1 - {first}) / {stride} * {stride}"
        step = f"chunk {'-' if backwards else '+'}= {stride}"
        self.writer.line("#pragma unroll 1")
        with self.writer.block(f"for (Index chunk = {first}; (Unsigned)chunk < (Unsigned){end}; {step})"):
            scope = row.child()
            places = fetcher.declare(segment, [term for term in fetcher.vectors[0] if term in needed], scope)
            fetcher.fetch(segment, places, scope)
            yield scope

    def finish_columns(self, scope: Scope) -> None:
        """Once the rows are done, combines the column accumulators of the block and stores them."""
        s, names = self.schedule, {total: scope.names[total] for total in self.geometry.columns}
        if s.threads_y > 1:
            self.writer.line("nv::sync_block();")
            with self.writer.loop("j", s.items):
                for statement in combine_columns(names, s, self.shared, self.domain.outer):
                    self.writer.line(statement)
        self.main.held, self.main.kept = {}, {total: f"{name}[j][i]" for total, name in names.items()}
        stores = [store for store in self.body.stores if store.coverage is Coverage.COLUMN]
        visit(self.main, Work(stores), scope, "ty == 0")
