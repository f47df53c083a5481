"""Each stage starts with axes of its own. To share a kernel, two groups must first agree on theirs."""

from collections import defaultdict

from executors.fusion.domain import extent
from executors.fusion.stage import Access, Axes, Role, Stage
from executors.lowering.index import Axis, Index
from prims.graph import Node
from prims.sizes import divides, hint, identical

_MAX_LINKS = 24  # pairs of accesses that are consulted; the largest come first
_MAX_SPLITS = 16  # for one pair


def _cuts(index: Index) -> set[int]:
    """The strides at which one of its axes begins or ends."""
    return {cut for axis, factor in index.terms.items() for cut in (factor, factor * axis.extent)}


def _lies_between(start: int, cut: int, end: int) -> bool:
    """Whether an axis that spans the strides from `start` to `end` can be split evenly at `cut`."""
    return 0 < hint(start) < hint(cut) < hint(end) and divides(start, cut) and divides(cut, end)


def _split_to_fit(index: Index, other: Index) -> tuple[Axis, int] | None:
    """An axis of `index` inside which one of `other` begins or ends, and the extent of its part below that."""
    cuts = _cuts(other) - _cuts(index)
    for axis, factor in index.terms.items() if cuts else ():
        for cut in sorted(cuts, key=lambda cut: (hint(cut), repr(cut))):
            if _lies_between(factor, cut, factor * axis.extent):
                return axis, cut // factor
    return None


class _Alignment:
    """Renames the axes of two groups until both have the same ones."""

    def __init__(self, first: list[Stage], second: list[Stage], axes: Axes) -> None:
        self.values: dict[Axis, Index] = {}
        self.fresh = axes
        self.sides = [frozenset().union(*(stage.axes for stage in stages)) for stages in (first, second)]

    def own(self, side: int) -> frozenset[Axis]:
        """The axes that only this side has, by now."""
        return self.sides[side] - self.sides[1 - side]

    def rename(self, values: dict[Axis, Index]) -> None:
        self.values = {axis: index.replace(values) for axis, index in self.values.items()} | values
        self.sides = [
            side.difference(values).union(*[index.axes for axis, index in values.items() if axis in side])
            for side in self.sides
        ]

    def match(self, first: Index, second: Index) -> None:
        """Pairs the axes that step through one buffer alike, splitting them where the two group it differently."""
        for _ in range(_MAX_SPLITS):
            a, b = first.replace(self.values), second.replace(self.values)
            if not (a.is_affine and b.is_affine) or a == b or not identical(a.constant, b.constant):
                return
            if not (split := _split_to_fit(a, b) or _split_to_fit(b, a)):
                break
            self.rename(self.fresh.split(*split))
        mine, theirs = self.own(0), self.own(1)
        free = {(factor, axis.extent): axis for axis, factor in a.terms.items() if axis in mine}
        pairs: dict[Axis, Index] = {}
        for axis, factor in b.terms.items():
            if axis in theirs and (twin := free.pop((factor, axis.extent), None)) is not None:
                pairs |= {twin: axis.index} if axis.unrolled else {axis: twin.index}
        if pairs:
            self.rename(pairs)

    def match_rest(self) -> None:
        """Axes that no shared buffer relates can be paired in any way, if there are equally many points."""
        for unrolled in ((False, True), (False,)) if self.own(0) else ():
            rests = [sorted((a for a in self.own(side) if a.unrolled in unrolled), key=str) for side in (0, 1)]
            if rests[0] and identical(extent(rests[0]), extent(rests[1])):
                self.match(*(Index({axis: extent(rest[i + 1 :]) for i, axis in enumerate(rest)}) for rest in rests))


def _accesses(stages: list[Stage]) -> list[Access]:
    writes = [stage.write for stage in stages if stage.role in (Role.VALUE, Role.REDUCE)]
    return writes + [read for stage in stages for read in stage.reads]


def aligned(first: list[Stage], second: list[Stage], axes: Axes) -> list[Stage]:
    """The stages of both in the graph's order, renamed so that they step through shared buffers alike if they can."""
    theirs: dict[Node, list[Access]] = defaultdict(list)
    for access in _accesses(second):
        theirs[access.buffer].append(access)
    produced = {stage.node for stage in first + second}
    links = dict.fromkeys((x, y) for x in _accesses(first) for y in theirs.get(x.buffer, ()))
    alignment = _Alignment(first, second, axes)
    for x, y in sorted(links, key=lambda link: (link[0].buffer not in produced, -link[0].elements))[:_MAX_LINKS]:
        alignment.match(x.index, y.index)
    alignment.match_rest()
    return sorted((stage.renamed(alignment.values) for stage in first + second), key=lambda stage: stage.node.number)
