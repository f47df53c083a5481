"""Brings together the cotangents of a call and of its derivatives, so that one combined backward can take them.

They are a *family*, and all lead to inputs of the first. A member that autograd visits passes its cotangents on to one
that is still to run and has all its edges. So the last one hands autograd the gradients of all.
"""

import threading
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

from nvprims import torch_hooks
from nvprims.autograd.combined import Combination, Combined, Order, combined_for
from nvprims.autograd.flow import bits
from nvprims.autograd.replays import Derivative
from nvprims.autograd.saved import in_layout
from refs.tracing.recorder import is_plain

if TYPE_CHECKING:
    from nvprims.autograd.nodes import Call, Gradients

_MOST_MEMBERS = 16  # a Jacobian may be taken row by row, and each member is traced again


class Arrival(NamedTuple):
    """The arguments of `Call.differentiate`, for a backward that does not stop at a result."""

    call: "Call"
    cotangents: list[Any]
    spent: int
    unpacked: dict[int, Any]

    @property
    def member(self) -> "Member":
        assert self.call.member is not None
        return self.call.member

    @property
    def present(self) -> list[int]:
        return [j for j, cotangent in enumerate(self.cotangents) if cotangent is not None]


class Family:
    """It holds no call, but during a backward."""

    def __init__(self) -> None:
        self.orders: list[Order] = []
        self.takers: list[weakref.ref[Any]] = []  # the nodes of the members that have just one
        self.waiting: dict[int, dict[int, list[Arrival] | None]] = {}  # by backward and member; None once it has run
        self.lock = threading.Lock()  # nodes that get no cotangent run on another thread than those on a GPU

    def finish(self, task: int) -> None:
        if any(self.waiting.pop(task).values()):
            raise RuntimeError("autograd has not run a node of a compiled function, which held gradients of others")


class Member:
    """`inputs` has the input of the first call that each of its own stands for."""

    def __init__(self, family: Family, call: "Call", order: Order, inputs: dict[int, int]) -> None:
        self.family, self.inputs = family, inputs
        with family.lock:
            self.number = len(family.orders)
            family.orders.append(order)
            if len(call.nodes) == 1:
                family.takers += call.nodes

    def arrive(self, arrival: Arrival) -> "Gradients":
        """What the member's nodes are to hand to autograd."""
        family, task = self.family, torch_hooks.backward_task()
        with family.lock:
            if task not in family.waiting:
                family.waiting[task] = {}
                torch_hooks.after_backward(lambda: family.finish(task))
            waiting = family.waiting[task]
            arrivals = [*(waiting.get(self.number) or ()), arrival]
            waiting[self.number] = None
            if (taker := self._taker(arrival.call, waiting)) is not None:
                waiting[taker] = [*(waiting.get(taker) or ()), *arrivals]
                return {}
        found = _differentiate(sorted(arrivals, key=lambda each: each.member.number))
        return {i: found.pop(first) for i, first in self.inputs.items() if first in found}

    def _taker(self, call: "Call", waiting: dict[int, list[Arrival] | None]) -> int | None:
        for ref in self.family.takers:
            node: Any = ref()
            other = node and node.call.member
            if not other or other.family is not self.family or waiting.get(other.number, ()) is None:
                continue
            if _is_sure_to_run(node) and self._edges(call) <= other._edges(node.call):
                return other.number
        return None

    def _edges(self, call: "Call") -> set[tuple[int, Any]]:
        return {(self.inputs[i], edge) for i, edge in call.edges().items()}


def adopt(parent: "Call", child: "Call", derivative: Derivative) -> None:
    """Makes a call that computes a derivative a member of the family of the call that it is a derivative of."""
    if parent.member is None and not parent.replays.is_derivative:
        parent.member = Member(Family(), parent, Order(parent.replays), {i: i for i in parent.wiring.reached_by})
        if len(parent.nodes) == 1:  # only it has all the edges
            torch_hooks.run_last(parent.nodes[0]())
    if (member := parent.member) is not None and len(member.family.orders) < _MOST_MEMBERS:
        inputs = {position: member.inputs[i] for position, i in derivative.inputs.items()}
        child.member = Member(member.family, child, Order(child.replays, member.number, derivative), inputs)


def _is_sure_to_run(node: Any) -> bool:
    """The engine gives the same answer for a node whose result's gradient is asked for, though none may get there."""
    if not torch_hooks.will_run(node):
        return False
    return torch_hooks.runs_whole_graph() or not torch_hooks.may_be_requested(lambda other: other is node)


def _differentiate(arrivals: list[Arrival]) -> "Gradients":
    """Keyed by the inputs of the first call."""
    working = [each for each in arrivals if each.present]
    if len(working) > 1 and (combined := _combined(working)):
        inputs = _inputs(combined, working)
        for each in arrivals:
            each.call.saved.spend(each.spent)
            each.cotangents.clear()
            each.unpacked.clear()
        outputs = combined.program.run(inputs, None, arrivals[0].call.sizes)
        return dict(zip(combined.gives, outputs))
    total: Gradients = {}
    for each in reversed(arrivals):
        for i, gradient in each.call.differentiate(each.cotangents, (), each.spent, each.unpacked).items():
            first = each.member.inputs[i]
            total[first] = total[first] + gradient if first in total else gradient
    return total


def _combined(arrivals: list[Arrival]) -> Combined | None:
    """What is unusual, and what has to raise, is left to the members' own backwards."""
    cotangents = [each.cotangents[j] for each in arrivals for j in each.present]
    if torch_hooks.interception() or not all(torch_hooks.has_memory(each) and is_plain(each) for each in cotangents):
        return None
    if not all(each.call.saved.is_intact() for each in arrivals):
        return None
    orders = tuple(arrivals[0].member.family.orders[: arrivals[-1].member.number + 1])
    present = tuple([(each.member.number, j) for each in arrivals for j in each.present])
    wanted = {each.member.inputs[i] for each in arrivals for i in each.call.wanted(bits(each.present))}
    combined = combined_for(Combination(orders, present, tuple(sorted(wanted)))) if wanted else None
    return combined if combined and combined.holds(*arrivals[0].call.sizes) else None


def _inputs(combined: Combined, arrivals: list[Arrival]) -> list[Any]:
    by_number = {each.member.number: each for each in arrivals}
    tensors = []
    for number, places in combined.reads.items():
        tensors += by_number[number].call.saved.take(places, by_number[number].unpacked)
    tensors += [each.cotangents[j] for each in arrivals for j in each.present]
    specs = combined.specs(arrivals[0].call.sizes)
    return [
        in_layout(tensor, spec, i in combined.misaligned) if tensor.shape == spec.shape else tensor  # as for a replay
        for i, (tensor, spec) in enumerate(zip(tensors, specs))
    ]
