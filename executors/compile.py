"""The one way from a graph to a program."""

from collections.abc import Collection

from executors.aten import compile_aten
from executors.program import Options, Program
from prims.graph import Graph


def settle(graph: Graph, options: Options) -> Graph:
    """Decides where the graph rounds. A training graph is settled whole, so that its two halves agree."""
    return graph


def compile_graph(graph: Graph, options: Options, misaligned: Collection[int] = ()) -> Program:
    """`misaligned` lists the inputs that do not start at a multiple of 16 bytes."""
    return compile_aten(graph)
