"""Decides, once for a whole graph, where kernels must round as eager does and where they may be quicker.

A value is *exact* if something discontinuous depends on it: a comparison, a maximum, a cast to an integer. There a
last bit can change the answer, so its roundings all stay. Elsewhere half-precision intermediates stay in float32,
a multiply-add within one torch call is contracted, and what ends in half precision uses the special function unit.
"""

from collections import Counter
from dataclasses import replace
from math import prod

import torch

import prims
from prims.graph import Graph, Node
from prims.philox import SHORT
from prims.prim import Kind, Prim

HALF = (torch.float16, torch.bfloat16)
CASTS = (prims.convert_element_type, prims.demote)
_DISCONTINUOUS = {
    prims.eq, prims.ne, prims.lt, prims.le, prims.floor, prims.ceil, prims.trunc, prims.round, prims.fmod,
    prims.amax, prims.amin, prims.argmax, prims.argmin, prims.sum_exp, prims.bitcast, prims.nextafter,
}  # fmt: skip
_QUICK = {
    prim: Prim(f"quick_{prim.name}", prim.kind, prim.meta, prim.aten, "Good to about 22 bits.")
    for prim in (prims.exp, prims.sigmoid, prims.div, prims.tanh, prims.erf)
}
SHARED_DIV = Prim("shared_div", Kind.ELEMENTWISE, prims.div.meta, prims.div.aten, "A division by a broadcast value.")
QUICK_SHARED_DIV = Prim("quick_shared_div", Kind.ELEMENTWISE, prims.div.meta, prims.div.aten, "Good to about 22 bits.")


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


def quick_draws(graph: Graph) -> Graph:
    """Gives up eager's dropout masks for numbers that take less work."""

    def is_eagers(node: Node) -> bool:
        return node.prim is prims.uniform and node.args[4:] not in ((), ((),), (SHORT,))

    def rule(old: Node, node: Node) -> Node:
        if not is_eagers(node):
            return node
        return Node(prims.uniform, (*node.args[:4], SHORT if node.args[4][3] else ()), node.spec, node.origin)

    return graph.rewrite(rule) if any(map(is_eagers, graph.nodes)) else graph


def settle(graph: Graph, like_eager: bool) -> Graph:
    """With `like_eager`, every value is exact."""
    exact: set[Node] = set(graph.nodes) if like_eager else set()
    precise = {*graph.outputs, *(value for _, value in graph.updates)}  # needed to float32's full precision
    uses = Counter([*precise, *(operand for node in graph.nodes for operand in node.operands)])
    for node in reversed(graph.nodes):
        opaque = node.prim.kind in (Kind.LIBRARY, Kind.GRAPH)
        if not opaque and (node in exact or _is_discontinuous(node)):
            exact.update(node.operands)
        if opaque or (node in precise and node.dtype not in HALF):
            precise.update(node.operands)

    def rule(old: Node, node: Node) -> Node:
        if node.prim is prims.demote and old in exact:
            return Node(prims.convert_element_type, node.args, node.spec, node.origin)
        if node.prim in (prims.add, prims.sub) and node.dtype in (torch.float32, torch.float64):
            return _contract(node, old, uses)
        if node.prim not in _QUICK or node.dtype is not torch.float32 or like_eager:
            return node
        quick = old not in exact and old not in precise
        if node.prim is prims.div and node.numel >= 1024:
            divisor = node.args[1]
            if not isinstance(divisor, Node) or 8 * prod(distinct_shape(divisor)) <= node.numel:
                return Node(QUICK_SHARED_DIV if quick else SHARED_DIV, node.args, node.spec, node.origin)
        return Node(_QUICK[node.prim], node.args, node.spec, node.origin) if quick else node

    return replace(graph.rewrite(rule), settled=True)
