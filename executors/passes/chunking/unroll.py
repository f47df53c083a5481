"""The pass: writes a region out once for each chunk of rows, and joins or adds up what the chunks give."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch

import prims
from executors.passes.chunking.region import Region, exponentiated, factors, region_of, with_comparisons
from executors.passes.chunking.rows import Rows, flattened, unflattened
from executors.passes.chunking.sizing import chunk_bounds, may_be_large
from prims.graph import INPUT, PICK, Graph, Node, Origin, ancestors
from prims.prim import Kind, Prim, Spec
from prims.sizes import identical

aten = torch.ops.aten


def compute_logits_in_chunks(graph: Graph) -> Graph:
    for origin in [node.origin for node in exponentiated(graph) if may_be_large(node)]:  # a rewrite keeps these
        products = [node for node in exponentiated(graph) if node.origin is origin]
        if len(products) == 1:
            graph = _in_chunks(*with_comparisons(graph, products[0])) or graph
    return graph


def wide_product(left: Node, right: Node, total: Node | None, origin: Origin | None) -> Node:
    """`total + left @ right`, which is not rounded to half precision. Only cuBLAS widens a result by itself."""
    dtype = torch.promote_types(left.dtype, torch.float32)
    if left.spec.device.type != "cuda" and left.dtype is not dtype:
        left, right = (Node(prims.convert_element_type, (a, dtype), origin=origin) for a in (left, right))
    packet, operands = (aten.mm, (left, right)) if total is None else (aten.addmm, (total, left, right))
    args = (packet.default, operands, ()) if left.dtype is dtype else (packet.dtype, (*operands, dtype), ())
    spec = Spec.contiguous((left.shape[0], right.shape[1]), dtype, left.spec.device)
    return Node(PICK, (Node(prims.matmul, args, (spec,), origin), 0), origin=origin)


def _in_chunks(graph: Graph, product: Node) -> Graph | None:
    """The chunks take the place of the region's first result. What they need of later nodes moves before them."""
    region = region_of(graph, product)
    if region is None or region.is_circular() or not (bounds := chunk_bounds(region)):
        return None
    ends = {*region.results, *region.totals}
    first = min(node.number for node in ends)
    early = ancestors(region.given, lambda node: node.number < first)
    if any(node.number > first and _keeps_its_place(node) for node in early):
        return None
    dropped = {*region.logits, *(node.args[0] for node in (product, *ends) if node.prim is PICK)}
    new = {node: node for node in graph.inputs}
    for node in graph.nodes:
        if node.number == first:
            for other in ancestors(region.given, new.__contains__):
                new[other] = new.get(other) or other.copied(new)
            joined, fences = _joined(region, bounds, new)
            new |= joined
        elif node not in new and node not in dropped:
            new[node] = node.copied(new)
    return replace(graph.of(new), fences=[*(new[node] for node in graph.fences), *fences])


def _keeps_its_place(node: Node) -> bool:
    """Whether it draws random numbers, or may have an effect."""
    return node.prim in (prims.seed, prims.sample) or (node.prim.kind is Kind.GRAPH and node.prim not in (INPUT, PICK))


