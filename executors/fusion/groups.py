"""Merges stages into kernels, greedily by the bytes saved, and orders them among the calls that PyTorch runs."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

import torch

import prims
from executors.fusion.alignment import aligned
from executors.fusion.domain import Refusal, extent, find_domain
from executors.fusion.materialize import MAX_OPERATIONS, MAX_READS
from executors.fusion.stage import Axes, Role, Stage, analyse, points_now
from executors.lowering.index import Axis
from executors.passes.split_reductions import PARTIAL, Partial
from prims.graph import INPUT, Node, Update

_MAX_UNROLLED_POINTS = 8  # that one thread computes together
_NEIGHBOURS = 3  # earlier readers of a tensor that each reader is tried with
_ELEMENTWISE_SHARE, _REDUCTION_SHARE = 32, 4  # a read is large if a group has at most this many points for each element


@dataclass(eq=False)
class Group:
    """A kernel to be, or else one `call` that PyTorch runs: a node, or an update."""

    stages: list[Stage]
    call: Node | Update | None = None
    position: int = 0
    after: set["Group"] = field(default_factory=set)
    followers: list["Group"] = field(default_factory=list)  # those that have it in `after`
    bit: int = 0  # one for each group that was merged into it
    ancestry: int = 0  # of each group that must run before it, at least one bit
    closed: bool = False  # whether it merges with no other
    merged_into: "Group | None" = None
    refusals: dict["Group", str] = field(default_factory=dict)

    @property
    def current(self) -> "Group":
        group = self
        while group.merged_into:
            group = group.merged_into
        return group

    def __str__(self) -> str:
        return f"call {self.call!r}" if self.call else "\n  ".join(["kernel", *map(str, self.stages)])


def storage_of(buffer: Node) -> object:
    return buffer.args[1] if buffer.prim is INPUT else buffer


def _check_size(stages: list[Stage]) -> None:
    if sum(stage.operations for stage in stages) > 2 * MAX_OPERATIONS:
        raise Refusal("the kernel would be too long")
    if len({read.buffer for stage in stages for read in stage.reads}) + len(stages) > 2 * MAX_READS:
        raise Refusal("the kernel would have too many arguments")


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


def _check_update(update: Stage, stages: list[Stage], all_axes: frozenset[Axis]) -> None:
    """An element of an input may be read only by the one thread that overwrites it."""
    write = update.write
    for stage in stages:
        for read in stage.reads:
            if storage_of(read.buffer) != storage_of(write.buffer):
                continue
            is_used = any(r.buffer is stage.node for s in stages if s.role is not Role.UPDATE for r in s.reads)
            many_threads = update.axes != all_axes and (stage.axes != update.axes or is_used)
            if many_threads or (read.buffer, read.index) != (write.buffer, write.index):
                raise Refusal("it overwrites an input that other threads still read")
            if any(other.checks for other in stages):  # a spare thread repeats a load, and might check a new value
                raise Refusal("it overwrites an input that an index may come from")


def _check_kernel(stages: list[Stage]) -> None:
    """Raises `Refusal` unless one kernel can compute these aligned stages."""
    all_axes = frozenset().union(*(stage.axes for stage in stages))
    if extent([axis for axis in all_axes if axis.unrolled]) > _MAX_UNROLLED_POINTS:
        raise Refusal("the kernel would be too long")
    _check_dataflow(stages)
    for stage in stages:
        if stage.role is Role.UPDATE:
            _check_update(stage, stages, all_axes)
    find_domain(stages)


def _accumulator_key(partial: Node) -> tuple:
    assert isinstance(partial, Partial)
    return partial.source, partial.dims, partial.accumulator


class Fuser:
    def __init__(self, in_memory: Callable[[Node], bool], device: torch.device) -> None:
        self.in_memory, self.device, self.axes = in_memory, device, Axes()
        self.groups: list[Group] = []
        self._producers: dict[Node, Group] = {}
        self._accumulators: dict[tuple, Group] = {}  # the fields of each are stored by one kernel, in equal workspaces
        self._readers: dict[object, list[Group]] = defaultdict(list)

    def add(self, work: Stage | Node | Update, is_fence: bool = False) -> Group:
        """Adds work, after all that it reads. Updates come last, as they follow every read of what they overwrite."""
        if isinstance(work, Stage):
            return self._add_stage(work)
        group = Group([], work, after=set(self.groups) if is_fence else set(), closed=True)
        if isinstance(work, Update):
            return self._link(group, work.value, [work.value], work.target)
        return self._link(group, work, [operand.root for operand in work.operands])

    def _add_stage(self, stage: Stage) -> Group:
        node = stage.node
        if stage.role is Role.PARTIAL and (group := self._accumulators.get(_accumulator_key(node))):
            self._producers[node] = group
            group.stages.append(replace(group.stages[0], node=node, target=node))
            return group
        copies_base = stage.role is Role.VALUE and node.prim is prims.scatter
        stage = analyse(stage, self.in_memory, self.device, self.axes)
        group = Group([stage], closed=copies_base or stage.role in (Role.SCATTER, Role.SCAN))
        reads = [read.buffer for read in stage.reads]
        if stage.role is Role.SCATTER:
            reads.append(node)  # the copy of its base
        elif stage.role is Role.PARTIAL:
            self._accumulators[_accumulator_key(node)] = group
        return self._link(group, node, reads, stage.target if stage.role is Role.UPDATE else None)

    def _link(self, group: Group, node: Node, reads: list[Node], target: Node | None = None) -> Group:
        """Records what a new group must follow. It produces `node`, or else copies that into the input `target`."""
        group.after |= {self._producers[buffer] for buffer in reads if buffer in self._producers}
        if target is not None:
            group.after.update(self._readers[storage_of(target.root)])
        else:
            self._producers[node] = group
            for buffer in dict.fromkeys(reads):
                self._readers[storage_of(buffer)].append(group)
        group.position, group.bit = node.number, 1 << len(self.groups)
        for earlier in group.after:
            group.ancestry |= earlier.ancestry | earlier.bit
            earlier.followers.append(group)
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
            size = max(points_now(stage.axes) for stage in group.stages)
            elementwise = all(stage.role is Role.VALUE for stage in group.stages)
            share = _ELEMENTWISE_SHARE if elementwise else _REDUCTION_SHARE
            for buffer, read in {read.buffer: read for stage in group.stages for read in stage.reads}.items():
                if buffer in self._producers:
                    pairs.append((2 * read.nbytes, self._producers[buffer], group))
                if read.elements * share >= size or read.is_random:  # or of one seed
                    shared = self._producers[buffer].current if buffer.prim is PARTIAL else buffer
                    pairs += [(read.nbytes, other, group) for other in readers[shared][-_NEIGHBOURS:]]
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
        """Moves the stages of `b` into `a`, or raises `Refusal`."""
        _check_size(a.stages + b.stages)
        stages = aligned(a.stages, b.stages, self.axes)
        _check_kernel(stages)
        a.stages, b.merged_into = stages, a
        a.after = {group.current for group in a.after | b.after} - {a}
        a.refusals |= b.refusals
        a.position, a.bit = max(a.position, b.position), a.bit | b.bit
        a.ancestry = (a.ancestry | b.ancestry) & ~a.bit
        a.followers = list({group.current for group in a.followers + b.followers} - {a})
        _pass_on_ancestry(a)


def _pass_on_ancestry(group: Group) -> None:
    """Tells all that follow a merged group. Behind one that already knows, all do."""
    stack = list(group.followers)
    while stack:
        follower = stack.pop().current
        if group.ancestry & ~follower.ancestry or not group.bit & follower.ancestry:
            follower.ancestry |= group.ancestry | group.bit
            stack += follower.followers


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
