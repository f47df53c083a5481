"""The private parts of torch that tracing needs."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

_C: Any = torch._C

push_mode = _C._push_on_torch_dispatch_stack
pop_mode = _C._pop_torch_dispatch_stack


def saving_is_hooked() -> bool:
    """Whether checkpointing or the like decides what happens to tensors saved for backward."""
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


is_transformed = _C._functorch.is_functorch_wrapped_tensor


def is_fake(kind: type) -> bool:
    return issubclass(kind, torch._subclasses.FakeTensor)


def tensors_are_fake() -> bool:
    """Whether a fake mode is active, as when a subclass works out a result's shape."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


_SPARE_KEY = "TESTING_ONLY_GenericMode"  # it lies above autocast and autograd, and nothing else registers for it
_libraries: list[torch.library.Library] = []  # registrations last as long as these


def overrides(functions: dict[Any, Callable[..., Any]]) -> Callable[[], AbstractContextManager]:
    """Makes a context in which each ATen overload calls its function, with torch's own kernel as a first argument.

    The operands have been through autocast, whose kernels call the operator anew.
    """
    key = _C._parse_dispatch_key(_SPARE_KEY)

    def kernel(op: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        native = partial(op.redispatch, keys.remove(key))
        if keys.has(_C.DispatchKey.AutocastCPU) or keys.has(_C.DispatchKey.AutocastCUDA):
            return native(*args, **kwargs)
        return functions[op](native, *args, **kwargs)

    others, own = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend((others, own))
    others.fallback(torch.library.fallthrough_kernel, _SPARE_KEY)
    for op in functions:
        own.impl(op, partial(kernel, op), _SPARE_KEY, with_keyset=True)
    return partial(_C._IncludeDispatchKeyGuard, key)
