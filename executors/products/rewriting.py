"""Puts one node that launches a kernel in the place of each region."""

from collections.abc import Sequence
from dataclasses import replace

from executors.products.regions import Region
from executors.products.templates import GeneratedKernel
from prims.graph import PICK, Graph, Node, interpret, walk_back
from prims.prim import Kind, Prim

Found = Sequence[tuple[Region, GeneratedKernel]]


def _compute_by_prims(kernel: GeneratedKernel, operands: tuple) -> tuple:
    return tuple(interpret(kernel.graph.outputs, dict(zip(kernel.graph.inputs, operands))))


GENERATED = Prim(
    "generated",
    Kind.GRAPH,
    lambda kernel, operands: tuple(node.spec for node in kernel.graph.outputs),
    _compute_by_prims,
    "The outputs of `kernel.graph` on these operands, by a kernel that also makes that graph's updates.",
)


class _Copier:
    """Copies nodes of the old graph. A region's calls and results become its `GENERATED` node and picks of that."""

    def __init__(self, inputs: Sequence[Node], found: Found) -> None:
        self.new = {node: node for node in inputs}
        self._found = {node: (region, kernel) for region, kernel in found for node in (*region.results, *region.calls)}

    def sources(self, node: Node) -> Sequence[Node]:
        return self._found[node][0].operands if node in self._found else node.operands

    def copy(self, node: Node) -> None:
        """Copies its sources first. A region may read what came after its first call, which then moves up."""
        waiting = [node]
        while waiting:
            if waiting[-1] in self.new:
                waiting.pop()
            elif missing := [source for source in self.sources(waiting[-1]) if source not in self.new]:
                waiting += missing
            elif (ready := waiting.pop()) in self._found:
                self._launch(*self._found[ready])
            else:
                self.new[ready] = ready.copied(self.new)

    def _launch(self, region: Region, kernel: GeneratedKernel) -> None:
        operands = tuple(self.new[operand] for operand in region.operands)
        launch = Node(GENERATED, (kernel, operands), origin=region.calls[0].origin)
        self.new.update(dict.fromkeys(region.calls, launch))
        for number, result in enumerate(region.results):
            self.new[result] = Node(PICK, (launch, number), result.spec, result.origin)


def with_kernels(graph: Graph, found: Found) -> Graph:
    """The graph with a `GENERATED` node for each region, where the first of the region's calls was."""
    regions = [region for region, _ in found]
    made = {update for region in regions for update in region.updates}
    updates = [update for update in graph.updates if update not in made]
    effects = [*graph.effects, *(node for region in regions if region.updates for node in region.results)]
    ends = [*graph.outputs, *effects, *(node for update in updates for node in update)]
    copier = _Copier(graph.inputs, found)
    live = walk_back(ends, lambda node: False, copier.sources)
    for node in sorted({*live, *(region.calls[0] for region in regions)}, key=lambda node: node.number):
        copier.copy(node)
    return replace(graph, updates=updates, effects=effects).of(copier.new)
