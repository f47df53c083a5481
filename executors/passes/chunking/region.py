"""Finds all that is computed row by row from a product, and the results in which that ends."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import torch

import prims
from executors.passes.chunking.rows import Rows, long_dims, reshaped, same, windowed
from executors.passes.one_hot import as_comparison, counts_along
from prims.graph import PICK, Graph, Node, ancestors
from prims.prim import Kind
from prims.sizes import identical

aten = torch.ops.aten
_PRODUCTS = (aten.mm.default, aten.mm.dtype, aten.addmm.default)
_MOVES = (prims.clone, prims.pad)


@dataclass
class Region:
    """The *logits* are the product and all that comes of it with no reduction between. Only the region reads them.

    Its `results` have a value or a short row for each row. Its `totals` are sums over all rows.
    """

    product: Node
    rows: dict[Node, Rows]  # of the nodes that are computed for each chunk, in the graph's order
    logits: set[Node]
    results: list[Node] = field(default_factory=list)
    totals: list[Node] = field(default_factory=list)

    @property
    def given(self) -> list[Node]:
        """What it reads of the rest of the graph."""
        read = (a for node in (*self.rows, *self.totals) for a in _operands(node))
        return [node for node in dict.fromkeys(read) if node not in self.rows]

    def is_circular(self, known: Collection[Node] = ()) -> bool:
        """Whether a row needs something of the other rows, besides the `known` nodes."""
        return self.product in ancestors(self.given, lambda node: node in known or node is self.product)


def is_product(node: Node) -> bool:
    call = node.args[0] if node.prim is PICK else node
    return call is not node and call.prim is prims.matmul and call.args[0] in _PRODUCTS


def factors(product: Node) -> list[Node]:
    """Its bias if it has one, and its two matrices."""
    return [a for a in product.args[0].args[1] if isinstance(a, Node)]


def _operands(node: Node) -> Collection[Node]:
    return node.args[0].operands if node.prim is PICK else node.operands


def exponentiated(graph: Graph) -> list[Node]:
    """The products that may be logits, and are not plainly returned."""

    def is_end(node: Node) -> bool:
        return node.prim.kind not in (Kind.ELEMENTWISE, Kind.VIEW) and node.prim not in _MOVES

    exponents = [node.args[0] for node in graph.nodes if node.prim is prims.sum_exp or node.prim.aten is prims.exp.aten]
    returned = {node.root for node in graph.outputs}
    products = [node for node in ancestors(exponents, is_end) if is_product(node) and node not in returned]
    return [node for node in products if node.dtype.is_floating_point and len(long_dims(node.shape)) == 2]


def with_comparisons(graph: Graph, product: Node) -> tuple[Graph, Node]:
    """The gradient of a gathered logit is a scatter, but as a comparison it is elementwise."""
    new = {}

    def rule(old: Node, node: Node) -> Node:
        new[old] = as_comparison(node) or node
        return new[old]

    if not any(node.prim is prims.scatter for node in graph.nodes):
        return graph, product
    return graph.rewrite(rule), new[product]


def region_of(graph: Graph, product: Node) -> Region | None:
    """None if anything needs the logits whole."""
    *bias, _, _ = factors(product)
    if any(len(term.shape) > 1 for term in bias) or sum(product.args[0] in node.operands for node in graph.nodes) > 1:
        return None
    region = Region(product, {product: Rows((0,), 1)}, {product})
    for node in graph.nodes:
        if node is not product and not region.rows.keys().isdisjoint(_operands(node)) and not _add(region, node):
            return None
    ends = [*graph.outputs, *graph.effects, *(value for _, value in graph.updates)]
    if not region.logits.isdisjoint(ends):
        return None
    wanted = [*region.logits, *region.results, *(a for node in region.totals for a in _operands(node))]
    needed = set(ancestors(wanted, lambda node: node not in region.rows))
    region.rows = {node: rows for node, rows in region.rows.items() if node in needed}
    return region


def _add(region: Region, node: Node) -> bool:
    """Takes in a node that reads the region. Returns whether the logits can still be done without."""
    reads_logits = not region.logits.isdisjoint(_operands(node))
    if node.prim is prims.matmul and node.args[0] in _PRODUCTS:
        return True  # its result decides
    if reads_logits and _is_total(node, region.rows):
        region.totals.append(node)
        return True
    rows = _rows_of(node, region.rows) if reads_logits or node.prim is not PICK else None
    if rows is None or sorted(rows.order) != long_dims(node.shape):
        return not reads_logits
    region.rows[node] = rows
    if reads_logits and (node.prim.kind is Kind.REDUCTION or node.prim in (PICK, prims.gather)):
        region.results.append(node)
    elif reads_logits:
        region.logits.add(node)
    return True


def _is_total(node: Node, known: dict[Node, Rows]) -> bool:
    if node.prim in (prims.sum, prims.mean):
        rows = known[node.args[0]]
        return rows.window is None and set(rows.dims) <= set(node.args[1])
    if not is_product(node) or len(factors(node)) != 2:
        return False
    left, right = map(known.get, factors(node))
    return (left, right) in [(Rows((1,), 0), None), (None, Rows((0,), 1)), (Rows((1,), 0), Rows((0,), 1))]


def _rows_of(node: Node, known: dict[Node, Rows]) -> Rows | None:
    if node.prim.kind is Kind.ELEMENTWISE or node.prim is prims.clone:
        first, *others = (known[a] for a in node.operands if a in known)
        return first if all(same(first, other) for other in others) else None
    if node.prim is PICK:
        left, *rest = [known.get(a) for a in factors(node)] if is_product(node) else [None]
        return left if left and left[:2] == ((0,), 1) and rest == [None] else None
    source = node.args[0]
    if not isinstance(source, Node) or source not in known:
        return None
    rows = known[source]
    if node.prim.kind is Kind.REDUCTION:
        kept = [dim for dim in range(len(source.shape)) if dim not in node.args[1]]
        is_along_row = rows.column in node.args[1] and set(rows.dims) <= set(kept)
        return rows.moved({dim: place for place, dim in enumerate(kept)}) if is_along_row else None
    rule = _RULES.get(node.prim)
    return rule and rule(node, rows, known)


def _viewed(node: Node, rows: Rows, known: dict[Node, Rows]) -> Rows | None:
    return reshaped(rows, node.args[0].shape, node.shape)


def _transposed(node: Node, rows: Rows, known: dict[Node, Rows]) -> Rows | None:
    return rows.moved({dim: place for place, dim in enumerate(node.args[1])})


def _broadcast(node: Node, rows: Rows, known: dict[Node, Rows]) -> Rows | None:
    rows = rows.moved(dict(enumerate(node.args[2])))
    added = [dim for dim in long_dims(node.shape) if dim not in rows.order]
    return rows._replace(column=added[0]) if added and rows.column is None else rows


def _sliced(node: Node, rows: Rows, known: dict[Node, Rows]) -> Rows | None:
    source, dim, start, stop, step = node.args
    if dim == rows.column or identical(source.shape, node.shape):
        return rows
    return windowed(rows, source.shape, dim, start, stop) if dim in rows.dims and identical(step, 1) else None


def _narrowed(node: Node, rows: Rows, known: dict[Node, Rows]) -> Rows | None:
    """The first columns of a product that was padded."""
    source, shape, strides, shift = node.args
    is_prefix = identical((strides, shift, shape[:1]), (source.spec.strides, 0, source.shape[:1]))
    return rows if is_product(source) and is_prefix and shape[1] <= source.shape[1] else None


def _padded(node: Node, rows: Rows, known: dict[Node, Rows]) -> Rows | None:
    """More columns, or the rows around a window."""
    widths, window = node.args[1], rows.window
    if all(identical(widths[dim], (0, 0)) for dim in rows.dims):
        return rows
    if window is None:
        return None
    found = rows.sizes(node.shape), tuple(widths[dim] for dim in rows.order)
    return rows._replace(window=None) if same(found, (window.shape, window.widths(len(rows.order)))) else None


def _gathered(node: Node, rows: Rows, known: dict[Node, Rows]) -> Rows | None:
    """One element of each row."""
    source, indices = node.args
    if rows.column is None or not node.dtype.is_floating_point:
        return None

    def places(dim: int) -> Iterator[int]:
        counting = (d for d in long_dims(node.shape) if counts_along(indices[dim], d))
        return (d for d in counting if same(node.shape[d], source.shape[dim]))

    dims = tuple(next(places(dim), -1) for dim in rows.dims)
    result = Rows(dims, None, rows.window)
    others = (index for dim, index in enumerate(indices) if dim not in rows.order)
    if -1 in dims or not all(index.root.prim in (prims.iota, prims.full) for index in others):
        return None
    return result if same(known.get(indices[rows.column], result), result) else None


_RULES = {
    prims.view: _viewed,
    prims.transpose: _transposed,
    prims.broadcast_in_dim: _broadcast,
    prims.slice_in_dim: _sliced,
    prims.as_strided: _narrowed,
    prims.pad: _padded,
    prims.gather: _gathered,
}
