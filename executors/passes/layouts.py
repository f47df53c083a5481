"""The order in which each node's data arrives from memory, and the copies that bring operands into one order."""

from itertools import compress
from math import prod

import prims
from executors.passes import thresholds
from executors.passes.legalize import Sweep
from executors.passes.precision import distinct_shape
from prims.graph import Graph, Node
from prims.layout import Shape, dense_strides, memory_order
from prims.prim import Kind, Spec, substitute
from prims.sizes import Symbolic, hint, hints, identical

_RUN = 8  # elements; a shorter run is read as a few windows, in whatever order
_SMALL = 16  # an operand is small if it is broadcast to this many times its size
_MAX_SOURCES = 16  # large tensors that are followed through one formula


def read_order(sweep: Sweep) -> dict[Node, tuple[int, ...]]:
    """For each node, the strides of the largest tensor that it is computed from: the order its data arrives in.

    They are those at the present sizes.
    """
    order: dict[Node, tuple[int, ...]] = {}
    for node in sweep.graph.nodes:
        if not isinstance(node.spec, Spec):
            continue
        shape = hints(node.shape)
        order[node] = hints(node.spec.strides)
        if node.prim.kind is Kind.ELEMENTWISE or node.prim is prims.clone:
            full = [order[a] for a in node.operands if hints(a.shape) == shape]
            order[node] = max(full, key=lambda strides: prod(compress(shape, strides)), default=order[node])
        elif node.prim.kind is Kind.VIEW and node.prim is not prims.as_strided:
            source, *rest = substitute(node.args, Symbolic, hint)
            if order[source] != hints(source.spec.strides):
                try:
                    arriving = Spec(hints(source.shape), source.dtype, source.spec.device, order[source])
                    order[node] = node.prim.meta(arriving, *rest).strides
                except RuntimeError:
                    continue
    return order


def broadcast_back(graph: Graph) -> set[Node]:
    """The nodes that are later broadcast, with no reduction or library call between."""
    result: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.prim.kind in (Kind.VIEW, Kind.ELEMENTWISE, Kind.MOVEMENT) and (
            node in result or (node.prim is prims.broadcast_in_dim and hint(node.numel) > hint(node.args[0].numel))
        ):
            result.update(node.operands)
    return result


def _run_dim(shape: Shape, strides: Shape) -> int | None:
    return next((dim for dim, n in enumerate(shape) if strides[dim] == 1 and hint(n) >= _RUN), None)


def _small_copy(operand: Node, strides: Shape, wanted: Shape, sweep: Sweep) -> Node:
    """The operand, read from a copy of its distinct elements in the `wanted` order if they arrive across it."""
    shape = distinct_shape(operand)
    dim = _run_dim(shape, wanted)
    if dim is None or 2 * strides[dim] <= _RUN or _SMALL * prod(hints(shape)) > hint(operand.numel):
        return operand
    distinct = operand
    for dim, size in enumerate(shape):
        if size < operand.shape[dim]:
            distinct = sweep.make(prims.slice_in_dim, distinct, dim, 0, 1, 1)
    copy = sweep.make(prims.clone, distinct, dense_strides(shape, memory_order(wanted)))
    sweep.result.forced.add(copy)
    return sweep.make(prims.broadcast_in_dim, copy, operand.shape, tuple(range(len(wanted))))


def transpose_small_operands(old: Node, node: Node, sweep: Sweep) -> Node | None:
    """Large elementwise work reads its broadcast operands in its own order."""
    if node.prim.kind is not Kind.ELEMENTWISE or hint(node.numel) < _SMALL * thresholds.LARGE:
        return None
    order = sweep.analysis(read_order)
    orders = dict(zip(node.operands, (order[operand] for operand in old.operands)))
    return node.with_operands(lambda operand: _small_copy(operand, orders[operand], order[old], sweep))


def _large_sources(node: Node, sources: dict[Node, dict[Node, int]]) -> dict[Node, int]:
    """The large tensors that a node combines, and the dim that each runs along. `sources` has its operands'."""
    if node.prim.kind is Kind.ELEMENTWISE:
        found = {source: dim for a in node.operands for source, dim in sources.get(a, {}).items()}
        narrow = all(node.dtype.itemsize <= source.dtype.itemsize for source in found)
        orders_meet = len(set(found.values())) > 1
        if not (narrow and orders_meet) and len(found) <= _MAX_SOURCES:
            return found
    dim = _run_dim(node.shape, node.spec.strides)
    return {node: dim} if dim is not None and identical(distinct_shape(node), node.shape) else {}


def _crossing_operands(graph: Graph) -> dict[Node, Shape]:
    """The large tensors that lie across a row which is needed twice, and the strides to copy each into."""
    sources: dict[Node, dict[Node, int]] = {}
    crossing: dict[Node, Shape] = {}
    reused = broadcast_back(graph)
    for node in graph.nodes:
        if not isinstance(node.spec, Spec):
            continue
        if node.prim.kind is Kind.REDUCTION and node in reused:
            operand, dims = node.args
            found = sources.get(operand, {})
            if lead := next((source for source, dim in found.items() if dim in dims), None):
                strides = dense_strides(lead.shape, memory_order(hints(lead.spec.strides)))
                crossing |= {source: strides for source, dim in found.items() if dim not in dims}
        if hint(node.numel) >= thresholds.LARGE:
            sources[node] = _large_sources(node, sources)
    return crossing


def transpose_large_operands(graph: Graph) -> Graph:
    """Where a row is needed twice and some large operands lie across it, those are first copied into its order.

    If the two orders meet in a value that is as narrow as they are, storing that is cheaper: see `second_pass.py`.
    """
    crossing = _crossing_operands(graph)
    copies: dict[Node, Node] = {}

    def rule(old: Node, node: Node) -> Node:
        if node.prim.kind is not Kind.ELEMENTWISE:
            return node
        for before, operand in zip(old.operands, node.operands):
            if before in crossing and operand not in copies:
                copies[operand] = Node(prims.clone, (operand, crossing[before]), origin=node.origin)
        return node.with_operands(lambda operand: copies.get(operand, operand))

    return graph.rewrite(rule) if crossing else graph
