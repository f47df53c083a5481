"""Runs a graph that Dynamo captured: as one piece if it can, and otherwise cut around what cannot be traced.

Effects are cut out from the start. Any other node is cut out once a trace has stopped at it, so no list has to name
what cannot be traced. A cut is for good.
"""

import functools
import operator
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from executors import events
from executors.driver.compile import NOT_ON_GPU
from executors.options import Options
from executors.program import Fallback
from nvprims import torch_hooks
from nvprims.backend import cutting, nodes
from nvprims.backend.captured import CALLERS, Captured
from nvprims.backend.control_flow import LOOPS_AND_BRANCHES
from nvprims.backend.cutting import Stretch
from nvprims.backend.flex_attention import flex_attention_call
from nvprims.backend.obstacles import LIBRARY_CALL, bodies_of, is_control_flow, leaves_grad_mode, reason_to_cut
from nvprims.backend.session import Rehearsal, Rehearsed, session
from nvprims.backend.steps import Eager, MustCut, Piece, Step
from nvprims.backend.unwrapping import Unwrapping
from nvprims.calls.lock import compiling
from nvprims.calls.on_host import needs_gpu
from nvprims.calls.reports import joined
from nvprims.capture.trace import current_recorder
from nvprims.reporting import fallbacks
from nvprims.reporting.report import Report


class _Scheduled(NamedTuple):
    step: Step
    stretch: Stretch
    stream: int | None
    last_uses: list[Node]


