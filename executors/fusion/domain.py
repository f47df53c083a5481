"""The one rule for which stages may share a kernel: their axes must divide into batch, rows and inner.

*Inner* axes run across a row's threads and vectors, and row reductions reduce exactly those. Column sums run down
the *rows*. *Batch* axes only multiply the grid. Unrolled axes belong to none, as each thread covers them whole.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

from executors.fusion.stage import Access, Role, Stage
from executors.lowering.index import ZERO, Axis
from executors.lowering.terms import Coverage
from executors.passes import thresholds
from executors.passes.thresholds import MIN_RUN, is_poor_run

MAX_COLUMNS = 16384  # of a row that also keeps column sums in registers
MANY_ROWS = 64  # that share their columns' operands, and are then enough to lie side by side in a block
LONG_RUN = 16384  # elements that fill their blocks, however the last is left


class Refusal(Exception):
    """Why two groups stay apart."""


@dataclass(frozen=True)
class Domain:
    """Each space lists its axes outermost first."""

    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    inner: tuple[Axis, ...]
    lead: Access  # the access whose memory order the kernel follows
    outer: bool = False  # whether memory runs along the rows rather than along the inner axes
    transposed: bool = False  # whether it runs along the last row axis for some other large read

    def coverage(self, stage: Stage) -> Coverage:
        """column: down the rows, by each thread. tile: along a block's part of a row. segment: by a few lanes."""
        reduced = stage.reduced
        if self.transposed:
            return Coverage.COLUMN
        if reduced.issuperset(self.inner):
            return Coverage.TILE
        return (
            Coverage.COLUMN
            if self.rows and reduced.issuperset(self.rows) and not self.sums_subrows(stage)
            else Coverage.SUBROW
        )

    def sums_subrows(self, stage: Stage) -> bool:
        return extent(self.subrow(stage)) % MIN_RUN == 0 and not stage.reduced.issuperset(self.rows)

    def subrow(self, stage: Stage) -> tuple[Axis, ...]:
        """The last inner axes, as far as the stage sums over them."""
        return _trailing(self.inner, stage.reduced)


def extent(axes: Sequence[Axis] | frozenset[Axis]) -> int:
    return prod(axis.extent for axis in axes)


def _trailing(axes: Sequence[Axis], among: frozenset[Axis]) -> tuple[Axis, ...]:
    """The last of `axes`, as far back as all are `among` these."""
    return tuple(itertools.takewhile(among.__contains__, reversed(axes)))[::-1]


def _rolled(axes: frozenset[Axis]) -> frozenset[Axis]:
    return frozenset(axis for axis in axes if not axis.unrolled)


def unit_axis(access: Access) -> Axis | None:
    """The axis along which the access is contiguous."""
    return next((a for a, factor in access.index.terms.items() if factor == 1 and type(a) is Axis), None)


def _order(axes: frozenset[Axis], lead: Access, stage: Stage) -> list[Axis]:
    """The axes by falling stride in `lead`. Those that it does not step along go outside, in logical order."""
    logical = [axis for index in stage.point for axis in index.terms]
    strides = lead.index.terms
    return sorted((axis for axis in logical if axis in axes), key=lambda axis: -abs(strides.get(axis, 2**62)))


