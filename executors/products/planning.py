"""The driver's way in: puts generated kernels in the place of library calls, and turns them into launches."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import prims
from executors.cuda.source import KernelSource
from executors.options import Options
from executors.passes.legalize import Destination
from executors.products.attention_regions import AttentionFinder
from executors.products.product_regions import ProductFinder
from executors.products.regions import Surroundings
from executors.products.rewriting import GENERATED as GENERATED
from executors.products.rewriting import with_kernels
from executors.products.templates import GeneratedKernel
from executors.program import Kernel
from prims.graph import PICK, Graph, Node
from prims.prim import Kind


def generate_library_calls(
    graph: Graph, destination: Destination, options: Options, misaligned: Collection[int]
) -> Graph:
    """Replaces products of few rows and attention for few queries, with the work around them, by `GENERATED` nodes.

    Under `numerics="eager"` they stay the very kernels that eager runs.
    """
    calls = [node for node in graph.nodes if node.prim in (prims.matmul, prims.attention)]
    if not calls or options.numerics == "eager":
        return graph
    around = Surroundings(graph, destination, {graph.inputs[i] for i in misaligned})
    finders = {prims.matmul: ProductFinder(around).visit, prims.attention: AttentionFinder(around, options).visit}
    for call in calls:
        finders[call.prim](call)
    return with_kernels(graph, around.found) if around.found else graph


def bind(node: Node, picks: Sequence[Node], after: Collection[int]) -> tuple[KernelSource, list[Node], Kernel, int]:
    """For a `GENERATED` node and its picks: the source, the buffers to allocate, the report, the blocks per SM.

    `after` has the numbers of the kernels that it reads from.
    """
    kernel: GeneratedKernel = node.args[0]
    picked = {pick.args[1]: pick for pick in picks}
    results = [picked.get(number) or Node(PICK, (node, number)) for number in range(len(node.spec))]
    buffers = [*node.args[1], *results]
    assert all(buffer.root is buffer for buffer in buffers), "a pass has made a view of a generated kernel's operand"
    parameters = [p._replace(source=buffers[p.source]) if p.kind == "pointer" else p for p in kernel.source.parameters]
    origins = [inner.origin for inner in kernel.graph.nodes if inner.origin and inner.prim.kind is not Kind.VIEW]
    report = Kernel(
        name=kernel.source.code.name,
        source=kernel.source.code.text,
        schedule=kernel.grid.description,
        bytes_moved=sum(buffer.nbytes for buffer in buffers),
        operations=tuple(dict.fromkeys(origin.name for origin in origins)),
        locations=tuple(dict.fromkeys(origin.location for origin in origins if origin.location)),
        cuts=tuple(f"after kernel {number}: it needs the finished result of all blocks" for number in sorted(after)),
        after=tuple(sorted(after)),
    )
    return replace(kernel.source, parameters=parameters), results, report, kernel.grid.blocks_per_sm
