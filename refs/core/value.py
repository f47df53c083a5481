"""The tensor that refs are written on, and the context that gives prims their meaning.

A ref sees only metadata, so one definition serves real tensors, meta tensors and tracing. Operators and methods
of a `Value` are refs too: `a * b` promotes and broadcasts, and `a.sum(0)` is `refs.sum(a, 0)`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, TypeAlias

import torch

from prims.layout import Shape
from prims.prim import Prim, Spec, interpreter

REFS: dict[str, Callable[..., Any]] = {}  # the refs of the top-level namespace, by name


class NoRef(NotImplementedError):
    """The refs cannot express this call, so PyTorch has to run it. The message is the reason."""


class Untraceable(RuntimeError):
    """No graph can stand for what the program does here. The message is the reason."""


def _operator(name: str, reflected: bool = False) -> Callable[..., "Value"]:
    if reflected:
        return lambda self, other: REFS[name](other, self)
    return lambda *operands: REFS[name](*operands)


class Value:
    """`weak` marks a 0-dim CPU value that stands for a Python float, and promotes like one."""

    __slots__ = ("spec", "shape", "dtype", "device", "weak", "__weakref__")

    def __init__(self, spec: Spec) -> None:
        self.describe(spec)
        self.weak = False

    def describe(self, spec: Spec) -> None:
        self.spec, self.shape, self.dtype, self.device = spec, spec.shape, spec.dtype, spec.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def strides(self) -> Shape:
        return self.spec.strides

    def numel(self) -> int:
        return prod(self.shape)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in REFS:
            raise AttributeError(f"there is no ref named {name!r}")
        return partial(REFS[name], self)

    def __bool__(self) -> bool:
        raise TypeError("a ref cannot branch on a tensor's data; use where")

    def __repr__(self) -> str:
        return f"Value({list(self.shape)}, {self.dtype}, {self.device})"

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("true_divide"), _operator("true_divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", True)
    __lshift__, __rshift__ = _operator("bitwise_left_shift"), _operator("bitwise_right_shift")
    __neg__, __invert__, __abs__ = _operator("neg"), _operator("bitwise_not"), _operator("abs")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]
    __hash__ = object.__hash__


Number: TypeAlias = bool | int | float | complex
Operand: TypeAlias = Value | Number


class Context(ABC):
    """Computes prims, or records them. All that a ref may do besides calling prims is here."""

    keeps_eager_masks = True  # whether dropout's masks may have to be eager's own

    @abstractmethod
    def apply(self, prim: Prim, args: tuple) -> Any: ...

    @abstractmethod
    def write(self, target: Value, source: Value) -> None:
        """Overwrites `target`, as all its views will see, with a value of its shape, dtype and device."""

    @abstractmethod
    def resize(self, target: Value, like: Value) -> None:
        """Gives an `out=` argument the shape and strides of the result."""

    @abstractmethod
    def item(self, value: Value) -> Number:
        """Reads one number. While tracing, this may raise `Untraceable`."""

    @abstractmethod
    def constant(self, tensor: torch.Tensor) -> Value:
        """A real tensor whose data will not change."""

    @abstractmethod
    def storage_offset(self, value: Value) -> int:
        """Where the value starts in its storage. A traced graph then holds for that offset only."""

    def share_storage(self, a: Value, b: Value) -> bool:
        """Whether both lie in one storage. A context that does not answer lets every overlapping write pass."""
        return False

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        token = interpreter.set(self)
        try:
            return function(*args, **kwargs)
        finally:
            interpreter.reset(token)


def context() -> Context:
    """The context of the running ref."""
    active = interpreter.get()
    assert isinstance(active, Context), "only a running ref has a context"
    return active


def convert_leaves(tree: Any, kind: Any, convert: Callable[[Any], Any]) -> Any:
    """Replaces each instance of `kind` in arguments or results, keeping the containers' types."""
    if isinstance(tree, kind):
        return convert(tree)
    if isinstance(tree, dict):
        return {key: convert_leaves(value, kind, convert) for key, value in tree.items()}
    if isinstance(tree, (tuple, list)) and not isinstance(tree, torch.Size):
        items = [convert_leaves(item, kind, convert) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return tree


def leaves_of(tree: Any, kind: Any) -> list[Any]:
    """The instances of `kind` in arguments or results."""
    leaves: list[Any] = []
    convert_leaves(tree, kind, leaves.append)
    return leaves
