"""Lays out the nodes that stand for a compiled call in autograd's graph.

Users can observe that graph, so each result must reach just the results and inputs that it reaches in eager. Each
group of results has a node, with edges to its feeders. Inputs that the same results reach have a node too, which those
results lead to through an empty *token*. Nodes for inputs are made first, so autograd runs them last: by then all the
cotangents have arrived, and one fused backward can take them. A call with one result has one node.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from nvprims.autograd.backward import of_result
from nvprims.autograd.flow import Group, bits
from nvprims.autograd.joint import Joint, Nonlinearity
from nvprims.autograd.needs import Needs


class NodeLayout(NamedTuple):
    """A node's edges lead to its inputs, its feeders, its tokens and its neighbours. The last two get no gradient."""

    number: int
    results: tuple[int, ...]  # with none, it returns a token
    inputs: tuple[int, ...]
    feeders: tuple[int, ...] = ()
    tokens: tuple[int, ...] = ()  # by the number of the node
    neighbours: tuple[int, ...] = ()
    revisited: tuple[int, ...] = ()  # those of its results that a second derivative goes through
    feeds: bool = False  # whether one of its results is a feeder


class Wiring(NamedTuple):
    """All that a call needs to know to make its nodes, as plain data."""

    nodes: list[NodeLayout]
    node_of: dict[int, NodeLayout]  # by a gradient's key
    differentiable: list[int]  # the output that each result is
    reached_by: dict[int, int]  # for each input that gets a gradient, the set of results that reach it
    assigned: dict[int, int]  # the input that a result is copied into
    assigned_feeders: dict[int, int]  # those of them that the call has to copy itself, before they feed another
    unlinked: list[int]  # the inputs that get no gradient, though a custom Function's may depend on them
    revisits: bool  # whether a second derivative goes through a result
    nonlinearities: list[Nonlinearity]
    cuts_by_replay: bool  # whether the usual backward may be unable to stop at a result


def wiring_of(joint: Joint, needs: Needs) -> Wiring:
    revisited = needs.revisited
    assigned_feeders = {j: i for j, i in joint.assigned.items() if j in joint.totals}
    if joint.arrive_together and not assigned_feeders:
        results = tuple(range(len(joint.differentiable)))
        nodes = [NodeLayout(0, results, tuple(joint.reached_by), revisited=tuple(revisited))]
    else:
        nodes = _lay_out(joint.groups, joint.reached_by, revisited)
    has_complex_totals = any(node.dtype.is_complex for node in joint.totals.values())  # kernels go around those
    return Wiring(
        nodes,
        {key: node for node in nodes for key in (*node.inputs, *map(of_result, node.results))},
        joint.differentiable,
        joint.reached_by,
        joint.assigned,
        assigned_feeders,
        _unlinked(joint, needs),
        bool(revisited),
        joint.nonlinearities,
        cuts_by_replay=bool(joint.nonlinearities) or has_complex_totals,
    )


def _unlinked(joint: Joint, needs: Needs) -> list[int]:
    if joint.tape.real_tensors is None:
        return []
    tracked = {start.position for start in joint.tape.starts if start.requires_grad}
    return [i for i in needs.inputs if i in tracked and i not in joint.reached_by]


def _lay_out(groups: Sequence[Group], reached_by: Mapping[int, int], revisited: Collection[int]) -> list[NodeLayout]:
    """The nodes, in the order in which to make them."""
    classes: dict[int, list[int]] = defaultdict(list)
    for position, results in reached_by.items():
        classes[results].append(position)
    # The first group's node runs after all other groups', so it can stand for the inputs that only it leads to.
    own_inputs = classes.pop(groups[0].reached_by, []) if _is_only_way(groups) else []
    nodes = [NodeLayout(number, (), tuple(inputs)) for number, inputs in enumerate(classes.values())]
    feeders = {result for group in groups for result in group.feeders}
    for group in groups:
        members, fed_by = bits(group.results), bits(group.feeders)
        nodes.append(
            NodeLayout(
                number=len(nodes),
                results=group.results,
                inputs=tuple(own_inputs if group is groups[0] else ()),
                feeders=group.feeders,
                tokens=tuple(n for n, results in enumerate(classes) if results & members and not results & fed_by),
                neighbours=group.neighbours,
                revisited=tuple(j for j in group.results if j in revisited),
                feeds=not feeders.isdisjoint(group.results),
            )
        )
    return nodes


def _is_only_way(groups: Sequence[Group]) -> bool:
    """Whether all that reaches the first group's node does so through its results, and not another output of it."""
    through = bits(groups[0].results)
    for group in groups[1:]:
        if through & bits(group.feeders):
            through |= bits(group.results)
    return through == groups[0].reached_by
