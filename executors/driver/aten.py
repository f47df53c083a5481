"""The executor that runs prims one by one. It defines what every other executor must compute."""

from collections.abc import Sequence
from typing import Any

import torch

from executors.program import Fallback, Program
from prims.graph import INPUT, PICK, Graph, Node
from prims.prim import Kind, in_layout, substitute
from refs.tracing.fallback import FALLBACK


def run_node(node: Node, args: tuple) -> Any:
    """Computes one node. The result has the node's strides, whatever PyTorch's kernel chose."""
    result = node.prim.run(args)
    return in_layout(result, node.spec.strides) if node.prim is PICK else result


def as_fallback(node: Node, reason: str) -> Fallback:
    calls_operator = node.prim.kind is Kind.LIBRARY or node.prim is FALLBACK
    name = str(node.args[0]) if calls_operator else node.origin.name if node.origin else repr(node.prim)
    reason = node.args[3] if node.prim is FALLBACK else reason
    return Fallback(name, reason, node.origin.location if node.origin else "", node.prim.kind is Kind.LIBRARY)


def evaluate(graph: Graph, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """Runs a graph with ordinary torch calls, so autograd can record it."""
    values: dict[Node, Any] = dict(zip(graph.inputs, inputs, strict=True))
    inputs.clear()
    ends = {*graph.outputs, *(node for update in graph.updates for node in update)}
    last_user = {operand: node for node in graph.nodes for operand in node.operands if operand not in ends}
    for node in graph.nodes:
        if node.prim is not INPUT:
            values[node] = run_node(node, substitute(node.args, Node, values.__getitem__))
            for operand in node.operands:
                if last_user.get(operand) is node:
                    values.pop(operand, None)
    sources = [values[value].clone() if value.root.prim is INPUT else values[value] for _, value in graph.updates]
    for (target, _), source in zip(graph.updates, sources):
        values[target].copy_(source)
    return [values[node] for node in graph.outputs]


def compile_aten(graph: Graph) -> Program:
    def run(inputs: list[torch.Tensor], out: Sequence[torch.Tensor | None] | None = None) -> list:
        with torch.no_grad(), torch._C._DisableAutocast():
            results = evaluate(graph, inputs)
            return [r if o is None else o.copy_(r) for r, o in zip(results, out)] if out else results

    calls = [node for node in graph.nodes if node.prim.kind is Kind.LIBRARY or node.prim is FALLBACK]
    return Program(run, fallbacks=[as_fallback(node, "a library call") for node in calls])
