"""Chooses the nodes that get a place in memory. Every other node is computed again wherever it is used.

The choice errs towards memory: if a node's users all end up in its kernel, it is never stored after all.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import NamedTuple

import prims
from executors.passes.legalize import Legalized
from prims.graph import INPUT, Node
from prims.prim import Kind, Spec
from prims.sizes import hint, hints

MAX_OPERATIONS = 400  # inlined into one value; more would make NVRTC slow
MAX_READS = 48  # tensors that one value reads, well below what one launch can take
_MAX_SHARED_OPERATIONS = MAX_OPERATIONS // 8  # that several kernels may each compute again
_MAX_REPEATED_OPERATIONS = 32  # that may be computed again for each element of a broadcast
_MAX_REPETITION = 4  # times that a value may evaluate each of its operations, on average
_MANY_ELEMENTS = 2**16  # below this, repeated work costs less than another launch
_COUNTED_READERS = 4  # more would change no decision
_COSTLY = {
    prims.sin, prims.cos, prims.tan, prims.pow, prims.log, prims.log1p, prims.log2, prims.lgamma, prims.erfinv,
    prims.atan2, prims.fmod, prims.uniform, prims.sum, prims.prod, prims.amax, prims.amin,
}  # fmt: skip


@dataclass
class Materialization:
    nodes: list[Node]  # computed by kernels, in the graph's order
    required: set[Node]  # those that something other than a kernel reads
    guessed: set[Node]  # those that are stored only because their users may end up in several kernels


def _demand(nodes: list[Node], stored: set[Node]) -> dict[Node, float]:
    """How many times over each node would be computed, were only `stored` kept: a slice needs only its share."""
    shares: dict[Node, dict[Node, float]] = defaultdict(dict)
    for node in reversed(nodes):
        own = {node: 1.0} if node in stored else shares[node]
        for operand in node.operands:
            part = min(1.0, hint(node.numel) / max(hint(operand.numel), 1)) if node.prim.kind is Kind.VIEW else 1.0
            theirs = shares[operand]
            for reader, share in own.items():
                if len(theirs) < _COUNTED_READERS or reader in theirs:
                    theirs[reader] = min(1.0, theirs.get(reader, 0) + share * part)
    return {node: sum(readers.values()) for node, readers in shares.items()}


def _narrowest(node: Node) -> Node:
    """What to store in place of a widening cast."""
    while node.prim is prims.convert_element_type and node.args[0].dtype.itemsize < node.dtype.itemsize:
        node = node.args[0].root
    return node


def _repeats_much(broadcast: Node, along_memory: bool) -> bool:
    """Whether its operand would be computed many times over. `along_memory` says that its users run along its last dim.

    If only that dim repeats it, and is up to four vectors of 8, once for each vector costs less than storing it.
    """
    copies, strides = hint(broadcast.numel) // max(hint(broadcast.root.numel), 1), hints(broadcast.spec.strides)
    if hint(broadcast.numel) < _MANY_ELEMENTS or copies < 4 or 0 not in strides:
        return False
    return not (along_memory and copies in (8, 16, 32) and (hint(broadcast.shape[-1]), strides[-1]) == (copies, 0))


def _takes_windows(gather: Node) -> bool:
    """Whether it reads its source over and over, along a dim of its own."""
    source = gather.args[0]
    return len(gather.shape) > len(source.shape) and hint(gather.numel) >= max(1.5 * hint(source.numel), _MANY_ELEMENTS)


def _must_store(node: Node, legalized: Legalized) -> bool:
    """Whether it has no definition element by element."""
    if node.prim.kind is Kind.REDUCTION:
        return node not in legalized.unrolled
    return node.prim in (prims.scatter, prims.scan)


def _repeated(nodes: list[Node]) -> set[Node]:
    """The nodes that are broadcast or gathered to a multiple of their size."""
    elementwise = (node for node in nodes if node.prim.kind is Kind.ELEMENTWISE)
    crossed = {operand for node in elementwise if node.spec.strides[-1:] != (1,) for operand in node.operands}
    result = set()
    for node in nodes:
        if node.prim in (prims.broadcast_in_dim, prims.as_strided) and _repeats_much(node, node not in crossed):
            result.add(_narrowest(node.root))
        elif node.prim is prims.gather and _takes_windows(node):
            result.add(_narrowest(node.args[0].root))
    return result


def _times_computed(nodes: list[Node], stored: set[Node], given: set[Node]) -> dict[Node, float]:
    """For each node with several users, how many times over it would be computed if it were not stored."""
    users: dict[Node, set[Node]] = defaultdict(set)
    for node in nodes:
        if node.prim.kind is not Kind.VIEW:
            for operand in node.operands:
                users[operand.root].add(node)
    demand = _demand(nodes, stored | given)
    shared = (_narrowest(node) for node, its_users in users.items() if len(its_users) > 1 and node not in given)
    return {node: demand.get(node, 0) for node in shared}


class _Cost(NamedTuple):
    """What it takes to compute one element of a node from what is in memory."""

    reads: frozenset[Node]
    inlined: int = 0  # a bit for each operation, at its position in the graph
    lookups: int = 1  # how often an element is looked up, as windows and unrolled sums multiply that
    is_costly: bool = False  # whether it takes a slow function


# What one element of a node takes: for each index at which anything is evaluated, a bit for each operation that is.
_Evaluations = dict[int, int]


def _cost(node: Node, position: int, costs: dict[Node, _Cost], is_unrolled: bool) -> _Cost:
    """`costs` has those of the roots of its operands."""
    roots = {operand.root for operand in node.operands}
    reads: frozenset[Node] = frozenset()
    inlined, lookups, is_costly = (
        1 << position,
        0 if roots else 1,
        node.prim in _COSTLY and node.dtype.is_floating_point,
    )
    for cost in map(costs.__getitem__, roots):
        reads, inlined = reads | cost.reads, inlined | cost.inlined
        lookups, is_costly = max(lookups, cost.lookups), is_costly or cost.is_costly
    if len(roots) == 1 and is_unrolled:
        lookups *= hint(node.args[0].numel) // max(hint(node.numel), 1)
    elif len(roots) == 1:
        lookups *= max(len({operand for operand in node.operands if operand.root is not operand}), 1)
    return _Cost(reads, inlined, lookups, is_costly)


def _evaluations(node: Node, position: int, known: dict[Node, _Evaluations]) -> _Evaluations:
    """`known` has those of the roots of its operands, unless they are in memory."""
    result = {0: 1 << position}
    for place, operand in enumerate(node.operands):
        move = _move(node, place, operand)
        for path, operations in known.get(operand.root, {}).items():
            path = hash((path, move)) if move else path
            result[path] = result.get(path, 0) | operations
    return result


def _move(user: Node, place: int, operand: Node) -> Hashable:
    """What tells apart the ways in which a user finds an operand's element. None if it lies at the user's own index."""
    if user.prim in (prims.cat, prims.pad, prims.gather, prims.overlay):
        return user.number, place
    if operand.root is operand or operand.prim is prims.broadcast_in_dim and operand.args[0] is operand.root:
        return None
    return hints((*operand.spec.strides, operand.spec.offset))


def _moves(nodes: list[Node]) -> dict[Node, set[Hashable]]:
    """The ways in which each root is looked up."""
    found: dict[Node, set[Hashable]] = defaultdict(set)
    for user in nodes:
        for place, operand in enumerate(user.operands if user.root is user else ()):
            found[operand.root].add(_move(user, place, operand))
    return found


def read_elsewhere(nodes: list[Node]) -> set[Node]:
    """The roots that some user looks up at another index than its own. If they are stored, no indices nest."""
    return {root for root, moves in _moves(nodes).items() if moves != {None} and isinstance(root.spec, Spec)}


def _is_repetitive(evaluations: _Evaluations, moves: int) -> bool:
    """Whether it takes the same operations at many indices, or would if its users computed it, as in a stencil."""
    total, distinct = (
        sum(map(int.bit_count, evaluations.values())),
        functools.reduce(operator.or_, evaluations.values()),
    )
    if total > _MAX_REPETITION * distinct.bit_count() + _MAX_SHARED_OPERATIONS:
        return True
    return min(len(evaluations), moves) > 2 and moves * total > _MAX_SHARED_OPERATIONS


def _too_much_work(cost: _Cost, times: float, is_repeated: bool) -> bool:
    operations = cost.inlined.bit_count()
    return (
        operations * cost.lookups > MAX_OPERATIONS
        or len(cost.reads) > MAX_READS
        or (times > 1 and operations > _MAX_SHARED_OPERATIONS)
        or (is_repeated and (cost.is_costly or operations > _MAX_REPEATED_OPERATIONS))
    )


def _storing_saves_bytes(node: Node, cost: _Cost, times: float) -> bool:
    """Whether reading its operands again outweighs a store and `times` loads. It errs by half towards storing."""
    if times <= 1:
        return False
    tensors = (a for a in cost.reads if isinstance(a.spec, Spec))
    read_bytes = sum(min(hint(a.nbytes), hint(node.numel) * a.dtype.itemsize) for a in tensors)
    return 3 * (times - 1) * read_bytes > 2 * (times + 1) * hint(node.nbytes)


def choose_materialized(
    legalized: Legalized, unshared: Collection[Node] = (), wanted: Collection[Node] = ()
) -> Materialization:
    """A first fusion pass may have shown that `unshared` nodes are not worth storing, and that `wanted` ones are."""
    graph, extern_calls = legalized.graph, legalized.extern_calls
    given = {*extern_calls, *(node for node in graph.nodes if node.prim is INPUT)}
    required = {node.root for node in (*graph.outputs, *(a for node in extern_calls for a in node.operands))}
    stored = required | legalized.forced | set(wanted) | {value for _, value in graph.updates}
    stored.update(node for node in graph.nodes if _must_store(node, legalized))
    repeated, times_computed = _repeated(graph.nodes), _times_computed(graph.nodes, stored, given)
    costs: dict[Node, _Cost] = {}
    evaluations: dict[Node, _Evaluations] = {}
    moves, guessed = _moves(graph.nodes), set[Node]()
    for position, node in enumerate(graph.nodes):
        if node.prim.kind is Kind.VIEW:
            continue
        if node not in given and node not in stored:
            cost = costs[node] = _cost(node, position, costs, node in legalized.unrolled)
            times = times_computed.get(node, 0)
            if node.spec.device.type == "cpu" and not node.shape:  # a host scalar, which each kernel works out
                continue
            evaluations[node] = _evaluations(node, position, evaluations)
            if not (
                _too_much_work(cost, times, node in repeated) or _is_repetitive(evaluations[node], len(moves[node]))
            ):
                if node in unshared or not _storing_saves_bytes(node, cost, times):
                    continue
                guessed.add(node)
            stored.add(node)
            del evaluations[node]
        costs[node] = _Cost(frozenset([node]))
    return Materialization([n for n in graph.nodes if n in stored and n not in given], required - given, guessed)
