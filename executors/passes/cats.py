"""Each element of a cat costs a selection for each part, so many parts are joined a few at a time."""

import prims
from executors.passes.legalize import Sweep
from prims.graph import Node

_PARTS = 8  # that are joined at once, where there are more than twice as many


def join_in_steps(old: Node, node: Node, sweep: Sweep) -> Node | None:
    if node.prim is not prims.cat or len(node.args[0]) <= 2 * _PARTS:
        return None
    parts, dim = node.args
    while len(parts) > 2 * _PARTS:
        parts = tuple(sweep.make(prims.cat, parts[k : k + _PARTS], dim) for k in range(0, len(parts), _PARTS))
        sweep.result.forced.update(parts)
    return Node(prims.cat, (parts, dim), node.spec, node.origin)
