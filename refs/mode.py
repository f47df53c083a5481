"""`TorchRefsMode`: torch calls run as refs.

Calls are caught below autograd, as ATen overloads. So torch parses the arguments, composes what it composes,
and derives the gradients, and the backward operations run as refs too.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, resolve_name

from refs.core.dispatch import Dispatcher, by_ref
from refs.core.eager import EAGER
from refs.core.registry import Ref
from refs.torch_hooks import has_subclass, honour_lazy_bits
from refs.tracing.proxy import Proxy

# These look after memory or answer for it, and have nothing to compute. Forward-mode differentiation calls several.
_BOOKKEEPING = {
    *("is_same_size", "is_set_to", "is_pinned", "record_stream"),
    *("_has_same_storage_numel", "_new_zeros_with_same_feature_meta"),
}


def call_function(func: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """Calls a torch function while a dispatch mode is active, under which `matrix_rank` would not write to `out`."""
    if func is not torch.linalg.matrix_rank or (out := kwargs.get("out")) is None:
        return func(*args, **kwargs)
    rank = func(*args, **(kwargs | {"out": None}))
    return (out if out.shape == rank.shape else out.resize_(rank.shape)).copy_(rank)


class _Operators(Dispatcher):
    def __init__(self, owner: "TorchRefsMode") -> None:
        super().__init__()
        self.owner = owner

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if Proxy in types:
            return op(*args, **kwargs)  # to the trace that is being recorded, which runs the same refs
        if has_subclass(types):
            return NotImplemented  # a tensor subclass goes first; its inner calls come back here
        if torch.Tag.inplace_view in op.tags:  # only the tensor's own shape changes, so nothing is computed
            return op(*args, **kwargs)
        if op._schema.is_mutable and op.overloadpacket.__name__.startswith("_foreach_"):
            torch.autograd.graph.increment_version(kwargs.get("out", args[0]))  # their kernels would have
        honour_lazy_bits()
        return self.dispatch(op, args, kwargs)

    def call(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        owner, caller = self.owner, self.owner._caller or op

        def run(function: Ref) -> Any:
            if owner.should_fallback_fn and owner.should_fallback_fn(owner, caller, function, args, kwargs):
                return op(*args, **kwargs)
            with torch._C.DisableTorchFunction():
                return EAGER.call(function, args, kwargs)

        def leave(reason: str) -> Any:
            marker = op.namespace == "profiler"  # as round an optimizer step
            if owner.strict and not marker and op.overloadpacket.__name__ not in _BOOKKEEPING:
                raise RuntimeError(f"no _refs support for {resolve_name(caller) or caller} ({op}): {reason}")
            return op(*args, **kwargs)

        return by_ref(op, run, leave)


class TorchRefsMode(TorchFunctionMode):
    """Sends torch functions, Tensor methods and ATen overloads to refs.

    An operation with no ref runs eagerly, or raises `RuntimeError` if `strict`. So does, strict or not, one for
    which `should_fallback_fn(mode, orig_func, func, args, kwargs)` is true: `orig_func` is the function that the
    user called, and `func` is the ref about to run.
    """

    def __init__(self, strict: bool = False, should_fallback_fn: Callable[..., bool] | None = None) -> None:
        super().__init__()
        self.strict, self.should_fallback_fn = strict, should_fallback_fn
        self._caller: Any = None
        self._exits: list[ExitStack] = []

    def __enter__(self) -> "TorchRefsMode":
        self._exits.append(ExitStack())
        self._exits[-1].enter_context(_Operators(self))
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._exits.pop().close()

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        outer, self._caller = self._caller, func
        try:
            return call_function(func, args, kwargs or {})
        finally:
            self._caller = outer
