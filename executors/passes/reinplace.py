"""Decides how the updates of a graph's inputs are made: straight into the input where that is safe, or from a copy."""

from collections import Counter
from dataclasses import replace

import prims
from executors.passes.legalize import Sweep
from prims.graph import INPUT, Graph, Node, Update
from prims.layout import contiguous_strides, same_strides


def _through_copies(node: Node) -> list[Node]:
    """The node, and each that it is only a copy or an unchanged view of."""
    chain = [node]
    while node.prim is prims.clone or (node.root is not node and node.spec == node.args[0].spec):
        node = node.args[0]
        chain.append(node)
    return chain


def scatters_in_place(graph: Graph, extern_calls: dict[Node, str]) -> dict[Update, Node]:
    """The scatter behind each such update. Nothing else may need the input's old contents, or own its new ones."""
    uses = Counter(operand for node in graph.nodes for operand in node.operands)
    storages = Counter(node.args[1] for node in graph.nodes if node.prim is INPUT)
    updated = Counter(update.target.root for update in graph.updates)
    returned = {node.root for node in graph.outputs}
    found: dict[Update, Node] = {}
    for update in graph.updates:
        target, scatter = update.target, _through_copies(update.value)[-1]
        if (
            scatter.prim is not prims.scatter
            or scatter in extern_calls
            or scatter in returned
            or scatter in found.values()
        ):
            continue
        old = _through_copies(scatter.args[0])
        alone = all(uses[node] == 1 and node not in returned for node in old) and old[-1] is target
        whole = target.prim is INPUT and storages[target.args[1]] == updated[target] == 1
        if alone and whole and same_strides(target.shape, target.spec.strides, scatter.spec.strides):
            found[update] = scatter
    return found


def scatter_in_place(sweep: Sweep) -> None:
    """Lets scatters write straight into the input that they update, as appending to a cache does."""
    result, graph = sweep.result, sweep.result.graph
    if direct := scatters_in_place(graph, result.extern_calls) if graph.updates else None:
        result.aliases = {scatter: update.target for update, scatter in direct.items()}
        updates = [update for update in graph.updates if update not in direct]
        result.graph = replace(graph, updates=updates, effects=[*graph.effects, *result.aliases])


def copy_updates_from_inputs(sweep: Sweep) -> None:
    """An update never reads an input directly, as another may overwrite that first."""

    def own_copy(value: Node) -> Node:
        if value.root.prim is not INPUT and value.root is value:
            return value
        copy = Node(prims.clone, (value, contiguous_strides(value.shape)), origin=value.origin)
        if (reason := sweep.why_extern(copy)) is not None:
            sweep.result.extern_calls[copy] = reason
        return copy

    graph = sweep.result.graph
    if graph.updates:
        sweep.result.graph = replace(
            graph, updates=[Update(target, own_copy(value)) for target, value in graph.updates]
        )
