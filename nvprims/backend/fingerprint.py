"""A text that is equal for stretches of Dynamo's graphs that trace alike, in any process."""

import sys
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from nvprims import torch_hooks
from nvprims.backend import nodes
from nvprims.capture.allowed import ATOMS

_COVERED = ("torch", "nvprims", "_operator", "math", "builtins")  # a key has the releases of these


class _NotCovered(Exception):
    pass


def fingerprint(
    graph: GraphModule, body: Sequence[Node], inputs: Sequence[Node], outputs: Sequence[Node]
) -> str | None:
    """None if the nodes call Python that the text would not show, such as a custom operator's."""
    try:
        return _text(graph, body, inputs, outputs)
    except _NotCovered:
        return None


def _text(graph: GraphModule, body: Sequence[Node], inputs: Sequence[Node], outputs: Sequence[Node]) -> str:
    numbers = {node: number for number, node in enumerate((*inputs, *body))}

    def show(leaf: Any) -> str:
        if isinstance(leaf, Node):
            return f"%{numbers[leaf]}"
        if type(leaf) not in ATOMS:
            raise _NotCovered
        return repr(leaf)

    lines = [
        (node.op, _target(node, graph), map_aggregate((node.args, node.kwargs), show), nodes.location_of(node))
        for node in body
    ]
    return repr((lines, [numbers[node] for node in outputs]))


def _target(node: Node, graph: GraphModule) -> str:
    if node.op == "get_attr":
        body = graph.get_submodule(str(node.target))
        return _text(body, list(body.graph.nodes), [], [])  # type: ignore[arg-type, union-attr]
    if node.op == "call_method":
        method = getattr(torch.Tensor, str(node.target), None)
        if not (isinstance(method, (types.MethodDescriptorType, types.WrapperDescriptorType)) or _is_torch_s(method)):
            raise _NotCovered
        return str(node.target)
    return _function(node.target) if node.op == "call_function" else ""


def _is_torch_s(function: Any) -> bool:
    return isinstance(function, types.FunctionType) and function.__code__.co_filename.startswith(
        torch_hooks.TORCH_FOLDER
    )


def _function(function: Any) -> str:
    if torch_hooks.is_operator(function):
        if not str(function).startswith("aten."):
            raise _NotCovered
        return str(function)
    owner, name = getattr(function, "__objclass__", None), getattr(function, "__name__", "")
    module = getattr(owner or function, "__module__", None) or ""
    homes = (owner, sys.modules.get(module), torch.Tensor, torch.fft, torch.linalg, torch.special)
    is_named = any(getattr(home, known, None) is function for home in homes for known in (name, name.partition("_")[2]))
    is_patch = module.startswith("torch") and hasattr(function, "__code__") and not _is_torch_s(function)
    if module.partition(".")[0] not in _COVERED or not is_named or is_patch:
        raise _NotCovered
    return f"{module}.{getattr(function, '__qualname__', '')}.{name}"
