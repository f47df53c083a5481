"""The one kernel template. A schedule decides which of its parts appear:

    column accumulators, and operands that are the same for every row
    for each of this block's rows:
        fetch the row's inputs, into registers or shared memory
        for each phase: visit the elements, then combine the accumulators across the row's threads
        store the row's own results
    combine and store the column accumulators

A thread beyond the last row or vector repeats the last, so loads need no branches; only its effects are guarded.
`geometry.py` places the thread, `fetching.py` writes the loads, and `phases.py` the rest of a row.
"""

from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from executors.cuda.combining import SharedMemory
from executors.cuda.fetching import Fetcher
from executors.cuda.geometry import Geometry
from executors.cuda.overwriting import overwritable
from executors.cuda.parameters import Parameters
from executors.cuda.phases import Phases
from executors.cuda.scope import Scope, Writer, vector_type
from executors.lowering.terms import Coverage, Op, Term, reachable
from executors.passes.accumulators import tracks_position
from executors.passes.split_reductions import Finish
from executors.scheduling.body import Body
from executors.scheduling.problem import Problem
from executors.scheduling.schedule import Hold, Schedule
from prims.graph import Node
from prims.layout import span
from prims.sizes import assume_le, hints

_NARROW_LIMIT = 2**30  # elements that 32-bit indices address, with room for threads beyond the end


@dataclass(frozen=True)
class Template:
    """A kernel's statements, with its sizes still marked. They use `p`, `block` and `shared`."""

    text: str
    parameters: Parameters
    custom: dict
    blocks: int
    shared_bytes: int
    headers: frozenset[str] = frozenset()  # those of `source.OPTIONAL_HEADERS` that it needs
    names_shared: bool = False  # whether it mentions `shared`, even if it takes no bytes there
    loops: bool = False  # whether a block loops over rows
    overwritable: tuple[tuple[str, str], ...] = ()  # pairs of fields: a result, and an operand that it may replace


class _Kernel:
    def __init__(self, problem: Problem, schedule: Schedule, body: Body, terms: list[Term], writer: Writer) -> None:
        self.schedule, self.writer, self.shared = schedule, writer, SharedMemory()
        self.terms, self.stores = terms, body.stores
        self.geometry = Geometry(problem, schedule, writer, [term for term in terms if term.op == Op.REDUCE])
        self.scope = self.geometry.open()
        self.fetcher = Fetcher(self.geometry, terms, self.shared, self.scope)
        self.phases = Phases(self.geometry, self.fetcher, body)

    def write(self) -> Template:
        s, geometry, writer = self.schedule, self.geometry, self.writer
        self.phases.declare_columns(self.scope)
        if geometry.loops and s.items == 1:
            self.phases.hoist(self.scope)
        self._start_rows()
        if s.depth > 1:
            self._prefetched_rows()
        else:
            self._plain_rows()
        if geometry.columns:
            self.phases.finish_columns(self.scope)
        return Template(
            text="\n".join(writer.lines),
            parameters=writer.parameters,
            custom=writer.custom,
            blocks=geometry.problem.batch * s.row_blocks * s.parts,
            shared_bytes=self.shared.size,
            headers=frozenset(writer.headers),
            names_shared=self.shared.is_named,
            loops=geometry.loops,
            overwritable=self._overwritable(),
        )

    def _overwritable(self) -> tuple[tuple[str, str], ...]:
        last_stores = [store for phase in self.phases.phases[-1:] for store in phase.stores]
        names = {field.source: field.name for field in self.writer.parameters.fields if field.kind == "pointer"}
        pairs = overwritable(self.geometry.domain, self.terms, self.stores, last_stores)
        return tuple((names[result], names[read]) for result, read in pairs if read in names)

    def _start_rows(self) -> None:
        """Makes room for what is fetched, and defines the block's `first` row and its `stride`."""
        s, geometry = self.schedule, self.geometry
        self.places = [
            (segment, self.fetcher.declare(segment, loads, self.scope))
            for segment, loads in zip(geometry.segments, self.fetcher.vectors)
            if not (s.hold is Hold.STREAM and segment is geometry.segments[0])  # a stream is fetched in its phases
        ]
        self.writer.line(f"Index first = row_block * {geometry.rows_at_once};")
        if geometry.loops:
            row_blocks = self.writer.parameters.count("row_blocks", s.row_blocks)
            self.writer.line(f"const Index stride = {row_blocks} * {geometry.rows_at_once};")

    def _row_loop(self) -> AbstractContextManager:
        if not self.geometry.loops:
            return nullcontext()
        self.writer.line("#pragma unroll 1")
        return self.writer.block(f"for (unsigned trip = 0; first < {self.geometry.row_count}; first += stride, ++trip)")

    def _fetch(self, first: str) -> None:
        if any(places for _, places in self.places):
            with self.geometry.each_row(self.scope, first) as row:
                for segment, places in self.places:
                    self.fetcher.fetch(segment, places, row)

    def _compute(self, scope: Scope) -> None:
        if self.fetcher.transposed:
            self.fetcher.fetch_transposed(scope)
        with self.geometry.each_row(scope, "first") as row:
            if self.fetcher.packs:
                self.fetcher.fetch_packs(row)
            self.phases.write_row(row)

    def _plain_rows(self) -> None:
        with self._row_loop():
            self._fetch("first")
            if self.schedule.hold is Hold.SHARED:
                self.writer.line("nv::commit(), nv::wait<0>();")
            self._compute(self.scope)

    def _prefetched_rows(self) -> None:
        """Rows pass through a ring of `depth` slots in shared memory, all but one of which are still being filled."""
        writer, depth, row_count = self.writer, self.schedule.depth, self.geometry.row_count
        with writer.block("const auto prefetch = [&](Index from, int slot)", "};"):
            with writer.block(f"if (from < {row_count})"):
                self._fetch("from")
            writer.line("nv::commit();")
        with writer.loop("slot", depth - 1):
            writer.line("prefetch(first + slot * stride, slot);")
        ahead = self.fetcher.load_ahead(self.scope)
        with self._row_loop():
            writer.line(f"const int slot = trip % {depth};")
            writer.line(f"prefetch(first + {depth - 1} * stride, (trip + {depth - 1}) % {depth});")
            scope = self.scope.child()
            for term, name in ahead.items():
                scope.names[term] = scope.define(vector_type(term, 1), "x", name) + "[0]"
            if ahead:
                writer.line(f"if (first + stride < {row_count}) load_ahead(first + stride);")
            writer.line(f"nv::wait<{depth - 1}>();")
            self._compute(scope)


