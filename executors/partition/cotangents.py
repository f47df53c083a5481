"""Fits a backward graph to the cotangents that really arrive: some may be missing, or have other strides."""

from collections.abc import Sequence

import prims
from prims.graph import INPUT, Graph, Node
from prims.layout import Shape, is_nested
from prims.prim import substitute

# Gradients meet in these. Eager never runs the formulas behind a missing one, so their 0 * inf must not get in.
_JOINS = (prims.add, prims.sub, prims.fma, prims.cat, prims.overlay)


def _zeros(like: Node) -> Node:
    shape, dtype, device, strides, _ = like.spec
    if is_nested(shape, strides):
        return Node(prims.clone, (Node(prims.full, (shape, 0, dtype, device)), strides))
    return Node(prims.broadcast_in_dim, (Node(prims.full, ((), 0, dtype, device)), shape, ()))


def specialise(graph: Graph, layouts: Sequence[Shape | None]) -> tuple[Graph, list[bool]]:
    """`layouts` has the strides of each of the graph's last inputs, or None if it is missing.

    The new graph leaves out the missing inputs, and the gradients that depend on them alone. The list says which
    gradients remain.
    """
    first = len(graph.inputs) - len(layouts)
    inputs = list(graph.inputs[:first])
    new = {node: node for node in inputs}
    live: set[Node] = set()  # those that depend on a cotangent that is there
    dead: set[Node] = set()  # those that depend on missing ones alone
    for node, strides in zip(graph.inputs[first:], layouts):
        if strides is None:
            dead.add(node)
            new[node] = _zeros(node)
        else:
            live.add(node)
            inputs.append(Node(INPUT, (node.spec._replace(strides=strides), node.args[1])))
            same = strides == node.spec.strides
            new[node] = inputs[-1] if same else Node(prims.clone, (inputs[-1], node.spec.strides))
    for node in graph.nodes:
        if node in new:
            continue
        operands = {operand: new[operand] for operand in node.operands}
        if not live.isdisjoint(operands):
            live.add(node)
            if node.prim in _JOINS:
                absent = dead.intersection(operands)
                if node.prim is prims.fma and absent.intersection(node.args[:2]):
                    absent.update(factor for factor in node.args[:2] if isinstance(factor, Node) and factor not in live)
                operands |= {operand: _zeros(operand) for operand in absent}
        elif not dead.isdisjoint(operands):
            dead.add(node)
        new[node] = Node(node.prim, substitute(node.args, Node, operands.__getitem__), node.spec, node.origin)
    remain = [node not in dead for node in graph.outputs]
    return Graph(inputs, [new[node] for node in graph.outputs if node not in dead], optimized=graph.optimized), remain
