"""Finds scatters that can write straight into the input that they update, as appending to a cache does."""

from collections import Counter

import prims
from prims.graph import INPUT, Graph, Node, Update
from prims.layout import same_strides


def _through_copies(node: Node) -> list[Node]:
    """The node, and each that it is only a copy or an unchanged view of."""
    chain = [node]
    while node.prim is prims.clone or (node.root is not node and node.spec == node.args[0].spec):
        node = node.args[0]
        chain.append(node)
    return chain


def scatters_in_place(graph: Graph, external: dict[Node, str]) -> dict[Update, Node]:
    """The scatter behind each such update. Nothing else may need the input's old contents, or own its new ones."""
    uses = Counter(operand for node in graph.nodes for operand in node.operands)
    storages = Counter(node.args[1] for node in graph.nodes if node.prim is INPUT)
    updated = Counter(update.target.root for update in graph.updates)
    returned = {node.root for node in graph.outputs}
    found: dict[Update, Node] = {}
    for update in graph.updates:
        target, scatter = update.target, _through_copies(update.value)[-1]
        if scatter.prim is not prims.scatter or scatter in external or scatter in returned or scatter in found.values():
            continue
        old = _through_copies(scatter.args[0])
        alone = all(uses[node] == 1 and node not in returned for node in old) and old[-1] is target
        whole = target.prim is INPUT and storages[target.args[1]] == updated[target] == 1
        if alone and whole and same_strides(target.shape, target.spec.strides, scatter.spec.strides):
            found[update] = scatter
    return found
