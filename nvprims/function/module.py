"""A jitted module is the module itself with another `forward`: the two share one `__dict__`.

So parameters, buffers, `state_dict` keys, hooks, attributes and `training` cannot drift apart. They also change class
together, as a lazy module, a parametrisation or FSDP makes a module do.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, cast

import torch
from torch.compiler import is_dynamo_compiling

from executors.options import Options
from nvprims.capture.allowed import Transparent
from nvprims.function.jitted import Jitted, rebuilding

_set = object.__setattr__
_set_class = vars(object)["__class__"].__set__


class JittedModule(Transparent, torch.nn.Module):
    __slots__ = ("_original", "_forward", "_source", "_in_front")
    _original: torch.nn.Module
    _forward: Any  # a `Jitted`, which a type checker would bind to the instance
    _source: Any  # the original's `forward`, as its `__dict__` or its class had it when it was jitted
    _in_front: Any
    _inner = "_traced"

    @property
    def forward(self) -> Callable[..., Any]:  # type: ignore[override]
        if is_dynamo_compiling() and self._in_front is None and "forward" not in self.__dict__:
            return super().forward
        if _source_of(self._original) is not self._source:
            _follow_original(self, self._forward._options)
        return self._in_front or self._forward

    @forward.setter
    def forward(self, function: Callable[..., Any]) -> None:
        """Libraries wrap a model's `forward` this way. The original keeps its own, which the wrapped one runs."""
        _set(self, "_in_front", function)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._original)

    @__class__.setter
    def __class__(self, kind: type) -> None:
        self._original.__class__ = kind
        _follow_original(self, self._forward._options)

    @property
    def _traced(self) -> Any:
        """What a proof has to cover when another jitted function reaches this module."""
        return self._original, self._in_front

    def _replicate_for_data_parallel(self) -> torch.nn.Module:
        replica = self._original._replicate_for_data_parallel()
        wrapper: Any = wrap_module(replica, self._forward._options)
        _set(wrapper, "_forward", self._forward.bound_to(replica.forward))
        return wrapper

    def __reduce_ex__(self, protocol: Any) -> Any:
        return rebuilding(self._original, self._forward._options)

    __deepcopy__ = None  # copying goes through `__reduce_ex__`, whatever the module's own class does


@functools.lru_cache(maxsize=256)
def _jitted_class(kind: Any) -> type:
    return type(kind)(kind.__name__, (JittedModule, kind), {"__slots__": (), "__module__": kind.__module__})


def wrap_module(module: torch.nn.Module, options: Options) -> torch.nn.Module:
    wrapper: Any = object.__new__(_jitted_class(cast(Hashable, type(module))))
    _set(wrapper, "__dict__", module.__dict__)
    _set(wrapper, "_original", module)
    _set(wrapper, "_in_front", None)
    _follow_original(wrapper, options)
    return wrapper


def _source_of(module: torch.nn.Module) -> Any:
    return module.__dict__.get("forward") or type(module).forward


def _follow_original(wrapper: Any, options: Options) -> None:
    original = wrapper._original
    _set_class(wrapper, _jitted_class(cast(Hashable, type(original))))
    _set(wrapper, "_source", _source_of(original))
    _set(wrapper, "_forward", Jitted(original.forward, options))
