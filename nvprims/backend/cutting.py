"""Cuts a graph's nodes into stretches that are traced and stretches that PyTorch runs, keeping their order.

A traced stretch leaves the thread as it found it. So a context that reaches across a cut is opened and closed for real,
and each stretch inside it is traced, and guarded, under it.
"""

import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from nvprims import torch_hooks
from nvprims.backend import nodes


class Stretch(NamedTuple):
    nodes: list[Node]
    reason: str | None = None  # why PyTorch runs it: None if it is traced, and empty if it computes nothing


def cut(body: Sequence[Node], eager: dict[Node, str], before: Node | None = None) -> list[Stretch]:
    """`eager` has the nodes that PyTorch must run, with the reasons. There is also a cut `before` that node."""
    eager = dict(eager)
    _widen_to_transforms(body, eager)
    while True:
        stretches = _stretches(body, eager, before)
        stranded = [node for each in stretches if each.reason is None for node in _stranded(each.nodes)]
        if not stranded:
            return [part for each in stretches for part in _with_switches(each)]
        eager |= dict.fromkeys(stranded, "")


def transforms(body: Sequence[Node]) -> Iterator[list[Node]]:
    """The nodes of each outermost `torch.func` transform."""
    depth, inside = 0, []
    for node in body:
        change = nodes.transform_depth_change(node)
        if depth or change > 0:
            inside.append(node)
            depth = max(depth + change, 0)
            if not depth:
                yield inside
                inside = []
    if inside:
        yield inside


def _widen_to_transforms(body: Sequence[Node], eager: dict[Node, str]) -> None:
    for inside in transforms(body):
        if reasons := [eager[node] for node in inside if node in eager]:
            eager |= dict.fromkeys(inside, max(reasons) or "it is in a torch.func transform that has an effect")


def _stretches(body: Sequence[Node], eager: dict[Node, str], before: Node | None) -> list[Stretch]:
    joined = {node for inside in transforms(body) for node in inside[1:]}
    stretches: list[Stretch] = []
    stream = None
    for node in body:
        switches_stream = not nodes.is_helper(node) and nodes.stream_of(node) != stream
        alone = not stretches or node in eager or stretches[-1].reason is not None
        stays = stretches and (node in joined or _takes_result_of(node, stretches[-1]))
        if (alone or switches_stream or node is before) and not stays:
            stretches.append(Stretch([], eager.get(node)))
        stream = nodes.stream_of(node) if switches_stream else stream
        stretches[-1].nodes.append(node)
    return stretches


def _takes_result_of(node: Node, stretch: Stretch) -> bool:
    """Whether it picks one of the several results of a call that PyTorch runs."""
    picks = stretch.reason is not None and node.target is operator.getitem and node.args[0] is stretch.nodes[0]
    return picks and isinstance(nodes.example_of(stretch.nodes[0]), (tuple, list))


def _stranded(stretch: list[Node]) -> Iterator[Node]:
    """The nodes that cannot be traced with the others, as what they give or take crosses a cut."""
    inside = set(stretch)
    for node in stretch:
        leaves = not inside.issuperset(node.users)
        if nodes.is_helper(node):
            if leaves or any(nodes.is_helper(each) and each not in inside for each in node.all_input_nodes):
                yield node
        elif leaves and _is_updated_view(nodes.example_of(node)):
            yield node


def _is_updated_view(example: object) -> bool:
    """Autograd follows an update through a view only if PyTorch itself made the view."""
    examples = example if isinstance(example, (tuple, list)) else [example]
    return any(isinstance(each, torch.Tensor) and torch_hooks.is_updated_view(each) for each in examples)


def _with_switches(stretch: Stretch) -> Iterator[Stretch]:
    """A trace puts switches such as grad mode back, so their last settings are made again after it."""
    if stretch.reason is None and all(map(nodes.is_helper, stretch.nodes)):
        yield Stretch(stretch.nodes, "")
        return
    yield stretch
    if stretch.reason is None:
        last = {nodes.name_of(node): node for node in stretch.nodes if nodes.name_of(node) in nodes.SWITCHES}
        for node in last.values():
            yield Stretch([*node.all_input_nodes, node], "")
