"""The facts about a group that its schedule depends on."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import prims
from executors.fusion.domain import Domain, extent, find_domain, unit_axis
from executors.fusion.stage import Access, Role, Stage, assignments, points_now
from executors.lowering.index import Axis, Index
from executors.lowering.terms import Coverage
from prims.graph import Node, Origin, ancestors
from prims.sizes import constant_factor, hint, identical, is_symbolic

MAX_WRITTEN_OUT = 2048  # operations for one thread, beyond which more elements only multiply the time to compile
_ACCESS_BYTES = 16  # the most that one instruction moves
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
    width_varies: bool = False  # whether `width` is only the present value of a symbolic size

    def at_present_sizes(self) -> "Problem":
        """With plain ints, for the heuristics."""
        batch, rows, width = hint(self.batch), hint(self.rows), hint(self.width)
        return replace(self, batch=batch, rows=rows, width=width, width_varies=is_symbolic(self.width))

    def packed(self, count: int) -> "Problem":
        """The same work with `count` neighbouring rows written out, and counted as one."""
        if count == 1:
            return self
        *others, last = self.domain.rows
        outer, within = Axis(f"{last.key}o", last.extent // count), Axis(f"{last.key}u", count, unrolled=True)
        stages = [stage.renamed({last: Index({outer: count, within: 1})}) for stage in self.stages]
        return replace(self, stages=stages, domain=replace(self.domain, rows=(*others, outer)), rows=self.rows // count)


def _contiguous_run(lead: Access, inner: Sequence[Axis]) -> tuple[Axis, ...]:
    """The last inner axes, as far back as they are one run of `lead`'s memory."""
    count = 0
    while count < len(inner) and identical(
        lead.index.terms.get(inner[-1 - count]), extent(inner[len(inner) - count :])
    ):
        count += 1
    return tuple(inner[len(inner) - count :])


