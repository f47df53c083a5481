"""Fits a backward graph to the cotangents that really arrive: some may be missing, or have other strides."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import prims
from prims.graph import INPUT, Graph, Node, ancestors
from prims.layout import Shape, is_nested
from prims.sizes import identical


class Specialised(NamedTuple):
    graph: Graph  # takes the saved tensors that it reads, then the cotangents that are there
    reads: list[int]  # by their positions among the old graph's inputs
    gives: list[int]  # the old position of each output


def specialise(
    graph: Graph, layouts: Sequence[Shape | None], wanted: Sequence[int], stops: Collection[int] = ()
) -> Specialised:
    """`layouts` has the strides of each of the graph's last inputs, or None if it is missing.

    Of the `wanted` outputs, those that depend on missing cotangents alone are left out. The outputs in `stops` are
    gradients that flow no further: what is computed from them takes them as missing.
    """
    first = len(graph.inputs) - len(layouts)
    new = {node: node for node in graph.inputs[:first]}
    live: set[Node] = set()  # those that depend on a cotangent that is there
    dead: set[Node] = set()  # those that depend on missing ones alone
    cotangents = []
    for node, strides in zip(graph.inputs[first:], layouts):
        if strides is None:
            dead.add(node)
            new[node] = _zeros(node)
        else:
            live.add(node)
            cotangents.append(Node(INPUT, (node.spec._replace(strides=strides), node.args[1])))
            is_usual = identical(strides, node.spec.strides)
            new[node] = cotangents[-1] if is_usual else Node(prims.clone, (cotangents[-1], node.spec.strides))

    ends = {graph.outputs[k] for k in stops}
    stopped: dict[Node, Node] = {}
    for node in graph.nodes:
        if node in new:
            continue
        operands = {operand: new[operand] for operand in node.operands}
        if not live.isdisjoint(operands):
            live.add(node)
            operands |= {operand: _zeros(operand) for operand in _absent_terms(node, live, dead)}
        elif not dead.isdisjoint(operands):
            dead.add(node)
        new[node] = node.copied(operands)
        if node in ends and node in live:
            stopped[node], new[node] = new[node], _zeros(node)
            live.remove(node)
            dead.add(node)

    outputs = {}
    for k in wanted:
        node = graph.outputs[k]
        if k in stops and node in stopped:
            outputs[k] = stopped[node]
        elif node not in dead:
            outputs[k] = new[node]
    used = set(ancestors(outputs.values()))
    reads = [i for i in range(first) if graph.inputs[i] in used]
    inputs = [*(graph.inputs[i] for i in reads), *cotangents]
    return Specialised(Graph(inputs, list(outputs.values()), optimized=graph.optimized), reads, list(outputs))


def _absent_terms(node: Node, live: set[Node], dead: set[Node]) -> set[Node]:
    """The operands to take as zeros. Eager never runs the formulas behind them, so their 0 * inf must not get in."""
    absent = {a for a in node.operands if a in dead and (a.dtype.is_floating_point or a.dtype.is_complex)}
    if node.prim is prims.fma:
        factors = [factor for factor in node.args[:2] if isinstance(factor, Node)]
        if absent.intersection(factors):
            absent.update(factor for factor in factors if factor not in live)
    return absent


def _zeros(like: Node) -> Node:
    shape, dtype, device, strides, _ = like.spec
    if is_nested(shape, strides):
        return Node(prims.clone, (Node(prims.full, (shape, 0, dtype, device)), strides))
    return Node(prims.broadcast_in_dim, (Node(prims.full, ((), 0, dtype, device)), shape, ()))


def uses_by_cotangent(graph: Graph, saved: int, totals: dict[int, Node]) -> list[frozenset[int]]:
    """For each saved tensor, the sets of cotangents that it is combined with. A set is an int with a bit for each.

    `totals` has the nodes in which a cotangent meets the gradients of later results. Those count as that cotangent.
    """
    own = {node: 1 << j for j, node in [*enumerate(graph.inputs[saved:]), *totals.items()]}
    depends_on = dict(own)
    for node in graph.nodes:
        if node not in own:
            depends_on[node] = 0
            for operand in node.operands:
                depends_on[node] |= depends_on[operand]
    uses: dict[Node, set[int]] = {node: set() for node in (*graph.inputs, *graph.nodes)}
    for node in reversed(graph.nodes):
        for operand in node.operands:
            if not depends_on[operand]:
                uses[operand] |= {depends_on[node]} if depends_on[node] else uses[node]
    return [frozenset(uses[node]) for node in graph.inputs[:saved]]
