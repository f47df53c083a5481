"""A kernel's iteration domain: its axes, divided into batch, rows and inner.

*Inner* axes run across a row's threads and vectors, and row reductions reduce exactly those. Column sums run down
the *rows*. *Batch* axes only multiply the grid. Unrolled axes belong to none, as each thread covers them whole.

That stages have such a domain in common is the one rule for whether they may share a kernel.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

from executors.fusion.stage import Access, Role, Stage, points_now
from executors.lowering.index import NO_AXES, ZERO, Axis
from executors.lowering.terms import Coverage
from executors.passes import thresholds
from executors.passes.thresholds import MIN_RUN, is_poor_run
from prims.sizes import divides, hint, identical, surely_le

MAX_COLUMNS = 16384  # of a row that also keeps column sums in registers
MANY_ROWS = 64  # that share their columns' operands, and are then enough to lie side by side in a block
LONG_RUN = 16384  # elements that fill their blocks, however the last is left
FEW_ROWS = 8  # that are worth a loop, if they are long
MIN_COLUMNS = 32  # that fill a warp
_ELEMENTWISE = (Role.VALUE, Role.UPDATE)


class Refusal(Exception):
    """Why two groups stay apart."""


@dataclass(frozen=True)
class Domain:
    """A kernel's iteration domain. Each of its three parts lists its axes outermost first."""

    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    inner: tuple[Axis, ...]
    lead: Access  # the access whose memory order the kernel follows
    outer: bool = False  # whether memory runs along the rows and not the inner axes, as in an outer reduction
    transposed: bool = False  # whether it runs along the last row axis for some other large read

    def coverage(self, stage: Stage) -> Coverage:
        """What each accumulator of a partial stage takes in."""
        reduced = stage.reduced
        if self.transposed:
            return Coverage.COLUMN
        if reduced.issuperset(self.inner):
            return Coverage.TILE
        if self.rows and reduced.issuperset(self.rows):
            return Coverage.COLUMN
        return Coverage.SUBROW

    def sums_subrows(self, stage: Stage) -> bool:
        """Whether a partial stage's stretches of a row are long enough for neighbouring threads to sum."""
        return divides(MIN_RUN, extent(self.subrow(stage))) and not stage.reduced.issuperset(self.rows)

    def subrow(self, stage: Stage) -> tuple[Axis, ...]:
        """The last inner axes, as far as the stage sums over them."""
        return _trailing(self.inner, stage.reduced)


def extent(axes: Sequence[Axis] | frozenset[Axis]) -> int:
    return prod(axis.extent for axis in axes)


def _trailing(axes: Sequence[Axis], among: frozenset[Axis]) -> tuple[Axis, ...]:
    """The last of `axes`, as far back as all are `among` these."""
    return tuple(itertools.takewhile(among.__contains__, reversed(axes)))[::-1]


def _rolled(axes: frozenset[Axis]) -> frozenset[Axis]:
    return frozenset([axis for axis in axes if not axis.unrolled])


def unit_axis(access: Access) -> Axis | None:
    """The axis along which the access is contiguous."""
    return next((a for a, factor in access.index.terms.items() if identical(factor, 1) and type(a) is Axis), None)


def _order(axes: frozenset[Axis], lead: Access, stage: Stage) -> list[Axis]:
    """The axes by falling stride in `lead`. Those that it does not step along go outside, in logical order."""
    logical = [axis for index in stage.point for axis in index.terms]
    strides = lead.index.terms
    return sorted((axis for axis in logical if axis in axes), key=lambda axis: -abs(hint(strides.get(axis, 2**62))))


