"""Makes a function out of some consecutive nodes of a graph that Dynamo captured, to be traced or run as it is."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.nn.attention import sdpa_kernel
from torch.utils.checkpoint import checkpoint

from nvprims import torch_hooks
from nvprims.backend import floats, nodes
from nvprims.backend.control_flow import associative_scan
from nvprims.backend.custom_functions import restore_grad_mode
from nvprims.backend.fingerprint import fingerprint
from nvprims.capture.trace import current_recorder
from refs.core.value import Untraceable
from refs.tracing.recorder import Recorder


def _checkpointed(body: Callable[..., Any], *args: Any, updated: Sequence[int], **settings: Any) -> Any:
    """Dynamo makes arguments of all that the body uses. A checkpoint would refuse one that the body updates, as batch
    norm does its count, unless it is in a list.
    """
    boxed = [[each] if i in updated else each for i, each in enumerate(args)]

    def unboxed(*boxed: Any) -> Any:
        return body(*[each[0] if i in updated else each for i, each in enumerate(boxed)])

    return checkpoint(unboxed, *boxed, use_reentrant=False)


def _inlined(body: Callable[..., Any], identifier: Any, *args: Any) -> Any:
    return body(*args)


def _called(body: Callable[..., Any], *args: Any) -> Any:
    return body(*args)


def _hinted(body: Callable[..., Any], args: Any, kwargs: Any, hints: Any) -> Any:
    return body(*args, **kwargs)


def _multiply_add(a: Any, b: Any, c: Any) -> Any:
    return a * b + c


_PLAIN_EQUIVALENTS = {
    "tag_activation_checkpoint": _checkpointed,
    "wrap_activation_checkpoint": _checkpointed,
    "invoke_subgraph": _inlined,
    "wrap": _called,
    "hints_wrapper": _hinted,
    "associative_scan": associative_scan,
}
_EVENT_METHODS = {"streams.wait_event": "wait", "streams.record_event": "record"}
CALLERS = (_checkpointed, _inlined, _called, _hinted)  # these only call their body


def simplify(graph: GraphModule) -> None:
    """Spells with plain functions what only Dynamo and Inductor have a use for."""
    for module in graph.modules():
        if isinstance(module, GraphModule):
            for node in module.graph.nodes:
                if torch_hooks.is_higher_order(node.target) and nodes.name_of(node) in _PLAIN_EQUIVALENTS:
                    node.target = _PLAIN_EQUIVALENTS[nodes.name_of(node)]
                    if node.target is _checkpointed:
                        node.update_kwarg("updated", _updated_arguments(node))
                elif nodes.name_of(node) == "autograd_function_apply":
                    restore_grad_mode(node, module)
                elif str(node.target) == "prims.fma.default":  # Dynamo spells `addcmul_` with it
                    node.target = _multiply_add
                elif nodes.is_idle(node):
                    module.graph.erase_node(node)
                elif nodes.name_of(node) == "_lower_version_count_by_1":
                    node.args[0].target = nodes.assign_data  # Dynamo's `set_` loses the gradient of earlier uses
                    module.graph.erase_node(node)
                elif str(node.target) in _EVENT_METHODS:
                    node.target, node.args = torch_hooks.call_event, (_EVENT_METHODS[str(node.target)], *node.args)
                elif node.target == "item" and isinstance(nodes.example_of(node), torch.SymFloat):
                    _keep_changing(node)
            module.recompile()


def _updated_arguments(call: Node) -> tuple[int, ...]:
    """The positions among those of its body of the buffers that may be updated."""
    given = [(i, each) for i, each in enumerate(call.args[1:]) if isinstance(each, Node) and each.op == "placeholder"]
    buffers = [(i, each) for i, each in given if not nodes.requires_grad(each)]
    return tuple([i for i, each in buffers if torch_hooks.may_be_updated(nodes.example_of(each))])


def _keep_changing(item: Node) -> None:
    """A float that is read from data would otherwise be a constant of what follows, traced again for each value."""
    if not nodes.is_float(item):
        with item.graph.inserting_before(item):
            read = item.graph.call_function(nodes.read_float, item.args)
        read.meta = {**item.meta, "example_value": torch.empty((), dtype=torch.float64, device="meta")}
        item.args = (read,)


class Captured:
    """Takes the values of `inputs`. Returns those of `outputs`, or the graph's result if `body` ends in its output."""

    def __init__(self, graph: GraphModule, body: Sequence[Node], inputs: Sequence[Node], outputs: Sequence[Node]):
        self.__qualname__ = "the captured graph"
        self.graph, self.body, self.inputs, self.outputs = graph, body, inputs, outputs
        self.examples = [nodes.example_of(node) for node in inputs]
        self.stopped_at: Node | None = None  # where the latest trace failed, unless it got through all the nodes
        self._interpreter = _Interpreter(graph, garbage_collect_values=False)
        self.substitutes: dict[Node, Callable[..., Any]] = {}  # what to call for some nodes, outside a trace
        self.arrive_together = False  # as `Joint` has it

    def __call__(self, *values: Any) -> Any:
        if (recorder := current_recorder()) is None:
            return self.eagerly(*values)
        interpreter = self._interpreter.started(dict(zip(self.inputs, values)), recorder)
        with _contexts_closed(interpreter):
            return floats.read(self._run(interpreter), recorder)

    @functools.cached_property
    def eagerly(self) -> Callable[..., Any]:
        """The nodes as generated Python."""
        graph = Graph()
        new = {node: graph.placeholder(f"given_{i}") for i, node in enumerate(self.inputs)}
        for node in self.body:
            new[node] = graph.node_copy(node, new.__getitem__)
            if node in self.substitutes:
                new[node].op, new[node].target = "call_function", self.substitutes[node]
        if self.body[-1].op != "output":
            graph.output(tuple([new[node] for node in self.outputs]))
        return GraphModule(self.graph, graph).forward

    @functools.cached_property
    def fingerprint(self) -> str | None:
        return fingerprint(self.graph, self.body, self.inputs, self.outputs)

    def first_user(self, node: Node) -> Node | None:
        return next((each for each in self.body if each in node.users), None)

    def _run(self, interpreter: "_Interpreter") -> Any:
        for node in self.body:
            self.stopped_at = node
            interpreter.env[node] = interpreter.run_node(node)
        self.stopped_at = None
        if self.body[-1].op == "output":
            return interpreter.env[self.body[-1]]
        return tuple([interpreter.env[node] for node in self.outputs])


