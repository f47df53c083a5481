"""Chooses the module calls that the mode hands to `jit`, and keeps what `jit` made of them. It holds no module.

A module that is not handed over runs as the rest of the block does, and its submodules get their own turn.
"""

import types
import weakref
from collections.abc import Hashable
from itertools import chain
from typing import Any

import torch
from torch import nn

from executors.cache import BoundedCache
from executors.options import Options
from nvprims import torch_hooks
from nvprims.function.jitted import Jitted
from nvprims.function.module import JittedModule

MOST_TRACING_CALLS = 12  # of a module that keeps changing, before it is cheaper to defer its operations
CALLS_PER_TRACE = 256  # that earn a module one more of those


class Declined(Exception):
    """`jit` would run the whole call eagerly. Nothing of it has run."""


class Forward(Jitted):
    """The `forward` of all modules that are alike. Once it has a `refusal`, their calls are handed over no more."""

    def __init__(self, function: types.FunctionType, options: Options) -> None:
        super().__init__(function, options)
        self.refusal = ""
        self._allowance: float = MOST_TRACING_CALLS

    def review(self, traced: bool) -> None:
        """After a call that has returned."""
        self._allowance = min(MOST_TRACING_CALLS, self._allowance + (-1 if traced else 1 / CALLS_PER_TRACE))
        if self._allowance <= 0:
            self.refusal = "it had to be traced again and again"

    def _run_eagerly(self, reason: str, args: Any, kwargs: Any, warns: bool) -> Any:
        raise Declined(reason if warns else "")  # without a reason, the next call may fare better

    def _note_eager(self, reason: str, warns: bool) -> None:
        self.refusal = reason
        super()._note_eager(reason, warns=False)


_BY_KIND = BoundedCache(1024)
_BY_MODULE: dict[int, tuple[weakref.ref, dict[Options, Forward]]] = {}  # by id, as a module may define equality


def forward_of(module: nn.Module, options: Options) -> Forward | None:
    """None for a module that is better left in the block."""
    function: Any = type(module).forward
    if type(function) is not types.FunctionType or "forward" in vars(module) or torch_hooks.has_hooks(module):
        return None
    if _is_layer_or_wrapper(module, function.__module__ or ""):
        return None
    key = id(module)
    if key not in _BY_MODULE:
        _BY_MODULE[key] = weakref.ref(module, lambda _, forget=_BY_MODULE.pop: forget(key, None)), {}  # type: ignore[misc]
    known = _BY_MODULE[key][1]
    forward = known.get(options)
    if forward is None or forward.__wrapped__ is not function:
        kind = function, options, _kind(module)
        forward = known[options] = _BY_KIND.get(kind) or _BY_KIND.store(kind, Forward(function, options))
    return forward


def _is_layer_or_wrapper(module: nn.Module, origin: str) -> bool:
    """One of torch's layers is one operation, which fuses with those around it. Its modules outside `nn.modules`
    communicate, trace or export, and call the model itself in their turn.
    """
    if origin.startswith("torch.nn.modules."):
        return next(module.children(), None) is None
    return origin.startswith("torch.")


def _kind(model: nn.Module) -> Hashable:
    """Sorts modules, so that the layers of a stack, or a module that is made anew for each step, are traced once.

    It decides nothing: `jit` guards all that a trace has assumed.
    """
    parts: list[Hashable] = []
    for name, module in model.named_modules():
        parts += [name, type(module), *(value for value in vars(module).values() if type(value) in (int, str))]
    tensors = chain(model.parameters(), model.buffers())
    return *parts, *(tensor.shape for tensor in tensors if not (nn.parameter.is_lazy(tensor) or tensor.is_nested))


def is_compiled(module: nn.Module) -> bool:
    """Whether the user has compiled it already, so that it only has to be left alone."""
    return isinstance(module, JittedModule) or torch_hooks.is_compiled_module(module)


def works_on(device_types: tuple[str, ...], module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> bool:
    """Whether an argument, or else the module's first tensor, is on a device of these types."""
    for value in chain(args, kwargs.values()):
        if isinstance(value, torch.Tensor) and value.device.type in device_types:
            return True
    first: torch.Tensor | None = next(chain(module.parameters(), module.buffers()), None)
    return first is not None and first.device.type in device_types
