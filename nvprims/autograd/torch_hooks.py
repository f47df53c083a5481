"""The private parts of torch's autograd that this folder needs."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch

_C: Any = torch._C

set_grad_enabled = _C._set_grad_enabled
backward_task = _C._current_graph_task_id
after_backward = torch.autograd.Variable._execution_engine.queue_callback
runs_whole_graph = torch.autograd._is_checkpoint_valid  # false under `autograd.grad` and `backward(inputs=...)`
saving_hooks = partial(_C._autograd._top_saved_tensors_default_hooks, False)  # (pack, unpack), or None
push_saving_hooks = _C._autograd._push_saved_tensors_default_hooks
pop_saving_hooks = _C._autograd._pop_saved_tensors_default_hooks
version_of = _C.TensorBase._version.__get__

_ENGINE = torch.autograd.graph._engine_run_backward.__code__
_APPLY = torch.autograd.Function.apply.__func__  # type: ignore[attr-defined]


def will_run(node: Any) -> bool:
    """Whether the current backward runs this node, or takes the gradient that arrives at it."""
    try:
        return _C._will_engine_execute_node(node)
    except RuntimeError:  # it refuses just the leaves that `autograd.grad` was asked about
        return True


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def requested_nodes() -> list[Any] | None:
    """The nodes behind the `inputs` of every backward that Python has under way, or None if it has none.

    The engine does not tell a node whose gradient is asked for from one that it only passes through.
    """
    calls = [frame for top in sys._current_frames().values() for frame in _frames(top) if frame.f_code is _ENGINE]
    inputs = [each for call in calls for each in call.f_locals["args"][3]]
    return [each.grad_fn if isinstance(each, torch.Tensor) else each.node for each in inputs] if calls else None


def on_hooking(function: type[torch.autograd.Function], notify: Callable[[Any], None]) -> None:
    """Calls `notify(node)` whenever a hook is put on a node of this Function, or on a tensor that comes from it."""
    kind = function._backward_cls  # type: ignore[attr-defined]

    def announced(method: Callable[..., Any]) -> Callable[..., Any]:
        def register(node: Any, hook: Any) -> Any:
            notify(node)
            return method(node, hook)

        return register

    for name in ("_register_hook_dict", "register_hook", "register_prehook"):
        setattr(kind, name, announced(getattr(kind, name)))


def is_custom(node: Any) -> bool:
    """Whether it belongs to a user's Function. That of a `torch.library` operator comes with calling the operator."""
    if not isinstance(node, torch.autograd.function.BackwardCFunction):
        return False
    return not _is_implicit(node._forward_cls)  # type: ignore[attr-defined]


def _is_implicit(function: type) -> bool:
    return function.__name__.startswith("GeneratedBackwardFor") or function.__name__ == "_Computed"


def running_functions() -> list[FrameType]:
    """The frames in which this thread applies a custom Function, outermost first."""
    if _C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():  # a Function's forward turns that off
        return []
    frames = [frame for frame in _frames(sys._getframe(1)) if frame.f_code is _APPLY.__code__]
    return [frame for frame in reversed(frames) if not _is_implicit(frame.f_locals["cls"])]


class Application(NamedTuple):
    kind: type
    function: Callable[..., Any]
    args: tuple
    kwargs: dict[str, Any]


def application_in(frame: Any) -> Application:
    """The call that a frame of `running_functions` stands for."""
    own, outer = frame.f_locals, frame.f_back.f_locals
    if type(outer.get("self")).__name__ == "AutogradFunctionApply":  # Dynamo's Function keeps tensors in its closure
        return Application(
            own["cls"], outer["self"], (outer["fwd"], outer["bwd"], *outer["fwd_args"]), outer["fwd_kwargs"]
        )
    return Application(own["cls"], partial(_APPLY, own["cls"]), own["args"], own["kwargs"])


def autocast_around_function() -> list[tuple[str, torch.dtype]]:
    """From within a dispatch mode: the devices on which the running Function was called under autocast."""
    devices = {
        frame.f_locals["device_type"]
        for frame in _frames(sys._getframe(1))
        if frame.f_code.co_name == "decorate_fwd" and frame.f_locals.get("autocast_context")  # `custom_fwd` hides it
    }
    with _C._RestorePythonTLSSnapshot():
        devices |= {device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)}
    return [(device, torch.get_autocast_dtype(device)) for device in sorted(devices)]
