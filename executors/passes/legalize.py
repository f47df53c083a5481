"""Rewrites a graph so that each node left to kernels has a direct lowering, and says which nodes PyTorch keeps.

Of a split reduction (see `forms.py`), a `Partial` accumulates in many blocks, and ordinary row reductions over their
results finish it in a fixed order.
"""

from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import torch

import prims
from executors.cuda.expressions import cannot_generate
from executors.fusion import domain
from executors.lowering.values import can_unroll
from executors.passes.layouts import read_order, small_copy, turn_operands
from executors.passes.one_hot import one_hot_scatter, one_hot_sum
from executors.passes.precision import HALF
from executors.passes.reductions import reduction_forms
from executors.passes.reinplace import scatters_in_place
from executors.passes.scans import needs_pieces, scan_in_pieces
from executors.target import Properties
from prims.graph import INPUT, PICK, Graph, Node, Origin, Update, ancestors
from prims.layout import Shape, contiguous_strides
from prims.prim import Kind, Prim, Spec

CAT_PARTS = 8
_NOMINAL_SLOTS = 2


class Partial(Node):
    """One field of the accumulators of a split reduction, in shape (slots, *kept).

    Its args are the operand, the dims, the accumulator and the field. The number of slots follows from the
    schedule, and is the one thing in a graph that is filled in later.
    """

    __slots__ = ()

    def set_slots(self, slots: int) -> None:
        self.spec = Spec.contiguous((slots, *self.shape[1:]), self.dtype, self.spec.device)


def _not_callable(*args: Any) -> Any:
    raise TypeError("this node exists only inside the compiler")


PARTIAL = Prim("partial", Kind.REDUCTION, _not_callable, _not_callable, "See `Partial`.")
FINISH = Prim("finish", Kind.REDUCTION, _not_callable, _not_callable, "Merges `Partial`s: accumulator, field, parts.")

# The accumulator behind each reduction, and the field that is its result; then all the fields of each accumulator.
ACCUMULATORS = {
    "sum": ("Sum", "value"), "prod": ("Product", "value"), "amax": ("Max", "value"), "amin": ("Min", "value"),
    "argmax": ("ArgMax", "position"), "argmin": ("ArgMin", "position"), "mean": ("Sum", "value"),
    "var": ("Welford", "variance()"), "sum_exp": ("SumExp", "total()"),
}  # fmt: skip
FIELDS = {
    "ArgMax": ("value", "position"), "ArgMin": ("value", "position"), "SumExp": ("peak", "sum"),
    "Welford": ("count", "mean", "spread"),
}  # fmt: skip
_SHARED = {"mean": (prims.var, "Welford", "mean"), "amax": (prims.sum_exp, "SumExp", "peak")}


def sibling_key(prim: Prim | None, node: Node) -> tuple:
    """Welford's mean of an infinity is NaN, so only the torch call that asks for the variance may take it."""
    return (prim, *node.args, node.origin if prim is prims.var else None)


def accumulator_for(node: Node, siblings: set[tuple]) -> tuple[str, str]:
    """A mean beside a variance, or a maximum beside a `sum_exp`, is a field of the other's accumulator."""
    other, accumulator, result = _SHARED.get(node.prim.name, (None, "", ""))
    return (accumulator, result) if sibling_key(other, node) in siblings else ACCUMULATORS[node.prim.name]


@dataclass
class Prepared:
    graph: Graph
    external: dict[Node, str] = field(default_factory=dict)  # what PyTorch runs, with the reason; "" if no fallback
    unrolled: set[Node] = field(default_factory=set)
    forced: set[Node] = field(default_factory=set)  # must reach memory
    aliases: dict[Node, Node] = field(default_factory=dict)  # scatters, and the input whose memory each one takes over


