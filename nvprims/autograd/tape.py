"""The ATen operators of a traced call, as data from which autograd can build the call's history again.

Prims do not know the operators' derivatives, `detach`, grad mode or custom Functions. The tape does, and replaying it
runs none of the user's Python but those Functions. Tensors on it are numbered slots. Where autograd follows the
operators of a tensor subclass, the tape has those, and not the calls that they make on plain tensors.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from nvprims.autograd.custom import RealTensors
from prims.graph import Node, Origin


@dataclass(frozen=True, slots=True)
class Use:
    """A tensor among a call's arguments."""

    slot: int
    requires_grad: bool
    weak: bool = False


@dataclass(slots=True)
class Call:
    """An operator, or with `custom` a whole custom Function, whose one slot holds all that it returns."""

    function: Callable[..., Any]
    args: tuple
    kwargs: dict[str, Any]
    grad_enabled: bool
    slots: list[int] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)  # the values of the plain tensors in the slots
    unique: list[Node] = field(default_factory=list)  # its draws and library calls, which a replay does not repeat
    draws: bool = False
    origin: Origin | None = None
    custom: type | None = None
    autocast: Sequence[tuple[str, torch.dtype]] = ()


class Output(NamedTuple):
    """Takes one result of a custom Function."""

    slot: int
    nodes: list[Node]
    of: int
    number: int


class Constant(NamedTuple):
    """A value with no history: a literal, or something that a custom Function computed."""

    slot: int
    node: Node


class Leaf(NamedTuple):
    """`requires_grad_()`."""

    slot: int


Step = Call | Output | Constant | Leaf


class Start(NamedTuple):
    """A tensor that the call is given."""

    slot: int
    node: Node
    requires_grad: bool
    storage_bytes: int
    position: int | None  # among the inputs of the compiled call, if it is one of them


class End(NamedTuple):
    """A tensor that the call returns."""

    use: Use
    step: int  # the last one to change its history, or -1


@dataclass(frozen=True)
class Tape:
    starts: list[Start]
    steps: list[Step]
    ends: list[End]
    known: dict[Any, Node]  # the tracer's table of nodes, by which a replay arrives at the same ones
    settings: dict[str, bool]  # the recorder's attributes by which an operator comes to those nodes
    has_wrappers: bool  # then only real tensors can play it
    real_tensors: RealTensors | None  # if it has a custom Function
    obstacle: str | None  # why it cannot be replayed
