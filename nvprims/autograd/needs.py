"""What a replay needs of a call, besides the tensors that the usual backward reads."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from nvprims.autograd.joint import Joint
from prims.graph import PICK, Graph, Node, ancestors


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
        revisited=[j for j, k in enumerate(joint.differentiable) if j in unsure or outputs[k].root in upstream],
    )


def library_results(graph: Graph, saved: Sequence[Node]) -> dict[Node, Node]:
    """The results of the graph's library calls that are saved, each with what the passes have made of it."""

    def likeness(node: Node) -> tuple:
        return node.origin, node.args[0].prim, node.args[1], repr(node.spec)

    alike = defaultdict(list)
    for node in graph.nodes:
        if node.prim is PICK and node.origin is not None:
            alike[likeness(node)].append(node)
    found = [(alike.get(likeness(node), ()), node) for node in saved if node.prim is PICK]
    return {originals[0]: node for originals, node in found if len(originals) == 1}
