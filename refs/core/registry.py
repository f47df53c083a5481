"""Declares refs, and finds the one for an ATen overload.

A ref is registered once, for the functional operator. Its `out=` and in-place overloads follow from the schemas,
and an operator that PyTorch composes from others needs no ref at all.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from prims.prim import Prim, interpreter
from refs.core.destinations import check_out, check_overlap
from refs.core.eager import EAGER
from refs.core.mutation import store_in_place, store_out
from refs.core.signatures import Declaration, Public, public_signature
from refs.core.value import REFS, Value
from refs.torch_hooks import OpOverload, is_composite

Ref = Callable[..., Any]
_BY_OPERATOR: dict[str, Ref] = {}  # "aten.add" for all overloads, "aten.add.Tensor" for one
DIRECT: dict[Ref, Callable[..., Any]] = {}  # by public ref, what takes its calls on tensors


def implements(*operators: str | OpOverload) -> Callable[[Ref], Ref]:
    """Registers a function for operators: `"add"`, `"sum.dim_IntList"`, `"library::name"` or an overload.

    It is called with the operator's own arguments, a `Value` for each tensor; those left at their defaults may be
    missing. It may raise `NoRef` to leave a call to PyTorch.
    """

    def register(function: Ref) -> Ref:
        for operator in operators:
            if isinstance(operator, str):
                name = operator.replace("::", ".") if "::" in operator else f"aten.{operator}"
            else:
                name = str(operator)
            _BY_OPERATOR[name] = function
        lookup.cache_clear()
        return function

    return register


def is_foreign(function: Ref) -> bool:
    """Whether a ref is someone else's code."""
    module = getattr(getattr(function, "func", function), "__module__", None) or ""
    return module.partition(".")[0] not in ("refs", "nvprims")


def has_foreign_aten_refs() -> bool:
    """Whether someone else's code stands for one of torch's own operators."""
    return any(is_foreign(function) for name, function in _BY_OPERATOR.items() if name.startswith("aten."))


def public(function: Ref, out: bool = False) -> Ref:
    """Makes a function of `Value`s callable on tensors too, and gives it `out=` on request."""

    def with_out(*args: Any, out: Any = None, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if out is None:
            return result
        check_out(function.__name__, out, result, args, kwargs)
        return store_out(out, result)

    body = with_out if out else function

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if interpreter.get() is not None:
            return body(*args, **kwargs) if kwargs else function(*args)
        return DIRECT.get(wrapper, EAGER.call)(body, args, kwargs)

    wrapper.__signature__ = public_signature(function, out)  # type: ignore[attr-defined]
    return wrapper


def ref(*operators: str, out: bool = False, method: bool = True) -> Declaration:
    """Declares a public ref with torch's signature, which also `implements` the given operators.

    With `method`, other refs can call it on a `Value`. Only refs of the top-level namespace should.
    """

    def declare(function: Ref) -> Any:
        implements(*operators)(function)
        wrapper = public(function, out)
        if method:
            REFS[function.__name__] = wrapper
        return wrapper

    return declare


def in_place(functional: Ref, method: bool = True) -> Public[Value]:
    """The public in-place variant of a ref: `add_ = in_place(add)`."""
    function = functional.__wrapped__  # type: ignore[attr-defined]

    @functools.wraps(function)
    def variant(input: Value, *args: Any, **kwargs: Any) -> Value:
        check_overlap(function.__name__, input, args, kwargs)
        return store_in_place(input, function(input, *args, **kwargs))

    variant.__name__ = variant.__qualname__ = f"{function.__name__}_"
    variant.__doc__ = f"As `{function.__name__}`, but writes the result into its first argument and returns that."
    return ref(method=method)(variant)


def honours_inplace(function: Callable[..., Value]) -> Callable[..., Value]:
    """Writes the result into the input when the function's `inplace` argument is true."""
    place = list(inspect.signature(function).parameters).index("inplace")

    @functools.wraps(function)
    def wrapper(input: Value, *args: Any, **kwargs: Any) -> Value:
        result = function(input, *args, **kwargs)
        inplace = args[place - 1] if len(args) >= place else kwargs.get("inplace")
        return store_in_place(input, result) if inplace and result is not input else result

    return wrapper


def library_call(prim: Prim, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Calls a library prim as one would call `op`. One result is returned bare, several as a tuple."""
    results = prim(op, args, tuple(kwargs.items()))
    return results[0] if len(results) == 1 else results


def _registered(operator: str, overload: str) -> Ref | None:
    return _BY_OPERATOR.get(f"{operator}.{overload}") or _BY_OPERATOR.get(operator)


def _arguments(op: OpOverload) -> list[tuple[str, str]]:
    return [(a.name, str(a.type)) for a in op._schema.arguments if not a.is_out]


def _functional_twin(op: OpOverload, name: str) -> Ref | None:
    """The ref of the overload of `name` that takes the same arguments as `op` and changes none."""
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    for overload in packet.overloads() if packet else ():
        twin = getattr(packet, overload)
        if not twin._schema.is_mutable and [a[1] for a in _arguments(twin)] == [a[1] for a in _arguments(op)]:
            return _registered(f"{op.namespace}.{name}", overload)
    return _BY_OPERATOR.get(f"{op.namespace}.{name}")


@functools.cache
def lookup(op: OpOverload) -> Ref | None:
    """The function of `Value`s that computes this overload, or None."""
    if str(op) in _BY_OPERATOR:
        return _BY_OPERATOR[str(op)]
    if is_composite(op):
        return None
    name = op.overloadpacket.__name__
    if outs := [a.name for a in op._schema.arguments if a.is_out]:
        if (twin := _functional_twin(op, name)) is None:
            return None
        is_factory = not any("Tensor" in kind for _, kind in _arguments(op))

        def with_out(*args: Any, **kwargs: Any) -> Any:
            targets = [kwargs.pop(out) for out in outs]
            if is_factory:
                kwargs.update(dtype=targets[0].dtype, device=targets[0].device)
            result = twin(*args, **kwargs)
            check_out(name, targets, result, args, kwargs)
            stored = store_out(targets[0] if len(targets) == 1 else targets, result)
            return stored if op._schema.returns else None

        return with_out
    if (found := _BY_OPERATOR.get(f"{op.namespace}.{name}")) is not None:
        return found
    if name.endswith("_") and not name.endswith("__") and torch.Tag.inplace_view not in op.tags:
        if (functional := _functional_twin(op, name[:-1])) is None:
            return None

        def with_target(target: Any, *args: Any, **kwargs: Any) -> Any:
            result = functional(target, *args, **kwargs)
            if isinstance(target, Value):
                check_overlap(name[:-1], target, args, kwargs)
                return store_in_place(target, result)
            for pair in zip(target, result):
                store_in_place(*pair)
            return None

        return with_target
    return None
