"""Keeps backward from needing large logits that go only into a loss, so that each half can take them in chunks.

If their gradient is one scalar times what forward knows, forward computes the gradient products for a scalar of 1, and
backward only scales them. Otherwise backward computes the logits again, which takes a fourth product.
"""

from collections.abc import Collection
from dataclasses import replace

import torch

import prims
from executors.passes.chunking.region import Region, exponentiated, factors, region_of, with_comparisons
from executors.passes.chunking.sizing import least_rows, may_be_large
from executors.passes.chunking.unroll import wide_product
from executors.passes.precision import CASTS
from prims.graph import INPUT, PICK, Graph, Node, Origin, ancestors
from prims.prim import Kind, Prim, Spec
from prims.sizes import hint

_LINEAR = (prims.clone, prims.neg, prims.sum, prims.mean, *CASTS)


def without_saved_logits(graph: Graph, outputs: int, cotangents: int) -> tuple[Graph, list[Node]]:
    """The joint graph rewritten, and the nodes of it that forward has to compute besides its first `outputs`."""
    early: list[Origin] = []
    for origin in [node.origin for node in exponentiated(graph) if may_be_large(node)]:
        forward = _forward(graph, outputs)
        products = [node for node in exponentiated(graph) if node.origin is origin and node in forward]
        if len(products) == 1:
            early.append(Origin("the gradient of a loss", origin.location if origin else ""))
            graph = _rewritten(*with_comparisons(graph, products[0]), outputs, cotangents, early[-1]) or graph
    return graph, [node for node in graph.nodes if node.origin in early] if early else []


def _forward(graph: Graph, outputs: int) -> set[Node]:
    return set(ancestors([*graph.outputs[:outputs], *graph.effects, *(value for _, value in graph.updates)]))


def _is_enough(region: Region, recomputed: bool) -> bool:
    """Both rewrites are right for any number of rows, so only too few are guarded on."""
    rows, least = region.product.shape[0], least_rows(region, recomputed)
    return least is not None and (hint(rows) >= least or rows >= least)


def _rewritten(graph: Graph, product: Node, outputs: int, cotangents: int, origin: Origin) -> Graph | None:
    region, forward = region_of(graph, product), _forward(graph, outputs)
    if region is None:
        return None
    ends = [*region.results, *region.totals]
    gradients = [node for node in ends if node not in forward]
    in_forward = {node.prim for node in ends if node in forward}
    if not gradients or prims.sum_exp not in in_forward or PICK in in_forward:
        return None
    behind = [node for node in ancestors(gradients, forward.__contains__) if node not in forward]
    late = set(graph.inputs[len(graph.inputs) - cotangents :])
    for node in behind:
        if not late.isdisjoint(node.operands):
            late.add(node)
    # Under a loss scale that is not yet known, a gradient in float16 may underflow.
    may_underflow = any(isinstance(node.spec, Spec) and node.dtype is torch.float16 for node in behind)
    scalar = None if may_underflow else _only_scalar(gradients, late)
    if scalar is not None and scalar.spec.device == product.spec.device and not region.is_circular({scalar}):
        needed = [node for node in ancestors(gradients, {scalar, *forward}.__contains__) if node not in forward]
        if _can_run_early(needed, scalar, gradients, late):
            linear = late.intersection(needed)
            return _scaled(graph, scalar, linear, gradients, origin) if _is_enough(region, False) else None
    alone = region_of(replace(graph, outputs=graph.outputs[:outputs]), product)
    if alone is None or alone.is_circular() or not _is_enough(region, True):
        return None
    return _recomputed(graph, region, forward)


def _only_scalar(gradients: list[Node], late: set[Node]) -> Node | None:
    """The last node through which alone the cotangents reach the gradients, if there is a 0-dim one."""
    frontier = set(gradients)
    if not frontier <= late:
        return None
    while True:
        node = max(frontier, key=lambda each: (each.prim is not INPUT, each.number))
        if len(frontier) == 1 and node not in gradients and _is_scalar(node):
            return node
        if node.prim is INPUT:
            return None
        frontier = frontier - {node} | late.intersection(node.operands)


