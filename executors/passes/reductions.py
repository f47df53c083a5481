"""Gives each reduction one of three strategies, and removes those over no element or one."""

from collections import defaultdict
from enum import Enum, auto
from itertools import compress
from math import inf, nan, prod

import torch

import prims
from executors.passes import thresholds
from executors.passes.accumulators import FIELDS, accumulator_for, can_unroll, sibling_key
from executors.passes.layouts import broadcast_back, read_order
from executors.passes.legalize import Sweep
from executors.passes.precision import HALF
from executors.passes.split_reductions import Finish, Partial
from executors.target import Properties
from prims.graph import Node
from prims.layout import Shape, memory_order
from prims.prim import Kind
from prims.sizes import hint, hints, is_symbolic

UNROLL_LIMIT = 16  # elements
TINY_ROW = 4  # elements that are unrolled even along memory
_WARP = 32


class Strategy(Enum):
    UNROLLED = auto()  # a few elements across the memory order, written out as elementwise work
    ROW = auto()  # finishes inside one block or cluster
    SPLIT = auto()  # shared among many blocks, and finished by a second kernel


class _Reduction:
    """`strides` give the order in which its operand arrives. It is `reused` if its result is broadcast again."""

    def __init__(self, node: Node, strides: Shape, reused: bool) -> None:
        source, dims = node.args
        shape = hints(source.shape)
        order = [dim for dim in memory_order([stride or inf for stride in strides]) if shape[dim] > 1]  # type: ignore[misc]
        self.node, self.reused, self.length = node, reused, prod(shape[dim] for dim in dims)
        self.expands = prod(compress(shape, strides)) < hint(node.numel)  # its result is larger than what it reads
        self.sizes = tuple(shape[dim] for dim in order)  # in the order of memory
        self.places = frozenset(place for place, dim in enumerate(order) if dim in dims)  # of the reduced among those
        self.is_large = prod(self.sizes) >= thresholds.LARGE
        self.run = 1  # along memory, of the elements that it reduces
        while order and order[-1] in dims:
            self.run *= shape[order.pop()]
        self.is_outer = self.run < min(self.length, _WARP)  # its rows lie across memory
        self.kept_run = shape[order[-1]] if order and strides[order[-1]] == 1 == self.run else 1

    @property
    def is_held(self) -> bool:
        """Whether its rows lie across memory, and wait in registers for its result. An odd run makes no packs."""
        longest = thresholds.MAX_OUTER_ROW // (2 if self.kept_run % 2 else 1)
        return self.reused and self.is_outer and self.length <= longest

    def _most_unrolled(self, held: set[frozenset[int]]) -> int:
        """The greatest length at which writing it out is the best strategy."""
        takes_packs = self.places in held and self.is_large and self.kept_run >= _WARP and not self.expands
        if takes_packs:
            return TINY_ROW
        if self.run == 1 or self.expands:
            return UNROLL_LIMIT
        return 1 if self.reused else TINY_ROW

    def strategy(self, held: set[frozenset[int]], properties: Properties) -> Strategy:
        """`held` has the places of the held reductions of these sizes, whose kernels it may be able to join."""
        run, length = self.run, self.length
        if can_unroll(self.node) and not is_symbolic(_length(self.node)) and length <= self._most_unrolled(held):
            return Strategy.UNROLLED
        if not self.is_large and 8 * length < thresholds.LARGE:  # one launch is quicker than two, however it reads
            return Strategy.ROW
        if self.is_outer:
            return Strategy.ROW if self.places in held or length <= 2 * UNROLL_LIMIT else Strategy.SPLIT
        if thresholds.is_poor_run(run) and length >= _WARP * run:
            return Strategy.SPLIT
        too_few_rows = hint(self.node.numel) * properties.max_cluster < properties.multiprocessors
        if length >= thresholds.LARGE and too_few_rows:
            return Strategy.SPLIT
        # Once it is split, a parameter's gradient can join a row kernel.
        sums_columns = run < length or any(map(self.places.isdisjoint, held))
        return Strategy.SPLIT if sums_columns and not self.reused else Strategy.ROW


class _Reductions:
    """What the sweep knows of all the graph's reductions together."""

    def __init__(self, sweep: Sweep) -> None:
        order, reused = sweep.analysis(read_order), broadcast_back(sweep.graph)
        nodes = [node for node in sweep.graph.nodes if node.prim.kind is Kind.REDUCTION]
        reductions = [_Reduction(node, order[node.args[0]], node in reused) for node in nodes]
        held = defaultdict(set)
        for reduction in reductions:
            if reduction.is_held:
                held[reduction.sizes].add(reduction.places)
        self.strategies = {r.node: r.strategy(held[r.sizes], sweep.destination.properties) for r in reductions}
        self.siblings = {sibling_key(node.prim, node) for node in nodes}
        self.workspaces: dict[tuple, tuple[Partial, ...]] = {}  # siblings share one


def _length(reduction: Node) -> int:
    source, dims = reduction.args
    return prod(source.shape[dim] for dim in dims)


def drop_empty_reduction(old: Node, node: Node, sweep: Sweep) -> Node | None:
    if node.prim.kind is not Kind.REDUCTION or _length(node):
        return None
    identity = {"sum": 0, "prod": 1}.get(node.prim.name, nan)
    return sweep.make(prims.full, node.shape, identity, node.dtype, node.spec.device)


def drop_single_reduction(old: Node, node: Node, sweep: Sweep) -> Node | None:
    """A reduction of one element, as a row, would have no axis to run along."""
    if node.prim.kind is not Kind.REDUCTION or can_unroll(node) or _length(node) != 1:
        return None
    if node.dtype is torch.int64:  # a position
        return sweep.make(prims.full, node.shape, 0, node.dtype, node.spec.device)
    only = sweep.make(prims.amax, *node.args)
    sweep.result.unrolled.add(only)
    if node.prim is prims.mean:
        return only
    zero = sweep.make(prims.sub, only, only)  # or NaN
    return zero if node.prim is prims.var else sweep.make(prims.exp, zero)


def apply_strategy(old: Node, node: Node, sweep: Sweep) -> Node | None:
    if node.prim.kind is not Kind.REDUCTION:
        return None
    known = sweep.analysis(_Reductions)
    if known.strategies[old] is Strategy.SPLIT:
        return _split(node, *accumulator_for(old, known.siblings), sweep)
    would_round_each_step = node.dtype in HALF and node.prim in (prims.sum, prims.prod)
    if known.strategies[old] is Strategy.UNROLLED and not would_round_each_step:
        sweep.result.unrolled.add(node)
    return node


def _split(node: Node, accumulator: str, result: str, sweep: Sweep) -> Node:
    workspaces, key = sweep.analysis(_Reductions).workspaces, (*node.args, accumulator)
    if key not in workspaces:
        workspaces[key] = tuple(Partial.of(node, accumulator, name) for name in FIELDS.get(accumulator, ("value",)))
    total: Node = Finish.of(node, accumulator, result, workspaces[key])
    if node.prim is prims.mean and accumulator == "Sum":
        total = sweep.make(prims.div, total, 1.0 * _length(node))
    return sweep.cast(total, node.dtype)
