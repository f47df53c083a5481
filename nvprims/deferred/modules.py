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
from nvprims.deferred.handover import Handover
from nvprims.function.module import JittedModule

PATIENCE = 12  # calls that trace, of a module that keeps changing, before it is cheaper to defer its operations

_BY_KIND = BoundedCache(128)
_BY_MODULE: dict[int, tuple[weakref.ref, dict[Options, Handover]]] = {}  # by id, as a module may define equality


def forward_of(module: nn.Module, options: Options) -> Handover | None:
    """The `forward` of all modules like this one, or None for a module that is better left in the block."""
    function: Any = getattr(type(module), "forward", None)  # a scripted module's class has none to give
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
        if not torch_hooks.calls_forward_as_usual(type(module)):
            return None
        kind = function, options, _kind(module)
        forward = _BY_KIND.get(kind) or _BY_KIND.store(kind, Handover(function, options, PATIENCE, uses_dynamo=True))
        known[options] = forward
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
    parts: list[Any] = []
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
