"""Pads large half-precision matrix products whose rows are no multiple of 16 bytes.

cuBLAS runs those several times slower, on older kernels. The padding is zeros, so results do not change, and it
costs little: the kernel that makes an operand writes it padded, and those that use the result read it in place.
"""

from math import prod

import torch

import prims
from executors.passes.precision import HALF
from prims.graph import PICK, Graph, Node
from prims.layout import contiguous_strides
from prims.sizes import hints, is_symbolic

_MULTIPLE = 8
_LEAST_SIDE = 256  # with a shorter one, copying an operand costs about as much as the product
_LEAST_WORK = 2**30  # multiply-adds


def _runs_along_rows(matrix: Node) -> bool:
    return matrix.spec.strides[-1] == 1


def _shortfall(side: int) -> int:
    """A symbolic side is left as it is, since padding it would cost a copy at every size."""
    return 0 if is_symbolic(side) else -side % _MULTIPLE


def pad_matmuls(graph: Graph) -> Graph:
    made: dict[tuple, Node] = {}

    def padded(matrix: Node, extra: tuple[int, ...]) -> Node:
        """A matrix and its transpose share one padded copy."""
        if not any(extra):
            return matrix
        if len(extra) == 2 and not _runs_along_rows(matrix) and matrix.spec.strides[0] == 1:
            return Node(prims.transpose, (padded(Node(prims.transpose, (matrix, (1, 0))), extra[::-1]), (1, 0)))
        key = (matrix.root, matrix.spec, extra)
        if key not in made:
            made[key] = Node(prims.pad, (matrix, tuple((0, n) for n in extra), 0), origin=matrix.root.origin)
        return made[key]

    def rule(old: Node, node: Node) -> Node:
        call = node.args[0] if node.prim is PICK else node
        if node is call or call.prim is not prims.matmul or node.dtype not in HALF:
            return node
        op, operands, keywords = call.args
        if op not in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            return node
        *bias, a, b = operands
        (m, k), n = a.shape, b.shape[1]
        sides = hints((m, k, n))
        if min(sides) < _LEAST_SIDE or prod(sides) < _LEAST_WORK or any(term.shape != (n,) for term in bias):
            return node
        more_m = 0 if _runs_along_rows(a) else _shortfall(m)
        more_k = _shortfall(k) if _runs_along_rows(a) or not _runs_along_rows(b) else 0
        more_n = _shortfall(n)
        if not (more_m or more_k or more_n):
            return node
        operands = (
            *(padded(term, (more_n,)) for term in bias),
            padded(a, (more_m, more_k)),
            padded(b, (more_k, more_n)),
        )
        product = Node(PICK, (Node(prims.matmul, (op, operands, keywords), origin=call.origin), 0), origin=call.origin)
        wanted = Node(prims.as_strided, (product, node.shape, product.spec.strides, 0))
        return Node(prims.clone, (wanted, contiguous_strides(node.shape)), origin=call.origin)

    return graph.rewrite(rule) if any(node.prim is prims.matmul for node in graph.nodes) else graph
