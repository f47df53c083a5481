"""Finds products of few rows, and decides what each one's kernel takes in.

That is the decoding of the weight, the products of the same rows with other weights, the elementwise work on the
results (the epilogue), and the work that makes the rows, such as a norm (the prologue).
"""

import heapq
from collections import defaultdict
from collections.abc import Callable

import torch

import prims
from executors.products.matmuls import Matmul, as_matmul
from executors.products.product_kernel import write_products
from executors.products.regions import Region, Surroundings, is_elementwise, is_free
from executors.products.rows import ROW_REDUCTIONS
from prims.graph import Node
from prims.layout import contiguous_strides, same_strides
from prims.prim import Kind

_MAX_SIBLINGS = 4
_MAX_EPILOGUE = 96  # nodes


def _free_only(node: Node) -> bool:
    return False


class ProductFinder:
    def __init__(self, around: Surroundings) -> None:
        self.around = around
        self.matmuls: dict[Node, Matmul] = {}
        self._siblings: dict[tuple, list[Node]] = defaultdict(list)
        for node in around.graph.nodes:
            matmul = as_matmul(node)
            if matmul and all(map(around.can_read, node.operands)) and around.users[node]:
                self.matmuls[node] = matmul
                self._siblings[_rows_key(matmul)].append(node)

    def visit(self, first: Node) -> None:
        """Makes the region that starts with this call, if there is one. It tries less where a kernel declines."""
        if first not in self.matmuls:
            return
        siblings = self._siblings[_rows_key(self.matmuls[first])]
        siblings = [call for call in siblings if call in self.matmuls and self._is_ready(call, first)][:_MAX_SIBLINGS]
        attempts = [(siblings, self._row_work(self.matmuls[first])), (siblings, _free_only), ([first], _free_only)]
        for calls, prologue in attempts:
            if self.around.try_region(self._region(calls, prologue), write_products):
                for call in calls:
                    del self.matmuls[call]
                return
        del self.matmuls[first]

    def _is_ready(self, node: Node, first: Node) -> bool:
        return all(self.around.latest_call[operand] < first.number for operand in node.operands)

    def _region(self, calls: list[Node], prologue: Callable[[Node], bool]) -> Region:
        around, matmuls = self.around, [self.matmuls[call] for call in calls]
        epilogue = self._epilogue(calls)
        results = {self._stored_for(node) for node in epilogue if self._leaves(node, epilogue)}
        beside = [a for node in epilogue for a in node.operands if a not in epilogue and a not in calls]
        beside += [a for call in calls for a in call.operands[:-2]]
        inside = {*calls, *epilogue, *around.take_in(beside, {*calls, *epilogue})}
        inside |= around.take_in([matmul.rows for matmul in matmuls], calls, prologue)
        for call, matmul in zip(calls, matmuls):
            inside |= around.decoding(matmul.weight, call)
        return Region(calls, inside, sorted(results, key=lambda node: node.number))

    def _row_work(self, matmul: Matmul) -> Callable[[Node], bool]:
        """What a prologue can do: elementwise work, and reductions of whole rows."""

        def worth(node: Node) -> bool:
            if is_elementwise(node):
                return True
            if node.prim not in ROW_REDUCTIONS or node.dtype is not torch.float32:
                return False
            source, dims = node.args
            if not self.around.can_read(source) or dims != (len(source.shape) - 1,):
                return False
            return (source.shape[-1], source.numel) == (matmul.depth, matmul.batch * matmul.count * matmul.depth)

        return worth

    def _epilogue(self, calls: list[Node]) -> set[Node]:
        """The products' results, and the nodes whose every element follows from the same element of those."""
        picks = {pick for call in calls for pick in self.around.users[call]}
        nodes = self._followers(picks, calls[0])
        while wasteful := {node for node in nodes - picks if not is_free(node) and self._adds_a_store(node, nodes)}:
            for node in sorted(nodes, key=lambda node: node.number):
                if not wasteful.isdisjoint(node.operands):
                    wasteful.add(node)
            nodes -= wasteful
        return nodes

    def _followers(self, picks: set[Node], first: Node) -> set[Node]:
        around, nodes = self.around, set(picks)
        waiting = sorted({(user.number, user) for pick in picks for user in around.users[pick]})
        while waiting and len(nodes) < _MAX_EPILOGUE:
            node = heapq.heappop(waiting)[1]
            if node in nodes or not around.can_compute(node):
                continue
            ours = [operand for operand in node.operands if operand in nodes]
            others_ready = all(a in nodes or around.latest_call[a] < first.number for a in node.operands)
            if others_ready and all(_keeps_positions(node, operand) for operand in ours):
                nodes.add(node)
                for user in around.users[node]:
                    heapq.heappush(waiting, (user.number, user))
        return nodes

    def _adds_a_store(self, node: Node, nodes: set[Node]) -> bool:
        """Whether other kernels read all that it follows from. One of those can then compute it on the way."""
        sources = {_underlying(operand) for operand in node.operands if operand in nodes}
        return all(self._is_read_outside(source, nodes) for source in sources)

    def _is_read_outside(self, node: Node, nodes: set[Node]) -> bool:
        users = self.around.users[node]
        return any(user not in nodes or (is_free(user) and self._is_read_outside(user, nodes)) for user in users)

    def _leaves(self, node: Node, nodes: set[Node]) -> bool:
        return node in self.around.ends or any(user not in nodes for user in self.around.users[node])

    def _stored_for(self, node: Node) -> Node:
        return node.root if node in self.around.ends else _underlying(node)


def _rows_key(matmul: Matmul) -> tuple:
    return matmul.rows.root, matmul.rows.spec, matmul.flipped


def _underlying(node: Node) -> Node:
    """What a node of an epilogue is a view or a widening of."""
    while is_free(node):
        node = node.args[0]
    return node


def _keeps_positions(node: Node, operand: Node) -> bool:
    """Whether the node is row-major, and each of its elements comes from the operand's at the same position."""
    if node.numel != operand.numel or not same_strides(node.shape, node.spec.strides, contiguous_strides(node.shape)):
        return False
    if node.prim.kind is Kind.VIEW:
        return node.spec.offset == operand.spec.offset
    return node.prim.kind is Kind.ELEMENTWISE or node.prim is prims.clone
