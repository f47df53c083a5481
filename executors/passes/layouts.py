"""The order in which each node's data arrives from memory, and the copies that bring operands into one order."""

from collections.abc import Callable
from itertools import compress
from math import prod

import prims
from executors.fusion import domain
from executors.passes.precision import distinct_shape
from prims.graph import Graph, Node
from prims.layout import Shape, dense_strides, memory_order
from prims.prim import Kind, Spec

_RUN = 8  # elements; a shorter run is read as a few windows, in whatever order


def read_order(graph: Graph) -> dict[Node, tuple[int, ...]]:
    """For each node, the strides of the largest tensor that it is computed from: the order its data arrives in."""
    order: dict[Node, tuple[int, ...]] = {}
    for node in graph.nodes:
        if not isinstance(node.spec, Spec):
            continue
        order[node] = node.spec.strides
        if node.prim.kind is Kind.ELEMENTWISE or node.prim is prims.clone:
            full = [order[a] for a in node.operands if a.shape == node.shape]
            order[node] = max(full, key=lambda strides: prod(compress(node.shape, strides)), default=node.spec.strides)
        elif node.prim.kind is Kind.VIEW and node.prim is not prims.as_strided:
            source = node.args[0]
            if order[source] != source.spec.strides:
                try:
                    order[node] = node.prim.meta(source.spec._replace(strides=order[source]), *node.args[1:]).strides
                except RuntimeError:
                    continue
    return order


def broadcast_back(graph: Graph) -> set[Node]:
    """The nodes that are later broadcast, with no reduction or library call between."""
    result: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.prim.kind in (Kind.VIEW, Kind.ELEMENTWISE, Kind.MOVEMENT) and (
            node in result or (node.prim is prims.broadcast_in_dim and node.numel > node.args[0].numel)
        ):
            result.update(node.operands)
    return result


def _run_dim(shape: Shape, strides: Shape) -> int | None:
    return next((dim for dim, n in enumerate(shape) if strides[dim] == 1 and n >= _RUN), None)


def small_copy(operand: Node, strides: Shape, wanted: Shape, make: Callable[..., Node]) -> Node | None:
    """The distinct elements of a broadcast operand in the `wanted` order, if they arrive across it."""
    shape = distinct_shape(operand)
    dim = _run_dim(shape, wanted)
    if dim is None or 2 * strides[dim] <= _RUN or 16 * prod(shape) > operand.numel:
        return None
    for dim in [dim for dim, n in enumerate(shape) if n < operand.shape[dim]]:
        operand = make(prims.slice_in_dim, operand, dim, 0, 1, 1)
    return make(prims.clone, operand, dense_strides(shape, memory_order(wanted)))


def turn_operands(graph: Graph) -> Graph:
    """Where a row is needed twice and some large operands lie across it, those are first copied into its order.

    If the two orders meet in a value that is as narrow as they are, storing that is cheaper; see `hindsight.py`.
    """
    sources: dict[Node, dict[Node, int]] = {}  # the large tensors that each node combines, and the dim each runs along
    turned: dict[Node, Shape] = {}
    reused = broadcast_back(graph)
    for node in graph.nodes:
        if not isinstance(node.spec, Spec):
            continue
        if node.prim.kind is Kind.REDUCTION and node in reused:
            found = sources.get(node.args[0], {})
            if lead := next((source for source, dim in found.items() if dim in node.args[1]), None):
                strides = dense_strides(lead.shape, memory_order(lead.spec.strides))
                turned |= {source: strides for source, dim in found.items() if dim not in node.args[1]}
        if node.numel < domain.LARGE:
            continue
        if node.prim.kind is Kind.ELEMENTWISE:
            found = {source: dim for a in node.operands for source, dim in sources.get(a, {}).items()}
            narrow = all(node.dtype.itemsize <= source.dtype.itemsize for source in found)
            if not (narrow and len(set(found.values())) > 1 or len(found) > 16):
                sources[node] = found
                continue
        if distinct_shape(node) == node.shape and (dim := _run_dim(node.shape, node.spec.strides)) is not None:
            sources[node] = {node: dim}

    def rule(old: Node, node: Node) -> Node:
        if node.prim.kind is not Kind.ELEMENTWISE:
            return node
        for before, operand in zip(old.operands, node.operands):
            if before in turned and operand not in copies:
                copies[operand] = Node(prims.clone, (operand, turned[before]), origin=node.origin)
        return node.with_operands(lambda operand: copies.get(operand, operand))

    copies: dict[Node, Node] = {}
    return graph.rewrite(rule) if turned else graph
