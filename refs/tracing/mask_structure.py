"""Tells from the prims that make an attention mask what it hides, without fixing its symbolic sizes.

Each node is followed as a function of its own indices: an `Affine` one, or a `Step` between two numbers. Anything else
is unknown, which is None.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import torch

import prims
from prims.elementwise import number
from prims.graph import Node, interpret
from prims.layout import Shape
from prims.prim import Kind
from prims.sizes import Size, hint, identical, is_symbolic
from prims.sources import CPU


class Affine(NamedTuple):
    """`constant + sum(slopes[dim] * index[dim])`. Dims with no slope are left out."""

    constant: Any
    slopes: dict[int, int]

    def plus(self, other: "Affine", factor: int = 1) -> "Affine":
        slopes = {d: self.slopes.get(d, 0) + factor * other.slopes.get(d, 0) for d in self.slopes | other.slopes}
        return Affine(self.constant + factor * other.constant, {dim: n for dim, n in slopes.items() if n})

    def at(self, indices: list["Affine"]) -> "Affine":
        result = Affine(self.constant, {})
        for dim, slope in self.slopes.items():
            result = result.plus(indices[dim], slope)
        return result

    def bounds(self, shape: Shape) -> tuple[Any, Any]:
        ends = [(slope, slope * (shape[dim] - 1)) for dim, slope in self.slopes.items()]
        return tuple(self.constant + sum(end for slope, end in ends if slope * sign > 0) for sign in (-1, 1))


class Step(NamedTuple):
    """`high` where `edge` is at least 0, and `low` elsewhere."""

    edge: Affine
    high: Any
    low: Any


def _number(value: Any) -> Affine:
    return Affine(value, {})


def _index(dim: int, shape: Shape) -> Affine:
    return _number(0) if identical(shape[dim], 1) else Affine(0, {dim: 1})


def _step(edge: Affine, shape: Shape, assumed: list) -> Affine | Step:
    least, most = edge.bounds(shape)
    if hint(least) >= 0 or hint(most) < 0:  # as for a sliding window that is wider than the sequence
        assumed.append(least if hint(least) >= 0 else -1 - most)
        return _number(hint(least) >= 0)
    return Step(edge, True, False)


def _source_indices(node: Node) -> list[Affine] | None:
    """Where a view's element lies in its operand."""
    source, own = node.args[0], [_index(dim, node.shape) for dim in range(len(node.shape))]
    if node.prim is prims.broadcast_in_dim:
        return [own[dim] for dim in node.args[2]]
    if node.prim is prims.transpose:
        return [own[node.args[1].index(dim)] for dim in range(len(own))]
    if node.prim is prims.slice_in_dim:
        _, dim, start, _, step = node.args
        return [_number(start).plus(index, step) if d == dim else index for d, index in enumerate(own)]
    long = [[dim for dim, n in enumerate(a.shape) if not identical(n, 1)] for a in (source, node)]
    if node.prim is prims.view and identical(
        *(tuple(a.shape[d] for d in dims) for a, dims in zip((source, node), long))
    ):
        moved = dict(zip(*long))
        return [own[moved[dim]] if dim in moved else _number(0) for dim in range(len(source.shape))]
    return None


def _looked_up(form: Any, indices: Any) -> Any:
    if isinstance(form, Affine) and not form.slopes:
        return form
    if indices is None or not all(isinstance(index, Affine) for index in indices):
        return None
    return form._replace(edge=form.edge.at(indices)) if isinstance(form, Step) else form.at(indices)


def _joined(node: Node, parts: tuple) -> Affine | None:
    """A cat is affine if each part continues the last one's formula."""
    if not all(isinstance(part, Affine) for part in parts):
        return None
    tensors, dim = node.args
    whole = parts[-1].plus(_number(node.shape[dim] - tensors[-1].shape[dim]), -parts[-1].slopes.get(dim, 0))
    start = 0
    for part, tensor in zip(parts, tensors):
        indices = [_index(d, tensor.shape).plus(_number(start if d == dim else 0)) for d in range(len(node.shape))]
        difference = whole.at(indices).plus(part, -1)
        if difference.slopes or not identical(difference.constant, 0):
            return None
        start += tensor.shape[dim]
    return whole


