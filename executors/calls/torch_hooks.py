"""The private parts of torch that tracing and serving a call need."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

any_autocast = torch._C._is_any_autocast_enabled
any_function_mode = torch._C._is_torch_function_mode_enabled
bump_versions = torch._C._increment_version
storage_address = torch._C._storage_address  # type: ignore[attr-defined]
deterministic = torch._C._get_deterministic_algorithms
graph_is_retained = torch._C._autograd._get_current_graph_task_keep_graph
without_autocast = torch._C._DisableAutocast
forward_ad = torch.autograd.forward_ad  # its `_current_level` is negative unless dual tensors may exist


def tensor_checker(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Tests in C++ that its arguments are distinct and like these, which it does not hold.

    It compares type, shape, strides, dtype, device, `requires_grad` and dispatch keys. The thread's own keys count
    too, so it fails under a dispatch mode, a `torch.func` transform or `torch.jit.trace`.
    """
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def hidden_from_dynamo(function: Any) -> Any:
    """Keeps `torch.compile` out of a function and all that it calls, at no cost per call and without importing it."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def has_backward_hooks(module: torch.nn.Module) -> bool:
    every = torch.nn.modules.module
    own = module._backward_hooks or module._backward_pre_hooks
    return bool(own or every._global_backward_hooks or every._global_backward_pre_hooks)


def version(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def has_memory(tensor: torch.Tensor) -> bool:
    """False for a batched or a known-zero tensor, which look ordinary."""
    return torch._C._has_storage(tensor) and not tensor._is_zerotensor()


def function_modes() -> list[Any]:
    """The active torch function modes, with a device in place of the one that `torch.device(...)` enters."""
    modes = torch.overrides._get_current_function_mode_stack() if any_function_mode() else []
    return [mode.device if type(mode).__name__ == "DeviceContext" else mode for mode in modes]


def interception() -> str | None:
    """What else wants to see each torch call on this thread, if anything does."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "a torch.func transform or forward-mode differentiation"
    if torch._C._get_tracing_state() is not None or torch.compiler.is_exporting():
        return "export"
    if torch._C._len_torch_dispatch_stack() or not all(type(mode) is torch.device for mode in function_modes()):
        return "a torch function or dispatch mode"
    return None


def only_shapes_wanted() -> bool:
    """Whether a fake mode is active, as when Dynamo runs the parts that it has cut a graph into for DDP."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def saving_is_hooked() -> bool:
    """Whether checkpointing or the like decides what happens to tensors saved for backward."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


@contextmanager
def without_saving_hooks() -> Iterator[None]:
    stack = []
    while (hooks := torch._C._autograd._top_saved_tensors_default_hooks(True)) is not None:
        stack.append(hooks)
        torch._C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(stack):
            torch._C._autograd._push_saved_tensors_default_hooks(*hooks)


def gradients(
    outputs: Sequence[Any], inputs: Sequence[Any], cotangents: Sequence[Any], create_graph: bool = False
) -> tuple:
    """As `torch.autograd.grad`, but on this thread, firing no tensor's hooks, and without importing SymPy."""
    with torch._C.DisableTorchFunction():
        hooks = [(tensor._backward_hooks, dict(tensor._backward_hooks)) for tensor in inputs if tensor._backward_hooks]
    for live, _ in hooks:
        live.clear()
    try:
        with torch.autograd.set_multithreading_enabled(False), torch.autograd.set_detect_anomaly(False):
            return torch.autograd.graph._engine_run_backward(
                tuple(outputs),
                tuple(cotangents),
                create_graph,
                create_graph,
                tuple(inputs),
                True,
                accumulate_grad=False,
            )
    finally:
        for live, kept in hooks:
            live.update(kept)


def raw_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python preamble, which serves only `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]
