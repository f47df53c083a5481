"""Backward as ordinary torch calls, for whatever has to see them: a second derivative, `vmap`, a tensor subclass.

Saved intermediates have no history. For a second derivative they are computed again, with one, from the inputs.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from executors.driver.aten import evaluate
from executors.partition.cotangents import specialise
from executors.partition.split import Halves
from nvprims import torch_hooks
from nvprims.capture.graph import Trace
from prims.graph import INPUT, Graph, Node, ancestors
from prims.prim import Spec
from refs.core.value import convert_leaves


class Unfused:
    """`reach(fn, args, kwargs)` gives the tensors that a call would use now, or MISS if its state has changed."""

    def __init__(self, traced: Trace, halves: Halves, reach: Callable[..., Any] | None) -> None:
        forward, self._backward, self._saved = halves
        self._inputs, self._reach, self._results = forward.inputs, reach, traced.results
        self._differentiable, self._with_gradient = traced.differentiable, traced.with_gradient
        self._repeatable = not traced.mutated and not traced.random
        self._autocast = [(d, torch.get_autocast_dtype(d)) for d in ("cpu", "cuda") if torch.is_autocast_enabled(d)]
        tracked = {forward.inputs[i] for i in traced.with_gradient}
        for node in forward.nodes:
            exact = isinstance(node.spec, Spec) and not (node.dtype.is_floating_point or node.dtype.is_complex)
            if not exact and not tracked.isdisjoint(node.operands):
                tracked.add(node)
        with_history = {*forward.inputs, *(forward.outputs[k] for k in traced.differentiable)}
        self._usable = {node for node in self._saved if node in with_history or node not in tracked}
        self._history = ancestors(self._saved, self._usable.__contains__)
        needed = set(self._history) - self._usable
        self.held = [i for i, node in enumerate(forward.inputs) if node in needed or reach]  # inputs, by position

    def run(self, saved: list, cotangents: list, held: Sequence[tuple], call: Any) -> tuple[list[int], Sequence[Any]]:
        """The inputs that get a gradient, and the gradients. `held` has a tensor and its version for each held."""
        with torch_hooks.without_autocast():
            if torch.is_grad_enabled():
                inputs = {i: _unchanged(*pair) for i, pair in zip(self.held, held)}
                if self._reach:
                    return self._with_gradient, self._run_again(call, inputs, cotangents)
                saved = self._with_history(saved, inputs)
            dense = [c if c is None or c.layout is torch.strided else c.to_dense() for c in cotangents]
            dense = [c if c is None else c.resolve_conj() for c in dense]  # the graph may view it as reals
            graph, remain = specialise(self._backward, [c if c is None else (0,) * c.ndim for c in dense])
            gradients = evaluate(graph, [*saved, *(c for c in dense if c is not None)])
        return [i for i, kept in zip(self._with_gradient, remain) if kept], gradients

    def _with_history(self, saved: list[torch.Tensor], inputs: dict[int, torch.Tensor]) -> list[torch.Tensor]:
        known = {node: tensor for node, tensor in zip(self._saved, saved) if node in self._usable}
        known |= {self._inputs[i]: tensor for i, tensor in inputs.items()}
        new = {node: Node(INPUT, (node.spec, number)) for number, node in enumerate(known)}
        parameters = list(new.values())
        for node in self._history:
            if node not in new:
                new[node] = node.with_operands(new.__getitem__)
        return evaluate(Graph(parameters, [new[node] for node in self._saved]), list(known.values()))

    def _run_again(self, call: Any, inputs: dict[int, torch.Tensor], cotangents: list) -> Sequence[Any]:
        """Prims know nothing of `detach` or of a custom Function's derivative, so eager has to build the history."""
        now = self._reach(*call) if call and self._reach else None
        if not self._repeatable or type(now) is not list or any(a is not b for a, b in zip(now, inputs.values())):
            raise RuntimeError(
                "create_graph=True has to run this jitted function again, as it uses detach, no_grad or a custom "
                "autograd Function. That is impossible, as it draws random numbers, updates its inputs, is "
                "checkpointed or has had its state changed. Call it without jit."
            )
        if all(cotangent is None for cotangent in cotangents):
            return []
        fn, args, kwargs = call
        aliases: dict[int, torch.Tensor] = {}

        def alias(tensor: torch.Tensor) -> torch.Tensor:
            return aliases.setdefault(id(tensor), tensor.view_as(tensor)) if tensor.requires_grad else tensor

        returned: list[torch.Tensor] = []
        with ExitStack() as stack:
            for device, dtype in self._autocast:
                stack.enter_context(torch.autocast(device, dtype))
            args, kwargs = convert_leaves((args, kwargs), torch.Tensor, alias)
            convert_leaves(fn(*args, **kwargs), torch.Tensor, returned.append)
        outputs = {k: tensor for (kind, k), tensor in zip(self._results, returned, strict=True) if kind == "output"}
        ends, seeds = zip(*[(outputs[k], c) for k, c in zip(self._differentiable, cotangents) if c is not None])
        targets = [aliases.get(id(inputs[i]), inputs[i]) for i in self._with_gradient]
        with ExitStack() as stack:
            for tensor in aliases.values():  # one input may come from another; the caller's backward covers that
                stack.enter_context(tensor.grad_fn.register_hook(lambda *_: (None,)))  # type: ignore[union-attr]
            return torch_hooks.gradients(ends, targets, seeds, create_graph=True)


def _unchanged(tensor: torch.Tensor | None, version: int | None) -> torch.Tensor:
    if tensor is None or version != torch_hooks.version(tensor):
        fate = "was dropped by checkpointing" if tensor is None else "has been modified by an inplace operation"
        raise RuntimeError(f"create_graph=True needs an input of a jitted function that {fate}")
    return tensor
