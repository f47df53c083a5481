"""Structural fingerprints: equal for graphs that compute the same thing from inputs of the same layout."""

import hashlib
from collections.abc import Sequence
from typing import Any

from prims.graph import Graph, Node


def structure(nodes: Sequence[Node], given: Sequence[Node] = ()) -> list[str]:
    """A line for each node, which refers to others by position. Of the `given` ones only the layout counts."""
    numbers = {node: str(number) for number, node in enumerate((*given, *nodes))}

    def show(arg: Any) -> str:
        if isinstance(arg, Node):
            return f"%{numbers[arg]}"
        return f"({','.join(map(show, arg))})" if type(arg) is tuple else repr(arg)  # which tells 1 from 1.0

    return [*(repr(node.spec) for node in given), *(f"{n.prim.name}{show(n.args)}{n.spec!r}" for n in nodes)]


def fingerprint(graph: Graph) -> str:
    """It covers the torch calls and users' lines that nodes came from, since kernels are named and reported by them."""
    inputs = set(graph.inputs)
    nodes = [*graph.inputs, *(node for node in graph.nodes if node not in inputs)]
    numbers = {node: number for number, node in enumerate(nodes)}
    calls = {origin: number for number, origin in enumerate(dict.fromkeys(node.origin for node in nodes))}
    ends = [graph.inputs, graph.outputs, graph.effects, [n for n in graph.fences if n in numbers], *graph.updates]
    parts = [
        structure(nodes),
        [[numbers[node] for node in part] for part in ends],
        [calls[node.origin] for node in nodes],
        list(calls),
        [value for name, value in vars(graph).items() if isinstance(value, bool)],
        graph.donated,
    ]
    return hashlib.sha256(repr(parts).encode()).hexdigest()
