"""Reads from eager's autograd graph which results feed which, and which inputs each one reaches.

Results are numbered among those that have a gradient. A set of them is an int, with a bit for each.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch


def bits(numbers: Iterable[int]) -> int:
    return sum(1 << number for number in set(numbers))


def autograd_nodes(results: Sequence[torch.Tensor]) -> list[Any]:
    """All the nodes behind these tensors, in an order in which backward could run them."""
    roots = list(dict.fromkeys(result.grad_fn for result in results if result.grad_fn is not None))
    earlier: dict[Any, list[Any]] = {}
    stack: list[Any] = list(roots)
    while stack:
        if (node := stack.pop()) not in earlier:
            earlier[node] = [other for other, _ in node.next_functions if other is not None]
            stack += earlier[node]
    waiting = Counter(other for others in earlier.values() for other in others)
    order = [root for root in roots if not waiting[root]]
    for node in order:
        for other in earlier[node]:
            waiting[other] -= 1
            if not waiting[other]:
                order.append(other)
    return order


@dataclass(frozen=True)
class Group:
    """The results that come from one node, as those of `unbind` do."""

    results: tuple[int, ...]
    feeders: tuple[int, ...]  # the results that these are computed from, with no other result between
    reached_by: int  # these results, and all that are computed from their node
    neighbours: tuple[int, ...]  # a result of each other node that these use only by an output which is no result


@dataclass(frozen=True)
class Flow:
    groups: list[Group]  # each comes after its feeders
    arrivals: dict[Any, list[int]]  # for each node, the results that reach each of its outputs

    def reaching(self, node: Any) -> int:
        return _union(self.arrivals[node])

    @property
    def feeders(self) -> list[int]:
        return sorted({result for group in self.groups for result in group.feeders})


def _union(sets: Iterable[int]) -> int:
    union = 0
    for each in sets:
        union |= each
    return union


def flow_of(results: Sequence[torch.Tensor]) -> Flow:
    own: dict[Any, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))  # by node, then by its output
    for number, result in enumerate(results):
        own[result.grad_fn][result.output_nr].append(number)
    through: dict[Any, dict[int, int]] = defaultdict(lambda: defaultdict(int))
    direct: dict[Any, dict[int, int]] = defaultdict(lambda: defaultdict(int))  # with no other result between
    fed: dict[int, int] = {}  # the results that each one feeds directly
    beside: dict[int, int] = {}  # for one result of a node, those that use its other outputs directly
    order = autograd_nodes(results)
    for node in order:
        if node in own:
            others = _union(users for output, users in direct[node].items() if output not in own[node])
            beside[min(map(min, own[node].values()))] = others & ~_union(direct[node][output] for output in own[node])
        for output, numbers in own.get(node, {}).items():
            fed[numbers[0]] = direct[node][output]
            direct[node][output] = bits(numbers)
            through[node][output] |= bits(numbers)
        all_through, all_direct = _union(through[node].values()), _union(direct[node].values())
        for earlier, output in node.next_functions:
            if earlier is not None:
                through[earlier][output] |= all_through
                direct[earlier][output] |= all_direct

    groups = []
    for node in reversed(order):
        if node in own:
            members = sorted(number for numbers in own[node].values() for number in numbers)
            feeders = sorted(number for number, users in fed.items() if users & bits(members))
            neighbours = sorted(number for number, users in beside.items() if users & bits(members))
            groups.append(Group(tuple(members), tuple(feeders), _union(through[node].values()), tuple(neighbours)))
    return Flow(groups, {node: list(through[node].values()) for node in order})