def _joined(region: Region, bounds: list[int], given: dict[Node, Node]) -> tuple[dict[Node, Node], list[Node]]:
    """What replaces each of the region's results and totals, and the call with which each chunk begins."""
    firsts = []
    parts: dict[Node, list[Node]] = {node: [] for node in region.results}
    totals: dict[Node, Node] = {}
    for start, stop in pairwise(bounds):
        chunk = _Chunk(region, start, stop, given)
        firsts.append(chunk.values[region.product].args[0])
        for node in region.results:
            parts[node].append(chunk.values[node])
        totals = {node: chunk.added(node, totals.get(node)) for node in region.totals}
    joined = {}
    for node in region.results:
        joined[node] = unflattened(Node(prims.cat, (tuple(parts[node]), 0)), region.rows[node], node)
    for node, total in totals.items():
        if node.prim is prims.mean:
            total = Node(prims.div, (total, 1.0 * (node.args[0].numel // node.numel)), origin=node.origin)
        if total.dtype is not node.dtype:
            total = Node(prims.convert_element_type, (total, node.dtype), origin=node.origin)
        if not identical(total.spec, node.spec):
            total = Node(prims.clone, (Node(prims.view, (total, node.shape)), node.spec.strides), node.spec)
        joined[node] = total
    return joined, firsts


class _Chunk:
    """`values` has the flat form of each of the region's nodes, for the rows from `start` to `stop`."""

    def __init__(self, region: Region, start: int, stop: int, given: dict[Node, Node]) -> None:
        self._rows, self._start, self._stop, self._given = region.rows, start, stop, given
        self._origin: Origin | None = None
        self.values: dict[Node, Node] = {}
        for node, rows in region.rows.items():
            self._origin = node.origin
            self.values[node] = self._compute(node, rows)

    def added(self, node: Node, earlier: Node | None) -> Node:
        """A total, over this chunk and those before it."""
        self._origin = node.origin
        if node.prim is PICK:
            left, right = factors(node)
            if left in self.values:
                left = self._make(prims.transpose, self.values[left], (1, 0))
            else:
                left = self._slice(self._given[left], 1)
            right = self.values.get(right) or self._slice(self._given[right], 0)
            return wide_product(left, right, earlier, node.origin)
        source, dims = node.args
        flat = self.values[source]
        if flat.dtype.is_floating_point and flat.dtype.itemsize < 4:
            flat = self._make(prims.convert_element_type, flat, torch.float32)
        part = self._make(prims.sum, flat, (0, 1) if self._rows[source].column in dims else (0,))
        return part if earlier is None else self._make(prims.add, earlier, part)

    def _make(self, prim: Prim, *args: Any) -> Node:
        return Node(prim, args, origin=self._origin)

    def _slice(self, whole: Node, dim: int) -> Node:
        return self._make(prims.slice_in_dim, whole, dim, self._start, self._stop, 1)

    def _spread(self, flat: Node, width: tuple[int, ...]) -> Node:
        """A value for each row, along that row."""
        return self._make(prims.broadcast_in_dim, flat, (flat.shape[0], *width), (0,)) if width else flat

    def _flat(self, arg: Any, rows: Rows) -> Any:
        """An argument of elementwise work that has these rows."""
        if not isinstance(arg, Node):
            return arg
        if arg in self.values:
            return self.values[arg]
        whole, width = self._given[arg], rows.width(arg.shape)
        if not arg.shape:
            return whole
        if rows.column is not None and identical(arg.spec.strides[rows.column], 0):
            first = self._make(prims.slice_in_dim, whole, rows.column, 0, 1, 1)
            return self._spread(self._slice(flattened(first, rows._replace(column=None)), 0), width)
        if rows.column is not None and all(identical(arg.spec.strides[dim], 0) for dim in rows.dims):
            shape, strides = (self._stop - self._start, *width), (0, arg.spec.strides[rows.column])
            return self._make(prims.as_strided, whole, shape, strides, 0)
        return self._slice(flattened(whole, rows), 0)

    def _compute(self, node: Node, rows: Rows) -> Node:
        if node.prim is PICK:
            return self._product(node)
        if node.prim.kind is Kind.ELEMENTWISE:
            return self._make(node.prim, *(self._flat(arg, rows) for arg in node.args))
        source, source_rows = self.values[node.args[0]], self._rows[node.args[0]]
        width = rows.width(node.shape)
        if node.prim.kind is Kind.REDUCTION:
            return self._make(node.prim, source, (1,))
        if node.prim is prims.gather:
            return self._pick(source, self._flat(node.args[1][source_rows.column], rows))
        if node.prim is prims.broadcast_in_dim and source_rows.column is None:
            return self._spread(source, width)
        if node.prim is prims.slice_in_dim and node.args[1] == rows.column:
            return self._make(prims.slice_in_dim, source, 1, *node.args[2:])
        if node.prim is prims.as_strided:
            return self._make(prims.slice_in_dim, source, 1, 0, *width, 1)
        if node.prim is prims.pad and source_rows.window and not rows.window:
            kept = self._make(prims.full, source_rows.window.kept, True, torch.bool, node.spec.device)
            inside = self._slice(flattened(kept, Rows(tuple(range(len(kept.shape))), None, source_rows.window)), 0)
            return self._make(prims.where, self._spread(inside, width), source, node.args[2])
        if node.prim is prims.pad and rows.column is not None:
            return self._make(prims.pad, source, ((0, 0), node.args[1][rows.column]), node.args[2])
        return source  # only its layout changes

    def _product(self, node: Node) -> Node:
        op, args, keywords = node.args[0].args
        place = len(factors(node)) - 2
        left = self.values.get(args[place]) or self._slice(self._given[args[place]], 0)
        args = tuple(left if i == place else self._given.get(arg, arg) for i, arg in enumerate(args))
        spec = Spec.contiguous((left.shape[0], node.shape[1]), node.dtype, node.spec.device)
        return self._make(PICK, Node(prims.matmul, (op, args, keywords), (spec,), node.origin), 0)

    def _pick(self, flat: Node, labels: Node) -> Node:
        """As a sum along the row, so that the kernel which overwrites the logits can do it."""
        width = flat.shape[1]
        counter = self._make(prims.iota, width, flat.spec.device)
        labels = self._make(prims.gather, counter, (labels,))  # which checks them
        counter, labels = (self._make(prims.convert_element_type, a, torch.int32) for a in (counter, labels))
        every = self._make(prims.broadcast_in_dim, counter, flat.shape, (1,))
        is_label = self._make(prims.eq, every, self._spread(labels, (width,)))
        return self._make(prims.sum, self._make(prims.where, is_label, flat, 0), (1,))
