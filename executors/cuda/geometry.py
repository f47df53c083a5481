"""Writes how a thread finds its place: its block's batch, rows and part of a row, and its own among those."""

from collections.abc import Iterator
from contextlib import contextmanager

from executors.cuda.scope import Scope, Writer, delinearize
from executors.cuda.segment import Segment
from executors.fusion.stage import assignments
from executors.lowering.index import ZERO, Axis, Index
from executors.lowering.terms import Coverage, Term
from executors.scheduling.problem import Problem
from executors.scheduling.schedule import Hold, Schedule
from prims.sizes import ceil_div, divides, identical, is_symbolic, larger, surely_le


class Geometry:
    """`totals` are the kernel's reduce terms. The strings are C++."""

    def __init__(self, problem: Problem, schedule: Schedule, writer: Writer, totals: list[Term]) -> None:
        self.problem, self.schedule, self.domain, self.writer = problem, schedule, problem.domain, writer
        self.totals = totals
        self.columns = [total for total in totals if total.detail.coverage is Coverage.COLUMN]
        self.rows_at_once = schedule.threads_y * schedule.unroll
        covers_rows = surely_le(ceil_div(problem.rows, self.rows_at_once), schedule.row_blocks)
        self.loops = bool(self.columns) or not covers_rows  # over rows
        self.has_parts = not identical(schedule.parts, 1) or not self.domain.rows  # whether there is a variable `part`
        self.is_one_row = not (self.domain.rows or self.domain.batch)
        self.row_count = writer.parameters.count("rows", problem.rows) if self.domain.rows else "1"
        self.row_ok = ""  # whether a thread's row exists; empty if it always does
        if self.rows_at_once > 1 or (self.columns and is_symbolic(problem.rows)):  # then a whole block may have none
            self.row_ok = "row_ok" if self.domain.rows else "ty == 0"
        lead = self.domain.lead.index
        self._lead = lead.replace(next(assignments(lead.axes)))  # its first part
        self.segments = [self._whole_vectors(), self._edges()] if schedule.peeled else [self._even_vectors()]

    def _main_segment(self, count: str, guarded: bool, head: Index = ZERO) -> Segment:
        s, first, unroll = self.schedule, "", None
        if s.hold is Hold.STREAM:
            first = "chunk + "
        elif self.has_parts:
            first = f"part * {s.items * s.threads_x} + "
        if s.hold is Hold.SHARED and not self.columns:  # no array in registers needs the whole loop written out
            unroll = min(s.items, 2 if s.items % 2 == 0 else 3)
        start = Axis("v", larger(self.problem.width // s.vector, 2)).index * s.vector + head
        offset = f"{first}j * {s.threads_x} + tx"
        return Segment(self.domain.inner, s.vector, s.items, offset, count, guarded, start, unroll=unroll)

    def _even_vectors(self) -> Segment:
        s, parameters = self.schedule, self.writer.parameters
        vectors, chunk = self.problem.width // s.vector, s.items * s.threads_x
        if not self.domain.rows and not self.totals:  # every size of a flat kernel shares its source
            segment = self._main_segment(parameters.count("vectors", vectors), True)
        else:
            fills_threads = divides(chunk, vectors) if s.hold is Hold.STREAM else identical(vectors, chunk * s.parts)
            segment = self._main_segment(parameters.size(vectors), not fills_threads)
        segment.pack = s.pack
        return segment

    def _whole_vectors(self) -> Segment:
        """The aligned vectors of a peeled row, which follow its head."""
        if self.is_one_row:
            return self._main_segment("vectors", True)
        segment = self._main_segment("vectors", True, Axis("head", self.schedule.vector).index)
        segment.aligned = lambda scope: scope.place(self._lead).replace({segment.lane: ZERO})
        return segment

    def _edges(self) -> Segment:
        """The single elements at both ends of a peeled row."""
        s = self.schedule
        items = -(-(2 * s.vector - 2) // s.threads_x)
        count = "(part == 0 ? edges : 0)" if self.has_parts else "edges"
        remap = f"n < 0 ? 0 : n < head ? n : n + vectors * {s.vector}"
        position = Axis("v", self.problem.width).index
        return Segment(self.domain.inner, 1, items, f"j * {s.threads_x} + tx", count, True, position, remap=remap)

    def open(self) -> Scope:
        """Defines `tx`, `ty`, `part`, `row_block` and `batch`, and returns the kernel's outermost scope."""
        s, line = self.schedule, self.writer.line
        fast, slow, run = ("ty", "tx", s.threads_y) if self.domain.outer else ("tx", "ty", s.threads_x)
        line(f"const int {fast} = threadIdx.x % {run}, {slow} = threadIdx.x / {run};")
        if self.is_one_row:
            line("const Index part = block, row_block = 0;")
        else:
            self._divide_grid()
        return Scope(self.writer, delinearize(Axis("batch", self.problem.batch).index, self.domain.batch))

    def _divide_grid(self) -> None:
        s, line, parameters = self.schedule, self.writer.line, self.writer.parameters
        rest = "block"
        if self.has_parts:
            parts = str(s.cluster) if s.cluster > 1 else parameters.size(s.tiles)
            line(f"const Index part = block % {parts};")
            rest = f"block / {parts}"
        if self.domain.batch:
            row_blocks = parameters.count("row_blocks", s.row_blocks)
            line(f"const Index row_block = {rest} % {row_blocks}, batch = {rest} / {row_blocks};")
        else:
            line(f"const Index row_block = {rest};")

    def in_row(self, scope: Scope) -> Scope:
        """A scope in which the row axes have their values. It writes nothing."""
        position = Axis("row", self.problem.rows).index
        if self.domain.transposed:
            unroll = self.schedule.unroll
            position = Axis("row_group", self.problem.rows // unroll).index * unroll + Axis("u", unroll).index
        return scope.child(delinearize(position, self.domain.rows))

    @contextmanager
    def each_row(self, scope: Scope, first: str) -> Iterator[Scope]:
        """The scope of each row that a thread has, given the block's first."""
        unroll = self.schedule.unroll
        with self.writer.loop("u", unroll) if unroll > 1 else self.writer.block(""):
            if self.domain.transposed:
                self._define_row_group(first)
            elif self.domain.rows:
                self._define_row(first)
            row = self.in_row(scope)
            if self.schedule.peeled:
                self._define_edges(row)
            yield row

    def _define_row_group(self, first: str) -> None:
        unroll, line = self.schedule.unroll, self.writer.line
        line(f"const bool row_ok = {first} + ty * {unroll} < {self.row_count};")
        line(f"const Index row_group = row_ok ? {first} / {unroll} + ty : 0;")
        if unroll == 1:
            line("const int u = 0;")

    def _define_row(self, first: str) -> None:
        s, number = self.schedule, first
        if s.unroll > 1:
            number += f" + u * {s.threads_y}"
        if s.threads_y > 1:
            number += " + ty"
        if self.row_ok:
            self.writer.line(f"const bool row_ok = {number} < {self.row_count};")
            number = f"(row_ok ? {number} : {self.row_count} - 1)"
        if s.backwards and self.loops:
            number = f"{self.row_count} - 1 - ({number})"
        self.writer.line(f"const Index row = {number};")

    def _define_edges(self, row: Scope) -> None:
        vector, width, head = self.schedule.vector, self.writer.parameters.size(self.problem.width), "0"
        if not self.is_one_row:
            start = row.place(self._lead).replace(dict.fromkeys(self.domain.inner, ZERO))
            head = f"-({row.show(start)}) & {vector - 1}"
        self.writer.line(f"const Index head = {head}, vectors = ({width} - head) / {vector};")
        self.writer.line(f"const Index edges = {width} - vectors * {vector};")