def _by_value(node: Node, operands: list) -> Any:
    """For operands that are plain numbers, or steps at one edge."""
    edges = [form.edge for form in operands if isinstance(form, Step)]
    if any(isinstance(form, Affine) and form.slopes for form in operands) or len(set(map(repr, edges))) > 1:
        return None
    sides = [[form[side] if isinstance(form, Step) else form.constant for form in operands] for side in (1, 2)]
    if not all(type(value) in (bool, int, float) for side in sides for value in side):
        return None
    high, low = (node.prim.run(_with_values(node, side)).item() for side in sides)
    return Step(edges[0], high, low) if edges and high != low else _number(high)


def _with_values(node: Node, values: list) -> tuple:
    given = zip(node.args, [*values, None])
    return tuple(number(x, a.dtype, CPU) if isinstance(a, Node) else a for a, x in given)


def _elementwise(node: Node, args: tuple, assumed: list) -> Any:
    operands: list[Any] = [
        a if isinstance(a, (Affine, Step)) else _number(a) for a in args if not isinstance(a, torch.dtype)
    ]
    if node.prim is prims.where and isinstance(operands[0], Affine) and not operands[0].slopes:
        chosen = 1 if operands[0].constant else 2
        if isinstance(node.args[chosen], Node):
            return operands[chosen]
    exact = node.operands[-1].dtype is torch.int64
    if exact and len(operands) == 2 and all(isinstance(form, Affine) for form in operands):
        a, b = operands
        if node.prim in (prims.add, prims.sub):
            return a.plus(b, 1 if node.prim is prims.add else -1)
        if node.prim in (prims.le, prims.lt):
            return _step(b.plus(a, -1).plus(_number(int(node.prim is prims.lt)), -1), node.shape, assumed)
    return _by_value(node, operands)


def _form(assumed: list, node: Node, args: tuple) -> Any:
    """`assumed` gains the sizes that must not be negative for the form to hold."""
    if node.prim is prims.full and is_symbolic(args[1]):
        return _number(args[1]) if node.dtype is torch.int64 and isinstance(args[1], Size) else None
    if node.prim is prims.full:
        return _number(number(args[1], node.dtype, CPU).item())
    if node.prim is prims.iota:
        return _index(0, node.shape)
    if not node.operands or any(arg is None for arg in args):
        return None
    if node.prim is prims.clone:
        return args[0]
    if node.prim.kind is Kind.VIEW:
        return _looked_up(args[0], _source_indices(node))
    if node.prim is prims.gather:
        return _looked_up(args[0], args[1])
    if node.prim is prims.cat:
        return _joined(node, args[0])
    if node.prim is prims.scan:
        return args[0] if args[2] == "sum" and repr(args[0]) == repr(_number(0)) else None
    return _elementwise(node, args, assumed) if node.prim.kind is Kind.ELEMENTWISE else None


def _meaning(form: Any, mask: Node) -> bool | None:
    shown, hidden = (0, -math.inf) if mask.dtype.is_floating_point else (True, False)
    if isinstance(form, Affine):
        return False if not form.slopes and form.constant == shown else None
    if form is None or {form.high, form.low} != {shown, hidden}:
        return None
    edge = form.edge if form.high == shown else _number(-1).plus(form.edge, -1)
    rank = len(mask.shape)
    return True if identical(edge.constant, 0) and edge.slopes == {rank - 2: 1, rank - 1: -1} else None


def is_causal(mask: Node) -> bool | None:
    """True if it hides just the keys after each query, False if it hides nothing, and else None, with no guard."""
    assumed: list = []
    (form,) = interpret([mask], {}, partial(_form, assumed))
    meaning = _meaning(form, mask)
    return meaning if meaning is not None and all(size >= 0 for size in assumed) else None
