"""What a first grouping shows about the boundaries that it started from. If they were wrong, grouping runs again."""

from collections import defaultdict

import prims
from executors.fusion import spaces
from executors.fusion.groups import Fuser, Group
from executors.fusion.spaces import extent, unit_axis
from prims.graph import Node, ancestors

_HIDDEN_OPERATIONS = 24  # for each element, that a kernel can add while it waits for memory


def not_worth_storing(fuser: Fuser, guessed: set[Node]) -> set[Node]:
    """The nodes whose other users could compute them again for fewer bytes than storing and loading them takes."""
    readers: dict[Node, set[Group]] = defaultdict(set)
    for group in fuser.live():
        for read in (read for stage in group.stages for read in stage.reads):
            readers[read.buffer].add(group)
    result = set()
    for home in fuser.live():
        for stage in (stage for stage in home.stages if stage.kind == "value" and stage.node in guessed):
            others, alone = readers[stage.node] - {home}, len(home.stages) == 1
            storing = stage.node.nbytes * (1 + len(others)) + sum(read.nbytes for read in stage.reads) * alone
            again = sum(read.nbytes * len(others - readers[read.buffer]) for read in stage.reads)
            if others and again < storing and (stage.operations <= _HIDDEN_OPERATIONS or (alone and len(others) == 1)):
                result.add(stage.node)
    return result


def _innermost(node: Node) -> set[int]:
    return {dim for dim, stride in enumerate(node.spec.strides) if stride == 1 and node.shape[dim] > 1}


def worth_turning(fuser: Fuser) -> set[Node]:
    """The copies into another memory order that, fused, make a reduction read its large operands in two orders."""
    result: set[Node] = set()
    for stage in (stage for group in fuser.live() for stage in group.stages if stage.kind in ("reduce", "partial")):
        large = [read for read in stage.reads if read.elements >= max(extent(stage.axes), spaces.LARGE)]
        if len({unit_axis(read) for read in large} - {None}) > 1:
            copies = [n for n in ancestors(stage.sources, fuser.in_memory) if n.prim is prims.clone]
            result.update(n for n in copies if not fuser.in_memory(n) and _innermost(n.args[0]) - _innermost(n))
    return result
