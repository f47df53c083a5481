"""What is known before any trace to cut a graph: effects, library kernels, and operators that hold other graphs."""

import operator
from collections.abc import Sequence

import torch
from torch.fx import GraphModule, Node

from nvprims import torch_hooks
from nvprims.backend import nodes
from nvprims.backend.control_flow import LOOPS_AND_BRANCHES

_TRACED_OPERATORS = ("autograd_function_apply",)  # the higher-order ones that run as plain Python under a trace
_LIBRARY_OPERATORS = ("flex_attention", "triton_kernel_wrapper_mutation", "triton_kernel_wrapper_functional")
LIBRARY_CALL = "a library call: it has a kernel of its own"


def leaves_grad_mode(body: Sequence[Node]) -> bool:
    """Whether the nodes end with another grad mode than the present one, which Dynamo guards."""
    settings = [node.args[0] for node in body if nodes.name_of(node) == "_set_grad_enabled"]
    return bool(settings) and settings[-1] is not torch.is_grad_enabled()


def is_control_flow(node: Node) -> bool:
    """Whether `control_flow.py` can run it. A loop over no rows has results of no known shape."""
    if not torch_hooks.is_higher_order(node.target) or nodes.name_of(node) not in LOOPS_AND_BRANCHES:
        return False
    return all(type(n) is not int or n for each in nodes.tensors_of(node) for n in each.shape[:1])


def bodies_of(node: Node, graph: GraphModule) -> dict[Node, GraphModule]:
    held = {
        each: operator.attrgetter(str(each.target))(graph) for each in node.all_input_nodes if each.op == "get_attr"
    }
    return {each: body for each, body in held.items() if isinstance(body, GraphModule)}


def reason_to_cut(node: Node, graph: GraphModule) -> str | None:
    """None for a node that may be traced, and nothing for one that computes no tensor."""
    if torch_hooks.is_higher_order(node.target) and nodes.name_of(node) in _LIBRARY_OPERATORS:
        return LIBRARY_CALL
    if node.target is nodes.assign_data:
        return "a tensor's .data is assigned"
    if nodes.is_effect(node):
        computes = nodes.gives_tensors(node) and "state" not in nodes.name_of(node)
        return "it takes an object that a kernel cannot" if computes else ""
    if node.target is nodes.read_float:
        return "a tensor's data is read"
    if node.op == "call_module":
        return "Dynamo did not look into this module"
    if torch_hooks.is_higher_order(node.target) and nodes.name_of(node) not in _TRACED_OPERATORS:
        return "it is a higher-order operator"
    for body in bodies_of(node, graph).values():
        for inner in body.graph.nodes:
            if (reason := reason_to_cut(inner, body)) is not None or nodes.stream_of(inner) is not None:
                return reason or "its body has an effect"
    return None
