"""Runs a compiled forward and backward as one node of autograd's graph.

Backward frees each saved tensor after its last use, unless the graph is retained.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

import prims
from executors.compile import compile_graph, settle
from executors.program import Options, Program
from nvprims import torch_hooks
from nvprims.jit_trace import Trace
from nvprims.report import Report
from nvprims.training_cotangents import specialise
from nvprims.training_split import split
from nvprims.training_unfused import Unfused
from prims.graph import INPUT, Node
from prims.printing import describe
from refs.core.value import Untraceable
from refs.tracing.recorder import is_plain

_MOST_LAYOUTS = 16  # of the cotangents, for one graph


class Step:
    """All that is the same for every call of one entry. It holds no tensor."""

    def __init__(self, traced: Trace, options: Options, misaligned: Sequence[int], reach: Callable | None) -> None:
        graph = settle(traced.graph, options)
        mutated = {graph.inputs[i] for i in traced.mutated}
        halves = forward, backward, saved = split(graph, traced.outputs, len(traced.differentiable), mutated)
        if traced.pinned and any(node.prim is prims.clone and node.operands[0] in mutated for node in saved):
            raise Untraceable("backward needs the old value of an argument that overlaps another and is updated")
        self.options, self.backward_graph, self.saved = options, backward, saved
        self.inputs, self.outputs = len(forward.inputs), traced.outputs
        self.differentiable, self.with_gradient = traced.differentiable, traced.with_gradient
        self.constant = [k for k in range(self.outputs) if k not in self.differentiable]
        position = {node: i for i, node in reversed(list(enumerate([*forward.inputs, *forward.outputs])))}
        self.positions = [position[node] for node in saved]  # among forward's inputs, then its outputs
        self.misaligned = [k for k, i in enumerate(self.positions) if i in misaligned]

        # Neither waits for its kernels, so they are built side by side.
        self.forward = compile_graph(forward, options, misaligned)
        program = compile_graph(backward, options, self.misaligned)
        usual = tuple([(node.spec.strides, False) for node in backward.inputs[len(saved) :]])
        self._backwards: dict[tuple, tuple[Program, list[int]]] = {usual: (program, self.with_gradient)}
        self.unfused = Unfused(traced, halves, reach)

        # Autograd forbids writing to a view that a Function returns. Only outputs that share memory need that.
        roots = [node.root for node in forward.outputs[: self.outputs]]
        users = Counter(roots)
        self.alone = [k for k, root in enumerate(roots) if root.prim is not INPUT and users[root] == 1]

        kept = [node for node in saved if node.prim is not INPUT]
        self.report = Report(saved=[describe(n.spec) for n in kept], saved_bytes=sum(n.nbytes for n in kept))
        self.report.forward.add(forward, self.forward)
        self.report.backward.add(backward, program)

    def backward_for(self, cotangents: list[Any]) -> tuple[Program, list[int]]:
        """The program for these cotangents, and the inputs whose gradients it returns."""
        key = tuple([c if c is None else (c.stride(), c.data_ptr() & 15 != 0) for c in cotangents])
        found = self._backwards.get(key)
        if found is None:
            graph, remain = specialise(self.backward_graph, [layout and layout[0] for layout in key])
            present = enumerate((layout for layout in key if layout), len(self.saved))
            program = compile_graph(graph, self.options, [*self.misaligned, *(i for i, (_, odd) in present if odd)])
            if len(self._backwards) >= _MOST_LAYOUTS:
                self._backwards = {}
            found = self._backwards[key] = program, [i for i, kept in zip(self.with_gradient, remain) if kept]
        return found


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Step, call: tuple | None, *inputs: torch.Tensor) -> tuple:
        results = step.forward.run(list(inputs))
        for k in step.alone:
            if results[k]._is_view():
                results[k] = results[k].detach()
        everything = [*inputs, *results]
        ctx.save_for_backward(*[everything[i] for i in step.positions])
        ctx.set_materialize_grads(False)
        ctx.step, ctx.hooked = step, torch_hooks.saving_is_hooked()
        # Only a second derivative needs these. They are not saved, as the caller is free to overwrite them.
        held = [(inputs[i], torch_hooks.version(inputs[i])) for i in step.unfused.held]
        ctx.held, ctx.call = ([(weakref.ref(t), version) for t, version in held], None) if ctx.hooked else (held, call)
        if step.constant:
            ctx.mark_non_differentiable(*[results[k] for k in step.constant])
        return tuple(results[: step.outputs])

    @staticmethod
    def backward(ctx: Any, *arrived: Any) -> tuple:
        step: Step = ctx.step
        cotangents = [arrived[k] for k in step.differentiable]
        inputs = list(ctx.saved_tensors)
        if ctx.hooked:
            inputs = [_as_saved(t, step.saved[k], k in step.misaligned) for k, t in enumerate(inputs)]
        if torch.is_grad_enabled() or torch_hooks.interception() or not all(map(_is_ordinary, cotangents)):
            held = [(ref(), version) for ref, version in ctx.held] if ctx.hooked else ctx.held
            positions, gradients = step.unfused.run(inputs, cotangents, held, ctx.call)
        else:
            program, positions = step.backward_for(cotangents)
            if not torch_hooks.graph_is_retained():
                ctx.maybe_clear_saved_tensors()
                ctx.held, ctx.call = [], None
            inputs += [cotangent for cotangent in cotangents if cotangent is not None]
            gradients = program.run(inputs)
        result: list[Any] = [None] * (2 + step.inputs)
        for i, gradient in zip(positions, gradients):
            result[2 + i] = gradient
        return tuple(result)


apply_step = torch_hooks.raw_apply(Fused)


def _is_ordinary(cotangent: Any) -> bool:
    return cotangent is None or (is_plain(cotangent) and torch_hooks.has_memory(cotangent))


def _as_saved(tensor: torch.Tensor, node: Node, misaligned: bool) -> torch.Tensor:
    """A hook may hand back a copy that lies differently in memory."""
    shape, _, _, strides, _ = node.spec
    if tensor.shape != shape or (tensor.stride() == strides and (misaligned or not tensor.data_ptr() & 15)):
        return tensor
    copy = tensor.new_empty_strided(shape, strides)
    distinct = tuple([slice(None) if stride else slice(1) for stride in strides])
    copy[distinct] = tensor[distinct]
    return copy