class _Work:
    """Stages that are to share a kernel, sorted by what they mean for its domain."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stages = stages
        self.axes = _rolled(frozenset().union(*(stage.axes for stage in stages)))
        self.is_large = points_now(self.axes) >= thresholds.LARGE
        self.full = [stage for stage in stages if _rolled(stage.axes) == self.axes]  # those that have every axis
        self.reductions = [stage for stage in stages if stage.role is Role.REDUCE]
        self.partials = [stage for stage in stages if stage.role is Role.PARTIAL]
        self.reduced = _rolled(self.reductions[0].reduced) if self.reductions else frozenset()
        self._produced = {stage.node for stage in stages if stage.role is not Role.UPDATE}
        self.writes = [stage.write for stage in self.full if stage.role in _ELEMENTWISE]
        self.reads = [read for read in self.outside_reads(stages) if read.elements]

    def outside_reads(self, stages: Sequence[Stage]) -> list[Access]:
        """What some of the stages read that the kernel does not compute."""
        return [read for stage in stages for read in stage.reads if read.buffer not in self._produced]


def find_domain(stages: Sequence[Stage]) -> Domain:
    """The domain of one kernel for these stages, whose axes are aligned. Raises `Refusal` if there is no good one."""
    if stages[0].role is Role.SCAN:
        (scan,) = stages  # it has a kernel to itself
        return _scan_domain(scan)
    work = _Work(stages)
    _check_shapes(work)
    lead = _lead(work)
    order = _loop_order(work, lead)
    if work.is_large and len({unit_axis(write) for write in work.writes} - {None}) > 1:
        raise Refusal("their results lie in different memory orders")
    if work.reductions or work.partials:
        return _reduction_domain(work, order, lead)
    if work.is_large:
        return _elementwise_domain(order, lead, work.reads)
    return _arranged(order, lead, NO_AXES, work.axes)


def _scan_domain(scan: Stage) -> Domain:
    order = _order(_rolled(scan.axes), scan.write, scan)
    _, dim, _ = scan.node.args
    along = scan.point[dim].axes
    rows = tuple(axis for axis in order if axis not in along)
    inner = tuple(axis for axis in order if axis in along)
    return Domain((), rows, inner, scan.write, outer=order[-1] not in along)


def _check_shapes(work: _Work) -> None:
    """Every stage must cover all the axes, or else make one value for each reduced row."""
    agree = all(_rolled(s.reduced) == work.reduced and _rolled(s.axes) == work.axes for s in work.reductions)
    if not (work.full and agree):
        raise Refusal("their reductions run over different axes")
    if not all(_rolled(stage.reduced) for stage in work.reductions + work.partials):
        raise Refusal("one reduces over the parts of the other's cat")
    for stage in work.stages:
        own = _rolled(stage.axes)
        one_for_each_row = work.reductions and own == work.axes - work.reduced and stage.role in _ELEMENTWISE
        if own != work.axes and not one_for_each_row:
            raise Refusal("their shapes differ by more than a reduced row")


def _lead(work: _Work) -> Access:
    """The access whose memory order to follow: the largest with the most axes. Elementwise work follows a write."""
    follows_write = work.writes and not (work.reductions or work.partials)
    candidates = work.writes if follows_write else [*work.reads, *work.writes]
    nowhere = Access(work.full[0].node, ZERO, 0)
    return max(candidates, key=lambda a: (len(work.axes.intersection(a.index.terms)), a.nbytes), default=nowhere)


def _loop_order(work: _Work, lead: Access) -> list[Axis]:
    """The axes, outermost first. A result that outweighs its operands, as all distances between points do, leads."""
    stage = work.full[0]
    if work.reductions and not work.partials and (result := work.reductions[0].write).nbytes > lead.nbytes:
        return _order(work.axes - work.reduced, result, stage) + _order(work.reduced, lead, stage)
    return _order(work.axes, lead, stage)


def _arranged(order: list[Axis], lead: Access, rows: frozenset[Axis], inner: frozenset[Axis]) -> Domain:
    """The domain with these rows and inner axes, and all others as its batch."""

    def ordered(part: frozenset[Axis]) -> tuple[Axis, ...]:
        return tuple(axis for axis in order if axis in part)

    outer = bool(inner) and order[-1] not in inner
    return Domain(ordered(frozenset(order) - rows - inner), ordered(rows), ordered(inner), lead, outer)


def _elementwise_domain(order: list[Axis], lead: Access, reads: list[Access]) -> Domain:
    """Large work is flat, unless tiles, rows or runs would spare it loads."""
    return (
        _tiles(order, lead, reads)
        or _shared_columns(order, lead, reads, MANY_ROWS)
        or _shared_columns(order, lead, reads, FEW_ROWS)
        or _long_runs(order, lead, reads)
        or _arranged(order, lead, NO_AXES, frozenset(order))
    )


def _shared_columns(order: list[Axis], lead: Access, reads: list[Access], reuse: int) -> Domain | None:
    """Rows that a thread loops over, if it can then load costly column operands once for `reuse` rows or more."""
    axes, along = frozenset(order), {read for read in reads if order[-1] in read.index.axes}
    small = {read for read in along if read.elements * reuse <= points_now(axes)}
    shared_bytes = sum(read.buffer.dtype.itemsize for read in small)
    own_bytes = sum(read.buffer.dtype.itemsize for read in along - small)
    pays = shared_bytes > max(4, 2 * own_bytes) or (len(small) > 1 and not own_bytes)
    rows = axes.difference(*(read.index.axes for read in small))
    if not pays or points_now(rows) < reuse:
        return None
    inner = frozenset(order[max(order.index(axis) for axis in rows) + 1 :])
    shortest = MIN_COLUMNS if points_now(rows) >= MANY_ROWS else LONG_RUN
    return _arranged(order, lead, rows, inner) if points_now(inner) >= shortest else None


def _long_runs(order: list[Axis], lead: Access, reads: list[Access]) -> Domain | None:
    """A batch of long runs, if three or more operands are constant along each. A thread works those out once."""
    for count in range(1, len(order)):
        run = frozenset(order[-count:])
        constant = {read for read in reads if run.isdisjoint(read.index.axes) and read.elements > 1}
        if points_now(run) >= LONG_RUN and len(constant) > 2:
            return _arranged(order, lead, NO_AXES, run)
    return None


def _tiles(order: list[Axis], lead: Access, reads: Sequence[Access]) -> Domain | None:
    """A transposed domain, if a large read runs across the order of `lead`."""
    for read in sorted(reads, key=lambda a: -a.nbytes):
        along = unit_axis(read)
        crosses = along in order[:-1] and order[-1] in read.index.axes
        if crosses and along is not None and read.elements * 8 >= points_now(order):
            tiles = _transposed(order, along, lead, read)
            # Where either run is very short, a flat vector reads a few windows instead.
            if points_now(tiles.inner) > 4 and (divides(2, along.extent) or points_now(tiles.rows) >= 16):
                return tiles
    return None


def _transposed(order: list[Axis], along: Axis, lead: Access, read: Access) -> Domain:
    """Tiles whose inner axes are contiguous in `lead`, and whose rows are contiguous in `read`."""

    def run(access: Access, taken: Sequence[Axis]) -> tuple[Axis, ...]:
        by_stride = {f: a for a, f in access.index.terms.items() if a in order and a not in taken}
        result: list[Axis] = []
        while (axis := by_stride.get(extent(result))) is not None:
            result.append(axis)
        return tuple(reversed(result))

    inner = run(lead, [along]) or (order[-1],)
    rows = run(read, inner)
    return Domain(tuple(a for a in order if a not in inner and a not in rows), rows, inner, lead, transposed=True)


def _reduction_domain(work: _Work, order: list[Axis], lead: Access) -> Domain:
    if work.is_large:
        tiles = None if work.reductions else _summing_tiles(work)
        innermost = tiles.inner[-1:] if tiles else order[-1:]
        if any(unit_axis(write) not in (*innermost, None) for write in work.writes):
            raise Refusal("a result is transposed against what the reduction reads")
        if tiles:
            return tiles
        crossing = _tiles(order, lead, work.outside_reads([stage for stage in work.full if not stage.reduced]))
        if crossing and points_now(crossing.rows) >= MIN_RUN:
            raise Refusal("one reads an operand that is transposed against the other's rows")
    domain = _arranged(order, lead, *_rows_and_inner(work, order))
    for stage in work.partials:
        _check_partial(stage, work, domain)
    _check_random_numbers(work, domain)
    return domain


def _summing_tiles(work: _Work) -> Domain | None:
    """A transposed domain whose rows are summed, if the sums read in two orders. At best it follows the writes."""
    axes, reads = work.axes, work.reads
    summed = axes.intersection(*(stage.reduced for stage in work.partials))
    leads = {unit_axis(read): read for read in reads if read.elements >= points_now(axes) and unit_axis(read) in axes}
    crossing = [read for read in reads if unit_axis(read) in summed]
    found = []
    for lead in leads.values():
        if tiles := _tiles(_order(axes, lead, work.partials[0]), lead, crossing):
            rows = _trailing(tiles.rows, summed)
            if points_now(rows) >= MIN_RUN and 2 * points_now(tiles.inner) >= MIN_RUN:
                found.append(replace(tiles, batch=tiles.batch + tiles.rows[: -len(rows)], rows=rows))
    written = {unit_axis(write) for write in work.writes}
    return max(found, key=lambda tiles: (tiles.inner[-1] in written, tiles.inner[-1] not in summed), default=None)


def _rows_and_inner(work: _Work, order: list[Axis]) -> tuple[frozenset[Axis], frozenset[Axis]]:
    """Row reductions fix the inner axes. Partial sums alone run along memory, unless their runs there are poor."""
    axes, reduced, last = work.axes, work.reduced, order[-1]
    if reduced:
        columns = [stage.reduced for stage in work.partials if (last in stage.reduced) != (last in reduced)]
        return (axes - reduced).intersection(*columns), reduced
    summed = axes.intersection(*(stage.reduced for stage in work.partials))
    run = _trailing(order, summed)
    if not divides(4, extent(run)) and points_now(run) >= LONG_RUN // 32:  # only a row that is one run is peeled
        return axes.difference(run), frozenset(run)
    if not is_poor_run(extent(run)) or len(run) == len(summed):
        return axes - summed, summed
    rows = summed.difference(run)
    return rows, axes - rows


def _check_partial(stage: Stage, work: _Work, domain: Domain) -> None:
    coverage, width = domain.coverage(stage), extent(domain.inner)
    if domain.outer or not domain.inner:
        sums_columns = coverage is Coverage.COLUMN and stage.reduced.isdisjoint(domain.inner)
        if domain.outer and work.reductions and sums_columns and surely_le(width, thresholds.MAX_OUTER_ROW):
            return
        if work.reductions or len({other.reduced for other in work.partials}) > 1:
            raise Refusal("their sums share no axis to run along")
    elif coverage is Coverage.SUBROW and not domain.sums_subrows(stage):
        raise Refusal("one sums over axes that the other's rows cut across")
    elif coverage is Coverage.COLUMN:
        if work.reductions and domain.batch and is_poor_run(width):
            raise Refusal("the rows that share column sums are short and far apart")
        whole_rows = work.reductions or Coverage.TILE in map(domain.coverage, work.partials)
        if whole_rows and not surely_le(width, MAX_COLUMNS):
            raise Refusal("the row is too long to keep its column sums in registers")


def _check_random_numbers(work: _Work, domain: Domain) -> None:
    """Column sums rule out peeling, so a row of odd width has no vectors to fill with random numbers."""
    odd_columns = not divides(4, extent(domain.inner)) and Coverage.COLUMN in map(domain.coverage, work.partials)
    others = (stage for stage in work.full if stage.role is not Role.PARTIAL)
    if work.is_large and odd_columns and any(read.is_random for stage in others for read in stage.reads):
        raise Refusal("column sums of this width would make it draw its random numbers one by one")
