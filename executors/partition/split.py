"""Splits a training graph in two, and chooses what forward saves and what backward computes again.

The choice is a minimum cut by bytes moved. It is made on the tensors that own memory: a view is free to make
again, and costs what its root costs.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import prims
from executors.partition.min_cut import SINK, SOURCE, Network
from prims.graph import INPUT, PICK, Graph, Node, ancestors
from prims.layout import contiguous_strides
from prims.prim import Kind
from prims.sizes import hint

_TRAFFIC_WEIGHT = 16  # of a byte moved against a byte held, which thus only decides near ties


class Partition(NamedTuple):
    """Forward's outputs are followed by the saved tensors that are not among them or its inputs."""

    forward: Graph
    backward: Graph  # takes the saved tensors, then the cotangents
    saved: list[Node]  # as nodes of `forward`


def is_call(node: Node) -> bool:
    """Whether PyTorch runs it, so that its operands and results are in memory."""
    return node.prim.kind in (Kind.LIBRARY, Kind.GRAPH) and node.prim not in (INPUT, PICK)


def owner(node: Node) -> Node:
    """The node whose memory it is in. Unlike `root`, it sees through the views that PyTorch makes."""
    root = node.root
    while root.prim is PICK and getattr(root.args[0].args[0], "is_view", False):
        root = root.args[0].operands[0].root
    return root


def _is_costly(node: Node) -> bool:
    """Whether computing it again would take a pass of its own, or give another result."""
    if node.prim.kind is Kind.REDUCTION:
        return hint(node.numel) < hint(node.operands[0].numel)
    return node.prim.kind is Kind.SCAN or node.prim in (PICK, prims.seed, prims.scatter)


def _carried(nodes: Sequence[Node]) -> tuple[set[Node], set[Node]]:
    """The values that outlive a library call, and the nodes that extend a chain of such values.

    A residual stream is such a chain. Recomputing along it would keep every earlier branch alive and read it again.
    """
    level: dict[Node, int] = {}
    chained: set[Node] = set()  # those computed from a carried value with no library call between
    carried: set[Node] = set()
    links: set[Node] = set()
    for node in nodes:
        level[node] = max((level[operand] for operand in node.operands), default=0) + is_call(node)
        if is_call(node) or node.prim is PICK or node.root is not node:
            continue
        for root in (operand.root for operand in node.operands):
            if hint(root.numel) < hint(node.numel) or not level[root]:
                continue
            if level[root] < level[node]:
                widened = root.prim is prims.convert_element_type and hint(root.nbytes) > hint(root.operands[0].nbytes)
                carried.add(root.operands[0].root if widened else root)  # kernels keep it narrow
                if root in chained:
                    links.add(node)
            if level[root] < level[node] or root in chained:
                chained.add(node)
    return carried, links


def _taps(nodes: Sequence[Node]) -> set[Node]:
    """The views through which a sliding window reads a tensor many times over."""
    views: dict[Node, set[Node]] = defaultdict(set)
    for node in nodes:
        for operand in node.operands if node.root is node else ():
            if operand.prim is prims.slice_in_dim:
                views[operand.root].add(operand)
    windows = (
        taps for root, taps in views.items() if len(taps) >= 8 and sum(hint(t.numel) for t in taps) > hint(root.numel)
    )
    return set().union(*windows)


def _choose(graph: Graph, forward: Graph, late: set[Node], mutated: Collection[Node]) -> set[Node]:
    """The roots that backward computes besides `late`."""
    done = set(forward.nodes)
    wanted = {operand.root for node in late for operand in node.operands} - late
    carried, links = _carried(forward.nodes)
    in_memory = {operand.root for node in forward.nodes if is_call(node) for operand in node.operands} | carried
    taps = _taps(forward.nodes)
    returned = {node.root for node in forward.outputs}
    in_memory |= returned
    for_calls = {operand.root for node in late if is_call(node) for operand in node.operands}

    def is_fixed(node: Node) -> bool:
        return node.prim in (INPUT, PICK) or node in links or (node in done and _is_costly(node))

    network, entries, exits = Network(), {}, {}
    for node in ancestors(wanted, is_fixed):
        if node.root is not node:
            continue
        entries[node], exits[node] = network.vertex(), network.vertex()
        written = node.prim is PICK or node in in_memory or (node.prim is INPUT and node not in mutated)
        moved = max(hint(node.nbytes), 1) * (1 if written else 2)
        held = 0 if node.prim is INPUT or node in returned else hint(node.nbytes)
        network.connect(entries[node], exits[node], _TRAFFIC_WEIGHT * moved + held)
        if is_fixed(node):
            network.connect(SOURCE, entries[node])
        else:
            for operand in node.operands:
                network.connect(exits[operand.root], entries[node])
            if reads := sum(hint(operand.nbytes) for operand in node.operands if operand in taps):
                network.connect(SOURCE, entries[node], _TRAFFIC_WEIGHT * reads)
            if node in for_calls and node.operands:  # backward would have to write it out, then read it
                network.connect(SOURCE, entries[node], _TRAFFIC_WEIGHT * 2 * hint(node.nbytes))
        if node in wanted:
            network.connect(exits[node], SINK)
    beyond = network.sink_side()
    return {node for node, vertex in entries.items() if vertex in beyond}


def partition(
    graph: Graph, outputs: int, cotangents: int, mutated: Collection[Node], early: Sequence[Node] = ()
) -> Partition:
    """The graph's last inputs are the cotangents, and its outputs after the first `outputs` are the gradients.

    Forward also computes the `early` nodes, though only backward reads them.
    """
    first = len(graph.inputs) - cotangents
    forward = replace(graph, inputs=graph.inputs[:first], outputs=graph.outputs[:outputs])
    computed = replace(forward, outputs=[*forward.outputs, *early]) if early else forward
    gradients, done = graph.outputs[outputs:], set(computed.nodes)
    late = set(graph.inputs[first:])  # what must run in backward. That includes calls which checkpointing repeats.
    for node in graph.nodes:
        must_wait = is_call(node) or node.prim is prims.seed or any(operand in late for operand in node.operands)
        if node not in done and must_wait:
            late.add(node)
    ends = [
        node if node.root in late else Node(prims.clone, (node, contiguous_strides(node.shape))) for node in gradients
    ]
    late.update(ends)
    again = _choose(graph, computed, late, mutated)

    def is_saved(node: Node) -> bool:
        return node.root is node and node not in late and node not in again

    needed = ancestors(ends, is_saved)
    saved = [node for node in needed if is_saved(node)]
    new: dict[Node, Node] = {node: node for node in graph.inputs[first:]}
    new |= {node: Node(INPUT, (node.spec, number)) for number, node in enumerate(saved)}
    for user in needed:  # a value is computed again just before its first use, so that it is not held for long
        if user in late and user not in new:
            for node in ancestors([user], new.__contains__):
                if node not in new:
                    new[node] = node.copied(new)
    inputs = [*(new[node] for node in saved), *graph.inputs[first:]]
    backward = Graph(inputs, [new[node] for node in ends], optimized=graph.optimized)
    saved = [Node(prims.clone, (node, node.spec.strides)) if node in mutated else node for node in saved]
    extra = [node for node in saved if node.prim is not INPUT and node not in forward.outputs]
    return Partition(replace(forward, outputs=[*forward.outputs, *extra]), backward, saved)
