"""The one route from an ATen call to the refs: its own ref, else its parts if it is a composite, else PyTorch."""

from collections.abc import Callable
from typing import Any, TypeVar

from refs.core.registry import Ref, lookup
from refs.core.value import NoRef
from refs.torch_hooks import OpOverload, TorchDispatchMode, decompose, is_composite, pop_mode, push_mode

T = TypeVar("T")


def by_ref(op: OpOverload, run: Callable[[Ref], T], leave: Callable[[str], T]) -> T:
    """`run(ref)`, or `leave(reason)` if the operator has no ref or its ref declines the call."""
    function = lookup(op)
    if function is None:
        return leave("it has no ref")
    try:
        return run(function)
    except NoRef as refusal:
        reason = str(refusal)
    return leave(reason)


class Dispatcher(TorchDispatchMode):
    """A dispatch mode whose `call` sees a composite without a ref as the calls that torch composes it of."""

    def dispatch(self, op: OpOverload, args: tuple, kwargs: dict[str, Any]) -> Any:
        if not is_composite(op) or lookup(op) is not None:
            return self.call(op, args, kwargs)
        push_mode(self)
        try:
            return decompose(op, args, kwargs)
        finally:
            pop_mode(None)

    def call(self, op: OpOverload, args: tuple, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError
