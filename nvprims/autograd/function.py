"""Runs a compiled forward and backward as one node of autograd's graph.

Backward frees each saved tensor after its last use, unless the graph is retained.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

import prims
from executors.driver.compile import compile_graph
from executors.options import Options
from executors.partition.cotangents import specialise
from executors.partition.split import is_call, split
from executors.passes.pipeline import optimize
from executors.program import Program
from nvprims import torch_hooks
from nvprims.autograd.double_backward import Unfused
from nvprims.autograd.saved import as_saved
from nvprims.capture.graph import Trace
from nvprims.reporting.report import Report
from prims.graph import INPUT, PICK, Graph
from prims.layout import same_strides
from prims.printing import describe
from refs.core.value import Untraceable
from refs.tracing.recorder import is_plain

_MOST_LAYOUTS = 16  # of the cotangents, for one graph


class Step:
    """All that is the same for every call of one entry. It holds no tensor."""

    def __init__(
        self, traced: Trace, options: Options, misaligned: Sequence[int], reach: Callable | None, expect_loss: bool
    ) -> None:
        """With `expect_loss`, backward is first built for the case that only 0-dim outputs, if any, get cotangents."""
        graph = optimize(traced.graph, options)
        mutated = {graph.inputs[i] for i in traced.mutated}
        halves = forward, backward, saved = split(graph, traced.outputs, len(traced.differentiable), mutated)
        if traced.pinned and any(node.prim is prims.clone and node.operands[0] in mutated for node in saved):
            raise Untraceable("backward needs the old value of an argument that overlaps another and is updated")
        self.options, self.backward_graph, self.saved = options, backward, saved
        self.inputs, self.outputs = len(forward.inputs), traced.outputs
        self.differentiable, self.with_gradient = traced.differentiable, traced.with_gradient
        self.constant = [k for k in range(self.outputs) if k not in self.differentiable]
        ends = [*forward.inputs, *forward.outputs]
        position = {node: i for i, node in enumerate(ends)}
        position |= {forward.outputs[k]: self.inputs + k for k in self.differentiable}  # those have a history
        position |= {node: i for i, node in enumerate(forward.inputs)}
        self.positions = [position[node] for node in saved]  # among forward's inputs, then its outputs
        self.misaligned = [k for k, i in enumerate(self.positions) if i in misaligned]
        # A result of PyTorch's may lie otherwise than its shape rule said. That matters if a kernel reads it.
        read = {operand for node in backward.nodes if not is_call(node) for operand in node.operands}
        self.unchecked = [k for k, node in enumerate(saved) if node.prim is PICK and backward.inputs[k] in read]

        # Autograd forbids writing to a view that a Function returns. Only outputs that share memory need that.
        outputs = forward.outputs[: self.outputs]
        users = Counter(node.root for node in outputs)
        self.alone = [k for k, node in enumerate(outputs) if node.root.prim is not INPUT and users[node.root] == 1]
        self.repeated = [k for k, node in enumerate(outputs) if position[node] != self.inputs + k]

        # Neither half waits for its kernels, so they are built side by side.
        self.forward = compile_graph(forward, options, misaligned, saved_from=traced.outputs)
        self._cotangents = [node.spec for node in backward.inputs[len(saved) :]]
        self._backwards: dict[tuple, tuple[Program, list[int], Graph]] = {}
        has_loss = expect_loss and any(not spec.shape for spec in self._cotangents)
        expected = tuple([None if has_loss and spec.shape else (spec.strides, False) for spec in self._cotangents])
        program, _, compiled = self._compile_backward(expected)
        self.unfused = Unfused(traced, halves, reach)

        kept = [node for node in saved if node.prim is not INPUT]
        self.report = Report(saved=[describe(n.spec) for n in kept], saved_bytes=sum(n.nbytes for n in kept))
        self.report.forward.add(forward, self.forward)
        self.report.backward.add(compiled, program)

    def backward_for(self, cotangents: list[Any]) -> tuple[Program, list[int], Graph]:
        """The program for these cotangents, the inputs whose gradients it returns, and its graph."""
        key = tuple([c if c is None else (c.stride(), c.data_ptr() & 15 != 0) for c in cotangents])
        return self._backwards.get(key) or self._compile_backward(key)

    def _compile_backward(self, key: tuple) -> tuple[Program, list[int], Graph]:
        """`key` has None for a missing cotangent, else its strides and whether it is misaligned."""
        if len(self._backwards) >= _MOST_LAYOUTS:
            self._backwards = {}
        usual = [
            (spec.strides, layout[1]) if layout and same_strides(spec.shape, layout[0], spec.strides) else layout
            for layout, spec in zip(key, self._cotangents)
        ]
        found = self._backwards.get(tuple(usual))
        if found is None:
            graph, remain = specialise(self.backward_graph, [layout and layout[0] for layout in usual])
            present = enumerate((layout for layout in usual if layout), len(self.saved))
            program = compile_graph(graph, self.options, [*self.misaligned, *(i for i, (_, odd) in present if odd)])
            found = program, [i for i, kept in zip(self.with_gradient, remain) if kept], graph
        self._backwards[key] = self._backwards[tuple(usual)] = found
        return found


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Step, call: tuple | None, *inputs: torch.Tensor) -> tuple:
        results = step.forward.run(list(inputs))
        for k in step.alone:
            if results[k]._is_view():
                results[k] = results[k].detach()
        for k in step.repeated:  # each output needs a tensor object of its own, to have a history of its own
            results[k] = results[k].detach() if k in step.constant else results[k].view_as(results[k])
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
    @torch_hooks.hidden_from_dynamo  # a compiled function may call `backward()`
    def backward(ctx: Any, *arrived: Any) -> tuple:
        step: Step = ctx.step
        cotangents = [arrived[k] for k in step.differentiable]
        inputs = list(ctx.saved_tensors)
        for k in range(len(inputs)) if ctx.hooked else step.unchecked:
            inputs[k] = as_saved(inputs[k], step.saved[k], k in step.misaligned)
        if torch.is_grad_enabled() or torch_hooks.interception() or not all(map(_is_ordinary, cotangents)):
            held = [(ref(), version) for ref, version in ctx.held] if ctx.hooked else ctx.held
            positions, gradients = step.unfused.run(inputs, cotangents, held, ctx.call)
        else:
            program, positions, _ = step.backward_for(cotangents)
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
