"""Does complex arithmetic on pairs of reals, where only the parts of its result are used, as in a rotary embedding.

Kernels have no complex type. Any other complex value stays with PyTorch, which computes it in one pass anyway.
"""

from typing import Any

import torch

import prims
from executors.passes.precision import CASTS
from prims.graph import PICK, Graph, Node, Origin
from prims.layout import is_nested

aten = torch.ops.aten
_ARITHMETIC = (prims.mul, prims.add, prims.sub, prims.neg, prims.clone, *CASTS)
_DTYPES = (torch.complex64, torch.complex128)


def _operand_of(call: Node, op: Any) -> Node | None:
    """The operand, if this is a call of that view."""
    return call.operands[0] if call.prim is prims.reinterpret and call.args[0] is op else None


def _has_pairs(a: Node) -> bool:
    """Whether its root has a real view, which may be copied to align it. A solver's may be lazily conjugated."""
    root = a.root
    plain = root.prim is not PICK or root.args[0].prim in (prims.reinterpret, prims.fft)
    return a.dtype in _DTYPES and plain and is_nested(root.shape, root.spec.strides) and not a.exceeds_root


def _can_split(node: Node) -> bool:
    if node.prim not in _ARITHMETIC or node.dtype not in _DTYPES or not node.numel:
        return False
    return all(a.spec.device == node.spec.device and (not a.dtype.is_complex or _has_pairs(a)) for a in node.operands)


def _in_pairs(graph: Graph) -> set[Node]:
    """The complex nodes that nothing needs as such."""
    needed = {node.root for node in (*graph.outputs, *graph.effects, *(value for _, value in graph.updates))}
    result = set()
    for node in reversed(graph.nodes):
        if node.root is not node:
            continue
        if node not in needed and _can_split(node):
            result.add(node)
        elif (source := _operand_of(node, aten.view_as_real.default)) is None or source.spec.offset or not source.numel:
            needed.update(operand.root for operand in node.operands)
    return result


class _Pairs:
    def __init__(self, graph: Graph) -> None:
        self.wanted = _in_pairs(graph)
        self.computed: dict[Node, Node] = {}  # for each complex root, the real tensor that has its memory layout
        self.borrowed: dict[Node, Node] = {}  # likewise, for those that PyTorch holds
        self.origin: Origin | None = None

    def make(self, prim: Any, *args: Any) -> Node:
        return Node(prim, args, origin=self.origin)

    def pairs(self, root: Node) -> Node:
        if root not in self.computed and root not in self.borrowed:
            given = _operand_of(root.args[0], aten.view_as_complex.default) if root.prim is PICK else None
            view = (aten.view_as_real.default, (root,), ())
            self.borrowed[root] = given or self.make(PICK, self.make(prims.reinterpret, *view), 0)
        return self.computed.get(root) or self.borrowed[root]

    def parts(self, a: Any) -> list[Any]:
        if not isinstance(a, Node):
            return [float(a.real), float(a.imag)]
        if not a.dtype.is_complex:
            return [a, self.make(prims.full, a.shape, 0, a.dtype, a.spec.device)]
        strides, start = tuple(2 * stride for stride in a.spec.strides), 2 * (a.spec.offset - a.root.spec.offset)
        return [self.make(prims.as_strided, self.pairs(a.root), a.shape, strides, start + k) for k in (0, 1)]

    def compute(self, node: Node) -> list[Node]:
        make, (a, b) = self.make, self.parts(node.args[0])
        if node.prim is prims.clone:
            return [a, b]
        if node.prim in CASTS:
            return [make(prims.convert_element_type, part, node.dtype.to_real()) for part in (a, b)]
        if node.prim is prims.neg:
            return [make(prims.neg, a), make(prims.neg, b)]
        c, d = self.parts(node.args[1])
        if node.prim is not prims.mul:
            return [make(node.prim, a, c), make(node.prim, b, d)]
        ac, bd, ad, bc = (make(prims.mul, *pair) for pair in ((a, c), (b, d), (a, d), (b, c)))
        return [make(prims.sub, ac, bd), make(prims.add, ad, bc)]

    def __call__(self, old: Node, node: Node) -> Node:
        self.origin = node.origin
        if old in self.wanted:
            rank = len(node.shape)
            shape, dims = (*node.shape, 1), tuple(range(rank))
            halves = (self.make(prims.broadcast_in_dim, part, shape, dims) for part in self.compute(node))
            strides = (*(2 * stride for stride in node.spec.strides), 1)
            self.computed[node] = self.make(prims.clone, self.make(prims.cat, tuple(halves), rank), strides)
        source = _operand_of(node.args[0], aten.view_as_real.default) if node.prim is PICK else None
        if source is None or (pairs := self.computed.get(source.root)) is None:
            return node
        if pairs.spec == node.spec:
            return pairs
        return self.make(prims.as_strided, pairs, node.shape, node.spec.strides, 0)


def compute_in_pairs(graph: Graph) -> Graph:
    """Not if a complex input is updated, as nothing would keep that after the reads of its real view."""
    if not any(node.prim is prims.reinterpret for node in graph.nodes):
        return graph
    rule = _Pairs(graph)
    updates = any(target.dtype.is_complex for target, _ in graph.updates)
    return graph.rewrite(rule) if rule.wanted and not updates else graph