@contextmanager
def _contexts_closed(interpreter: "_Interpreter") -> Iterator[None]:
    """A graph's contexts are pairs of calls and not `with` blocks, so a trace that stops half way closes them here."""
    switches = sdpa_kernel(torch_hooks.attention_kernels()), torch.set_grad_enabled(torch.is_grad_enabled())
    with switches[0], switches[1], torch_hooks.transforms_unwound():
        try:
            yield
        finally:
            for context in reversed(interpreter.contexts):
                context.__exit__(None, None, None)


class _Interpreter(Interpreter):
    recorder: Recorder
    contexts: list[Any]

    def started(self, values: dict[Node, Any], recorder: Recorder) -> "_Interpreter":
        """A copy for one run, as threads share the original."""
        run = object.__new__(_Interpreter)
        vars(run).update(vars(self), env=values, recorder=recorder, contexts=[])
        return run

    def run_node(self, node: Node) -> Any:
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        self.recorder.location = nodes.location_of(node)
        value = self._trace(node, args, kwargs, self.recorder)
        if self.recorder.refusal:  # the node's own code has caught it
            raise Untraceable(self.recorder.refusal)
        if nodes.name_of(node) in nodes.OPENERS:
            self.contexts.append(value)
        elif nodes.name_of(node) in nodes.OPENERS.values():
            self.contexts.pop()
        return value

    def _trace(self, node: Node, args: Any, kwargs: Any, recorder: Recorder) -> Any:
        if node.target == "item" and (number := floats.changing_float(args[0], recorder)) is not None:
            return number
        if node.op == "call_function":
            function: Any = node.target
        else:
            function = lambda *args, **kwargs: getattr(self, node.op)(node.target, args, kwargs)  # noqa: E731
        return floats.call(node.target, function, args, kwargs, recorder)

    def output(self, target: Any, args: Any, kwargs: Any) -> Any:
        return tuple(args[0]) if isinstance(args[0], list) else args[0]
