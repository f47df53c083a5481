"""Decides, once for a whole graph, where kernels must round as eager does and where they may approximate.

A value is *exact* if something discontinuous depends on it: a comparison, a maximum, a cast to an integer. There a
last bit can change the answer, so its roundings all stay. Elsewhere half-precision intermediates stay in float32,
a multiply-add within one torch call is contracted, and what ends in half precision uses the special function unit.
"""

from collections import Counter
from math import prod

import torch

import prims
from prims.graph import Graph, Node
from prims.prim import Kind, Prim
from prims.sizes import hint, hints

HALF = (torch.float16, torch.bfloat16)
CASTS = (prims.convert_element_type, prims.demote)
_DISCONTINUOUS = {
    prims.eq, prims.ne, prims.lt, prims.le, prims.floor, prims.ceil, prims.trunc, prims.round, prims.fmod,
    prims.amax, prims.amin, prims.argmax, prims.argmin, prims.sum_exp, prims.bitcast, prims.nextafter,
}  # fmt: skip
_MANY_QUOTIENTS, _DIVISOR_USES = 1024, 8  # from which on it pays to take a divisor's reciprocal once
_APPROXIMATE = {
    prim: Prim(f"quick_{prim.name}", prim.kind, prim.meta, prim.aten, "Good to about 22 bits.")
    for prim in (prims.exp, prims.sigmoid, prims.div, prims.tanh, prims.erf)
}
SHARED_DIV = Prim("shared_div", Kind.ELEMENTWISE, prims.div.meta, prims.div.aten, "A division by a broadcast value.")
APPROXIMATE_SHARED_DIV = Prim(
    "quick_shared_div", Kind.ELEMENTWISE, prims.div.meta, prims.div.aten, "Good to about 22 bits."
)


def _is_discontinuous(node: Node) -> bool:
    if node.prim is prims.convert_element_type:
        return not node.dtype.is_floating_point or node.dtype.itemsize == 1
    return node.prim in _DISCONTINUOUS


def distinct_shape(a: Node) -> tuple[int, ...]:
    """Its shape, with 1 for the dims along which it is a broadcast, or a cast of one."""
    while a.prim in CASTS:
        a = a.args[0]
    return tuple([n if stride else 1 for n, stride in zip(a.shape, a.spec.strides)])


def _contract(node: Node, old: Node, uses: Counter[Node]) -> Node:
    """A sum or difference as an fma, if an operand is a product that the same torch call made for it alone."""

    def negated(a: Node | float) -> Node | float:
        return Node(prims.neg, (a,), origin=node.origin) if isinstance(a, Node) else -a

    for place in (0, 1):
        product = old.args[place]
        if isinstance(product, Node) and product.prim is prims.mul and uses[product] == 1:
            if product.origin is not old.origin or old.origin is None or product.shape != old.shape:
                continue
            (a, b), c = node.args[place].args, node.args[1 - place]
            if node.prim is prims.sub:
                if type(c) is int and c == 0:  # its negation would lose the sign
                    continue
                a, c = (a, negated(c)) if place == 0 else (negated(a), c) if isinstance(a, Node) else (-float(a), c)
            return Node(prims.fma, (a, b, c), node.spec, node.origin)
    return node


def _exact_and_precise(graph: Graph) -> tuple[set[Node], set[Node]]:
    """The nodes that something discontinuous depends on, and those that are needed to float32's full precision."""
    exact: set[Node] = set()
    precise = {*graph.outputs, *(value for _, value in graph.updates)}
    for node in reversed(graph.nodes):
        opaque = node.prim.kind in (Kind.LIBRARY, Kind.GRAPH)
        if not opaque and (node in exact or _is_discontinuous(node)):
            exact.update(node.operands)
        if opaque or (node in precise and node.dtype not in HALF):
            precise.update(node.operands)
    return exact, precise


def _cheaper_function(node: Node, approximate: bool) -> Node:
    """A float32 function in the cheapest form that is accurate enough."""
    prim = _APPROXIMATE[node.prim] if approximate else node.prim
    if node.prim is prims.div and hint(node.numel) >= _MANY_QUOTIENTS:
        divisor = node.args[1]
        if not isinstance(divisor, Node) or _DIVISOR_USES * prod(hints(distinct_shape(divisor))) <= hint(node.numel):
            prim = APPROXIMATE_SHARED_DIV if approximate else SHARED_DIV
    return node if prim is node.prim else Node(prim, node.args, node.spec, node.origin)


def _rewrite(graph: Graph, exact: set[Node], precise: set[Node], cheaper_functions: bool) -> Graph:
    uses = Counter({*graph.outputs, *(value for _, value in graph.updates)})
    uses.update(operand for node in graph.nodes for operand in node.operands)

    def rule(old: Node, node: Node) -> Node:
        if node.prim is prims.demote and old in exact:
            return Node(prims.convert_element_type, node.args, node.spec, node.origin)
        if node.prim in (prims.add, prims.sub) and node.dtype in (torch.float32, torch.float64):
            return _contract(node, old, uses)
        if cheaper_functions and node.prim in _APPROXIMATE and node.dtype is torch.float32:
            return _cheaper_function(node, approximate=old not in exact and old not in precise)
        return node

    return graph.rewrite(rule)


def choose_precision(graph: Graph) -> Graph:
    return _rewrite(graph, *_exact_and_precise(graph), cheaper_functions=True)


def round_as_eager(graph: Graph) -> Graph:
    """Treats every value as exact."""
    return _rewrite(graph, set(graph.nodes), set(), cheaper_functions=False)
