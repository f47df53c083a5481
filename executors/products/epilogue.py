"""What follows the sums of a product's tile.

The warps' sums meet in shared memory and are added in a fixed order. Then one thread computes each element.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

import prims
from executors.lowering.index import coordinates
from executors.products.fetches import Unpacker
from executors.products.matmuls import Matmul, as_matmul
from executors.products.templates import WARP, Draft, variable
from executors.products.tiling import LANES_ACROSS, Sharing, Tiling
from prims.graph import PICK, Node, ancestors
from prims.layout import contiguous_strides
from prims.sizes import ceil_div

_PADDING = 4  # floats after each row of partial sums, to spread them over the banks


@dataclass
class Results:
    """Results that are stored, each with the node that defines it, and the products that they come from."""

    stores: list[tuple[Node, Node]]
    totals: dict[Node, Matmul]  # by the float32 node that stands for the plain sum of products


def open_calls(draft: Draft) -> list[Results]:
    """Writes the scaling and the bias of each call as prims on its plain sum, and groups the results by section."""
    totals: dict[Node, Matmul] = {}
    opened: dict[Node, Node] = {}

    def rule(old: Node, node: Node) -> Node:
        if node.prim is not PICK:
            return node
        call = node.args[0]
        if call not in opened:
            matmul = as_matmul(call)
            assert matmul is not None
            value = Node(prims.full, (node.shape, 0, torch.float32, draft.device))
            totals[value] = matmul
            value = value if matmul.alpha == 1 else Node(prims.mul, (value, float(matmul.alpha)))
            if matmul.bias is not None:
                bias = Node(prims.convert_element_type, (matmul.bias, torch.float32))
                dims = tuple(range(len(node.shape) - len(bias.shape), len(node.shape)))
                bias = Node(prims.broadcast_in_dim, (bias, node.shape, dims))
                bias = bias if matmul.beta == 1 else Node(prims.mul, (bias, float(matmul.beta)))
                value = Node(prims.add, (value, bias))
            opened[call] = Node(prims.convert_element_type, (value, node.dtype), node.spec)
        return opened[call]

    sections: list[Results] = []
    for stored, definition in zip(draft.graph.outputs, draft.graph.rewrite(rule).outputs):
        own = Results([(stored, definition)], {n: totals[n] for n in ancestors([definition]) if n in totals})
        for other in [section for section in sections if not own.totals.keys().isdisjoint(section.totals)]:
            sections.remove(other)
            own = Results(other.stores + own.stores, other.totals | own.totals)
        sections.append(own)
    return sections


class Epilogue:
    """The elements of a tile are spread over the threads of its cluster. Their operands are fetched before the sums."""

    def __init__(self, draft: Draft, results: Results, tiling: Tiling, sharing: Sharing) -> None:
        self.draft, self.tiling, self.sharing = draft, tiling, sharing
        matmul, lowering = tiling.matmul, draft.lowering
        self.own = matmul.count * tiling.tile_width // sharing.cluster  # elements of a block
        self.lines, self.pitch = len(results.totals) * matmul.count, tiling.tile_width + _PADDING  # of a warp's sums
        row, column = variable("row", matmul.count), variable("column", matmul.width)
        within = column * matmul.count + row if matmul.flipped else row * matmul.width + column
        self.position = variable("batch", matmul.batch) * (matmul.count * matmul.width) + within
        self.totals = [draft.given(f"total{i}") for i in range(len(results.totals))]
        lowering.supplied.update(zip(results.totals, self.totals))
        self.values = [
            (stored, lowering.value(node, coordinates(self.position, node.shape, contiguous_strides(node.shape))))
            for stored, node in results.stores
        ]
        self.fetches = draft.fetches([term for _, term in self.values], ceil_div(self.own, WARP * sharing.warps))

    def declare(self) -> None:
        self.draft.shared("float", "partials", 4 * self.sharing.warps * self.lines * self.pitch)
        self.fetches.declare()

    def partial(self, warp: str, product: str | int, row: str, column: str) -> str:
        """C++ for the address of a warp's sum. Within a row, the sums of one column of all the patches lie together."""
        line = f"({warp} * {len(self.totals)} + {product}) * {self.tiling.matmul.count} + {row}"
        return f"partials + ({line}) * {self.pitch} + {column}"

    @contextmanager
    def _own_elements(self) -> Iterator[None]:
        draft, tiling = self.draft, self.tiling
        with draft.loop("turn", self.fetches.slots):
            draft.define(own=f"turn * {WARP * self.sharing.warps} + threadIdx.x", at=f"part * {self.own} + own")
            draft.define(row=f"at / {tiling.tile_width}", within=f"at % {tiling.tile_width}")
            patch = f"tile * {LANES_ACROSS} + within % {LANES_ACROSS}"
            draft.define(column=f"({patch}) * {tiling.columns} + within / {LANES_ACROSS}")
            with draft.only_if(f"own < {self.own}", f"column < {tiling.matmul.width}"):
                yield

    def issue(self, scope: Unpacker, early: bool | None) -> None:
        if self.fetches.due(early):
            with self._own_elements():
                self.fetches.issue(scope, "turn", early)

    def finish(self, scope: Unpacker) -> None:
        """Once each warp has written its sums, adds them up, and computes and stores the results."""
        draft, (warps, cluster, *_) = self.draft, self.sharing
        if cluster > 1:
            self._add_up_warps()
        draft.line(f"nv::sync_cluster<{cluster}>();")
        form = f"<{cluster}, {warps if cluster == 1 else 1}, {self.lines * self.pitch}>"
        with self._own_elements():
            inner = self.fetches.arrived(scope, "turn")
            for product, total in enumerate(self.totals):
                first = self.partial("0", product, "row", "within")
                inner.names[total] = inner.define("float", "total", f"nv::sum_partials{form}({first})")
            for stored, term in self.values:
                value = inner.name(inner.stored_value(term, stored.dtype))
                draft.line(f"nv::write_one({inner.address(stored, self.position)}, {value});")

    def _add_up_warps(self) -> None:
        """Into the first warp's sums, so that each block reads only one number from each other."""
        draft, width, warps = self.draft, self.tiling.tile_width, self.sharing.warps
        draft.line("nv::sync_block();")
        with draft.block(f"for (int at = threadIdx.x; at < {self.lines * width}; at += {WARP * warps})"):
            draft.line(f"float* const first = partials + at / {width} * {self.pitch} + at % {width};")
            draft.line(f"*first = nv::sum_partials<1, {warps}, {self.lines * self.pitch}>(first);")
