"""Brings together the cotangents of a call and of its derivatives, so that one combined backward can take them.

They are a *family*, and all lead to inputs of the first. A member that autograd visits passes its cotangents on to one
that is still to run and has the edges that it shares with others. So the last one hands autograd the gradients of all.
"""

import threading
import weakref
from typing import Any, NamedTuple, Protocol

from nvprims import torch_hooks
from nvprims.autograd.backward import Gradients, Wanted
from nvprims.autograd.combined import Combination, Combined, Order, combined_for
from nvprims.autograd.flow import bits
from nvprims.autograd.layout import Wiring
from nvprims.autograd.replays import Derivative, Replays
from nvprims.autograd.saved import Saved, readable
from nvprims.autograd.symbolic import Sizes
from refs.tracing.recorder import is_plain

_MOST_MEMBERS = 16  # a Jacobian may be taken row by row, and each member is traced again


class Call(Protocol):
    """What a family uses of a call of `nodes.py`."""

    member: "Member | None"
    nodes: list[weakref.ref[Any]]
    wiring: Wiring
    replays: Replays
    saved: Saved
    sizes: Sizes

    def edges(self) -> dict[int, tuple[Any, int]]: ...

    def wanted(self, results: int) -> tuple[int, ...]: ...

    def differentiate(
        self, cotangents: list[Any], cuts: tuple[int, ...], spent: int, unpacked: dict[int, Any], only: Wanted = None
    ) -> Gradients: ...


class Arrival(NamedTuple):
    """The arguments of `Call.differentiate`, for a backward that does not stop at a result."""

    call: Call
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

    @property
    def wanted(self) -> tuple[int, ...]:
        return self.call.wanted(bits(self.present))


class Round:
    """What a family keeps during one backward. The engine owns it, and drops it if backward raises."""

    def __init__(self) -> None:
        self.visited: set[int] = set()  # by the numbers of members, as `held` is
        self.held: dict[int, list[Arrival]] = {}

    def finish(self) -> None:
        if self.held:
            raise RuntimeError("autograd has not run a node of a compiled function, which held gradients of others")


class Family:
    def __init__(self) -> None:
        self.orders: list[Order] = []  # by the number of the member
        self.takers: list[weakref.ref[Any]] = []  # the nodes of the members that have just one
        self.shared: set[int] = set()  # the inputs of the first call that a derivative leads to
        self.lock = threading.RLock()  # a node that gets no cotangent runs on another thread than those on a GPU
        self._rounds: weakref.WeakValueDictionary[int, Round] = weakref.WeakValueDictionary()

    def current_round(self) -> Round:
        task = torch_hooks.backward_task()
        if (found := self._rounds.get(task)) is None:
            found = self._rounds[task] = Round()
            torch_hooks.after_backward(found.finish)
        return found


class Member:
    """`to_first` has the input of the first call that each of its own stands for."""

    def __init__(self, family: Family, call: Call, order: Order, to_first: dict[int, int]) -> None:
        self.family, self.to_first = family, to_first
        with family.lock:
            self.number = len(family.orders)
            family.orders.append(order)
            family.shared.update(to_first.values() if self.number else ())
            if len(call.nodes) == 1:
                family.takers += call.nodes

    def arrive(self, arrival: Arrival) -> Gradients:
        """What the member's nodes are to hand to autograd."""
        with self.family.lock:
            now = self.family.current_round()
            now.visited.add(self.number)
            held = now.held.pop(self.number, [])
            if taker := self._taker(arrival.call, now):
                own = self._unshared_gradients(arrival)
                # Autograd may have given the same tensor to a hook, which may update it.
                copies = [each if each is None else each.clone() for each in arrival.cotangents]
                now.held.setdefault(taker.number, []).extend([*held, arrival._replace(cotangents=copies)])
                return own
        found = _differentiate(sorted([*held, arrival], key=lambda each: each.member.number), self)
        return {i: found.pop(first) for i, first in self.to_first.items() if first in found}

    def _taker(self, call: Call, now: Round) -> "Member | None":
        for ref in self.family.takers:
            node: Any = ref()
            other = node and node.call.member
            is_related = other and other.family is self.family  # two threads may each have founded one
            is_to_come = is_related and other.number not in now.visited and _is_sure_to_run(node)
            if is_to_come and self._shared_edges(call) <= other._shared_edges(node.call):
                return other
        return None

    def _shared_edges(self, call: Call) -> set[tuple[int, Any]]:
        return {(self.to_first[i], edge) for i, edge in call.edges().items() if self.to_first[i] in self.family.shared}

    def _unshared_gradients(self, arrival: Arrival) -> Gradients:
        """Those that no other member could hand on, as of a last bias. Only the first call has any."""
        call, cotangents, _, unpacked = arrival
        if self.number or not (own := tuple([i for i in arrival.wanted if i not in self.family.shared])):
            return {}
        found = call.differentiate(list(cotangents), (), 0, unpacked, only=own)
        return {i: found[i] for i in own if i in found}


