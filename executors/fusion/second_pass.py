"""What a first fusion pass shows about the nodes that it took as materialized. If those were wrong, it runs again."""

from collections import defaultdict

import prims
from executors.fusion.domain import find_domain, unit_axis
from executors.fusion.groups import Fuser, Group
from executors.fusion.stage import Access, Role, Stage, points_now
from executors.lowering.index import Axis
from executors.passes import thresholds
from prims.graph import Node, ancestors
from prims.prim import Kind
from prims.sizes import hint

_HIDDEN_OPERATIONS = 24  # for each element, that a kernel can add while it waits for memory
_FEW_BYTES = 2**14  # moving these takes no time that would pay for fusing again
_SHORTEST_RUN = 4  # elements; up to this many are read as windows, in whatever order


def _large_reads(stage: Stage) -> list[Access]:
    return [read for read in stage.reads if read.elements >= max(points_now(stage.axes), thresholds.LARGE)]


def _orders(stage: Stage) -> set[Axis]:
    """The axes along which its large operands are contiguous."""
    return {axis for axis in map(unit_axis, _large_reads(stage)) if axis}


def _cheaper_to_recompute(stage: Stage, home: Group, readers: dict[Node, set[Group]]) -> bool:
    """Whether the other groups that read a value could compute it for fewer bytes than storing and loading take."""
    others, alone = readers[stage.node] - {home}, len(home.stages) == 1
    if not others:
        return False
    if len(_orders(stage)) > 1 and any(other.reduced for group in others for other in group.stages):
        return False  # a reduction would then read in two orders
    storing = hint(stage.node.nbytes) * (1 + len(others))
    if storing < _FEW_BYTES and not alone:
        return False
    if alone:  # its kernel would go too
        storing += sum(read.nbytes for read in stage.reads)
    recomputing = sum(read.nbytes * len(others - readers[read.buffer]) for read in stage.reads)
    only_moves = alone and len(others) == 1
    return recomputing < storing and (stage.operations <= _HIDDEN_OPERATIONS or only_moves)


def not_worth_storing(fuser: Fuser, guessed: set[Node]) -> set[Node]:
    """Those of the `guessed` nodes that their users had better compute again."""
    readers: dict[Node, set[Group]] = defaultdict(set)
    for group in fuser.live():
        for read in (read for stage in group.stages for read in stage.reads):
            readers[read.buffer].add(group)
    return {
        stage.node
        for home in fuser.live()
        for stage in home.stages
        if stage.role is Role.VALUE and stage.node in guessed and _cheaper_to_recompute(stage, home, readers)
    }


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


def _where_to_transpose(stage: Stage, fuser: Fuser) -> list[Node]:
    """The program's own copies into another order, if it has any. Else the node in which the two orders meet."""
    nodes = ancestors(stage.sources, fuser.in_memory)
    clones = (node for node in nodes if node.prim is prims.clone and not fuser.in_memory(node))
    if copies := [node for node in clones if _innermost(node.args[0]) - _innermost(node)]:
        return copies
    has_runs = min(hint(axis.extent) for axis in _orders(stage)) > _SHORTEST_RUN
    return _meeting_point(nodes, _large_reads(stage)) if has_runs else []


def worth_transposing(fuser: Fuser) -> set[Node]:
    """Where a reduction would read its large operands in two memory orders, the nodes to store so that it need not."""
    result: set[Node] = set()
    for group in fuser.live():
        for stage in group.stages:
            reduces = stage.role in (Role.REDUCE, Role.PARTIAL)
            if reduces and len(_orders(stage)) > 1 and not find_domain(group.stages).transposed:
                result.update(_where_to_transpose(stage, fuser))
    return result
