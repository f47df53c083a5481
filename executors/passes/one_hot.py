"""Rows that are constant but for one element, as in the backward of a class loss or of picking one logit.

Made by a comparison, such a row needs no memory, and its sum is its hot element.
"""

from typing import Any

import torch

import prims
from executors.passes.accumulators import FOLDS
from executors.passes.legalize import Sweep
from executors.passes.precision import CASTS
from prims.graph import Node
from prims.prim import Prim


def counts_along(node: Node, dim: int) -> bool:
    """Whether its elements are their own index along `dim`."""
    root = node.root
    if root.prim is prims.convert_element_type and root.dtype is torch.int32 and root.numel < 2**31:
        root = root.args[0]
    along = all(stride == (d == dim) for d, stride in enumerate(node.spec.strides) if node.shape[d] > 1)
    return root.prim is prims.iota and along and node.spec.offset == 0


def one_hot_scatter(old: Node, node: Node, sweep: Sweep) -> Node | None:
    return as_comparison(node)


def as_comparison(node: Node) -> Node | None:
    """`where(iota == label, hot, cold)`, if `node` scatters one element into each row of a constant."""
    if node.prim is not prims.scatter:
        return None

    def make(prim: Prim, *args: Any) -> Node:
        return Node(prim, args, origin=node.origin)

    base, indices, source, combine = node.args
    base, is_cast = base.root, False
    while base.prim is prims.clone or base.prim in CASTS:
        base, is_cast = base.args[0].root, is_cast or base.prim in CASTS
    if base.prim is not prims.full or (is_cast and repr(base.args[1]) not in ("0", "0.0", "False")):
        return None
    dims = tuple(range(len(node.shape)))
    picked = [d for d in dims if len(source.shape) == len(dims) and source.shape[d] != node.shape[d]]
    if len(picked) != 1 or source.shape[dim := picked[0]] != 1:
        return None
    if not all(counts_along(indices[d], d) for d in dims if d != dim):
        return None
    counter, cold = make(prims.iota, node.shape[dim], node.spec.device), base.args[1]
    label = make(prims.gather, counter, (indices[dim],))  # which checks it
    hot = source if combine == "set" else make(FOLDS[combine], source, cold)
    label, hot = (make(prims.broadcast_in_dim, a, node.shape, dims) for a in (label, hot))
    test = make(prims.eq, make(prims.broadcast_in_dim, counter, node.shape, (dim,)), label)
    return Node(prims.where, (test, hot, cold), node.spec, node.origin)


def one_hot_sum(old: Node, node: Node, sweep: Sweep) -> Node | None:
    """`sum(where(iota == label, hot, 0))` without the sum, if `node` is that. Casts may come between."""
    if node.prim is not prims.sum:
        return None
    make, (source, dims) = sweep.make, node.args
    casts = []
    while source.prim in CASTS:
        casts.append(source)
        source = source.args[0]
    if len(dims) != 1 or source.prim is not prims.where:
        return None
    (test, hot, cold), (dim,) = source.args, dims
    if isinstance(cold, Node) or cold != 0 or test.prim is not prims.eq or len(test.operands) != 2:
        return None
    counter, label = test.args if counts_along(test.args[0], dim) else test.args[::-1]
    constant = all(a.shape == source.shape and a.spec.strides[dim] == 0 for a in (hot, label))
    if not (constant and counts_along(counter, dim)):
        return None
    hot, label = (make(prims.view, make(prims.slice_in_dim, a, dim, 0, 1, 1), node.shape) for a in (hot, label))
    for cast in reversed(casts):
        hot = make(cast.prim, hot, cast.dtype)
    inside = make(prims.bitwise_and, make(prims.le, 0, label), make(prims.lt, label, source.shape[dim]))
    chosen = make(prims.where, inside, make(prims.add, hot, 0), 0)  # adding zero, as the sum does, makes -0.0 positive
    return make(prims.clone, chosen, node.spec.strides)