def adopt(parent: Call, child: Call, derivative: Derivative) -> None:
    """Makes a call that computes a derivative a member of the family of the call that it is a derivative of."""
    if parent.member is None and not parent.replays.is_derivative:
        parent.member = Member(Family(), parent, Order(parent.replays), {i: i for i in parent.wiring.reached_by})
    if (member := parent.member) is not None and len(member.family.orders) < _MOST_MEMBERS:
        to_first = {position: member.to_first[i] for position, i in derivative.to_function.items()}
        child.member = Member(member.family, child, Order(child.replays, member.number, derivative), to_first)


def _is_sure_to_run(node: Any) -> bool:
    """The engine gives the same answer for a node whose result's gradient is asked for, though none may get there."""
    if not torch_hooks.will_run(node):
        return False
    return torch_hooks.runs_whole_graph() or not torch_hooks.may_be_requested(lambda other: other is node)


def _differentiate(arrivals: list[Arrival], last: Member) -> Gradients:
    """Keyed by the inputs of the first call. Only those that the `last` member has need be there."""
    working = [each for each in arrivals if each.present]
    if len(working) > 1 and (prepared := _prepare(working, last)):
        combined, tensors = prepared
        for each in arrivals:
            each.call.saved.spend(each.spent)
            each.cotangents.clear()
            each.unpacked.clear()
        return dict(zip(combined.gives, combined.program.run(tensors, None, arrivals[0].call.sizes)))
    total: Gradients = {}
    for each in reversed(arrivals):
        for i, gradient in each.call.differentiate(each.cotangents, (), each.spent, each.unpacked).items():
            first = each.member.to_first[i]
            total[first] = total[first] + gradient if first in total else gradient
    return total


def _prepare(arrivals: list[Arrival], last: Member) -> tuple[Combined, list[Any]] | None:
    """A program and its inputs. What is unusual, and what has to raise, is left to the members' own backwards."""
    cotangents = [each.cotangents[j] for each in arrivals for j in each.present]
    if torch_hooks.interception() or not all(torch_hooks.has_memory(each) and is_plain(each) for each in cotangents):
        return None
    wanted = {each.member.to_first[i] for each in arrivals for i in each.wanted}.intersection(last.to_first.values())
    if not wanted or not all(each.call.saved.is_intact() for each in arrivals):
        return None
    orders, numbers = _lineage(last.family.orders, [each.member.number for each in arrivals])
    by_number = {numbers[each.member.number]: each for each in arrivals}
    present = tuple([(number, j) for number, each in by_number.items() for j in each.present])
    combined, sizes = combined_for(Combination(orders, present, tuple(sorted(wanted)))), arrivals[0].call.sizes
    if combined is None or not combined.holds(*sizes):
        return None
    tensors = []
    for number, places in combined.reads.items():
        tensors += by_number[number].call.saved.take(places, by_number[number].unpacked)
    given = enumerate(zip(tensors + cotangents, combined.specs(sizes)))
    return combined, [readable(tensor, spec, i in combined.misaligned) for i, (tensor, spec) in given]


def _lineage(orders: list[Order], numbers: list[int]) -> tuple[tuple[Order, ...], dict[int, int]]:
    """These orders and those that they are derivatives of, numbered anew, and the new number of each."""
    needed = set(numbers)
    for number in range(max(needed), 0, -1):
        if number in needed:
            needed.add(orders[number].parent)
    new = {old: number for number, old in enumerate(sorted(needed))}
    return tuple([orders[old]._replace(parent=new[orders[old].parent]) for old in new]), new
