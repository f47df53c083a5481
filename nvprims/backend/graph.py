"""Makes a function that `jit` can trace out of a graph that Dynamo captured.

The graph's contexts are pairs of calls, not `with` blocks, so a trace that stops half way closes them here.
"""

import operator
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate, map_arg
from torch.nn.attention import sdpa_kernel
from torch.utils.checkpoint import checkpoint

from nvprims import torch_hooks
from nvprims.capture.trace import current_recorder
from refs.tracing.proxy import Proxy
from refs.tracing.recorder import Recorder
from refs.tracing.scaling import is_scaling

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv, operator.neg)
_SCALING = (*_ARITHMETIC, operator.iadd, operator.isub, operator.imul, operator.itruediv, "mul", "mul_", "div", "div_")


def _checkpointed(body: Callable[..., Any], *args: Any, **settings: Any) -> Any:
    return checkpoint(body, *args, use_reentrant=False)


def _inlined(body: Callable[..., Any], identifier: Any, *args: Any) -> Any:
    return body(*args)


def _called(body: Callable[..., Any], *args: Any) -> Any:
    return body(*args)


def _multiply_add(a: Any, b: Any, c: Any) -> Any:
    return a * b + c


_PLAIN_EQUIVALENTS = {
    "tag_activation_checkpoint": _checkpointed,
    "wrap_activation_checkpoint": _checkpointed,
    "invoke_subgraph": _inlined,
    "wrap": _called,
}


@dataclass(frozen=True)
class _Float:
    """A float that changes between calls. In plain arithmetic it stays a tensor, so a new value needs no trace."""

    value: float
    proxy: Proxy
    sources: frozenset  # the inputs that it is computed from


class Captured:
    """Takes the graph's arguments, then `attributes`: the tensors and modules that the graph itself holds."""

    def __init__(self, graph: GraphModule) -> None:
        self.__qualname__ = "the captured graph"
        self._graph = graph
        self._transforms = False
        self.attributes: list[Any] = []
        for module in graph.modules():
            for node in module.graph.nodes if isinstance(module, GraphModule) else ():
                if node.op in ("get_attr", "call_module"):
                    value = operator.attrgetter(node.target)(module)
                    if isinstance(value, (torch.Tensor, torch.nn.Module)) and not isinstance(value, GraphModule):
                        self.attributes.append(value)
                elif node.op == "call_function":
                    name = getattr(node.target, "__name__", "")
                    self._transforms |= name.endswith(("_increment_nesting", "_enter_dual_level"))
                    if torch_hooks.is_higher_order(node.target) and name in _PLAIN_EQUIVALENTS:
                        node.target = _PLAIN_EQUIVALENTS[name]
                    elif str(node.target) == "prims.fma.default":  # Dynamo spells `addcmul_` with it
                        node.target = _multiply_add
            if isinstance(module, GraphModule):
                module.recompile()
        self._arguments = sum(node.op == "placeholder" for node in graph.graph.nodes)

    def __call__(self, *args: Any) -> Any:
        recorder = current_recorder()
        if recorder is None:
            return self._graph.forward(*args[: self._arguments])
        if self._transforms:
            recorder.refuse("it uses a torch.func transform or forward-mode differentiation")
        values: dict[Node, Any] = dict(zip(self._graph.graph.find_nodes(op="placeholder"), args))
        contexts: list[Any] = []
        with ExitStack() as stack:
            stack.enter_context(sdpa_kernel(torch_hooks.attention_kernels()))
            stack.callback(lambda: [context.__exit__(None, None, None) for context in reversed(contexts)])
            for node in self._graph.graph.nodes:
                if node.op != "placeholder":
                    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
                    recorder.location = ":".join(frames[-1]) if frames else ""
                    values[node] = self._run(node, recorder, *map_arg((node.args, node.kwargs), values.__getitem__))
                    name = getattr(node.target, "__name__", "")
                    if name in ("_enter_autocast", "_enter_inference_mode"):
                        contexts.append(values[node])
                    elif name in ("_exit_autocast", "_exit_inference_mode"):
                        contexts.pop()
        return values[node]

    def _run(self, node: Node, recorder: Recorder, args: Any, kwargs: Any) -> Any:
        target: Any = node.target
        if node.op == "get_attr":
            return operator.attrgetter(target)(self._graph)
        if target == "item" and (number := _changing_float(args[0], recorder)) is not None:
            return number
        function = self._graph.get_submodule(target) if node.op == "call_module" else target
        if node.op == "call_method":
            function = lambda self, *rest, **keywords: getattr(self, target)(*rest, **keywords)  # noqa: E731
        floats = [a for a in args if isinstance(a, _Float)]
        if floats and not kwargs and target in _SCALING:
            others = [a for a in args if not isinstance(a, _Float)]
            proxies = [a.proxy if isinstance(a, _Float) else a for a in args]
            if target in _ARITHMETIC and all(type(a) in (int, float) for a in others):
                value = function(*[a.value if isinstance(a, _Float) else a for a in args])
                return _weak(value, function(*proxies), frozenset().union(*[a.sources for a in floats]))
            scales = all(type(a) is Proxy and a.ndim and a.is_floating_point() for a in others)
            if scales and (target in _ARITHMETIC or type(args[0]) is Proxy):
                return function(*proxies)
        given = [a for a in (*args, *kwargs.values()) if isinstance(a, _Float)]
        may_scale = target in _SCALING or is_scaling(getattr(target, "__name__", str(target)))
        if len(given) == 1 and may_scale and not torch.is_grad_enabled():
            return _scale(function, args, kwargs, given[0], recorder)
        args, kwargs = map_aggregate((args, kwargs), lambda leaf: _read(leaf, recorder))
        if node.op == "output":
            return tuple(args[0]) if isinstance(args[0], list) else args[0]
        return function(*args, **kwargs)


def _scale(function: Callable[..., Any], args: Any, kwargs: Any, factor: _Float, recorder: Recorder) -> Any:
    """Torch wants a number for `alpha` and the like, so the recorder puts the input in its place afterwards."""
    args, kwargs = map_aggregate((args, kwargs), lambda leaf: factor.value if leaf is factor else _read(leaf, recorder))
    recorder.variable = factor.value, factor.proxy.value
    try:
        return function(*args, **kwargs)
    finally:
        if recorder.variable is not None:
            _read(factor, recorder)
        recorder.variable = None


def _weak(value: float, proxy: Any, sources: frozenset) -> _Float:
    proxy.value.weak = True
    return _Float(value, proxy, sources)


def _changing_float(tensor: Any, recorder: Recorder) -> _Float | None:
    if type(tensor) is not Proxy or tensor.dtype is not torch.float64 or tensor.requires_grad:
        return None
    node = recorder.node(tensor.value)
    if node not in recorder.readable:
        return None
    return _weak(recorder.peek(node), tensor.clone(), frozenset([node]))


def _read(leaf: Any, recorder: Recorder) -> Any:
    """A float's present value. The trace then holds for that value only."""
    if not isinstance(leaf, _Float):
        return leaf
    recorder.read |= leaf.sources
    return leaf.value