def _widest(large: list[Access]) -> int:
    """The vector that fills one access of the narrowest dtype, masks aside, and at most two of the widest."""
    sizes = [access.buffer.dtype.itemsize for access in large] or [4]
    return min(_ACCESS_BYTES // min([size for size in sizes if size > 1] or sizes), 2 * _ACCESS_BYTES // max(sizes))


def _pack(domain: Domain, large: list[Access], misaligned: Collection[Node]) -> int:
    lead = domain.lead
    if not (domain.outer and domain.rows) or lead.buffer in misaligned or unit_axis(lead) != domain.rows[-1]:
        return 1
    last = domain.rows[-1]
    count = constant_factor(_widest(large), last.extent, (lead.index - last.index).alignment)
    return count if count < hint(last.extent) else max(count // 2, 1)  # an axis has at least two points


def _vectors(domain: Domain, large: list[Access], misaligned: Collection[Node]) -> tuple[int, int]:
    """The widest vector that divides the rows evenly, and the widest if their ends are peeled."""
    lead, run = domain.lead, _contiguous_run(domain.lead, domain.inner)
    if not run or domain.outer:
        return 1, 1
    widest = _widest(large)
    offsets = [factor for axis, factor in lead.index.terms.items() if axis not in run]
    even = constant_factor(widest, extent(run))
    if lead.buffer in misaligned or run != domain.inner or not lead.index.is_affine:
        return even, even
    return constant_factor(even, *offsets) if len(large) == 1 else even, widest


def _distinct_reads(stages: Sequence[Stage], produced: set[Node]) -> list[Access]:
    """What the stages load, with one entry for each value of the unrolled axes that gives another address."""
    reads = {
        (read.buffer, read.index.replace(values)): read
        for stage in stages
        for read in stage.reads
        if read.buffer not in produced and read.elements
        for values in assignments(read.index.axes)
    }
    return list(reads.values())


def _limit_vectors(vector: int, peeled: int, first: Stage, operations: int, unrolled: int) -> tuple[int, int]:
    """Narrows both widths for a scatter's atomics, and for work that would be too long if written out so often."""
    if first.role is Role.SCATTER:
        *_, combine = first.node.args
        if combine != "set":  # so that a warp's atomics leave no gaps
            widest = _ACCESS_BYTES // first.node.dtype.itemsize
            vector, peeled = min(vector, widest), min(peeled, widest)
    while max(vector, peeled) > 1 and operations * max(vector, peeled) > MAX_WRITTEN_OUT * unrolled:
        peeled = max(peeled // 2, 1)
        vector = min(vector, peeled)
    return vector, peeled


def _rereads(stages: Sequence[Stage], inner: frozenset[Axis]) -> bool:
    """Whether a stage that runs along the row needs a result that is only known once the row has been seen."""
    full = [stage for stage in stages if inner and stage.axes >= inner]
    row_results = {stage.node for stage in stages if stage.role is Role.REDUCE or stage not in full}
    return any(read.buffer in row_results for stage in full for read in stage.reads)


def _column_words(partials: list[Stage], domain: Domain) -> int:
    return sum(
        _unrolled_points(stage.axes - stage.reduced) * max(1, stage.node.dtype.itemsize // 4)
        for stage in partials
        if domain.coverage(stage) is Coverage.COLUMN
    )


def _unrolled_points(axes: frozenset[Axis]) -> int:
    return extent([axis for axis in axes if axis.unrolled])


def _nodes_behind(stages: Sequence[Stage], produced: set[Node]) -> tuple[list[Node], list[Node]]:
    """The views that the stages look through, and the other nodes that they compute."""
    leaves = {read.buffer for stage in stages for read in stage.reads} - produced
    ends = [s.node.args[0] if s.role is Role.VALUE and s.node.prim is prims.scatter else s.node for s in stages]
    bases = {s.node.args[0].root for s in stages if s.role is Role.SCATTER}
    nodes = ancestors(ends, (leaves | bases).__contains__)
    return [n for n in nodes if n.root is not n], [n for n in nodes if n.root is n and n not in leaves]


def _bytes_moved(reads: list[Access], writes: list[Access]) -> int:
    """Each byte of a buffer counts once, however many reads touch it."""
    traffic: Counter[Node] = Counter()
    for read in reads:
        traffic[read.buffer] += read.nbytes
    return sum(min(n, hint(buffer.nbytes)) for buffer, n in traffic.items() if n) + sum(
        write.nbytes for write in writes
    )


def make_problem(stages: Sequence[Stage], stored: Collection[Node], misaligned: Collection[Node]) -> Problem:
    """`stored` are the stages' nodes that leave the kernel. `misaligned` inputs start at no multiple of 16 bytes."""
    domain = find_domain(stages)
    points, inner = points_now(domain.batch + domain.rows + domain.inner), frozenset(domain.inner)
    produced = {stage.node for stage in stages if stage.role is not Role.UPDATE}
    partials = [stage for stage in stages if stage.role is Role.PARTIAL]
    views, computed = _nodes_behind(stages, produced)

    reads = _distinct_reads(stages, produced)
    along = [read for read in reads if not inner.isdisjoint(read.index.axes)]
    large = [read for read in along if points_now(read.index.axes) >= points]
    writes = [s.write for s in stages if s.role is Role.UPDATE or (s.role not in _SPARSE and s.node in stored)]
    row_writes = [write for write in writes if write.index.axes >= inner]

    unrolled = _unrolled_points(frozenset().union(*(stage.axes for stage in stages)))
    operations = sum(stage.operations for stage in stages)
    widths = _vectors(domain, large + row_writes, misaligned)
    vector, peeled_vector = _limit_vectors(*widths, stages[0], operations, unrolled)
    return Problem(
        stages=stages,
        stored=stored,
        exceeded=frozenset(view.root for view in views if view.exceeds_root),
        domain=domain,
        batch=extent(domain.batch),
        rows=extent(domain.rows),
        width=extent(domain.inner),
        vector=vector,
        peeled_vector=peeled_vector,
        pack=_pack(domain, large + row_writes, misaligned),
        read_bytes=sum(read.buffer.dtype.itemsize for read in large),
        small_bytes=sum(read.buffer.dtype.itemsize for read in along if read not in large),
        operations=operations,
        unrolled=unrolled,
        reductions=sum(stage.role is Role.REDUCE for stage in stages),
        rereads=_rereads(stages, inner),
        writes_rows=bool(row_writes),
        columns=_column_words(partials, domain),
        coverages=frozenset(domain.coverage(stage) for stage in partials),
        scans=stages[0].role is Role.SCAN,
        prims=frozenset(node.prim.name for node in computed),
        origins=tuple(dict.fromkeys(node.origin for node in computed if node.origin)),
        bytes_moved=_bytes_moved(reads, writes),
    )
