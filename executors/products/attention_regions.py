"""Finds attention for a few queries, and decides what its kernel takes in.

That is the elementwise work that makes the queries, such as a rotary embedding; the copies that repeat keys and values
for each head, or decode a quantised cache; and the scatters that append to the caches, with the work behind those.
"""

from functools import cached_property

import prims
from executors.options import Options
from executors.passes.reinplace import scatters_in_place
from executors.products.attention_calls import as_attention
from executors.products.attention_kernel import AttentionTemplate
from executors.products.attention_masks import hiding_bias
from executors.products.regions import Region, Surroundings
from prims.graph import Node, Update, ancestors


class AttentionFinder:
    def __init__(self, around: Surroundings, options: Options) -> None:
        self.around, self.options = around, options

    @cached_property
    def _appends(self) -> dict[Node, Update]:
        """The updates that only set some elements of an input, by their scatters."""
        graph = self.around.graph
        found = scatters_in_place(graph, {}) if graph.updates and not self.options.deterministic else {}
        return {
            scatter: update
            for update, scatter in found.items()
            if scatter.args[3] == "set" and all(map(self.around.can_read, (scatter, *scatter.operands)))
        }

    def visit(self, call: Node) -> None:
        around, picks, attention = self.around, self.around.users[call], as_attention(call)
        if attention is None or [pick.args[1] for pick in picks] != [0]:  # backward would want the others
            return
        if not all(map(around.can_read, call.operands)):
            return
        inside = {call, picks[0], *around.take_in(call.operands, [call])}
        inside |= around.decoding(attention.key, call) | around.decoding(attention.value, call)
        plain = Region([call], inside, picks)
        appends = [(self._appends[a], a) for a in plain.operands if a in self._appends]
        appends = [(update, scatter) for update, scatter in appends if self._feeds_only(update, scatter, inside, call)]
        template = AttentionTemplate(hiding_bias(call, attention.bias))
        if not (appends and around.try_region(self._with_appends(plain, appends), template)):
            around.try_region(plain, template)

    def _feeds_only(self, update: Update, scatter: Node, inside: set[Node], call: Node) -> bool:
        """Whether nothing but the call and the update needs the scatter's result."""
        allowed, outputs = inside | _copies(update.value, scatter), self.around.graph.outputs
        waiting = [scatter]
        while waiting:
            node = waiting.pop()
            if node not in allowed or node in outputs or (node in self.around.ends and node is not update.value):
                return False
            waiting += [user for user in self.around.users[node] if user is not call]
        return sum(other.value is update.value for other in self.around.graph.updates) == 1

    def _with_appends(self, plain: Region, appends: list[tuple[Update, Node]]) -> Region:
        chains: set[Node] = set()
        for update, scatter in appends:
            chains |= _copies(update.value, scatter) | (_copies(scatter.args[0], update.target) - {update.target})
        wanted = [a for _, scatter in appends for a in scatter.operands[1:]]
        inside = plain.inside | chains
        inside |= self.around.take_in([*plain.calls[0].operands, *wanted], {*plain.calls, *chains})
        return Region(plain.calls, inside, plain.results, [update for update, _ in appends])


def _copies(last: Node, first: Node) -> set[Node]:
    """Both nodes, and the copies and views that lead from one to the other."""
    return set(ancestors([last], lambda node: node is first or node.prim is prims.scatter))
