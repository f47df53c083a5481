"""The one kernel template. A schedule decides which of its parts appear:

    column accumulators, and operands that are the same for every row
    for each of this block's rows:
        fetch the row's inputs, into registers or shared memory
        for each phase: visit the elements, then combine the accumulators across the row's threads
        store the row's own results
    combine and store the column accumulators

A thread beyond the last row or vector repeats the last, so loads need no branches; only its effects are guarded.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch

from executors.cuda.combining import SLOT, SharedMemory, combine_columns, combine_outer, combine_rows
from executors.cuda.packs import find_packs, read_pack, write_elements
from executors.cuda.parameters import Parameters
from executors.cuda.scope import Scope, Writer, delinearize, vector_type, without
from executors.cuda.segment import Segment, Work, accumulator_type
from executors.fusion.domain import extent
from executors.fusion.stage import assignments
from executors.lowering.index import ZERO, Axis, Index
from executors.lowering.terms import Coverage, Op, Term, reachable
from executors.passes.split_reductions import FINISH
from executors.scheduling.body import Body
from executors.scheduling.problem import Problem
from executors.scheduling.schedule import Hold, Schedule
from prims.graph import INPUT, Node
from prims.layout import span


@dataclass(frozen=True)
class Template:
    """A kernel's statements, with its sizes still marked. They use `p`, `block` and `shared`."""

    text: str
    parameters: Parameters
    custom: dict
    blocks: int
    shared_bytes: int