def find_domain(stages: Sequence[Stage]) -> Domain:
    axes = _rolled(frozenset().union(*(stage.axes for stage in stages)))
    if stages[0].role is Role.SCAN:  # it has a kernel to itself
        (scan,) = stages
        order = _order(axes, scan.write, scan)
        along = scan.point[scan.node.args[1]].axes
        others, scanned = (tuple(axis for axis in order if (axis in along) is kind) for kind in (False, True))
        return Domain((), others, scanned, scan.write, outer=order[-1] not in along)
    full = [stage for stage in stages if _rolled(stage.axes) == axes]
    reductions = [stage for stage in stages if stage.role is Role.REDUCE]
    partials = [stage for stage in stages if stage.role is Role.PARTIAL]
    reduced = _rolled(reductions[0].reduced) if reductions else frozenset()
    if not full or any(_rolled(s.reduced) != reduced or _rolled(s.axes) != axes for s in reductions):
        raise Refusal("their reductions run over different axes")
    if not all(_rolled(stage.reduced) for stage in reductions + partials):
        raise Refusal("one reduces over the parts of the other's cat")
    for stage in stages:
        own = _rolled(stage.axes)
        if own != axes and not (reductions and own == axes - reduced and stage.role in (Role.VALUE, Role.UPDATE)):
            raise Refusal("their shapes differ by more than a reduced row")
    produced = {stage.node for stage in stages if stage.role is not Role.UPDATE}
    writes = [stage.write for stage in full if stage.role in (Role.VALUE, Role.UPDATE)]
    reads = [read for stage in stages for read in stage.reads if read.buffer not in produced and read.elements]
    candidates = [*reads, *writes] if reductions or partials or not writes else writes
    nowhere = Access(full[0].node, ZERO, 0)
    lead = max(candidates, key=lambda a: (len(axes.intersection(a.index.terms)), a.nbytes), default=nowhere)
    order = _order(axes, lead, full[0])
    if reductions and not partials and reductions[0].write.nbytes > lead.nbytes:  # as in all distances between points
        order = _order(axes - reduced, reductions[0].write, full[0]) + _order(reduced, lead, full[0])
    large = extent(axes) >= thresholds.LARGE
    if large and len({unit_axis(write) for write in writes} - {None}) > 1:
        raise Refusal("their results lie in different memory orders")
    if not reductions and not partials:
        return _elementwise_spaces(order, lead, reads) if large else _arranged(order, lead, frozenset(), axes)
    tiles = _summing_tiles(axes, reads, writes, partials) if large and not reductions else None
    last = tiles.inner[-1:] if tiles else order[-1:]
    if large and any(unit_axis(write) not in (*last, None) for write in writes):
        raise Refusal("a result is transposed against what the reduction reads")
    if tiles:
        return tiles
    beside = [read for stage in full if not stage.reduced for read in stage.reads if read.buffer not in produced]
    if large and (turned := _tiles(order, lead, beside)) and extent(turned.rows) >= MIN_RUN:
        raise Refusal("one reads an operand that is transposed against the other's rows")
    divided = _arranged(order, lead, *_reduction_spaces(order, reduced, partials))
    _check_partials(divided, partials, bool(reductions))
    odd_columns = extent(divided.inner) % 4 and Coverage.COLUMN in map(divided.coverage, partials)
    if (
        large
        and odd_columns
        and any(r.is_random for stage in full if stage.role is not Role.PARTIAL for r in stage.reads)
    ):
        raise Refusal("column sums of this width would make it draw its random numbers one by one")
    return divided


def _arranged(order: list[Axis], lead: Access, rows: frozenset[Axis], inner: frozenset[Axis]) -> Domain:
    def ordered(space: frozenset[Axis]) -> tuple[Axis, ...]:
        return tuple(axis for axis in order if axis in space)

    across = bool(inner) and order[-1] not in inner
    return Domain(ordered(frozenset(order) - rows - inner), ordered(rows), ordered(inner), lead, across)


def _elementwise_spaces(order: list[Axis], lead: Access, reads: list[Access]) -> Domain:
    """Large work is flat, unless tiles, rows or runs would spare it loads."""
    if tiles := _tiles(order, lead, reads):
        return tiles
    axes, along = frozenset(order), {read for read in reads if order[-1] in read.index.axes}
    for reuse in (MANY_ROWS, 8):
        small = {read for read in along if read.elements * reuse <= extent(axes)}
        rows = axes.difference(*(read.index.axes for read in small))
        shared, own = (sum(read.buffer.dtype.itemsize for read in kind) for kind in (small, along - small))
        if (shared > max(4, 2 * own) or (len(small) > 1 and not own)) and extent(rows) >= reuse:
            inner = frozenset(order[max(order.index(axis) for axis in rows) + 1 :])
            if extent(inner) >= (32 if extent(rows) >= MANY_ROWS else LONG_RUN):
                return _arranged(order, lead, rows, inner)  # each thread then loads its columns' operands once
    for count in range(1, len(order)):
        run = frozenset(order[-count:])
        if extent(run) >= LONG_RUN and sum(run.isdisjoint(r.index.axes) and r.elements > 1 for r in set(reads)) > 2:
            return _arranged(order, lead, frozenset(), run)  # a thread works out once what is constant along it
    return _arranged(order, lead, frozenset(), axes)


