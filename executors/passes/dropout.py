"""Gives up eager's dropout masks for random numbers that take less work. `prims/philox.py` lists the RNG layouts."""

import prims
from prims.graph import Graph, Node
from prims.philox import SHORT


def _has_eagers_layout(node: Node) -> bool:
    return node.prim is prims.uniform and node.args[4:] not in ((), ((),), (SHORT,))


def use_cheap_masks(graph: Graph) -> Graph:
    def rule(old: Node, node: Node) -> Node:
        if not _has_eagers_layout(node):
            return node
        *args, (_name, _threads, _run, half_word_suffices) = node.args
        return Node(prims.uniform, (*args, SHORT if half_word_suffices else ()), node.spec, node.origin)

    return graph.rewrite(rule) if any(map(_has_eagers_layout, graph.nodes)) else graph