def _is_scalar(node: Node) -> bool:
    return isinstance(node.spec, Spec) and not node.shape and node.dtype.is_floating_point


def _can_run_early(needed: list[Node], scalar: Node, gradients: list[Node], late: set[Node]) -> bool:
    """Whether the gradients are linear in the scalar, and take no other call."""
    own = {scalar, *(part for node in gradients if node.prim is PICK for part in (node, node.args[0]))}
    for node in needed:
        if node not in own and (node.prim.kind in (Kind.LIBRARY, Kind.GRAPH) and node.prim is not INPUT):
            return False
        if node.prim is prims.seed or (node in late and node not in own and not _is_linear(node, late)):
            return False
    return all(sum(a in late for a in factors(node)) == 1 for node in gradients if node.prim is PICK)


def _is_linear(node: Node, late: Collection[Node]) -> bool:
    """A custom Function's backward need not be."""

    def varies(arg: object) -> bool:
        return isinstance(arg, Node) and arg in late

    def is_term(arg: object) -> bool:
        return varies(arg) or (type(arg) in (int, float) and arg == 0)

    prim, args = node.prim, node.args
    if prim.kind is Kind.VIEW or prim in _LINEAR:
        return node.dtype.is_floating_point and node.dtype.itemsize > 1
    if prim in (prims.add, prims.sub):
        return all(map(is_term, args))
    if prim in (prims.mul, prims.fma):
        return varies(args[0]) != varies(args[1]) and all(map(is_term, args[2:]))
    if prim.aten is prims.div.aten:
        return not varies(args[1])
    if prim is prims.where:
        return not varies(args[0]) and all(map(is_term, args[1:]))
    return prim is prims.pad and is_term(args[2])


def _scaled(graph: Graph, scalar: Node, linear: set[Node], gradients: list[Node], origin: Origin) -> Graph:
    """What forward is to compute gets the `origin`."""
    one = Node(prims.full, ((), 1, scalar.dtype, scalar.spec.device))
    unit, factor = {scalar: one}, scalar

    def rule(old: Node, node: Node) -> Node:
        nonlocal factor
        if old is scalar:
            unit[node], factor = one, node
        elif old in linear:
            unit[node] = node.with_operands(lambda a: unit.get(a, a))
        if old not in gradients:
            return node
        if old.prim is PICK:
            left, right = factors(unit[node])
            value = wide_product(left, right, None, origin)
        else:
            value = unit[node] = Node(node.prim, unit[node].args, node.spec, origin)
        scaled = _times(value, factor, node)
        unit.setdefault(scaled, unit[node])
        return scaled

    return graph.rewrite(rule)


def _times(value: Node, factor: Node, like: Node) -> Node:
    """A zero stays one: where all tokens are ignored, the factor is 1 / 0."""

    def make(prim: Prim, *args: object) -> Node:
        return Node(prim, args, origin=like.origin)

    factor = make(prims.broadcast_in_dim, make(prims.convert_element_type, factor, value.dtype), value.shape, ())
    product = make(prims.where, make(prims.eq, value, 0), 0, make(prims.mul, value, factor))
    return Node(prims.convert_element_type, (product, like.dtype), like.spec, like.origin)


def _recomputed(graph: Graph, region: Region, forward: set[Node]) -> Graph:
    """Backward reads a second copy of the logits, whose product the partition leaves to it."""
    repeated = {region.product.args[0], *region.logits} & forward
    again: dict[Node, Node] = {}

    def rule(old: Node, node: Node) -> Node:
        if old in repeated:
            again[node] = node.copied({a: again.get(a, a) for a in node.operands})
        return node if old in forward else node.with_operands(lambda a: again.get(a, a))

    return graph.rewrite(rule)
