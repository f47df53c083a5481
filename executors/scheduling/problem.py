"""The facts about a group that its schedule depends on."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from math import gcd

import prims
from executors.fusion.domain import Domain, extent, find_domain, unit_axis
from executors.fusion.stage import Access, Role, Stage, assignments
from executors.lowering.index import Axis, Index
from executors.lowering.terms import Coverage
from prims.graph import Node, Origin, ancestors

MAX_WRITTEN_OUT = 2048  # operations for one thread, beyond which more elements only multiply the time to compile
_SPARSE = (Role.PARTIAL, Role.SCATTER)  # stages that write only some of their node


@dataclass(frozen=True)
class Problem:
    stages: Sequence[Stage]
    stored: Collection[Node]  # the results that leave the kernel
    exceeded: frozenset[Node]  # inputs through which it reads other parts of their storage
    domain: Domain
    batch: int
    rows: int
    width: int
    vector: int  # the widest that divides the rows evenly
    peeled_vector: int  # the widest, if a row's ends are peeled
    pack: int  # the most neighbouring rows that one access can cover, if memory runs along the rows
    read_bytes: int  # for each point, from tensors as large as the domain
    small_bytes: int  # for each point, from smaller tensors that vary along the row
    operations: int
    unrolled: int  # points of the unrolled axes, which one thread computes together
    reductions: int
    rereads: bool  # whether the row is needed again after a reduction
    writes_rows: bool  # whether it stores something as large as the domain
    columns: int  # float32 words of column accumulators for each point
    coverages: frozenset[Coverage]  # of its partial sums
    scans: bool
    prims: frozenset[str]
    origins: tuple[Origin, ...]  # the torch calls that it computes
    bytes_moved: int

    def packed(self, count: int) -> "Problem":
        """The same work with `count` neighbouring rows written out, and counted as one."""
        if count == 1:
            return self
        *others, last = self.domain.rows
        outer, within = Axis(f"{last.key}o", last.extent // count), Axis(f"{last.key}u", count, unrolled=True)
        stages = [stage.renamed({last: Index({outer: count, within: 1})}) for stage in self.stages]
        return replace(self, stages=stages, domain=replace(self.domain, rows=(*others, outer)), rows=self.rows // count)


def _contiguous_run(lead: Access, inner: Sequence[Axis]) -> tuple[Axis, ...]:
    count = 0
    while count < len(inner) and lead.index.terms.get(inner[-1 - count]) == extent(inner[len(inner) - count :]):
        count += 1
    return tuple(inner[len(inner) - count :])


def _widest(large: list[Access]) -> int:
    sizes = [access.buffer.dtype.itemsize for access in large] or [4]
    return min(16 // min([size for size in sizes if size > 1] or sizes), 32 // max(sizes))


def _pack(domain: Domain, large: list[Access], misaligned: Collection[Node]) -> int:
    lead = domain.lead
    if not (domain.outer and domain.rows) or lead.buffer in misaligned or unit_axis(lead) != domain.rows[-1]:
        return 1
    last = domain.rows[-1]
    count = gcd(_widest(large), last.extent, (lead.index - last.index).alignment)
    return count if count < last.extent else max(count // 2, 1)  # an axis has at least two points


def _vectors(domain: Domain, large: list[Access], misaligned: Collection[Node]) -> tuple[int, int]:
    lead, run = domain.lead, _contiguous_run(domain.lead, domain.inner)
    if not run or domain.outer:
        return 1, 1
    widest = _widest(large)
    offsets = [factor for axis, factor in lead.index.terms.items() if axis not in run]
    even = gcd(widest, extent(run))
    if lead.buffer in misaligned or run != domain.inner or not lead.index.is_affine:
        return even, even
    return gcd(even, *offsets) if len(large) == 1 else even, widest


def make_problem(stages: Sequence[Stage], stored: Collection[Node], misaligned: Collection[Node]) -> Problem:
    domain = find_domain(stages)
    produced = {stage.node: stage for stage in stages if stage.role is not Role.UPDATE}
    points, inner = extent(domain.batch + domain.rows + domain.inner), frozenset(domain.inner)
    reads = {
        (read.buffer, read.index.replace(values)): read
        for stage in stages
        for read in stage.reads
        if read.buffer not in produced and read.elements
        for values in assignments(read.index.axes)
    }
    writes = [s.write for s in stages if s.role is Role.UPDATE or (s.role not in _SPARSE and s.node in stored)]
    along = [read for read in reads.values() if not inner.isdisjoint(read.index.axes)]
    large = [read for read in along if extent(read.index.axes) >= points]
    full = [stage for stage in stages if inner and stage.axes >= inner]
    partials = [stage for stage in stages if stage.role is Role.PARTIAL]
    small_results = {stage.node for stage in stages if stage.role is Role.REDUCE or stage not in full}
    moved = large + [write for write in writes if write.index.axes >= inner]
    vector, peeled_vector = _vectors(domain, moved, misaligned)
    if stages[0].role is Role.SCATTER and stages[0].node.args[3] != "set":  # so that a warp's atomics leave no gaps
        vector, peeled_vector = (min(n, 16 // stages[0].node.dtype.itemsize) for n in (vector, peeled_vector))
    unrolled = len(list(assignments(frozenset().union(*(stage.axes for stage in stages)))))
    operations = sum(stage.operations for stage in stages)
    while max(vector, peeled_vector) > 1 and operations * max(vector, peeled_vector) > MAX_WRITTEN_OUT * unrolled:
        vector, peeled_vector = min(vector, max(peeled_vector // 2, 1)), max(peeled_vector // 2, 1)
    traffic: dict[Node, int] = {}
    for read in reads.values():
        traffic[read.buffer] = traffic.get(read.buffer, 0) + read.nbytes
    leaves = {read.buffer for stage in stages for read in stage.reads}.difference(produced)
    ends = [s.node.args[0] if s.role is Role.VALUE and s.node.prim is prims.scatter else s.node for s in stages]
    bases = {s.node.args[0].root for s in stages if s.role is Role.SCATTER}
    nodes = ancestors(ends, (leaves | bases).__contains__)
    computed = [node for node in nodes if node not in leaves and node.root is node]
    return Problem(
        stages=stages,
        stored=stored,
        exceeded=frozenset(node.root for node in nodes if node.root is not node and node.exceeds_root),
        domain=domain,
        batch=extent(domain.batch),
        rows=extent(domain.rows),
        width=extent(domain.inner),
        vector=vector,
        peeled_vector=peeled_vector,
        pack=_pack(domain, moved, misaligned),
        read_bytes=sum(read.buffer.dtype.itemsize for read in large),
        small_bytes=sum(read.buffer.dtype.itemsize for read in along if read not in large),
        operations=operations,
        unrolled=unrolled,
        reductions=sum(stage.role is Role.REDUCE for stage in stages),
        rereads=any(read.buffer in small_results for stage in full for read in stage.reads),
        writes_rows=any(write.index.axes >= inner for write in writes),
        columns=sum(
            len(list(assignments(stage.axes - stage.reduced))) * max(1, stage.node.dtype.itemsize // 4)
            for stage in partials
            if domain.coverage(stage) == Coverage.COLUMN
        ),
        coverages=frozenset(domain.coverage(stage) for stage in partials),
        scans=stages[0].role is Role.SCAN,
        prims=frozenset(node.prim.name for node in computed),
        origins=tuple(dict.fromkeys(node.origin for node in computed if node.origin)),
        bytes_moved=sum(min(n, b.nbytes) for b, n in traffic.items() if n) + sum(write.nbytes for write in writes),
    )