def _tiles(order: list[Axis], lead: Access, reads: Sequence[Access]) -> Domain | None:
    """Transposed spaces, if a large read runs across the order of `lead`."""
    for read in sorted(reads, key=lambda a: -a.nbytes):
        along = unit_axis(read)
        crosses = along in order[:-1] and order[-1] in read.index.axes
        if crosses and along is not None and read.elements * 8 >= extent(order):
            tiles = _transposed(order, along, lead, read)
            # Where either run is very short, a flat vector reads a few windows instead.
            if extent(tiles.inner) > 4 and (along.extent % 2 == 0 or extent(tiles.rows) >= 16):
                return tiles
    return None


def _summing_tiles(
    axes: frozenset[Axis], reads: list[Access], writes: list[Access], partials: list[Stage]
) -> Domain | None:
    """Transposed spaces whose rows are summed, if the sums read in two orders. At best they follow the writes."""
    common, found = axes.intersection(*(stage.reduced for stage in partials)), []
    leads = {unit_axis(read): read for read in reads if read.elements >= extent(axes) and unit_axis(read) in axes}
    crossing = [read for read in reads if unit_axis(read) in common]
    for lead in leads.values():
        if tiles := _tiles(_order(axes, lead, partials[0]), lead, crossing):
            rows = _trailing(tiles.rows, common)
            if extent(rows) >= MIN_RUN <= 2 * extent(tiles.inner):
                found.append(replace(tiles, batch=tiles.batch + tiles.rows[: -len(rows)], rows=rows))
    written = {unit_axis(write) for write in writes}
    return max(found, key=lambda tiles: (tiles.inner[-1] in written, tiles.inner[-1] not in common), default=None)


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


def _reduction_spaces(order: list[Axis], reduced: frozenset[Axis], partials: list[Stage]) -> tuple:
    axes = frozenset(order)
    if reduced:
        columns = [stage.reduced for stage in partials if (order[-1] in stage.reduced) != (order[-1] in reduced)]
        return (axes - reduced).intersection(*columns), reduced
    common = axes.intersection(*(stage.reduced for stage in partials))
    trailing = _trailing(order, common)
    if extent(trailing) % 4 and extent(trailing) >= LONG_RUN // 32:  # only a row that is one run has its ends peeled
        return axes.difference(trailing), frozenset(trailing)
    if not partials or not is_poor_run(extent(trailing)) or len(trailing) == len(common):
        return axes - common, common
    rows = common.difference(trailing)
    return rows, axes - rows


def _check_partials(domain: Domain, partials: list[Stage], beside_rows: bool) -> None:
    for stage in partials:
        is_column = domain.coverage(stage) == Coverage.COLUMN and stage.reduced.isdisjoint(domain.inner)
        if domain.outer and beside_rows and is_column and extent(domain.inner) <= thresholds.MAX_OUTER_ROW:
            continue
        if domain.outer or not domain.inner:
            if len(partials) > 1 and len({s.reduced for s in partials}) > 1 or beside_rows:
                raise Refusal("their sums share no axis to run along")
            continue
        form = domain.coverage(stage)
        if form is Coverage.SUBROW and not domain.sums_subrows(stage):
            raise Refusal("one sums over axes that the other's rows cut across")
        if form is Coverage.COLUMN and beside_rows and domain.batch and is_poor_run(extent(domain.inner)):
            raise Refusal("the rows that share column sums are short and far apart")
        whole_rows = beside_rows or any(domain.coverage(other) == Coverage.TILE for other in partials)
        if form is Coverage.COLUMN and whole_rows and extent(domain.inner) > MAX_COLUMNS:
            raise Refusal("the row is too long to keep its column sums in registers")