def _all_below(sizes: Collection[int], limit: int) -> bool:
    """For symbolic sizes, a guard keeps a true answer true."""
    return max(hints(sizes), default=0) < limit and all(assume_le(size, limit - 1) for size in sizes)


def _index_ranges(problem: Problem, schedule: Schedule, body: Body, terms: list[Term]) -> tuple[int, ...]:
    """The domain's points, the buffers' addresses, and the positions that an arg-reduction merges."""
    buffers = [term.detail for term in terms if term.op == Op.LOAD] + [store.buffer for store in body.stores]
    finishes = [stage.node for stage in problem.stages if isinstance(stage.node, Finish)]
    return (
        problem.batch * problem.rows * schedule.pack * problem.width,
        *(buffer.spec.offset + span(buffer.shape, buffer.spec.strides) for buffer in buffers),
        *(finish.partials[0].source.numel for finish in finishes if tracks_position(finish.accumulator)),
    )


def _headers(body: Body, terms: list[Term]) -> set[str]:
    """Those that accumulators and stores need. A scope adds the ones for the terms that it writes."""
    coverages = {term.detail.coverage for term in terms if term.op == Op.REDUCE}
    needed = {
        "reductions": bool(coverages),
        "scans": Coverage.SCAN in coverages,
        "atomics": any(store.combine != "set" for store in body.stores),
    }
    return {header for header, is_needed in needed.items() if is_needed}


def write_kernel(problem: Problem, schedule: Schedule, body: Body, misaligned: Collection[Node]) -> Template:
    """Indices have 32 bits, unless the tensors or the sums that the text turns out to need are too large."""
    terms = reachable(need for store in body.stores for need in store.needs)

    def alignment(buffer: Node) -> int:
        return 1 if buffer in misaligned else max(1, 16 // buffer.dtype.itemsize)

    def kernel(index_type: str) -> _Kernel:
        writer = Writer(Parameters(index_type), {store.buffer for store in body.stores}, problem.exceeded, alignment)
        writer.headers |= _headers(body, terms)
        return _Kernel(problem, schedule, body, terms, writer)

    if _all_below(_index_ranges(problem, schedule, body, terms), _NARROW_LIMIT):
        narrow = kernel("int")
        template = narrow.write()
        if _all_below(narrow.writer.reaches, 2**31):
            return template
    return kernel("long long").write()
