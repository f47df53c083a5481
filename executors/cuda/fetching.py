"""Writes the loads that are issued before anything is computed, into registers or shared memory."""

from typing import NamedTuple

from executors.cuda.combining import SharedMemory
from executors.cuda.geometry import Geometry
from executors.cuda.packs import find_packs, read_pack
from executors.cuda.scope import Scope, vector_type, without
from executors.cuda.segment import Held, Segment
from executors.fusion.stage import points_now
from executors.lowering.index import ZERO, Axis
from executors.lowering.terms import Op, Term, reachable
from executors.scheduling.schedule import Hold
from prims.sizes import hint

_LEAST_ASYNC_BYTES = 4  # that `cp.async` can move


class Place(NamedTuple):
    """Where a fetched vector goes, as C++ for item `j`."""

    text: str
    in_shared: bool


def _is_simple(load: Term, segment: Segment) -> bool:
    """Whether its address and mask need no large load of their own."""
    return all(term.op != Op.LOAD or term.axes.isdisjoint(segment.inner[-1:]) for term in reachable(load.needs))


class Fetcher:
    """Sorts the loads among a kernel's `terms` by how they can be fetched. All others are made where they are used."""

    def __init__(self, geometry: Geometry, terms: list[Term], shared: SharedMemory, scope: Scope) -> None:
        self.geometry, self.schedule, self.writer, self.shared = geometry, geometry.schedule, geometry.writer, shared
        self.domain, self.main = geometry.domain, geometry.segments[0]
        self._loads = [term for term in terms if term.op == Op.LOAD and term.phase == 0]
        row = geometry.in_row(scope)
        by_row = [term for term in self._loads if not term.axes.isdisjoint(self.domain.rows)]
        self.packs = find_packs((term for term in by_row if _is_simple(term, self.main)), self.schedule.pack)
        self.vectors = [self._whole_vectors(segment, row) for segment in geometry.segments]  # for each segment
        self.vectors[0] = [term for term in self.vectors[0] if not any(term in pack for pack in self.packs)]
        self.transposed = self._down_the_rows(by_row, row) if self.domain.transposed else []

    def _whole_vectors(self, segment: Segment, row: Scope) -> list[Term]:
        """The loads that are as large as the domain, and contiguous along a segment's vectors."""
        problem, scope = self.geometry.problem, row.child(segment.coordinates)
        along = (term for term in self._loads if not term.axes.isdisjoint(segment.inner))
        large = (term for term in along if points_now(term.axes) >= hint(problem.batch * problem.rows * problem.width))
        return [term for term in large if segment.contiguous(term, scope) and _is_simple(term, segment)]

    def _down_the_rows(self, loads: list[Term], row: Scope) -> list[Term]:
        """Those of the loads that are contiguous along a transposed tile's rows."""
        scope, along = row.child(self.main.coordinates), Axis("u", self.schedule.unroll)
        others = (t for t in loads if not (t in self.vectors[0] or t.needs or t.axes.isdisjoint(self.domain.inner)))
        return [term for term in others if without(scope.place(term.index), along) is not None]

    def declare(self, segment: Segment, loads: list[Term], scope: Scope) -> dict[Term, Place]:
        """Makes room for a segment's vectors of these loads."""
        uses_shared = self.schedule.hold is Hold.SHARED and segment is self.main
        room = self.geometry.problem.read_bytes  # as the schedule planned; an element under two masks is two loads
        places = {}
        for term in loads:
            if not uses_shared:
                places[term] = self._declare_in_registers(segment, term)
            elif term.dtype.itemsize <= room and self._can_copy_async(term, scope):
                room -= term.dtype.itemsize
                places[term] = self._declare_in_shared(term)
        for term, place in places.items():
            segment.held[term] = Held(f"nv::read_shared({place.text})" if place.in_shared else place.text)
        return places

    def _can_copy_async(self, term: Term, scope: Scope) -> bool:
        run = self.main.contiguous(term, self.geometry.in_row(scope).child(self.main.coordinates))
        return run is not None and run.width * term.dtype.itemsize >= _LEAST_ASYNC_BYTES

    def _declare_in_registers(self, segment: Segment, term: Term) -> Place:
        name, unroll = self.writer.fresh("held"), self.schedule.unroll
        rows, row = (f"[{unroll}]", "[u]") if unroll > 1 else ("", "")
        self.writer.line(f"{vector_type(term, segment.vector)} {name}{rows}[{segment.items}];")
        return Place(f"{name}{row}[j]", in_shared=False)

    def _declare_in_shared(self, term: Term) -> Place:
        s, name, type = self.schedule, self.writer.fresh("held"), vector_type(term, self.main.vector)
        memory = self.shared.allocate(s.depth * s.items * s.threads * s.vector * term.dtype.itemsize)
        self.writer.line(f"{type}* const {name} = ({type}*)({memory}) + threadIdx.x;")
        item = f"slot * {s.items} + j" if s.depth > 1 else "j"
        return Place(f"{name}[({item}) * {s.threads}]", in_shared=True)

    def fetch(self, segment: Segment, places: dict[Term, Place], row: Scope) -> None:
        """Loads one row's vectors into the places that `declare` made."""
        if not places:
            return
        needs = reachable(need for term in places for need in term.needs)
        row.compute(term for term in needs if term.axes.isdisjoint(self.domain.inner))
        with segment.vectors(row, None) as scope:
            segment.compute_once(needs, scope)
            for term, place in places.items():
                first, width = segment.contiguous(term, scope) or (ZERO, 0)
                if place.in_shared:
                    guard = f"if ({scope.names[term.mask]}) " if term.mask else ""  # what it hides is never used
                    address = scope.address(term.detail, first)
                    self.writer.line(f"{guard}nv::read_async<{width}>({place.text}, {address});")
                else:
                    self.writer.line(f"{place.text} = {scope.read(term, first, segment.vector, width)};")

    def fetch_transposed(self, scope: Scope) -> None:
        """Loads a thread's tile as vectors down the rows. Indexing it the other way round costs no instruction."""
        vector, unroll, writer = self.schedule.vector, self.schedule.unroll, self.writer
        names = {term: writer.fresh("tile") for term in self.transposed}
        for term, name in names.items():
            writer.line(f"{vector_type(term, unroll)} {name}[{vector}];")
            self.main.held[term] = Held(f"{name}[i][u]", is_element=True)
        with writer.block(""):
            exists = f"first + ty * {unroll} < {self.geometry.row_count}"
            writer.line(f"const Index row_group = {exists} ? first / {unroll} + ty : 0;")
            with self.main.vectors(self.geometry.in_row(scope), None) as column, writer.loop("i", vector):
                for term, name in names.items():
                    first = column.place(term.index).replace({Axis("u", unroll): ZERO})
                    width = writer.width(term.detail, first, unroll)
                    writer.line(f"{name}[i] = {column.read(term, first, unroll, width)};")

    def fetch_packs(self, row: Scope) -> None:
        segment, along = self.main, {}
        row.compute(t for pack in self.packs for t in reachable(pack[0].needs) if t.axes.isdisjoint(segment.inner))
        for pack in self.packs:
            type = vector_type(pack[0], len(pack))
            if pack[0].axes.isdisjoint(segment.inner):
                name = row.define(type, "x", read_pack(pack, row))
                row.names.update({term: f"{name}[{k}]" for k, term in enumerate(pack)})
            else:
                name = self.writer.fresh("held")
                along[name] = pack
                self.writer.line(f"{type} {name}[{segment.items}];")
                segment.kept |= {term: f"{name}[j][{k}]" for k, term in enumerate(pack)}
        with segment.vectors(row, None) as scope:
            for name, pack in along.items():
                segment.compute_once(list(pack[0].needs), scope)
                self.writer.line(f"{name}[j] = {read_pack(pack, scope.moved(segment.first))};")

    def load_ahead(self, scope: Scope) -> dict[Term, str]:
        """Defines and calls `load_ahead`, which loads a row's single numbers, such as its mean. Returns their names."""
        single = (term for term in self._loads if not term.needs and term.axes.isdisjoint(self.domain.inner))
        names = {term: self.writer.fresh("ahead") for term in single if not term.axes.isdisjoint(self.domain.rows)}
        if not names:
            return {}
        for term, name in names.items():
            self.writer.line(f"{vector_type(term, 1)} {name};")
        function = self.writer.block("const auto load_ahead = [&](Index from)", "};")
        with function, self.geometry.each_row(scope, "from") as row:
            for term, name in names.items():
                self.writer.line(f"{name} = {row.read(term, row.place(term.index), 1, 1)};")
        self.writer.line("load_ahead(first);")
        return names
