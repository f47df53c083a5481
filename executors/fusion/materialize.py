"""Chooses the nodes that get a place in memory. Every other node is computed again wherever it is used.

The choice errs towards memory: if a node's users all end up in its kernel, it is never stored after all.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import prims
from executors.passes.legalize import Legalized
from prims.graph import INPUT, Node
from prims.prim import Kind, Spec

MAX_OPERATIONS = 400  # inlined into one value; more would make NVRTC slow
MAX_READS = 48  # tensors that one value reads, well below what one launch can take
_COSTLY = {
    prims.sin, prims.cos, prims.tan, prims.pow, prims.log, prims.log1p, prims.log2, prims.lgamma, prims.erfinv,
    prims.atan2, prims.fmod, prims.uniform, prims.sum, prims.prod, prims.amax, prims.amin,
}  # fmt: skip


@dataclass
class Materialization:
    nodes: list[Node]  # computed by kernels, in the graph's order
    required: set[Node]  # those that something other than a kernel reads
    guessed: set[Node]  # those that are stored only because their users may end up in several kernels


def _demand(nodes: list[Node], stored: set[Node], unrolled: set[Node]) -> dict[Node, float]:
    """How many times over each node would be computed, were only `stored` kept: a slice needs only its share."""
    shares: dict[Node, dict[Node, float]] = defaultdict(dict)
    for node in reversed(nodes):
        own = {node: 1.0} if node in stored else shares[node]
        for operand in node.operands:
            part = min(1.0, node.numel / max(operand.numel, 1)) if node.prim.kind is Kind.VIEW else 1.0
            theirs = shares[operand]
            for reader, share in own.items():
                if len(theirs) < 4 or reader in theirs:
                    theirs[reader] = min(1.0, theirs.get(reader, 0) + share * part)
    return {node: sum(readers.values()) for node, readers in shares.items()}


def _narrowest(node: Node) -> Node:
    """What to store in place of a widening cast."""
    while node.prim is prims.convert_element_type and node.args[0].dtype.itemsize < node.dtype.itemsize:
        node = node.args[0].root
    return node


def _spreads(broadcast: Node, along_memory: bool) -> bool:
    """Whether its operand would be computed many times over. `along_memory` says that its users run along its last dim.

    If only that dim repeats it, and is up to four vectors of 8, once for each vector costs less than storing it.
    """
    copies, strides = broadcast.numel // max(broadcast.root.numel, 1), broadcast.spec.strides
    if broadcast.numel < 2**16 or copies < 4 or 0 not in strides:
        return False
    return not (along_memory and copies in (8, 16, 32) and (broadcast.shape[-1], strides[-1]) == (copies, 0))


def _takes_windows(gather: Node) -> bool:
    """Whether it reads its source over and over, along a dim of its own."""
    source = gather.args[0]
    return len(gather.shape) > len(source.shape) and gather.numel >= max(1.5 * source.numel, 2**16)


def choose_materialized(
    legalized: Legalized, unshared: Collection[Node] = (), wanted: Collection[Node] = ()
) -> Materialization:
    """A first plan has shown that `unshared` nodes are not worth storing, and that `wanted` ones are."""
    graph, external = legalized.graph, legalized.extern_calls
    given = {*external, *(node for node in graph.nodes if node.prim is INPUT)}
    required = {node.root for node in (*graph.outputs, *(a for node in external for a in node.operands))}
    stored = required | legalized.forced | set(wanted) | {value for _, value in graph.updates}
    users: dict[Node, set[Node]] = defaultdict(set)
    spread: set[Node] = set()  # broadcast or gathered to a multiple of their size
    elementwise = (node for node in graph.nodes if node.prim.kind is Kind.ELEMENTWISE)
    crossed = {operand for node in elementwise if node.spec.strides[-1:] != (1,) for operand in node.operands}
    for node in graph.nodes:
        if node.prim in (prims.scatter, prims.scan) or (
            node.prim.kind is Kind.REDUCTION and node not in legalized.unrolled
        ):
            stored.add(node)
        if node.prim in (prims.broadcast_in_dim, prims.as_strided) and _spreads(node, node not in crossed):
            spread.add(_narrowest(node.root))
        if node.prim is prims.gather and _takes_windows(node):
            spread.add(_narrowest(node.args[0].root))
        if node.prim.kind is not Kind.VIEW:
            for operand in node.operands:
                users[operand.root].add(node)
    demand = _demand(graph.nodes, stored | given, legalized.unrolled)
    shared: dict[Node, float] = {}
    for node, its_users in users.items():
        if len(its_users) > 1 and node not in given:
            narrow = _narrowest(node)
            shared[narrow] = demand.get(narrow, 0)

    reads: dict[Node, frozenset[Node]] = {}
    inlined: dict[Node, int] = {}  # a bit for each operation
    weight: dict[Node, int] = {}  # how often an element is looked up, as windows and unrolled sums multiply that
    costly: set[Node] = set()
    guessed: set[Node] = set()

    def keep(node: Node) -> None:
        stored.add(node)
        reads[node], inlined[node], weight[node] = frozenset([node]), 0, 1
        costly.discard(node)

    for position, node in enumerate(graph.nodes):
        if node.prim.kind is Kind.VIEW:
            continue
        if node in given:
            keep(node)
            continue
        roots = [operand.root for operand in node.operands]
        reads[node], inlined[node] = frozenset().union(*(reads[root] for root in roots)), 1 << position
        for root in roots:
            inlined[node] |= inlined[root]
        views = len({operand for operand in node.operands if operand.root is not operand})
        fanout = node.args[0].numel // max(node.numel, 1) if node in legalized.unrolled else max(views, 1)
        weight[node] = max((weight[root] for root in roots), default=1) * (fanout if len(set(roots)) == 1 else 1)
        if (node.prim in _COSTLY and node.dtype.is_floating_point) or not costly.isdisjoint(roots):
            costly.add(node)
        operations, times = inlined[node].bit_count(), shared.get(node, 0)
        read_bytes = sum(min(a.nbytes, node.numel * a.dtype.itemsize) for a in reads[node] if isinstance(a.spec, Spec))
        if node not in stored and node.spec.device.type == "cpu" and not node.shape:
            continue
        if (
            node in stored
            or operations * weight[node] > MAX_OPERATIONS
            or len(reads[node]) > MAX_READS
            or (times > 1 and operations > MAX_OPERATIONS // 8)
            or (node in spread and (node in costly or operations > 32))
        ):
            keep(node)
        elif 3 * (times - 1) * read_bytes > 2 * (times + 1) * node.nbytes and node not in unshared:
            keep(node)
            guessed.add(node)
    return Materialization([n for n in graph.nodes if n in stored and n not in given], required - given, guessed)
