"""The context in which each prim runs at once, on real or meta tensors."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from prims.prim import Prim, Spec, interpreter, substitute
from refs.core.value import Context, NoRef, Number, Value, convert_leaves
from refs.torch_hooks import is_alias_of


class Concrete(Value):
    __slots__ = ("tensor",)

    def __init__(self, tensor: torch.Tensor) -> None:
        if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
            raise NoRef("refs take dense tensors, not sparse, quantised or nested ones")
        super().__init__(Spec.of(tensor))
        self.tensor = tensor


def unwrap(value: Any) -> torch.Tensor:
    return value.tensor


class Eager(Context):
    def call(self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        """Runs a ref on tensors."""
        args, kwargs = convert_leaves((args, kwargs), torch.Tensor, Concrete)
        return convert_leaves(self.run(function, *args, **kwargs), Concrete, unwrap)

    def apply(self, prim: Prim, args: tuple) -> Any:
        token = interpreter.set(None)  # ATen may call back into code that starts a ref of its own
        try:
            return substitute(prim.run(substitute(args, Concrete, unwrap)), torch.Tensor, Concrete)
        finally:
            interpreter.reset(token)

    def write(self, target: Value, source: Value) -> None:
        unwrap(target).copy_(unwrap(source))

    def resize(self, target: Value, like: Value) -> None:
        if target.numel():
            warnings.warn(
                f"An output with one or more elements was resized from {target.shape} to {like.shape}", stacklevel=2
            )
        tensor = unwrap(target).resize_(like.shape).as_strided_(like.shape, like.strides)
        target.describe(Spec.of(tensor))

    def item(self, value: Value) -> Number:
        return unwrap(value).item()

    def constant(self, tensor: torch.Tensor) -> Value:
        return Concrete(tensor)

    def storage_offset(self, value: Value) -> int:
        return value.spec.offset

    def share_storage(self, a: Value, b: Value) -> bool:
        return is_alias_of(unwrap(a), unwrap(b))


EAGER = Eager()
