"""The executor that runs prims one by one. It defines what every other executor must compute."""

from collections.abc import Sequence
from typing import Any

import torch

from executors import events
from executors.options import Options
from executors.program import Fallback, Program, Unsupported
from executors.torch_hooks import plain_calls
from prims.graph import INPUT, PICK, Graph, Node, interpret
from prims.prim import Kind, in_layout
from refs.tracing.fallback import FALLBACK, is_collective


def run_node(node: Node, args: tuple) -> Any:
    """Computes one node. The result has the node's strides, whatever PyTorch's kernel chose."""
    result = node.prim.run(args)
    return in_layout(result, node.spec.strides) if node.prim is PICK else result


# Other packages' operators that only multiply matrices. transformers calls these where it cannot call `_grouped_mm`.
_FOREIGN_PRODUCTS = ("transformers.grouped_mm_fallback.default", "transformers.grouped_mm_fallback_backward.default")


def as_fallback(node: Node, reason: str) -> Fallback:
    calls_operator = node.prim.kind is Kind.LIBRARY or node.prim is FALLBACK
    name = str(node.args[0]) if calls_operator else node.origin.name if node.origin else repr(node.prim)
    if node.prim is FALLBACK:
        reason = "a library call" if name in _FOREIGN_PRODUCTS else node.args[3]
    is_call = node.prim is FALLBACK and (name in _FOREIGN_PRODUCTS or is_collective(node.args[0]))
    library = node.prim.kind is Kind.LIBRARY or is_call
    return Fallback(name, reason, node.origin.location if node.origin else "", library)


def refuse_if_strict(fallbacks: Sequence[Fallback], options: Options) -> None:
    for fallback in fallbacks:
        if options.refuses(fallback.library):
            raise Unsupported(f"a strict run cannot leave {fallback.operation} to PyTorch: {fallback.reason}")


def evaluate(graph: Graph, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """Runs a graph of plain sizes with ordinary torch calls, so autograd can record it. It empties `inputs`."""
    known = dict(zip(graph.inputs, inputs, strict=True))
    inputs.clear()
    ends = [*graph.outputs, *graph.effects, *(node for update in graph.updates for node in update)]
    values = dict(zip(ends, interpret(ends, known, run_node)))
    sources = [values[value].clone() if value.root.prim is INPUT else values[value] for _, value in graph.updates]
    for (target, _), source in zip(graph.updates, sources):
        values[target].copy_(source)
    return [values[node] for node in graph.outputs]


def compile_aten(graph: Graph, fallbacks: list[Fallback] | None = None) -> Program:
    """`fallbacks` is what the program reports. By default that is the calls of operators."""

    def run(
        inputs: list[torch.Tensor], out: Sequence[torch.Tensor | None] | None = None, sizes: tuple[int, ...] = ()
    ) -> list:
        if events.listeners:
            events.ran(program)
        with plain_calls():
            results = evaluate(graph.with_sizes(sizes), inputs)
            return [r if o is None else o.copy_(r) for r, o in zip(results, out)] if out else results

    if fallbacks is None:
        calls = [node for node in graph.nodes if node.prim.kind is Kind.LIBRARY or node.prim is FALLBACK]
        fallbacks = [as_fallback(node, "a library call") for node in calls]
    program = Program(run, fallbacks=fallbacks, graph=graph)
    return program
