"""Sorts the nodes of a graph that Dynamo captured: what computes, what sets up a context, and what has an effect.

A node may be traced only if it is seen to compute a tensor or a number. Any other is taken for an effect, which PyTorch
runs in its place on every call. That covers whichever way a release spells a stream wait, a seed or a setting.
"""

import math
import operator
import re
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from nvprims import torch_hooks
from refs.torch_hooks import tree_leaves
from refs.tracing.wrappers import is_wrapper

_FRAME = re.compile(r'File "(.*)", line (\d+), in (.*)')
_NUMBERS = (bool, int, float, complex, torch.SymInt, torch.SymFloat, torch.SymBool)
_PLAIN = (*_NUMBERS, torch.Tensor, type(None), str, slice, type(...), torch.dtype, torch.device, torch.layout)
_ARITHMETIC = (operator.add.__module__, math.__name__, "builtins")
_QUESTION = re.compile(r"_?(get|is|has|can)_\w+|\w+_(enabled|allowed|count)|current_(device|accelerator)\w*|version")
_CHECKS = ("_assert", "_check", "_functional_assert", "sym_constrain")

# Each opens a context that a later node closes, and that node takes its result.
OPENERS = {"_enter_autocast": "_exit_autocast", "_enter_inference_mode": "_exit_inference_mode"}
# Each sets a switch of the thread, whatever it was before.
SWITCHES = ("_set_grad_enabled", "_sdpa_kernel")
# These make up `torch.func`'s transforms. All between the two ends of one is traced together, or not at all.
_TRANSFORM_STARTS = ("_increment_nesting", "_enter_dual_level", "_saved_tensors_hooks_disable")
_TRANSFORM_ENDS = ("_decrement_nesting", "_exit_dual_level", "_saved_tensors_hooks_enable")
_TRANSFORM_STEPS = (
    *("lazy_load_decompositions", "set_inplace_requires_grad_allowed", "_set_fwd_grad_enabled"),
    *("_maybe_load_decompositions", "pop_dynamic_layer_stack", "push_dynamic_layer_stack"),
)
_HELPERS = (*OPENERS, *OPENERS.values(), *SWITCHES, *_TRANSFORM_STEPS, "_backend_from_string")


def name_of(node: Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", str(node.target))


class Frame(NamedTuple):
    file: str
    line: int
    function: str


def frames_of(node: Node) -> list[Frame]:
    """The stack at which Dynamo made the node, outermost first."""
    return [Frame(file, int(line), name) for file, line, name in _FRAME.findall(node.meta.get("stack_trace") or "")]


def location_of(node: Node) -> str:
    """The user's line: the innermost that is not torch's own, if there is one."""
    frames = frames_of(node)
    own = [frame for frame in frames if not frame.file.startswith(torch_hooks.TORCH_FOLDER)] or frames
    return f"{own[-1].file}:{own[-1].line}" if own else ""


def example_of(node: Node) -> Any:
    """What Dynamo expects the node to give: a fake tensor whose symbolic sizes say which dims vary, or the like."""
    return node.meta.get("example_value", node.meta.get("val"))


def stream_of(node: Node) -> int | None:
    """Dynamo's number for the stream of the `with` block that the node was in."""
    return node.meta.get("custom", {}).get("stream")


def tensors_of(node: Node) -> list[torch.Tensor]:
    """Dynamo's examples of those that it gives."""
    return [leaf for leaf in tree_leaves(example_of(node)) if isinstance(leaf, torch.Tensor)]


def requires_grad(node: Node) -> bool:
    return any(tensor.requires_grad for tensor in tensors_of(node))


def shows_gradients(node: Node) -> bool:
    """Whether the user may come to see the gradients of its operands."""
    return node.op == "output" or any(word in name_of(node) for word in ("hook", "grad", "backward"))


def gives_tensors(node: Node) -> bool:
    return bool(tensors_of(node))


def is_object(node: Node) -> bool:
    """Whether its value is a stream, an event, a generator or the like."""
    return not is_group(node) and not all(isinstance(leaf, _PLAIN) for leaf in tree_leaves(example_of(node)))


def is_wrapped(node: Node) -> bool:
    """Whether its value is of a tensor subclass that can be taken apart."""
    return is_wrapper(example_of(node))


def has_guarded_form(node: Node) -> bool:
    """Whether Dynamo makes sure that such a value differs from call to call in its contents only."""
    example = example_of(node)
    return node.op == "placeholder" and is_wrapper(example) and all(type(n) is int for n in example.shape)


def is_group(node: Node) -> bool:
    """Whether its value is a process group or a device mesh, which only says who takes part in a collective."""
    return torch_hooks.real_class_name(example_of(node)) in ("DeviceMesh", "ProcessGroup")


def is_on_gpu(node: Node) -> bool:
    return any(tensor.is_cuda for tensor in tensors_of(node))


def transform_depth_change(node: Node) -> int:
    return name_of(node).endswith(_TRANSFORM_STARTS) - name_of(node).endswith(_TRANSFORM_ENDS)


def is_helper(node: Node) -> bool:
    """Whether it only sets up how other nodes compute."""
    return node.op == "call_function" and (name_of(node) in _HELPERS or transform_depth_change(node) != 0)


def is_idle(node: Node) -> bool:
    """Whether it has no effect and no use.

    Making a module leaves such a node in the graph, and so does a question whose answer Dynamo has built in.
    """
    if node.op != "call_function" or node.users:
        return False
    is_torch = str(getattr(node.target, "__module__", "")).startswith(
        ("torch.cuda", "torch.backends", "torch.accelerator")
    )
    return name_of(node) == "_log_api_usage_once" or (is_torch and bool(_QUESTION.fullmatch(name_of(node))))


def read_float(tensor: torch.Tensor) -> torch.Tensor:
    """`item()`, with its result kept as Dynamo keeps a float that changes."""
    return torch.tensor(tensor.item(), dtype=torch.float64, device="cpu")


def assign_data(tensor: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    tensor.data = data
    return tensor


def is_float(node: Node) -> bool:
    """Whether it is a changing float, or arithmetic on such. Each piece computes those for itself."""
    if node.op == "placeholder" or not isinstance(example_of(node), torch.SymFloat):
        return False
    if node.target == "item":
        source = node.all_input_nodes[0]
        return source.target is read_float or (source.op == "placeholder" and torch_hooks.stands_for_float(source))
    return getattr(node.target, "__module__", None) in _ARITHMETIC and all(map(is_float, node.all_input_nodes))


def is_effect(node: Node) -> bool:
    if node.op in ("placeholder", "get_attr", "output") or is_helper(node):
        return False
    name, operands = name_of(node), node.all_input_nodes
    if getattr(node.target, "namespace", None) in ("streams", "profiler") or str(node.target).startswith("streams."):
        return True
    if is_object(node) or any(is_object(each) and each.op != "get_attr" and not is_helper(each) for each in operands):
        return True
    if "rng_state" in name or name in ("manual_seed", "seed"):
        return True
    if gives_tensors(node) or getattr(node.target, "__module__", None) in _ARITHMETIC or name.startswith(_CHECKS):
        return False
    if any(map(gives_tensors, operands)):  # an update in place, or a question about a shape
        return False
    return not (operands and isinstance(example_of(node), (*_NUMBERS, tuple)))
