"""Gives a custom Function that Dynamo captured its second derivative back.

Dynamo traces `backward` with gradients off, and has its graph turn them off again. Without those two switches the graph
follows the engine's grad mode, as the Python does. That is the same only if the Python does not act on the grad mode:
Dynamo has left out its `no_grad` blocks, taken one side of its tests, and kept just the forward of Functions in it.
"""

import operator
from collections.abc import Iterator
from types import CodeType

from torch.fx import GraphModule, Node

from nvprims import torch_hooks
from nvprims.backend import nodes

_ACT_ON_GRAD_MODE = {
    *("no_grad", "enable_grad", "set_grad_enabled", "inference_mode", "is_grad_enabled", "requires_grad", "apply"),
    *("decorate_context", "forward"),  # the frames of `@no_grad()` and of an applied Function
}


def restore_grad_mode(application: Node, graph: GraphModule) -> None:
    """Call it while Dynamo compiles the frame. A backward that keeps its switches refuses a second derivative."""
    backward = operator.attrgetter(str(application.all_input_nodes[1].target))(graph)
    if ignores_grad_mode(application, backward):
        for switch in torch_hooks.grad_switches(backward):
            backward.graph.erase_node(switch)
        backward.recompile()


def ignores_grad_mode(application: Node, backward: GraphModule) -> bool:
    """While Dynamo compiles the frame: whether the graph of a Function's backward holds for both grad modes."""
    inlined = torch_hooks.inlined_code()
    if len(torch_hooks.grad_switches(backward)) != 2 or not inlined:
        return False
    outside = len(nodes.frames_of(application))
    frames = {frame for node in backward.graph.nodes for frame in nodes.frames_of(node)[outside:]}
    return _ACT_ON_GRAD_MODE.isdisjoint(_names_used(frames, inlined))


def _names_used(frames: set[nodes.Frame], inlined: list[CodeType]) -> set[str]:
    """Those of the frames' functions, and all in their code or in the inlined code that it names."""
    names = {frame.function for frame in frames}
    pending, seen = [code for code in inlined if any(_runs(code, frame) for frame in frames)], set()
    while pending:
        if (code := pending.pop()) not in seen:
            seen.add(code)
            own = set(_names_in(code))
            names |= own
            pending += [other for other in inlined if other.co_name in own]
    return names


def _runs(code: CodeType, frame: nodes.Frame) -> bool:
    return code.co_filename == frame.file and any(line == frame.line for *_, line in code.co_lines())


def _names_in(code: CodeType) -> Iterator[str]:
    yield from (*code.co_names, *code.co_freevars)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
