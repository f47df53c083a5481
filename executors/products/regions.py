"""Cuts regions out of a graph, each of which becomes one kernel.

A region is a library call or a few, and the work around them that their kernel takes in. It is handed to the kernel's
writer as a graph of its own, so regions that are alike, as the layers of a model are, are written once.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

import prims
from executors.cuda.expressions import STORAGE
from executors.passes.legalize import Destination
from executors.products.templates import GeneratedKernel, Inputs, Template, write_once
from prims.graph import INPUT, PICK, Graph, Node, Update
from prims.prim import Kind, Spec
from prims.sizes import is_symbolic

_MAX_OPERATIONS = 64  # that one operand takes in
_MAX_SELECTIONS = 6  # of those that choose between sources, each of which may double the work
_MAX_PARTS = 8  # of a cat
_MAX_OPERANDS = 64
_SELECTIONS = (prims.cat, prims.pad, prims.overlay)
_MOVES = (prims.clone, prims.gather, prims.iota, prims.full, *_SELECTIONS)


@dataclass
class Region:
    """`results` are the nodes among `inside` that the kernel stores. It makes the `updates` of inputs itself."""

    calls: list[Node]
    inside: set[Node]
    results: list[Node]
    updates: list[Update] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.nodes = sorted(self.inside, key=lambda node: node.number)
        self.operands = list(dict.fromkeys(a for node in self.nodes for a in node.operands if a not in self.inside))

    def as_graph(self) -> Graph:
        new = {a: Node(INPUT, (a.spec, number), a.spec) for number, a in enumerate(self.operands)}
        inputs = list(new.values())
        for node in self.nodes:
            new[node] = node.copied(new)
        updates = [Update(new[target], new[value]) for target, value in self.updates]
        return Graph(inputs, [new[node] for node in self.results], updates)


def is_elementwise(node: Node) -> bool:
    """Of the nodes that a kernel could take in, whether it is no reduction."""
    return node.prim.kind is not Kind.REDUCTION


def is_free(node: Node) -> bool:
    """Whether computing it again costs less than reading it."""
    if node.prim is prims.convert_element_type:
        return node.args[0].dtype.itemsize < node.dtype.itemsize
    return node.prim.kind is Kind.VIEW or node.prim in (prims.iota, prims.full)


def _is_plain_copy(node: Node) -> bool:
    """As follows an update in place, where it never reaches memory unless a kernel asks to read it."""
    return node.prim is prims.clone and node.spec == node.args[0].spec


def _first_memory(node: Node) -> Node:
    """The input that a scatter may be made in, if the node is that or a copy of it. Else some other node."""
    while node.prim in (prims.scatter, prims.clone) or node.root is not node:
        node = node.args[0]
    return node


class Surroundings:
    """What the search for regions needs to know of the whole graph, and the regions that it has found."""

    def __init__(self, graph: Graph, destination: Destination, misaligned: Collection[Node]) -> None:
        self.graph, self.destination, self.misaligned = graph, destination, misaligned
        self.ends = {*graph.outputs, *graph.effects, *(node for update in graph.updates for node in update)}
        self.users: dict[Node, list[Node]] = defaultdict(list)
        # The number of the latest call that a node depends on. A region reads only what is older than its first call,
        # so regions never wait for each other in a circle, and calls keep their order.
        self.latest_call: dict[Node, int] = {}
        for node in graph.nodes:
            for operand in node.operands:
                self.users[operand].append(node)
            is_call = node.prim.kind in (Kind.LIBRARY, Kind.GRAPH) or node.prim is prims.seed
            own = node.number if is_call and node.prim not in (INPUT, PICK) else -1
            self.latest_call[node] = max([own, *(self.latest_call[operand] for operand in node.operands)])
        self.found: list[tuple[Region, GeneratedKernel]] = []
        self.stored: set[Node] = set()  # by the kernels found so far

    def can_read(self, node: Node) -> bool:
        spec = node.spec
        here = isinstance(spec, Spec) and spec.device == self.destination.device
        return here and spec.dtype in STORAGE and not is_symbolic(spec) and node.numel > 0

    def can_compute(self, node: Node) -> bool:
        """Whether each of its elements is a term."""
        if not (node.prim.kind in (Kind.VIEW, Kind.ELEMENTWISE) or node.prim in _MOVES):
            return False
        if node.prim is prims.cat and len(node.operands) > _MAX_PARTS:
            return False
        if is_symbolic(node.args) or not all(map(self.can_read, (node, *node.operands))):
            return False
        return node.prim.kind is Kind.VIEW or self.destination.cannot_generate(node) is None

    def take_in(
        self,
        wanted: Iterable[Node],
        readers: Collection[Node],
        worth: Callable[[Node], bool] = is_elementwise,
        shared: bool = False,
    ) -> set[Node]:
        """The nodes behind `wanted` that a kernel computes, rather than reads, for the `readers` inside it.

        Those are the free ones, and those that are `worth` it and that nothing else needs, unless `shared` allows that.
        A reduction is taken in if `worth` says so.
        """
        taken: set[Node] = set()
        private, seen = set(readers), set(wanted)
        latest_first = [(-node.number, node) for node in seen]
        heapq.heapify(latest_first)
        operations = selections = 0
        while latest_first:
            node = heapq.heappop(latest_first)[1]
            if node in self.stored or not (self.can_compute(node) or node.prim.kind is Kind.REDUCTION):
                continue
            is_private = node not in self.ends and all(user in private for user in self.users[node])
            if not (is_free(node) or _is_plain_copy(node)):
                has_room = operations < _MAX_OPERATIONS and selections < _MAX_SELECTIONS
                if not (has_room and (is_private or (shared and node not in self.ends)) and worth(node)):
                    continue
                operations, selections = operations + 1, selections + (node.prim in _SELECTIONS)
            taken.add(node)
            if is_private:
                private.add(node)
            for operand in set(node.operands) - seen:
                seen.add(operand)
                heapq.heappush(latest_first, (-operand.number, operand))
        return taken

    def decoding(self, operand: Node, call: Node) -> set[Node]:
        """What to take in behind a weight or a cache. What others need too is made again only if that reads less."""
        taken = self.take_in([operand], [call], shared=True)
        read = {a for node in taken for a in node.operands if a not in taken}
        return taken if sum(node.nbytes for node in read) < operand.nbytes else self.take_in([operand], [call])

    def try_region(self, region: Region, template: Template) -> bool:
        """Writes the region's kernel and keeps it, unless the template declines."""
        operands = region.operands
        if len(operands) > _MAX_OPERANDS or not all(a.root is a and self.can_read(a) for a in operands):
            return False
        misaligned = tuple(number for number, a in enumerate(operands) if _first_memory(a) in self.misaligned)
        inputs = Inputs(misaligned, self._at_rest(operands))
        kernel = write_once(template, region.as_graph(), inputs, self.destination.properties)
        if kernel is not None:
            self.found.append((region, kernel))
            self.stored.update(region.results)
        return kernel is not None

    def _at_rest(self, operands: list[Node]) -> tuple[int, ...]:
        """The positions of those that a kernel may load while the kernel before it still runs.

        Whatever preceded this graph may be writing its inputs. But if an operand comes from a kernel of ours, all that
        has finished, as ours wait before they let the next start. The graph's own updates follow every read.
        """
        follows_a_kernel = any(a in self.stored or a.prim.kind not in (Kind.LIBRARY, Kind.GRAPH) for a in operands)
        return tuple(number for number, a in enumerate(operands) if follows_a_kernel and a.prim is INPUT)
