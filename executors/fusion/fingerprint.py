"""The structural fingerprint of a fusion group: equal for groups that one kernel computes from different buffers."""

from collections.abc import Callable, Collection, Hashable, Sequence

from executors.fusion.stage import Role, Stage
from prims.fingerprint import structure
from prims.graph import INPUT, Node, ancestors


def group_fingerprint(
    stages: Sequence[Stage], in_memory: Callable[[Node], bool], marked: Sequence[Collection[Node]]
) -> tuple[Hashable, list[Node]]:
    """The fingerprint, and the group's nodes in an order in which those of two equal groups correspond.

    `marked` has the sets of nodes that are written differently, such as those that are stored or misaligned.
    """
    produced = {stage.node for stage in stages if stage.role is not Role.UPDATE}

    def is_read(node: Node) -> bool:
        return node not in produced and in_memory(node)

    found = ancestors([node for stage in stages for node in (stage.node, stage.target)], is_read)
    computed = [node for node in found if not is_read(node)]
    uses = [*(operand for node in computed for operand in node.operands), *found]
    read = list(dict.fromkeys(filter(is_read, uses)))
    nodes = read + computed
    numbers = {node: number for number, node in enumerate(nodes)}
    axes = sorted(frozenset().union(*(stage.axes for stage in stages)), key=str)
    ranks = {axis: rank for rank, axis in enumerate(axes)}
    calls: dict[object, int] = {}
    description = (
        structure(computed, read),
        [(node.prim is INPUT, *(node in each for each in marked)) for node in nodes],
        [calls.setdefault(node.origin, len(calls)) for node in computed],
        [(axis.extent, axis.unrolled) for axis in axes],
        [(stage.role.name, numbers[stage.node], numbers[stage.target]) for stage in stages],
        [[[(ranks[axis], step) for axis, step in index.terms.items()] for index in stage.point] for stage in stages],
    )
    return repr(description), nodes