class _Rewriter:
    def __init__(self, graph: Graph, device: torch.device, properties: Properties) -> None:
        self.device, self.result, self.order = device, Prepared(graph), read_order(graph)
        self.forms = reduction_forms(graph, self.order, properties)
        self.siblings = {sibling_key(node.prim, node) for node in graph.nodes if node.prim.kind is Kind.REDUCTION}
        self.partials: dict[tuple, tuple[Node, ...]] = {}
        self.origin: Origin | None = None
        wanted = [*graph.outputs, *(node for update in graph.updates for node in update)]
        wanted += [a for node in graph.nodes if node.prim.kind in (Kind.LIBRARY, Kind.GRAPH) for a in node.operands]
        on_host = [node for node in wanted if isinstance(node.spec, Spec) and node.spec.device != device]
        self.host = set(ancestors(on_host, lambda node: node.prim.kind in (Kind.LIBRARY, Kind.GRAPH)))

    def make(self, prim: Prim, *args: Any) -> Node:
        return Node(prim, args, origin=self.origin)

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if node.dtype is dtype else self.make(prims.convert_element_type, node, dtype)

    def why_external(self, old: Node) -> str | None:
        if old.prim.kind is Kind.LIBRARY:
            return "" if old.prim is prims.reinterpret else "a library call: PyTorch's kernel is the fastest there is"
        if old.prim.kind is Kind.GRAPH or old.prim is prims.seed:
            return "" if old.prim in (PICK, prims.seed) else "it has no ref"
        if old.prim.kind is Kind.VIEW:
            return None
        if old.spec.device != self.device:
            if old.spec.device.type == "cpu" and all(node.numel == 1 for node in (old, *old.operands)):
                inlined = old.prim.kind is Kind.ELEMENTWISE and old not in self.host and not cannot_generate(old)
                return None if inlined else ""
            return f"it runs on {old.spec.device}, and the kernels on {self.device}"
        if old.prim is prims.scatter and torch.are_deterministic_algorithms_enabled():
            return "deterministic algorithms are on, and a generated scatter is not deterministic"
        return cannot_generate(old)

    def __call__(self, old: Node, node: Node) -> Node:
        self.origin = node.origin
        if (reason := self.why_external(old)) is not None:
            self.result.external[node] = reason
            return node
        if node.prim.kind is Kind.VIEW or node.numel == 0:
            return node
        if node.prim.kind is Kind.REDUCTION:
            return self.reduction(old, node)
        if node.prim.kind is Kind.ELEMENTWISE and node.numel >= 16 * domain.LARGE:
            orders = dict(zip(node.operands, (self.order[operand] for operand in old.operands)))
            return node.with_operands(lambda a: self.staged(a, orders[a], self.order[old]))
        if node.prim is prims.cat:
            return self.cat(node)
        if node.prim is prims.scan:
            source, dim, combine = node.args
            if not needs_pieces(source.shape, dim):
                return node
            source = self.cast(source, torch.float32 if node.dtype in HALF else node.dtype)
            return self.cast(scan_in_pieces(source, dim, combine, self.make), node.dtype)
        if node.prim is prims.scatter:
            base, indices, source, combine = node.args
            if source.numel == 0:
                return self.make(prims.clone, base, node.spec.strides)
            if (dense := one_hot_scatter(node, self.make)) is not None:
                return dense
            has_atomic = node.dtype.itemsize >= 4 or (combine == "sum" and node.dtype in HALF)
            if combine != "set" and not has_atomic:
                wide = torch.float32 if node.dtype.is_floating_point else torch.int32
                node = self.make(prims.scatter, self.cast(base, wide), indices, self.cast(source, wide), combine)
                return self.cast(node, old.dtype)
        return node

    def staged(self, operand: Node, strides: Shape, wanted: Shape) -> Node:
        copy = small_copy(operand, strides, wanted, self.make)
        if copy is None:
            return operand
        self.result.forced.add(copy)
        return self.make(prims.broadcast_in_dim, copy, operand.shape, tuple(range(len(wanted))))

    def cat(self, node: Node) -> Node:
        """Each element of a cat costs a selection for each part, so many parts are joined a few at a time."""
        parts, dim = node.args
        while len(parts) > 2 * CAT_PARTS:
            parts = tuple(self.make(prims.cat, parts[k : k + CAT_PARTS], dim) for k in range(0, len(parts), CAT_PARTS))
            self.result.forced.update(parts)
        return node if parts is node.args[0] else Node(prims.cat, (parts, dim), node.spec, node.origin)

    def reduction(self, old: Node, node: Node) -> Node:
        source, dims = node.args
        length = prod(source.shape[dim] for dim in dims)
        if length == 0:
            identity = {"sum": 0, "prod": 1}.get(node.prim.name, float("nan"))
            return self.make(prims.full, node.shape, identity, node.dtype, self.device)
        if (hot := one_hot_sum(node, self.make)) is not None:
            return hot
        if length == 1 and not can_unroll(node):  # as a row it would have no axis to run along
            only = self.make(prims.amax, source, dims)
            self.result.unrolled.add(only)
            if node.dtype is torch.int64:
                return self.make(prims.full, node.shape, 0, node.dtype, self.device)
            zero = self.make(prims.sub, only, only)  # or NaN
            return {"mean": only, "var": zero}.get(node.prim.name) or self.make(prims.exp, zero)
        form = self.forms[old]
        if form == "unrolled" and not (node.dtype in HALF and node.prim in (prims.sum, prims.prod)):
            self.result.unrolled.add(node)
        if form != "split":
            return node
        accumulator, result = accumulator_for(old, self.siblings)
        key = (source, dims, accumulator)
        if key not in self.partials:
            self.partials[key] = tuple(self.partial(node, accumulator, f) for f in FIELDS.get(accumulator, ("value",)))
        wide = torch.float32 if node.dtype in HALF else node.dtype
        total = Node(FINISH, (accumulator, result, self.partials[key]), node.spec._replace(dtype=wide), node.origin)
        if node.prim is prims.mean and accumulator == "Sum":
            total = self.make(prims.div, total, float(length))
        return self.cast(total, node.dtype)

    def partial(self, node: Node, accumulator: str, name: str) -> Partial:
        source, dims = node.args
        dtype = torch.int64 if name == "position" else torch.float32 if source.dtype in HALF else source.dtype
        spec = Spec.contiguous((_NOMINAL_SLOTS, *node.shape), dtype, self.device)
        return Partial(PARTIAL, (source, dims, accumulator, name), spec, node.origin)


def prepare(graph: Graph, device: torch.device, properties: Properties) -> Prepared:
    graph = turn_operands(graph)
    rewriter = _Rewriter(graph, device, properties)
    graph, result = graph.rewrite(rewriter), rewriter.result

    def own_copy(value: Node) -> Node:
        """An update never reads an input directly, as another may overwrite that first."""
        if value.root.prim is not INPUT and value.root is value:
            return value
        copy = Node(prims.clone, (value, contiguous_strides(value.shape)), origin=value.origin)
        if (reason := rewriter.why_external(copy)) is not None:
            result.external[copy] = reason
        return copy

    direct = scatters_in_place(graph, result.external)
    result.aliases = {scatter: update.target for update, scatter in direct.items()}
    updates = [Update(update.target, own_copy(update.value)) for update in graph.updates if update not in direct]
    result.graph = replace(graph, updates=updates, effects=[*graph.effects, *result.aliases])
    return result
