"""The sweep that says which nodes PyTorch keeps, and rewrites each other node until it has a direct lowering.

The rules that it applies are listed in `pipeline.py`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import torch

import prims
from executors.options import Options
from executors.target import Properties
from prims.graph import PICK, Graph, Node, Origin, ancestors
from prims.prim import Kind, Prim, Spec

T = TypeVar("T")
_OPAQUE = (Kind.LIBRARY, Kind.GRAPH)


@dataclass(frozen=True)
class Destination:
    """Where a graph's kernels will run."""

    device: torch.device
    properties: Properties
    cannot_generate: Callable[[Node], str | None]  # why the code generator has nothing for a node, if so


@dataclass
class Legalized:
    """A graph that is ready for fusion, and what fusion must know about its nodes."""

    graph: Graph
    extern_calls: dict[Node, str] = field(default_factory=dict)  # what PyTorch runs, and why; "" if it is no fallback
    unrolled: set[Node] = field(default_factory=set)  # reductions that are written out as elementwise work
    forced: set[Node] = field(default_factory=set)  # must reach memory
    aliases: dict[Node, Node] = field(default_factory=dict)  # scatters, and the input whose memory each one takes over


class Sweep:
    """What the rules of one sweep share. `graph` is the graph as it was before the sweep."""

    def __init__(self, graph: Graph, destination: Destination, options: Options) -> None:
        self.graph, self.destination, self.options = graph, destination, options
        self.result = Legalized(graph)
        self._origin: Origin | None = None
        self._analyses: dict[Callable, Any] = {}

    def make(self, prim: Prim, *args: Any) -> Node:
        """A new node, credited to the same torch call as the one being rewritten."""
        return Node(prim, args, origin=self._origin)

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if node.dtype is dtype else self.make(prims.convert_element_type, node, dtype)

    def analysis(self, compute: Callable[["Sweep"], T]) -> T:
        """`compute(self)`, worked out once for the sweep."""
        if compute not in self._analyses:
            self._analyses[compute] = compute(self)
        return self._analyses[compute]

    def run(self, rules: Sequence["Rule"]) -> None:
        def rewrite(old: Node, node: Node) -> Node:
            self._origin = node.origin
            if (reason := self.why_extern(old)) is not None:
                self.result.extern_calls[node] = reason
            elif node.prim.kind is not Kind.VIEW and node.numel:
                for rule in rules:
                    if (new := rule(old, node, self)) is not None:
                        return new
            return node

        self.result.graph = self.graph.rewrite(rewrite)

    def why_extern(self, node: Node) -> str | None:
        """None if a kernel computes the node. Else why PyTorch does, or "" where that is no loss."""
        if node.prim.kind is Kind.LIBRARY:
            return "" if node.prim is prims.reinterpret else "a library call: PyTorch's kernel is the fastest there is"
        if node.prim.kind is Kind.GRAPH or node.prim is prims.seed:
            return "" if node.prim in (PICK, prims.seed) else "it has no ref"
        if node.prim.kind is Kind.VIEW:
            return None
        if node.spec.device != self.destination.device:
            return self._why_elsewhere(node)
        if node.prim is prims.scatter and self.options.deterministic:
            return "deterministic algorithms are on, and a generated scatter is not deterministic"
        return self.destination.cannot_generate(node)

    def _why_elsewhere(self, node: Node) -> str | None:
        """For a node on another device. Arithmetic on host scalars goes into the kernels, if only they need it."""
        is_scalar = node.spec.device.type == "cpu" and all(a.numel == 1 for a in (node, *node.operands))
        if not is_scalar:
            return f"it runs on {node.spec.device}, and the kernels on {self.destination.device}"
        if node.prim.kind is not Kind.ELEMENTWISE or node in self._needed_on_host:
            return ""
        return "" if self.destination.cannot_generate(node) else None

    @cached_property
    def _needed_on_host(self) -> set[Node]:
        graph, device = self.graph, self.destination.device
        wanted = [*graph.outputs, *(node for update in graph.updates for node in update)]
        wanted += [a for node in graph.nodes if node.prim.kind in _OPAQUE for a in node.operands]
        on_host = [node for node in wanted if isinstance(node.spec, Spec) and node.spec.device != device]
        return set(ancestors(on_host, lambda node: node.prim.kind in _OPAQUE))


# Takes a node of the old graph, and its copy on the rewritten operands. Returns its replacement, or None to pass.
Rule = Callable[[Node, Node, Sweep], Node | None]
