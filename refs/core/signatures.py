"""How a public ref looks to a type checker and to `help`. It is written on `Value`s, and users call it on tensors."""

import functools
import inspect
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any, Generic, NoReturn, Protocol, TypeVar, Union, get_args, get_origin, overload

from torch import Tensor

from refs.core.value import Number, Value

R = TypeVar("R", covariant=True)
Tensors = Tensor | Sequence[Tensor]
Pair = tuple[Value, Value]


class Public(Generic[R]):
    """A public ref whose function returns `R`. Given tensors, it returns a tensor for each `Value` in that."""

    __name__: str

    @overload
    def __call__(self, input: Value, *args: Any, **kwargs: Any) -> Any: ...
    @overload
    def __call__(self: "Public[NoReturn]", *args: Any, **kwargs: Any) -> Any: ...  # only `Any` matches this
    @overload
    def __call__(self: "Public[Value]", input: Tensors, *args: Any, **kwargs: Any) -> Tensor: ...
    @overload
    def __call__(self: "Public[Value]", input: Number | str, other: Tensor, *args: Any, **kwargs: Any) -> Tensor: ...
    @overload
    def __call__(self: "Public[Pair]", input: Tensors, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]: ...
    @overload
    def __call__(self: "Public[Sequence[Value]]", input: Tensors, *args: Any, **kwargs: Any) -> Sequence[Tensor]: ...
    @overload
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("Public only describes refs to a type checker")


class Declaration(Protocol):
    """The decorator that makes a public ref."""

    def __call__(self, function: Callable[..., R]) -> Public[R]: ...


def public_signature(function: Callable[..., Any], out: bool) -> inspect.Signature:
    """The function's own, with `Tensor` for each `Value`, and with `out=` on request."""
    signature = inspect.signature(function)
    parameters = [each.replace(annotation=_on_tensors(each.annotation)) for each in signature.parameters.values()]
    if out:
        parameters.append(inspect.Parameter("out", inspect.Parameter.KEYWORD_ONLY, default=None))
        parameters.sort(key=lambda parameter: parameter.kind)
    return inspect.Signature(parameters, return_annotation=_on_tensors(signature.return_annotation))


@functools.cache
def _on_tensors(annotation: Any) -> Any:
    origin = get_origin(annotation)
    if origin in (Union, types.UnionType):
        return functools.reduce(operator.or_, map(_on_tensors, get_args(annotation)))
    if origin in (tuple, list, Sequence):
        return origin[tuple(map(_on_tensors, get_args(annotation)))]
    return Tensor if annotation is Value else annotation
