"""How users give their own operators a ref, so that they fuse with their neighbours."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from refs.core.registry import implements
from refs.core.value import Value, convert_leaves
from refs.pointwise.copies import clone
from refs.torch_hooks import OpOverload, OpOverloadPacket, overload_of_custom_op

F = TypeVar("F", bound=Callable[..., Any])


def _overload(operator: Any) -> OpOverload:
    if isinstance(operator, torch.library.CustomOpDef):
        return overload_of_custom_op(operator)
    if isinstance(operator, str):
        path = operator.replace("::", ".").split(".")
        try:
            operator = functools.reduce(getattr, path, torch.ops)
        except AttributeError:
            raise ValueError(f"there is no operator {'.'.join(path)}; define it before registering its ref") from None
    if isinstance(operator, OpOverload):
        return operator
    if not isinstance(operator, OpOverloadPacket):
        raise TypeError(f'refs.register takes an operator, its custom_op or "library::name", but got {operator!r}')
    if len(overloads := operator.overloads()) > 1:
        raise ValueError(f"{operator} has the overloads {', '.join(overloads)}; register one at a time")
    return getattr(operator, overloads[0])


def register(operator: Any) -> Callable[[F], F]:
    """A decorator that makes a function the ref of an operator, in place of any earlier one.

    `operator` is the result of `torch.library.custom_op`, something in `torch.ops`, or "library::name". The function
    takes the operator's arguments, with a `Value` for each tensor, and computes its results by refs and prims.
    Register it before the first call that should use it: what is already traced is not traced again.
    """
    op = _overload(operator)

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def with_defaults(*args: Any, **kwargs: Any) -> Any:
            # The dispatcher drops arguments that have their default values, and the function need not repeat those.
            rest = op._schema.arguments[len(args) :]
            args += tuple(kwargs.pop(a.name, a.default_value) for a in rest if not a.kwarg_only)
            defaults = {a.name: a.default_value for a in rest if a.kwarg_only and a.has_default_value()}
            return _unaliased(op, function(*args, **(defaults | kwargs)))

        implements(op)(with_defaults)
        return function

    return decorate


def _unaliased(op: OpOverload, result: Any) -> Any:
    """Unless its schema says otherwise an operator returns new tensors, even if its ref hands an input back."""
    if any(returned.alias_info for returned in op._schema.returns):
        return result
    return convert_leaves(result, Value, clone)
