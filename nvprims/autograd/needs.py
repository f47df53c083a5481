"""What a replay needs of a call, besides the tensors that the usual backward reads."""

from collections.abc import Collection
from typing import NamedTuple

import prims
from nvprims.autograd.joint import Joint
from prims.graph import PICK, Graph, Node, ancestors
from prims.prim import Spec


class Needs(NamedTuple):
    """The first three are all that lies behind the values which derivatives read."""

    inputs: list[int]
    updates: dict[Node, int]  # the values that the call leaves in its inputs
    draws: list[Node]  # random numbers, which must not be drawn again
    revisited: list[int]  # the results that a second derivative goes through


def needs_of(joint: Joint, saved_outputs: Collection[Node]) -> Needs:
    """`saved_outputs` are nodes whose values the call keeps anyway."""
    graph = joint.graph
    position = {node: i for i, node in enumerate(graph.inputs[: -len(joint.differentiable)])}
    outputs, gradients = graph.outputs[: joint.outputs], graph.outputs[joint.outputs :]
    forward = {*ancestors([*outputs, *(value for _, value in graph.updates)], position.__contains__), *position}
    backward = [node for node in ancestors(gradients, forward.__contains__) if node not in forward]
    read = forward.intersection([*gradients, *(operand for node in backward for operand in node.operands)])

    updates = {value: position[target] for target, value in graph.updates if target in position}
    draws = set(joint.draws())
    # The derivative of a library call may read an operand only at the second order, so the search goes on to those.
    ends = {*position, *updates, *draws, *(node for node in saved_outputs if node.prim is not PICK)}
    behind = ancestors(read, ends.__contains__)
    behind += ancestors([a for node in behind if node in draws for a in node.operands], ends.__contains__)
    upstream = set(ancestors(read, position.__contains__))
    unsure = {*joint.totals, *joint.assigned}  # what follows may read an equal node, and not the result's own
    return Needs(
        inputs=sorted({position[node] for node in behind if node in position}),
        updates={node: updates[node] for node in behind if node in updates},
        draws=[node for node in dict.fromkeys(behind) if node in draws],
        revisited=[j for j, k in enumerate(joint.differentiable) if j in unsure or _is_among(outputs[k], upstream)],
    )


def _is_among(result: Node, nodes: set[Node]) -> bool:
    """Of two results that are computed alike one is a copy, while its derivative reads the other."""
    root = result.root
    return root in nodes or (root.prim is prims.clone and root.operands[0].root in nodes)


def costly_values(graph: Graph, outputs: int) -> list[Node]:
    """The values of forward that take a library call to compute again."""
    inputs, found = set(graph.inputs), dict[Node, None]()
    for node in ancestors(graph.outputs[:outputs], inputs.__contains__):
        if node not in inputs and (node.prim is PICK or any(operand in found for operand in node.operands)):
            found[node] = None
    return [node for node in found if isinstance(node.spec, Spec)]
