"""What a prim is: a name, a meta rule and an ATen implementation.

Prims are strict. They neither promote nor broadcast, and they take their arguments by position.
"""

from collections.abc import Callable
from contextvars import ContextVar
from enum import Enum
from typing import Any, NamedTuple, Protocol

import torch

from prims.layout import Shape, contiguous_strides, same_strides


class Kind(Enum):
    SOURCE = "source"
    VIEW = "view"
    MOVEMENT = "movement"
    ELEMENTWISE = "elementwise"
    REDUCTION = "reduction"
    SCAN = "scan"
    LIBRARY = "library"  # PyTorch's own kernel is the implementation on every executor
    GRAPH = "graph"  # not a prim: an input, a pick from several results, or a call that has no ref


class Spec(NamedTuple):
    """All that is known of a tensor without its data."""

    shape: Shape
    dtype: torch.dtype
    device: torch.device
    strides: Shape
    offset: int = 0

    @staticmethod
    def of(tensor: torch.Tensor) -> "Spec":
        return Spec(tuple(tensor.shape), tensor.dtype, tensor.device, tensor.stride(), int(tensor.storage_offset()))

    @staticmethod
    def contiguous(shape: Shape, dtype: torch.dtype, device: torch.device) -> "Spec":
        return Spec(shape, dtype, device, contiguous_strides(shape))


class Interpreter(Protocol):
    def apply(self, prim: "Prim", args: tuple) -> Any: ...


# While a ref runs, this decides what calling a prim means: computing it now, or adding it to a graph.
interpreter: ContextVar[Interpreter | None] = ContextVar("interpreter", default=None)

# If set, this gives the function that computes a prim on tensors, in the place of the prim's own `aten`.
implementations: ContextVar[Callable[["Prim"], Callable[..., Any]] | None] = ContextVar("implementations", default=None)


def substitute(args: Any, kind: Any, replace: Callable[[Any], Any]) -> Any:
    """`args` with each instance of `kind`, which is not `int`, replaced. Nested tuples and lists all become tuples."""
    if isinstance(args, kind):
        return replace(args)
    if not isinstance(args, (tuple, list)) or type(args) is Spec:
        return args
    items = []
    for arg in args:  # every stage spends time here, so leaves are not given a call of their own
        if type(arg) is int:
            items.append(arg)
        elif isinstance(arg, kind):
            items.append(replace(arg))
        else:
            items.append(substitute(arg, kind, replace) if isinstance(arg, (tuple, list)) else arg)
    return tuple(items)


PRIMS: dict[str, "Prim"] = {}  # by name, which is how plain data refers to one


class Prim:
    """`meta` takes the arguments with a `Spec` for each tensor, checks them, and returns the result's `Spec`."""

    def __init__(self, name: str, kind: Kind, meta: Callable[..., Any], aten: Callable[..., Any], doc: str) -> None:
        self.name, self.kind, self.meta, self.aten, self.__doc__ = name, kind, meta, aten, doc
        PRIMS[name] = self

    def __repr__(self) -> str:
        return f"prims.{self.name}"

    def __call__(self, *args: Any) -> Any:
        active = interpreter.get()
        return self.run(args) if active is None else active.apply(self, args)

    def run(self, args: tuple) -> Any:
        """Computes the prim on real or meta tensors, in the layout that its meta rule promises."""
        if self.kind in (Kind.LIBRARY, Kind.GRAPH):
            return self.aten(*args)
        spec = self.meta(*substitute(args, torch.Tensor, Spec.of))
        choose = implementations.get()
        compute = self.aten if choose is None else choose(self)
        if self.kind is Kind.VIEW:
            return compute(*args)
        if spec.device.type == "meta":
            return torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device="meta")
        return in_layout(compute(*args), spec.strides)


def in_layout(tensor: torch.Tensor, strides: Shape) -> torch.Tensor:
    """The tensor itself if it has these strides, else a copy that has."""
    if same_strides(tensor.shape, tensor.stride(), strides):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def declare(kind: Kind, aten: Callable[..., Any]) -> Callable[[Callable[..., Any]], Prim]:
    """Turns a meta rule into the prim of its name."""
    return lambda meta: Prim(meta.__name__, kind, meta, aten, meta.__doc__ or "")
