"""What a first grouping shows about the boundaries that it started from. If they were wrong, grouping runs again."""

from collections import defaultdict

import prims
from executors.fusion.domain import extent, find_domain, unit_axis
from executors.fusion.groups import Fuser, Group
from executors.fusion.stage import Access, Role, Stage
from executors.lowering.index import Axis
from executors.passes import thresholds
from prims.graph import Node, ancestors
from prims.prim import Kind

_HIDDEN_OPERATIONS = 24  # for each element, that a kernel can add while it waits for memory


def _large_reads(stage: Stage) -> list[Access]:
    return [read for read in stage.reads if read.elements >= max(extent(stage.axes), thresholds.LARGE)]


def _orders(stage: Stage) -> set[Axis]:
    """The axes along which its large operands are contiguous."""
    return {axis for axis in map(unit_axis, _large_reads(stage)) if axis}


def not_worth_storing(fuser: Fuser, guessed: set[Node]) -> set[Node]:
    """The nodes whose other users could compute them again for fewer bytes than storing and loading them takes."""
    readers: dict[Node, set[Group]] = defaultdict(set)
    for group in fuser.live():
        for read in (read for stage in group.stages for read in stage.reads):
            readers[read.buffer].add(group)
    result = set()
    for home in fuser.live():
        for stage in (stage for stage in home.stages if stage.role is Role.VALUE and stage.node in guessed):
            others, alone = readers[stage.node] - {home}, len(home.stages) == 1
            storing = stage.node.nbytes * (1 + len(others)) + sum(read.nbytes for read in stage.reads) * alone
            again = sum(read.nbytes * len(others - readers[read.buffer]) for read in stage.reads)
            if len(_orders(stage)) > 1 and any(other.reduced for group in others for other in group.stages):
                continue
            if others and again < storing and (stage.operations <= _HIDDEN_OPERATIONS or (alone and len(others) == 1)):
                result.add(stage.node)
    return result


def _innermost(node: Node) -> set[int]:
    return {dim for dim, stride in enumerate(node.spec.strides) if stride == 1 and node.shape[dim] > 1}


def _meeting_point(nodes: list[Node], large: list[Access]) -> list[Node]:
    """The first of the narrowest nodes that are computed from operands in both orders."""
    orders: dict[Node, set] = {}
    for node in nodes:
        orders[node] = {unit_axis(read) for read in large if read.buffer is node}
        orders[node] = orders[node].union(*(orders.get(operand, ()) for operand in node.operands))
    mixed = [node for node in nodes if node.prim.kind is Kind.ELEMENTWISE and len(orders[node] - {None}) > 1]
    return sorted(mixed, key=lambda node: node.dtype.itemsize)[:1]


def worth_transposing(fuser: Fuser) -> set[Node]:
    """Where a reduction would read its large operands in two memory orders, the nodes to store so that it need not."""
    result: set[Node] = set()
    for group in fuser.live():
        for stage in (stage for stage in group.stages if stage.role in (Role.REDUCE, Role.PARTIAL)):
            if len(orders := _orders(stage)) > 1 and not find_domain(group.stages).transposed:
                nodes = ancestors(stage.sources, fuser.in_memory)
                inlined = [node for node in nodes if not fuser.in_memory(node)]
                copies = [n for n in inlined if n.prim is prims.clone and _innermost(n.args[0]) - _innermost(n)]
                has_runs = min(axis.extent for axis in orders) > 4
                result.update(copies or (_meeting_point(nodes, _large_reads(stage)) if has_runs else ()))
    return result
