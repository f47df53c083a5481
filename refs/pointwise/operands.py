"""Numbers as operands. A ref treats every value of a Python float alike, so a changing float keeps its graph.

Wherever a scalar parameter may be a float, it may also be a `weak` value that stands for one.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

import prims
from prims.elementwise import category
from refs.core.promotion import Promotion, elementwise, result_dtype, to_dtype
from refs.core.shapes import broadcast
from refs.core.value import Operand, Value


def scalar(value: Operand, like: Value) -> Any:
    """A scalar parameter as an operand for a prim on `like`."""
    if isinstance(value, Value):
        return constant(value, like) if value.device.type != "cpu" else to_dtype(value, like.dtype)
    return int(value) if isinstance(value, bool) and like.dtype is not torch.bool else value


def constant(value: Operand, like: Value) -> Value:
    """A number or a 0-dim value, spread to the shape and dtype of `like`. It has no say in a result's strides."""
    if not isinstance(value, Value):
        return broadcast(prims.full((), value, like.dtype, like.device), like.shape)
    value = to_dtype(value, like.dtype)
    return broadcast(value, like.shape) if value.device == like.device else value


def first_tensor(*operands: Any) -> Value:
    """Among a formula's operands, one that has the result's shape and device."""
    tensors = [a for a in operands if isinstance(a, Value)]
    return next((a for a in tensors if a.device.type != "cpu"), tensors[0])


def as_tensors(*operands: Any) -> list[Value]:
    """A formula's operands, with each number spread to a tensor."""
    like = first_tensor(*operands)
    return [a if isinstance(a, Value) else constant(a, like) for a in operands]


def is_one(value: Operand) -> bool:
    """Whether this is the whole number 1, as a default `alpha` is. The float 1.0 is a value like any other."""
    return isinstance(value, int) and value == 1


def operand_category(a: Operand) -> str:
    """As `category`, for a number too."""
    if isinstance(a, Value):
        return category(a.dtype)
    return "b" if isinstance(a, bool) else "i" if isinstance(a, int) else "f" if isinstance(a, float) else "c"


def require(name: str, categories: str, *operands: Operand) -> None:
    """Raises, as eager does for a dtype that it has no kernel for, unless all are of the given categories."""
    for a in operands:
        if operand_category(a) not in categories:
            raise NotImplementedError(f"{name} is not implemented for {a.dtype if isinstance(a, Value) else type(a)}")


def binary(promotion: Promotion = Promotion.DEFAULT) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """As `elementwise` on a formula's two parameters, but a number becomes a tensor of the result's dtype first.

    Eager rounds a number so for most operations. Only its basic arithmetic keeps one in float32 beside halves.
    """

    def decorate(formula: Callable[..., Value]) -> Callable[..., Value]:
        first, second = formula.__code__.co_varnames[:2]
        promoting = elementwise(first, second, promotion=promotion)(formula)

        @functools.wraps(formula)
        def wrapper(*args: Any, **kwargs: Any) -> Value:
            operands = [*args, *[kwargs.pop(name) for name in (first, second)[len(args) :] if name in kwargs]]
            if not all(isinstance(a, Value) for a in operands):
                operands = _numbers_to_tensors(operands, promotion)
            return promoting(*operands, **kwargs)

        return wrapper

    return decorate


def _numbers_to_tensors(operands: list[Any], promotion: Promotion) -> list[Value]:
    tensor = next((a for a in operands if isinstance(a, Value)), None)
    weak = tensor is not None and tensor.weak
    dtype = torch.float64 if weak else result_dtype(*operands)
    if promotion is Promotion.INT_TO_FLOAT and category(dtype) in "bi":
        dtype = torch.get_default_dtype()

    def convert(number: Any) -> Value:
        value = prims.full((), number, dtype, torch.device("cpu") if tensor is None else tensor.device)
        value.weak = weak
        return value

    return [a if isinstance(a, Value) else convert(a) for a in operands]
