"""Gives each reduction one of three forms.

A few elements across the memory order are *unrolled* into elementwise work. A *row* reduction finishes inside one block
or cluster. Any other is *split* among many blocks.
"""

from collections import defaultdict
from itertools import compress
from math import inf, prod

from executors.fusion import domain
from executors.lowering.values import can_unroll
from executors.passes.layouts import broadcast_back
from executors.target import Properties
from prims.graph import Graph, Node
from prims.layout import Shape, memory_order
from prims.prim import Kind

UNROLL_LIMIT = 16  # elements
TINY_ROW = 4  # elements that are unrolled even along memory


class _Reduction:
    """`strides` give the order in which its operand arrives. It is `reused` if its result is broadcast again."""

    def __init__(self, node: Node, strides: Shape, reused: bool) -> None:
        source, dims = node.args
        order = [dim for dim in memory_order([stride or inf for stride in strides]) if source.shape[dim] > 1]  # type: ignore[misc]
        self.node, self.reused, self.length = node, reused, prod(source.shape[dim] for dim in dims)
        self.outer = prod(compress(source.shape, strides)) < node.numel  # its result is larger than what it reads
        self.sizes = tuple(source.shape[dim] for dim in order)  # in the order of memory
        self.places = frozenset(place for place, dim in enumerate(order) if dim in dims)  # of the reduced among those
        self.run = 1  # along memory, of the elements that it reduces
        while order and order[-1] in dims:
            self.run *= source.shape[order.pop()]
        self.across = self.run < min(self.length, 32)
        self.kept_run = source.shape[order[-1]] if order and strides[order[-1]] == 1 == self.run else 1

    @property
    def is_held(self) -> bool:
        """Whether its rows lie across memory, and wait in registers for its result. An odd run makes no packs."""
        return self.reused and self.across and self.length <= domain.HELD_ACROSS // (1 + self.kept_run % 2)

    def form(self, held: set[frozenset[int]], properties: Properties) -> str:
        """`held` has the places of the held reductions of these sizes, whose kernels it may be able to join."""
        node, run, length, large = self.node, self.run, self.length, prod(self.sizes) >= domain.LARGE
        packs = self.places in held and large and self.kept_run >= 32 and not self.outer
        few = TINY_ROW if packs else UNROLL_LIMIT if run == 1 or self.outer else 1 if self.reused else TINY_ROW
        if can_unroll(node) and length <= few:
            return "unrolled"
        if not large and 8 * length < domain.LARGE:  # one launch is quicker than two, however it reads
            return "row"
        if self.across:
            return "row" if self.places in held or length <= 2 * UNROLL_LIMIT else "split"
        if domain.is_poor_run(run) and length >= 32 * run:
            return "split"
        if length >= domain.LARGE and node.numel * properties.max_cluster < properties.multiprocessors:
            return "split"
        columns = run < length or any(map(self.places.isdisjoint, held))
        return "split" if columns and not self.reused else "row"  # a parameter's gradient can then join a row kernel


def reduction_forms(graph: Graph, order: dict[Node, Shape], properties: Properties) -> dict[Node, str]:
    reused, held = broadcast_back(graph), defaultdict(set)
    nodes = (node for node in graph.nodes if node.prim.kind is Kind.REDUCTION)
    reductions = [_Reduction(node, order[node.args[0]], node in reused) for node in nodes]
    for reduction in reductions:
        if reduction.is_held:
            held[reduction.sizes].add(reduction.places)
    return {reduction.node: reduction.form(held[reduction.sizes], properties) for reduction in reductions}