class Region:
    def __init__(self, graph: GraphModule, options: Options) -> None:
        self._graph, self._options = graph, options
        everything = list(graph.graph.nodes)
        self._output = everything[-1]
        self._placeholders = [node for node in everything if node.op == "placeholder"]
        held = {node: operator.attrgetter(node.target)(graph) for node in everything if node.op == "get_attr"}
        self._held = {node: value for node, value in held.items() if not isinstance(value, GraphModule)}
        self._local = {node for node in everything if node in held.keys() - self._held.keys() or nodes.is_float(node)}
        self._order = {node: i for i, node in enumerate(everything)}
        given = {*self._placeholders, *self._held, *self._local, self._output}
        self._body = [node for node in everything if node not in given]
        self._heard: set[str] = set()
        self._intercepted: Report | None = None  # for the latest call, if that ran eagerly as a whole
        self._whole: Step | None = None
        self._schedule: list[_Scheduled] = []
        self._on_host = needs_gpu(options) and not any(map(nodes.is_on_gpu, everything))
        self._sets_attention = any(nodes.name_of(node) == "_sdpa_kernel" for node in self._body)
        self.unused = [i for i, node in enumerate(self._placeholders) if not node.users]
        eager = {node: reason for node in self._body if (reason := reason_to_cut(node, graph)) is not None}
        if eager or leaves_grad_mode(self._body) or any(nodes.stream_of(node) is not None for node in self._body):
            self._replace(0, cutting.cut(self._body, eager))
        else:
            inputs = [*self._placeholders, *self._held]
            body = [node for node in everything if node not in self._held and node.op != "placeholder"]
            self._whole = self._traced(Captured(graph, body, inputs, []))
            self._schedule = [_Scheduled(self._whole, Stretch(self._body), None, [])]

    def __call__(self, *args: Any) -> Any:
        if torch_hooks.count_modes() or torch_hooks.any_function_mode() or session.rehearsal:
            return self._run_unusually(args)
        return self._run(args)

    def _run(self, args: tuple) -> Any:
        if self._on_host:
            self._intercepted = fallbacks.ran_eagerly("the captured graph", NOT_ON_GPU, self._heard)
            return self._graph.forward(*args)
        self._intercepted = None
        if whole := self._whole:
            try:
                return whole(*args, *self._held.values())
            except MustCut as refusal:
                self._cut(whole, refusal)
        return self._run_steps(args, None)

    def _run_unusually(self, args: tuple) -> Any:
        with torch_hooks.without_mode(session.watcher):
            if current_recorder() is not None:
                return self._graph.forward(*args)
            if other := torch_hooks.interception():
                self._intercepted = fallbacks.intercepted("the captured graph", other, self._options, self._heard)
                return self._graph.forward(*args)
            return self._rehearse(session.rehearsal, args) if session.rehearsal else self._run(args)

    def _rehearse(self, rehearsal: Rehearsal, args: tuple) -> Any:
        if (whole := self._whole) and rehearsal.whole:
            try:
                whole.rehearse(rehearsal, [*args, *self._held.values()])
                raise Rehearsed
            except MustCut as refusal:
                self._cut(whole, refusal)
        elif whole:
            self._replace(0, cutting.cut(self._body, {}))
        finishes, rehearsal.whole = rehearsal.whole, False  # the bodies of its operators have to run
        result = self._run_steps(self._copies(args), rehearsal)
        if finishes:
            raise Rehearsed
        return result

    def _copies(self, args: tuple) -> tuple:
        """Of the arguments that the graph may update."""
        updated = [torch_hooks.may_be_updated(nodes.example_of(node)) for node in self._placeholders]
        return tuple([torch_hooks.copy_like(a) if copies else a for a, copies in zip(args, updated)])

    def _run_steps(self, args: tuple, rehearsal: Rehearsal | None) -> Any:
        values: dict[Node, Any] = dict(zip(self._placeholders, args)) | self._held
        schedule, position, tracking = self._schedule, 0, torch.is_grad_enabled()
        kernels = torch_hooks.attention_kernels() if self._sets_attention else None
        try:
            while position < len(schedule):
                step, _, stream, last_uses = schedule[position]
                given = list(map(values.__getitem__, step.inputs))
                try:
                    if stream is None and rehearsal is None:
                        results = step(*given)
                    else:
                        with nullcontext() if stream is None else torch_hooks.captured_stream(stream):
                            results = step.rehearse(rehearsal, given)() if rehearsal else step(*given)
                except MustCut as refusal:
                    self._cut(step, refusal)
                    schedule, position = self._resume(schedule[position].stretch)
                    continue
                values.update(zip(step.outputs, results))
                for node in last_uses:
                    del values[node]
                del given, results
                position += 1
        except BaseException:
            _close_contexts(values, tracking, kernels)
            raise
        result = map_arg(self._output.args[0], values.__getitem__)
        return tuple(result) if isinstance(result, list) else result

    def _resume(self, stretch: Stretch) -> tuple[list[_Scheduled], int]:
        """The present schedule, and where a stretch that has been cut now begins in it."""
        schedule = self._schedule
        return schedule, next(i for i, each in enumerate(schedule) if each.stretch.nodes[0] is stretch.nodes[0])

    def _cut(self, piece: Any, refusal: MustCut) -> None:
        """Cuts out the node that is to blame. If none is, the piece is halved, until one node is left."""
        with compiling():
            position = next((i for i, each in enumerate(self._schedule) if each.step is piece), None)
            if position is None:  # another thread has done it
                return
            body = self._schedule[position].stretch.nodes
            events.log.info("a graph is cut at %s: %s", refusal.node or "its middle", refusal.reason)
            joined = {node for inside in cutting.transforms(body) for node in inside[1:]}
            working = [node for node in body if node not in joined and not _is_mere_helper(node)]
            if refusal.node in body:
                stretches = cutting.cut(body, {refusal.node: refusal.reason})
            elif refusal.after in body[:-1]:
                stretches = cutting.cut(body, {}, before=body[body.index(refusal.after) + 1])
            elif len(working) > 1:
                stretches = cutting.cut(body, {}, before=working[len(working) // 2])
            else:
                stretches = cutting.cut(body, dict.fromkeys(working or body, refusal.reason))
            self._replace(position, stretches)

    def _replace(self, position: int, stretches: list[Stretch]) -> None:
        kept = [(each.step, each.stretch) for each in self._schedule]
        if floats := [node for node in self._output.all_input_nodes if node in self._local]:
            kept += [(self._step(Stretch(floats, "")), Stretch(floats, ""))] if self._whole or not kept else []
        kept[position : position + bool(self._schedule)] = [(self._step(each), each) for each in stretches]
        schedule, used = [], set(self._output.all_input_nodes)
        for step, stretch in reversed(kept):
            streams = [nodes.stream_of(node) for node in stretch.nodes if not nodes.is_helper(node)]
            last_uses = [node for node in step.inputs if node not in used]
            schedule.append(_Scheduled(step, stretch, streams[0] if streams else None, last_uses))
            used.update(step.inputs)
        self._schedule, self._whole = schedule[::-1], None
        left = [step.fallback for step, _ in kept if type(step) is Eager and step.fallback]
        left = [fallback for fallback in left if not fallback.library]
        if left and not self._on_host and all(type(step) is Eager and not step.bodies for step, _ in kept):
            fallbacks.warn(Fallback("all of the captured graph", left[0].reason, left[0].location), self._heard)

    def _step(self, stretch: Stretch) -> Step:
        inside, outside = dict.fromkeys(stretch.nodes), dict[Node, None]()
        pending = list(stretch.nodes)
        for node in pending:
            for operand in node.all_input_nodes:
                if operand in self._local and operand not in inside:
                    inside[operand] = None
                    pending.append(operand)
                elif operand not in inside:
                    outside[operand] = None
        outputs = [node for node in stretch.nodes if not inside.keys() >= node.users.keys()]
        captured = Captured(self._graph, sorted(inside, key=self._order.__getitem__), list(outside), outputs)
        if stretch.reason is None:
            captured.arrive_together = self._arrive_together(outputs)
            return self._traced(captured)
        node = next((node for node in stretch.nodes if not nodes.is_helper(node)), stretch.nodes[0])
        name, library = nodes.name_of(node), stretch.reason == LIBRARY_CALL
        fallback = Fallback(name, stretch.reason, nodes.location_of(node), library) if stretch.reason else None
        if node.target in CALLERS or is_control_flow(node):
            return self._around_bodies(captured, node)
        if library and name == "flex_attention" and nodes.is_on_gpu(node):
            captured.substitutes[node] = flex_attention_call(node, self._graph)
        return Eager(captured, fallback, self._options)

    def _arrive_together(self, results: list[Node]) -> bool:
        """Whether these only go into later computing, and their gradients come from the same of the graph's results."""
        tracked = [node for node in results if nodes.requires_grad(node)]
        alike = len({self._reached[node] for node in tracked}) == 1
        return alike and not any(nodes.shows_gradients(user) for node in tracked for user in node.users)

    @functools.cached_property
    def _reached(self) -> dict[Node, int]:
        """For each node, a bit for each of the graph's results whose gradient may get to it."""
        reached = dict.fromkeys(self._order, 0)
        reached |= {node: 1 << k for k, node in enumerate(self._output.all_input_nodes)}
        for node in reversed(self._body):
            for operand in node.all_input_nodes if nodes.requires_grad(node) else ():
                reached[operand] |= reached[node]
        return reached

    def _traced(self, captured: Captured) -> Step:
        special = any(nodes.is_wrapped(node) or nodes.is_group(node) for node in (*captured.inputs, *captured.body))
        return Unwrapping(captured, self._options) if special else Piece(captured, self._options)

    def _around_bodies(self, captured: Captured, node: Node) -> Step:
        """Python runs the operator, and each of its bodies is a region."""
        bodies = {each: Region(body, self._options) for each, body in bodies_of(node, self._graph).items()}
        captured.substitutes.update({each: lambda region=region: region for each, region in bodies.items()})
        if is_control_flow(node):
            captured.substitutes[node] = LOOPS_AND_BRANCHES[nodes.name_of(node)]
        return Eager(captured, None, self._options, list(bodies.values()))

    @property
    def report(self) -> Report:
        """What the latest call ran."""
        if self._intercepted:
            return self._intercepted
        return joined([each.step.report for each in self._schedule])


def _is_mere_helper(node: Node) -> bool:
    return nodes.is_helper(node) and nodes.transform_depth_change(node) <= 0


def _close_contexts(values: dict[Node, Any], tracking: bool, attention_kernels: list[Any] | None) -> None:
    """As the `with` blocks would have, when a step raises."""
    opened: Sequence[Any] = [value for node, value in values.items() if nodes.name_of(node) in nodes.OPENERS]
    for context in reversed(opened):
        context.__exit__(None, None, None)
    torch.set_grad_enabled(tracking)
    if attention_kernels is not None:
        torch_hooks.set_attention_kernels(attention_kernels)
