"""Merges stages into kernels, greedily by the bytes saved, and orders them among the calls that PyTorch runs."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

import torch

from executors.fusion.domain import Refusal, extent, find_domain
from executors.fusion.materialize import MAX_OPERATIONS, MAX_READS
from executors.fusion.stage import Access, Axes, Role, Stage, analyse
from executors.lowering.index import Axis, Index
from executors.passes.split_reductions import PARTIAL
from prims.graph import INPUT, Node, Update


@dataclass(eq=False)
class Group:
    """A kernel to be, or else one `call` that PyTorch runs: a node, or an update."""

    stages: list[Stage]
    call: Node | Update | None = None
    position: int = 0
    after: set["Group"] = field(default_factory=set)
    bit: int = 0
    ancestry: int = 0  # the bits of all that must run before it
    closed: bool = False
    merged_into: "Group | None" = None
    refusals: dict["Group", str] = field(default_factory=dict)

    @property
    def current(self) -> "Group":
        group = self
        while group.merged_into:
            group = group.merged_into
        return group

    def accesses(self) -> list[Access]:
        writes = [stage.write for stage in self.stages if stage.role in (Role.VALUE, Role.REDUCE)]
        return writes + [read for stage in self.stages for read in stage.reads]


def storage_of(buffer: Node) -> object:
    return buffer.args[1] if buffer.prim is INPUT else buffer


def _cuts(index: Index) -> set[int]:
    return {cut for axis, factor in index.terms.items() for cut in (factor, factor * axis.extent)}


class _Alignment:
    """Renames the axes of two groups until both have the same ones."""

    def __init__(self, first: Group, second: Group, axes: Axes) -> None:
        self.values: dict[Axis, Index] = {}
        self.fresh = axes
        self.sides = [frozenset().union(*(stage.axes for stage in group.stages)) for group in (first, second)]

    def own(self, side: int) -> set[Axis]:
        """The axes that only this side has, by now."""
        mine, theirs = (
            {a for axis in self.sides[s] for a in self.values.get(axis, axis.index).axes} for s in (side, 1 - side)
        )
        return mine - theirs

    def rename(self, values: dict[Axis, Index]) -> None:
        self.values = {axis: index.replace(values) for axis, index in self.values.items()} | values

    def match(self, first: Index, second: Index) -> None:
        """Pairs the axes that step through one buffer alike, splitting them where the two group it differently."""
        for _ in range(16):
            a, b = first.replace(self.values), second.replace(self.values)
            if not (a.is_affine and b.is_affine) or a == b or a.constant != b.constant:
                return
            splits = [
                (axis, cut // factor)
                for index, other in ((a, b), (b, a))
                for axis, factor in index.terms.items()
                for cut in sorted(_cuts(other))
                if 0 < factor < cut < factor * axis.extent and cut % factor == 0 == factor * axis.extent % cut
            ]
            if not splits:
                break
            self.rename(self.fresh.split(*splits[0]))
        mine, theirs = self.own(0), self.own(1)
        free = {(factor, axis.extent): axis for axis, factor in a.terms.items() if axis in mine}
        for axis, factor in b.terms.items():
            if axis in theirs and (twin := free.pop((factor, axis.extent), None)) is not None:
                self.rename({twin: axis.index} if axis.unrolled else {axis: twin.index})

    def match_rest(self) -> None:
        """Axes that no shared buffer relates can be paired in any way, if there are equally many points."""
        for unrolled in ((False, True), (False,)):
            rests = [sorted((a for a in self.own(side) if a.unrolled in unrolled), key=str) for side in (0, 1)]
            if rests[0] and extent(rests[0]) == extent(rests[1]):
                self.match(*(Index({axis: extent(rest[i + 1 :]) for i, axis in enumerate(rest)}) for rest in rests))


def _check_dataflow(stages: list[Stage]) -> None:
    """Inside a kernel, a thread sees only what it computed itself."""
    producers = {stage.node: stage for stage in stages if stage.role is not Role.UPDATE}
    for stage in stages:
        for read in stage.reads:
            producer = producers.get(read.buffer)
            if producer and producer.role in (Role.PARTIAL, Role.SCATTER):
                raise Refusal("it needs the finished result of all blocks")
            if producer and read.index != producer.write.index:
                raise Refusal("it reads the other's result at other positions than those computed")
    all_axes = frozenset().union(*(stage.axes for stage in stages))
    for update in (stage for stage in stages if stage.role is Role.UPDATE):
        write = update.write
        for stage in stages:
            for read in stage.reads:
                if storage_of(read.buffer) != storage_of(write.buffer):
                    continue
                used = any(r.buffer is stage.node for s in stages if s.role is not Role.UPDATE for r in s.reads)
                shared = update.axes != all_axes and (stage.axes != update.axes or used)
                if shared or (read.buffer, read.index) != (write.buffer, write.index):
                    raise Refusal("it overwrites an input that other threads still read")
                if any(other.checks for other in stages):  # a spare thread repeats a load, and might check a new value
                    raise Refusal("it overwrites an input that an index may come from")


class Fuser:
    def __init__(self, in_memory: Callable[[Node], bool], device: torch.device) -> None:
        self.in_memory, self.device, self.axes = in_memory, device, Axes()
        self.groups: list[Group] = []
        self._producers: dict[Node, Group] = {}
        self._accumulators: dict[tuple, Group] = {}  # the fields of each are stored by one kernel, in equal slots
        self._readers: dict[object, list[Group]] = defaultdict(list)

    def add(self, work: Stage | Node | Update) -> Group:
        """Adds work, after all that it reads. Updates come last, as they follow every read of what they overwrite."""
        if isinstance(work, Stage) and work.role is Role.PARTIAL and work.node.args[:3] in self._accumulators:
            group = self._producers[work.node] = self._accumulators[work.node.args[:3]]
            group.stages.append(replace(group.stages[0], node=work.node, target=work.node))
            return group
        if isinstance(work, Stage):
            group, node = Group([analyse(work, self.in_memory, self.device, self.axes)]), work.node
            reads = [read.buffer for read in group.stages[0].reads] + [node] * (work.role is Role.SCATTER)
            group.closed = work.role in (Role.SCATTER, Role.SCAN) or (
                work.role is Role.VALUE and node.prim.name == "scatter"
            )
            if work.role is Role.PARTIAL:
                self._accumulators[node.args[:3]] = group
            target = work.target if work.role is Role.UPDATE else None
        else:
            group = Group([], work, closed=True)
            target, node = work if isinstance(work, Update) else (None, work)
            reads = [node] if target else [operand.root for operand in node.operands]
        group.after = {self._producers[buffer] for buffer in reads if buffer in self._producers}
        if target is not None:
            group.after.update(self._readers[storage_of(target.root)])
        else:
            self._producers[node] = group
            for buffer in dict.fromkeys(reads):
                self._readers[storage_of(buffer)].append(group)
        group.position, group.bit = node.number, 1 << len(self.groups)
        for earlier in group.after:
            group.ancestry |= earlier.ancestry | earlier.bit
        self.groups.append(group)
        return group

    def reanalyse(self, group: Group) -> None:
        group.stages = [analyse(group.stages[0], self.in_memory, self.device, self.axes)]

    def live(self) -> list[Group]:
        return [group for group in self.groups if group.merged_into is None]

    def _candidates(self) -> list[tuple[Group, Group]]:
        """Producers with their consumers, and neighbours among the readers of one large tensor or kernel's partials."""
        pairs: list[tuple[int, Group, Group]] = []
        readers: dict[object, list[Group]] = defaultdict(list)
        for group in self.live():
            if group.closed:
                continue
            size = max(extent(stage.axes) for stage in group.stages)
            share = 32 if all(stage.role is Role.VALUE for stage in group.stages) else 4
            for buffer, read in {read.buffer: read for stage in group.stages for read in stage.reads}.items():
                if buffer in self._producers:
                    pairs.append((2 * read.nbytes, self._producers[buffer], group))
                if read.elements * share >= size or read.is_random:  # or of one seed
                    shared = self._producers[buffer].current if buffer.prim is PARTIAL else buffer
                    pairs += [(read.nbytes, other, group) for other in readers[shared][-3:]]
                    readers[shared].append(group)
        return [(a, b) for _, a, b in sorted(pairs, key=lambda pair: -pair[0])]

    def merge_all(self) -> None:
        tried: set[tuple[int, int]] = set()
        progress = True
        while progress:
            progress = False
            for a, b in self._candidates():
                a, b = a.current, b.current
                if a is b or a.closed or b.closed or (a.bit, b.bit) in tried:
                    continue
                try:
                    self._check_order(a, b)
                    tried.add((a.bit, b.bit))
                    self._merge(a, b)
                    progress = True
                except Refusal as refusal:
                    b.refusals[a] = str(refusal)

    def _check_order(self, a: Group, b: Group) -> None:
        for early, late in ((a, b), (b, a)):
            if late.ancestry & early.bit:
                for between in (group.current for group in late.after):
                    if between is not early and between is not late and between.ancestry & early.bit:
                        raise Refusal("something else has to run between them")

    def _merge(self, a: Group, b: Group) -> None:
        both = a.stages + b.stages
        if sum(stage.operations for stage in both) > 2 * MAX_OPERATIONS:
            raise Refusal("the kernel would be too long")
        if len({read.buffer for stage in both for read in stage.reads}) + len(both) > 2 * MAX_READS:
            raise Refusal("the kernel would have too many arguments")
        theirs: dict[Node, list[Access]] = defaultdict(list)
        for access in b.accesses():
            theirs[access.buffer].append(access)
        produced = {stage.node for stage in both}
        links = {(x, y): None for x in a.accesses() for y in theirs.get(x.buffer, ())}
        alignment = _Alignment(a, b, self.axes)
        for x, y in sorted(links, key=lambda link: (link[0].buffer not in produced, -link[0].elements))[:24]:
            alignment.match(x.index, y.index)
        alignment.match_rest()
        stages = sorted((stage.renamed(alignment.values) for stage in both), key=lambda stage: stage.node.number)
        if extent([axis for axis in frozenset().union(*(s.axes for s in stages)) if axis.unrolled]) > 8:
            raise Refusal("the kernel would be too long")
        _check_dataflow(stages)
        find_domain(stages)
        a.stages, b.merged_into = stages, a
        a.after = {group.current for group in a.after | b.after} - {a}
        a.refusals |= b.refusals
        a.position, a.bit = max(a.position, b.position), a.bit | b.bit
        a.ancestry = (a.ancestry | b.ancestry) & ~a.bit
        for group in self.groups:
            if group.ancestry & a.bit:
                group.ancestry |= a.ancestry | a.bit


def in_order(groups: Iterable[Group]) -> list[Group]:
    """An order that keeps to the program's own wherever it can, as that bounds the memory in use."""
    waiting = {group: {earlier.current for earlier in group.after} - {group} for group in groups}
    followers: dict[Group, list[Group]] = defaultdict(list)
    for group, earlier in waiting.items():
        group.after = set(earlier)
        for other in earlier:
            followers[other].append(group)
    ready = [(group.position, group.bit, group) for group, earlier in waiting.items() if not earlier]
    heapq.heapify(ready)
    result = []
    while ready:
        result.append(heapq.heappop(ready)[2])
        for group in followers[result[-1]]:
            waiting[group].remove(result[-1])
            if not waiting[group]:
                heapq.heappush(ready, (group.position, group.bit, group))
    assert len(result) == len(waiting), "merging made a cycle"
    return result
