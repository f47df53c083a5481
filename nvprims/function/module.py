"""A jitted module is the module itself with another `forward`: the two share one `__dict__`.

So parameters, buffers, `state_dict` keys, hooks, attributes and `training` cannot drift apart.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from executors.options import Options


class JittedModule:
    __slots__ = ()
    _original: torch.nn.Module
    _forward: Any
    _patch: Any  # the `forward` in the shared `__dict__` when that was jitted, if any
    _in_front: Any

    @property
    def forward(self) -> Callable[..., Any]:
        if is_dynamo_compiling() and self._in_front is None and "forward" not in self.__dict__:
            return super().forward  # type: ignore[misc]
        jitted = getattr(self, "_forward", None)  # a replica, made by copying `__dict__`, has none
        if jitted is None:
            return super().forward  # type: ignore[misc]
        if self.__dict__.get("forward") is not self._patch:  # the original has been given another `forward`
            _compile_forward(self, type(jitted), jitted._options)
        return self._in_front or self._forward

    @forward.setter
    def forward(self, function: Callable[..., Any]) -> None:
        """Libraries wrap a model's `forward` this way. The original keeps its own, which the wrapped one runs."""
        object.__setattr__(self, "_in_front", function)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return wrap_module, (self._original, type(self._forward), self._forward._options)

    __deepcopy__ = None  # copying goes through `__reduce_ex__`, whatever the module's own class does


@functools.lru_cache(maxsize=256)
def _jitted_class(kind: type) -> type:
    members = {"__slots__": ("_original", "_forward", "_patch", "_in_front"), "__module__": kind.__module__}
    return type(kind)(kind.__name__, (JittedModule, kind), members)


def wrap_module(module: Any, jitted: Callable[..., Any], options: Options) -> torch.nn.Module:
    wrapper: Any = object.__new__(_jitted_class(module.__class__))
    object.__setattr__(wrapper, "__dict__", module.__dict__)
    object.__setattr__(wrapper, "_original", module)
    object.__setattr__(wrapper, "_in_front", None)
    _compile_forward(wrapper, jitted, options)
    return wrapper


def _compile_forward(wrapper: Any, jitted: Callable[..., Any], options: Options) -> None:
    object.__setattr__(wrapper, "_patch", wrapper.__dict__.get("forward"))
    object.__setattr__(wrapper, "_forward", jitted(wrapper._original.forward, options))