class _Kernel:
    def __init__(
        self, problem: Problem, schedule: Schedule, body: Body, misaligned: Collection[Node], wide: bool
    ) -> None:
        self.problem, self.schedule, self.body, self.domain = problem, schedule, body, problem.domain
        self.terms = reachable(need for store in body.stores for need in store.needs)
        buffers = [term.detail for term in self.terms if term.op == Op.LOAD] + [store.buffer for store in body.stores]
        merged = [stage.sources[0] for stage in problem.stages if stage.node.prim is FINISH]
        reach = [buffer.spec.offset + span(buffer.shape, buffer.spec.strides) for buffer in buffers]
        reach += [partial.args[0].numel for partial in merged if partial.args[2].startswith("Arg")]  # its positions
        wide = wide or max(problem.batch * problem.rows * schedule.pack * problem.width, *reach) >= 2**30
        self.parameters = Parameters("long long" if wide else "int")

        def alignment(buffer: Node) -> int:
            return 1 if buffer in misaligned else max(1, 16 // buffer.dtype.itemsize)

        self.writer = Writer(self.parameters, {store.buffer for store in body.stores}, problem.exceeded, alignment)
        self.totals = [term for term in self.terms if term.op == Op.REDUCE]
        self.columns = [total for total in self.totals if total.detail.coverage is Coverage.COLUMN]
        self.shared = SharedMemory()
        self.rows_at_once = schedule.threads_y * schedule.unroll
        self.loops = bool(self.columns) or schedule.row_blocks * self.rows_at_once < problem.rows
        self.row_ok = "" if self.rows_at_once == 1 else "row_ok" if self.domain.rows else "ty == 0"
        self.rows = self.parameters.count("rows", problem.rows) if self.domain.rows else "1"
        self.lead = self.domain.lead.index.replace(next(assignments(self.domain.lead.index.axes)))  # its first part
        self.segments = self._segments()

    def _segments(self) -> list[Segment]:
        problem, s, inner = self.problem, self.schedule, self.domain.inner
        vectors, chunk = problem.width // s.vector, s.items * s.threads_x
        first = (
            "chunk + " if s.hold is Hold.STREAM else f"part * {chunk} + " if s.parts > 1 or not self.domain.rows else ""
        )
        start = Axis("v", max(vectors, 2)).index * s.vector
        offset = f"{first}j * {s.threads_x} + tx"
        unroll = min(s.items, 2 if s.items % 2 == 0 else 3) if s.hold is Hold.SHARED and not self.columns else None
        if not s.peeled:
            always = not self.domain.rows and not self.totals  # so that every size of a flat kernel shares its source
            count = self.parameters.count("vectors", vectors) if always else self.parameters.size(vectors)
            guarded = always or vectors % (chunk * (1 if s.hold is Hold.STREAM else s.parts)) != 0
            guarded |= s.hold is not Hold.STREAM and vectors != chunk * s.parts
            return [Segment(inner, s.vector, s.items, offset, count, guarded, start, unroll=unroll, pack=s.pack)]
        head = Axis("head", s.vector).index if self.domain.rows or self.domain.batch else ZERO
        whole = Segment(inner, s.vector, s.items, offset, "vectors", True, start + head, unroll=unroll)
        if head is not ZERO:
            whole.aligned = lambda scope: scope.place(self.lead).replace({whole.lane: ZERO})
        steps = -(-(2 * s.vector - 2) // s.threads_x)
        count = "(part == 0 ? edges : 0)" if s.parts > 1 or not self.domain.rows else "edges"
        remap = f"n < 0 ? 0 : n < head ? n : n + vectors * {s.vector}"
        position = Axis("v", problem.width).index
        return [whole, Segment(inner, 1, steps, f"j * {s.threads_x} + tx", count, True, position, remap=remap)]

    def write(self) -> Template:
        problem, s, line = self.problem, self.schedule, self.writer.line
        fast, slow = ("ty", "tx") if self.domain.outer else ("tx", "ty")
        run = s.threads_y if self.domain.outer else s.threads_x
        line(f"const int {fast} = threadIdx.x % {run}, {slow} = threadIdx.x / {run};")
        rest = "block"
        if not self.domain.rows and not self.domain.batch:
            line("const Index part = block, row_block = 0;")
        else:
            if s.parts > 1 or not self.domain.rows:
                parts = str(s.cluster) if s.cluster > 1 else self.parameters.size(s.tiles)
                line(f"const Index part = block % {parts};")
                rest = f"block / {parts}"
            if self.domain.batch:
                row_blocks = self.parameters.count("row_blocks", s.row_blocks)
                line(f"const Index row_block = {rest} % {row_blocks}, batch = {rest} / {row_blocks};")
            else:
                line(f"const Index row_block = {rest};")
        scope = Scope(self.writer, delinearize(Axis("batch", problem.batch).index, self.domain.batch))
        for total in self.columns:
            scope.names[total] = self.writer.fresh("column")
            line(f"{accumulator_type(total)} {scope.names[total]}[{s.items}][{s.vector}];")
        phases = self._phases()
        self._choose_held(phases, scope)
        if self.loops and s.items == 1:
            self._hoist(phases, scope)
        self._rows(phases, scope)
        if self.columns:
            self._finish_columns(scope)
        blocks = problem.batch * s.row_blocks * s.parts
        return Template("\n".join(self.writer.lines), self.parameters, self.writer.custom, blocks, self.shared.size)

    def _phases(self) -> list[Work]:
        inner = self.domain.inner
        along = [st for st in self.body.stores if st.coverage is not Coverage.COLUMN and not st.axes.isdisjoint(inner)]
        self.row_stores = [
            st for st in self.body.stores if st.coverage is not Coverage.COLUMN and st.axes.isdisjoint(inner)
        ]
        starts = {total: max(arg.phase for arg in total.args) for total in self.totals}
        ready = {store: max(need.phase for need in store.needs) for store in along}
        phases = [Work() for _ in range(max([*starts.values(), *ready.values()], default=-1) + 1)]
        for total, phase in starts.items():
            phases[phase].accumulators.append(total)
        for store, phase in ready.items():  # an input is overwritten only once nothing will load it again
            phases[-1 if store.buffer.prim is INPUT else phase].stores.append(store)
        return phases

    def _ends(self, work: Work) -> list[Term]:
        needs = [
            need
            for store in work.stores
            if store.coverage not in (Coverage.SUBROW, Coverage.SCAN)
            for need in store.needs
        ]
        return needs + [arg for total in work.accumulators for arg in total.args]

    def _row_index(self) -> Index:
        if self.domain.transposed:
            unroll = self.schedule.unroll
            return Axis("row_group", self.problem.rows // unroll).index * unroll + Axis("u", unroll).index
        return Axis("row", self.problem.rows).index

    def _choose_held(self, phases: list[Work], scope: Scope) -> None:
        """The loads that can be issued before anything is computed."""
        domain, size = self.domain, self.problem.batch * self.problem.rows * self.problem.width
        row = scope.child(delinearize(self._row_index(), domain.rows))
        loads = [t for t in self.terms if t.op == Op.LOAD and t.phase == 0 and not t.axes.isdisjoint(domain.inner)]
        large = [term for term in loads if extent(term.axes) >= size]
        self.fetched = [
            [
                term
                for term in large
                if segment.contiguous(term, row.child(segment.coordinates)) and _is_simple(term, segment)
            ]
            for segment in self.segments
        ]
        early = (t for t in self.terms if t.op == Op.LOAD and t.phase == 0 and not t.axes.isdisjoint(domain.rows))
        self.packs = find_packs((term for term in early if _is_simple(term, self.segments[0])), self.schedule.pack)
        self.fetched[0] = [term for term in self.fetched[0] if not any(term in pack for pack in self.packs)]
        self.turned: list[Term] = []  # loads that are vectors down the rows
        if domain.transposed:
            along = Axis("u", self.schedule.unroll)
            placed = row.child(self.segments[0].coordinates).place
            others = [t for t in loads if not (t in self.fetched[0] or t.needs or t.axes.isdisjoint(domain.rows))]
            self.turned = [term for term in others if without(placed(term.index), along) is not None]

    def _hoist(self, phases: list[Work], scope: Scope) -> None:
        """Computes before the loop over rows what does not depend on the row."""
        rows, inner = self.domain.rows, self.domain.inner
        ends = [end for work in phases for end in self._ends(work)]
        varying = reachable(ends, lambda term: term.axes.isdisjoint(rows) or term.op == Op.REDUCE)
        keep = [t for t in varying if t.axes.isdisjoint(rows) and not t.axes.isdisjoint(inner) and t.phase == 0]
        if keep := [term for term in keep if term.op not in (Op.INDEX, Op.INSIDE, Op.REDUCE)]:
            self.segments[0].run(Work(keep=keep), scope, "")

    @contextmanager
    def _row(self, scope: Scope, first: str) -> Iterator[Scope]:
        """The scope of each row that a thread has, given the block's first."""
        s, line = self.schedule, self.writer.line
        with self.writer.loop("u", s.unroll) if s.unroll > 1 else self.writer.block(""):
            if self.domain.transposed:
                line(f"const bool row_ok = {first} + ty * {s.unroll} < {self.rows};")
                line(
                    f"const Index row_group = row_ok ? {first} / {s.unroll} + ty : 0;"
                    + " const int u = 0;" * (s.unroll == 1)
                )
            elif self.domain.rows:
                number = first + f" + u * {s.threads_y}" * (s.unroll > 1) + " + ty" * (s.threads_y > 1)
                if self.row_ok:
                    line(f"const bool row_ok = {number} < {self.rows};")
                    number = f"(row_ok ? {number} : {self.rows} - 1)"
                line(f"const Index row = {f'{self.rows} - 1 - ({number})' if s.backwards and self.loops else number};")
            row = scope.child(delinearize(self._row_index(), self.domain.rows))
            if s.peeled:
                width, head = self.parameters.size(self.problem.width), "0"
                if self.domain.rows or self.domain.batch:
                    start = row.place(self.lead).replace(dict.fromkeys(self.domain.inner, ZERO))
                    head = f"-({row.show(start)}) & {s.vector - 1}"
                line(f"const Index head = {head}, vectors = ({width} - head) / {s.vector};")
                line(f"const Index edges = {width} - vectors * {s.vector};")
            yield row

    def _declare(self, segment: Segment, loads: list[Term], scope: Scope, slot: str = "") -> dict[Term, str]:
        """Makes room for fetched loads. Returns C++ for the place of each at step `j`."""
        s, places = self.schedule, {}
        room = self.problem.read_bytes  # as the schedule planned; one element under several masks is several loads
        for term in loads:
            name, type = self.writer.fresh("held"), vector_type(term, segment.vector)
            if self._is_shared(segment, term, scope) and term.dtype.itemsize <= room:
                room -= term.dtype.itemsize
                size = s.depth * s.items * s.threads * segment.vector * term.dtype.itemsize
                self.writer.line(f"{type}* const {name} = ({type}*)({self.shared.allocate(size)}) + threadIdx.x;")
                places[term] = f"{name}[({slot}j) * {s.threads}]"
                segment.held[term] = f"nv::read_shared({places[term]})"
            elif s.hold is not Hold.SHARED or segment is not self.segments[0]:
                self.writer.line(f"{type} {name}{f'[{s.unroll}]' * (s.unroll > 1)}[{segment.items}];")
                places[term] = segment.held[term] = f"{name}{'[u]' * (s.unroll > 1)}[j]"
        return places

    def _is_shared(self, segment: Segment, term: Term, scope: Scope) -> bool:
        if self.schedule.hold is not Hold.SHARED or segment is not self.segments[0]:
            return False
        row = scope.child({**delinearize(self._row_index(), self.domain.rows), **segment.coordinates})
        place = segment.contiguous(term, row)
        return place is not None and place[1] * term.dtype.itemsize >= 4

    def _fetch(self, segment: Segment, places: dict[Term, str], row: Scope) -> None:
        if not places:
            return
        needs = reachable(need for term in places for need in term.needs)
        row.compute(term for term in needs if term.axes.isdisjoint(self.domain.inner))
        with segment.vectors(row, None) as scope:
            segment.compute_once(needs, scope)
            for term, target in places.items():
                first, width = segment.contiguous(term, scope) or (ZERO, 0)
                if segment.held[term].startswith("nv::read_shared"):
                    guard = f"if ({scope.names[term.mask]}) " if term.mask else ""  # what it hides is never used
                    self.writer.line(f"{guard}nv::read_async<{width}>({target}, {scope.address(term.detail, first)});")
                else:
                    self.writer.line(f"{target} = {scope.read(term, first, segment.vector, width)};")

    def _fetch_turned(self, scope: Scope) -> None:
        s, segment = self.schedule, self.segments[0]
        names = {term: self.writer.fresh("turned") for term in self.turned}
        for term, name in names.items():
            self.writer.line(f"{vector_type(term, s.unroll)} {name}[{s.vector}];")
            segment.held[term] = f"{name}[i][u]"
        with self.writer.block(""):
            self.writer.line(
                f"const Index row_group = first + ty * {s.unroll} < {self.rows} ? first / {s.unroll} + ty : 0;"
            )
            row = scope.child(delinearize(self._row_index(), self.domain.rows))
            with segment.vectors(row, None) as vector, self.writer.loop("i", s.vector):
                for term, name in names.items():
                    first = vector.place(term.index).replace({Axis("u", s.unroll): ZERO})
                    width = self.writer.width(term.detail, first, s.unroll)
                    self.writer.line(f"{name}[i] = {vector.read(term, first, s.unroll, width)};")

    def _fetch_packs(self, row: Scope) -> None:
        segment, along = self.segments[0], []
        row.compute(t for pack in self.packs for t in reachable(pack[0].needs) if t.axes.isdisjoint(segment.inner))
        for pack in self.packs:
            type = vector_type(pack[0], len(pack))
            if pack[0].axes.isdisjoint(segment.inner):
                name = row.define(type, "x", read_pack(pack, row))
                row.names.update({term: f"{name}[{k}]" for k, term in enumerate(pack)})
            else:
                along.append((name := self.writer.fresh("held"), pack))
                self.writer.line(f"{type} {name}[{segment.items}];")
                segment.kept |= {term: f"{name}[j][{k}]" for k, term in enumerate(pack)}
        with segment.vectors(row, None) as scope:
            for name, pack in along:
                segment.compute_once(list(pack[0].needs), scope)
                self.writer.line(f"{name}[j] = {read_pack(pack, scope.moved(segment.first))};")

    def _rows(self, phases: list[Work], scope: Scope) -> None:
        s, writer = self.schedule, self.writer
        ahead = range(1 if s.hold is Hold.STREAM else 0, len(self.segments))  # a stream is fetched in its phases
        slot = f"slot * {s.items} + " if s.depth > 1 else ""
        places = {k: self._declare(self.segments[k], self.fetched[k], scope, slot) for k in ahead}

        def fetch(first: str) -> None:
            if any(places.values()):
                with self._row(scope, first) as row:
                    for k in ahead:
                        self._fetch(self.segments[k], places[k], row)

        writer.line(f"Index first = row_block * {self.rows_at_once};")
        if self.loops:
            writer.line(
                f"const Index stride = {self.parameters.count('row_blocks', s.row_blocks)} * {self.rows_at_once};"
            )
        if s.depth > 1:
            with writer.block("const auto prefetch = [&](Index from, int slot)", "};"):
                with writer.block(f"if (from < {self.rows})"):
                    fetch("from")
                writer.line("nv::commit();")
            with writer.loop("slot", s.depth - 1):
                writer.line("prefetch(first + slot * stride, slot);")
        early = self._load_ahead(scope) if s.depth > 1 else {}
        turns = f"for (unsigned turn = 0; first < {self.rows}; first += stride, ++turn)"
        if self.loops:
            writer.line("#pragma unroll 1")
        with writer.block(turns) if self.loops else nullcontext():
            if s.depth > 1:
                writer.line(f"const int slot = turn % {s.depth};")
                writer.line(f"prefetch(first + {s.depth - 1} * stride, (turn + {s.depth - 1}) % {s.depth});")
                scope = scope.child()
                for term, name in early.items():
                    scope.names[term] = scope.define(vector_type(term, 1), "x", name) + "[0]"
                if early:
                    writer.line(f"if (first + stride < {self.rows}) load_ahead(first + stride);")
                writer.line(f"nv::wait<{s.depth - 1}>();")
            else:
                fetch("first")
                if s.hold is Hold.SHARED:
                    writer.line("nv::commit(), nv::wait<0>();")
            if self.turned:
                self._fetch_turned(scope)
            with self._row(scope, "first") as row:
                if self.packs:
                    self._fetch_packs(row)
                self._visit(phases, row)

    def _load_ahead(self, scope: Scope) -> dict[Term, str]:
        """Loads the single numbers that belong to a row, such as its mean, a turn before they are needed."""
        loads = [t for t in self.terms if t.op == Op.LOAD and not t.needs and t.axes.isdisjoint(self.domain.inner)]
        names = {t: self.writer.fresh("ahead") for t in loads if not t.axes.isdisjoint(self.domain.rows)}
        if names:
            for term, name in names.items():
                self.writer.line(f"{vector_type(term, 1)} {name};")
            with self.writer.block("const auto load_ahead = [&](Index from)", "};"), self._row(scope, "from") as row:
                for term, name in names.items():
                    self.writer.line(f"{name} = {row.read(term, row.place(term.index), 1, 1)};")
            self.writer.line("load_ahead(first);")
        return names

    def _to_keep(self, segment: Segment, phases: list[Work], row: Scope) -> list[list[Term]]:
        """For each phase, what a later one would otherwise have to compute again."""
        keep: list[list[Term]] = [[] for _ in phases]
        if self.schedule.hold is Hold.STREAM or segment.unroll is not None:
            return keep
        scope = row.child(segment.coordinates)

        def is_worth_keeping(term: Term) -> bool:
            if self.schedule.hold is Hold.REGISTERS:
                return not self._is_cheap(term, segment)
            return term.dtype is torch.bool and any(arg.op == Op.RANDOM for arg in term.args)  # registers are scarce

        computed: dict[Term, int] = {}  # in which phase
        for number, work in enumerate(phases):
            for term in reachable(self._ends(work), lambda term: segment.at_hand(term) or term in computed):
                if term in computed:
                    keep[computed[term]] += [term] * (term not in keep[computed[term]])
                elif not segment.at_hand(term) and segment.varies(term, scope) and is_worth_keeping(term):
                    computed[term] = number
        return keep

    def _is_cheap(self, term: Term, segment: Segment) -> bool:
        while term.op in ("convert_element_type", "demote") and term.dtype.itemsize >= term.args[0].dtype.itemsize:
            term = term.args[0]
        small = term.op == Op.LOAD and (term.axes.isdisjoint(self.domain.rows) or term in segment.kept)
        return small or term in segment.held or term.op in (Op.INDEX, Op.INSIDE)

    def _visit(self, phases: list[Work], row: Scope) -> None:
        s, writer = self.schedule, self.writer
        keeps = [self._to_keep(segment, phases, row) for segment in self.segments]
        last_combine = max(
            (total.phase - 1 for total in self.totals if total.detail.coverage is Coverage.ROW), default=-1
        )
        for number, work in enumerate(phases):
            totals = [total for total in work.accumulators if total.detail.coverage is Coverage.ROW]
            for total in totals:
                row.names[total] = writer.fresh("r")
                writer.line(f"{accumulator_type(total)} {row.names[total]};")
            for total in (total for total in work.accumulators if total.detail.coverage is Coverage.SCAN):
                scratch = self.shared.allocate(s.threads // 32 * SLOT * (s.threads_x > 32))
                row.names[total] = writer.fresh("scan")
                writer.line(f"nv::Scan<{accumulator_type(total)}, {s.threads_x}> {row.names[total]}{{{scratch}}};")
            for k, segment in enumerate(self.segments):
                work = Work(work.stores, work.accumulators, keeps[k][number])
                streams = s.hold is Hold.STREAM and k == 0
                with self._chunks(segment, work, row, number % 2 == 1) if streams else nullcontext(row) as scope:
                    segment.run(work, scope, self.row_ok, self.body.subrow_threads)
            for line in self._combine(totals, row) if totals else ():
                writer.line(line)
            if s.cluster > 1 and number == last_combine:
                writer.line("nv::cluster_arrive();")
        if self.row_stores:
            conditions = [self.row_ok, "tx == 0" * (s.threads_x > 1), "part == 0" * (s.cluster > 1)]
            with writer.block(f"if ({' && '.join(filter(None, conditions)) or 'true'})"):
                scope = row.child()
                for store in self.row_stores:  # all loads come before any store, which may be to an input
                    scope.compute([scope.stored_value(store.value, store.buffer.dtype), *store.needs[1:]])
                for line in write_elements(self.row_stores, scope, s.pack):
                    writer.line(line)
        if s.cluster > 1 and last_combine >= 0:
            writer.line("nv::cluster_wait();")

    @contextmanager
    def _chunks(self, segment: Segment, work: Work, row: Scope, backwards: bool) -> Iterator[Scope]:
        """Every second pass runs `backwards`, to start with what is still in the L2 cache."""
        s = self.schedule
        segment.held.clear()
        needed = reachable(self._ends(work), segment.at_hand)
        row.compute(term for term in needed if term.axes.isdisjoint(self.domain.inner))
        size = s.items * s.threads_x
        has_part = s.parts > 1 or not self.domain.rows
        stride = self.parameters.size(size * s.parts)
        self.writer.line("#pragma unroll 1")
        first, end = f"part * {size}" if has_part else "0", segment.count
        if backwards:
            first += f" + ({end} - 1 - {first}) / {stride} * {stride}"
        step = f"chunk {'-' if backwards else '+'}= {stride}"
        with self.writer.block(f"for (Index chunk = {first}; (Unsigned)chunk < (Unsigned){end}; {step})"):
            scope = row.child()
            self._fetch(segment, self._declare(segment, [t for t in self.fetched[0] if t in needed], scope), scope)
            yield scope

    def _combine(self, totals: list[Term], row: Scope) -> Iterator[str]:
        names = {total: row.names[total] for total in totals}
        if self.domain.outer:
            return combine_outer(names, self.schedule, self.shared)
        return combine_rows(list(names.values()), self.schedule, self.shared, self.loops)

    def _finish_columns(self, scope: Scope) -> None:
        s, segment = self.schedule, self.segments[0]
        if s.threads_y > 1:
            self.writer.line("nv::sync_block();")
            names = {total: scope.names[total] for total in self.columns}
            with self.writer.loop("j", s.items):
                for line in combine_columns(names, s, self.shared, self.domain.outer):
                    self.writer.line(line)
        segment.held, segment.kept = {}, {total: f"{scope.names[total]}[j][i]" for total in self.columns}
        segment.run(Work([store for store in self.body.stores if store.coverage is Coverage.COLUMN]), scope, "ty == 0")


def _is_simple(load: Term, segment: Segment) -> bool:
    """Whether its address and mask need no large load of their own."""
    return all(term.op != Op.LOAD or term.axes.isdisjoint(segment.inner[-1:]) for term in reachable(load.needs))


def write_kernel(problem: Problem, schedule: Schedule, body: Body, misaligned: Collection[Node]) -> Template:
    """Indices have 32 bits, unless the tensors or the sums that the text turns out to need are too large."""
    kernel = _Kernel(problem, schedule, body, misaligned, False)
    template = kernel.write()
    if kernel.writer.reach >= 2**31 and template.parameters.index_type == "int":
        return _Kernel(problem, schedule, body, misaligned, True).write()
    return template
