"""Traces a call, with its derivative, into a forward and a backward program. Neither holds a caller's tensor.

Backward gets what is dear to compute again, which is the results of reductions, library calls and random draws.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import once_differentiable

import prims
from executors.compile import compile_graph, settle
from executors.program import Options
from executors.saved import as_saved
from prims.graph import INPUT, PICK, Graph, Node, ancestors
from prims.layout import is_dense
from prims.prim import Kind, Spec, substitute
from refs.core.value import Untraceable, convert_leaves
from refs.tracing.recorder import Recorder


class _Place:
    """Stands in a result for a position among the given tensors followed by the outputs."""

    def __init__(self, position: int) -> None:
        self.position = position


class Programs:
    """Call it on tensors like `tensors`, which lists all that the function can reach."""

    def __init__(self, call: Callable[[], Any], tensors: list[torch.Tensor], options: Options) -> None:
        recorder = Recorder()
        try:
            joint = settle(self._trace(recorder, call, tensors), options)
            self.constants = [recorder.tensors[i] for i in recorder.constants]
            changed = {recorder.inputs[i] for i in recorder.mutated}
        finally:
            recorder.release()
        count = len(tensors) + len(self.constants)
        inputs, cotangents = joint.inputs[:count], joint.inputs[count:]
        outputs, gradients = joint.outputs[: self.outputs], joint.outputs[self.outputs :]
        self.changed = [i for i, node in enumerate(inputs) if node in changed]
        misaligned = {node for node, tensor in zip(inputs, tensors) if tensor.data_ptr() % 16}

        ahead = set(Graph(inputs, outputs, joint.updates, joint.effects).nodes)

        def is_saved(node: Node) -> bool:
            dear = node.prim in (PICK, prims.seed) or node.prim.kind in (Kind.REDUCTION, Kind.SCAN)
            return (dear and node in ahead) or (node.prim is INPUT and node not in cotangents)

        needed = ancestors(gradients, is_saved)
        saved = [node for node in needed if is_saved(node)]
        if changed.intersection(saved):  # backward needs them as they were
            if any(node.spec.offset or not is_dense(node.shape, node.spec.strides) for node in changed):
                raise Untraceable("backward needs part of a tensor that forward updates in place")
            misaligned -= changed
        self.saved = [(node, node in misaligned) for node in saved]
        self.kept = [inputs.index(node) if node.prim is INPUT and node not in changed else None for node in saved]
        extra = [
            Node(prims.clone, (node, node.spec.strides)) if node in changed else node
            for node, position in zip(saved, self.kept)
            if position is None
        ]
        forward = Graph(inputs, [*outputs, *extra], joint.updates, joint.effects, joint.settled)
        self.forward = compile_graph(forward, options, [i for i, a in enumerate(tensors) if a.data_ptr() % 16])
        if gradients:
            new = {node: Node(INPUT, (node.spec, i)) for i, node in enumerate([*saved, *cotangents])}
            given = list(new.values())
            for node in needed:
                if node not in new:
                    new[node] = Node(node.prim, substitute(node.args, Node, new.__getitem__), node.spec, node.origin)
            backward = Graph(given, [new[node] for node in gradients], settled=joint.settled)
            self.backward = compile_graph(backward, options, [i for i, node in enumerate(saved) if node in misaligned])

    def _trace(self, recorder: Recorder, call: Callable[[], Any], tensors: list[torch.Tensor]) -> Graph:
        proxies = [recorder.proxy(tensor) for tensor in tensors]
        given, histories = list(recorder.given.values()), [proxy.grad_fn for proxy in proxies]
        with recorder.recording():
            result = call()

        def place(tensor: torch.Tensor) -> _Place:
            proxy = recorder.proxy(tensor)
            position = next((i for i, known in enumerate(proxies) if known is proxy), len(proxies))
            proxies[position : position + 1] = [proxy]
            return _Place(position)

        self.result = convert_leaves(result, torch.Tensor, place)
        _require_plain_result(self.result)
        if any(proxy.grad_fn is not history for proxy, history in zip(proxies, histories)):
            raise Untraceable("an argument is updated in place in a way that autograd has to record")
        outputs = proxies[len(tensors) :]
        forward = recorder.graph([proxy.value for proxy in outputs])
        self.outputs = len(outputs)
        self.differentiable = [i for i, proxy in enumerate(outputs) if proxy.requires_grad]
        cotangents = [recorder.placeholder(Spec.contiguous(*outputs[i].value.spec[:3])) for i in self.differentiable]
        inputs = [value.storage.content for value in cotangents]
        gradients = {}
        if cotangents:
            leaves = {i: each.leaf for i, each in enumerate(given) if each.tensor.requires_grad}
            total = [outputs[i] for i in self.differentiable], [recorder.wrap(value) for value in cotangents]
            gradients = _differentiate(recorder, *total, leaves)
        if len(recorder.given) > len(given):
            raise Untraceable("the function uses a tensor that its arguments, closure and globals do not lead to")
        self.with_gradient = list(gradients)
        inputs = [*(each.node for each in given), *(recorder.inputs[i] for i in recorder.constants), *inputs]
        backward = recorder.graph([gradient.value for gradient in gradients.values()])
        return Graph(inputs, [*forward.outputs, *backward.outputs], forward.updates, forward.effects)

    def __call__(self, tensors: list[torch.Tensor]) -> Any:
        outputs = _Step.apply(self, *tensors) if self.with_gradient else self.run(tensors)
        known = [*tensors, *outputs]
        return convert_leaves(self.result, _Place, lambda place: known[place.position])

    def run(self, tensors: Any) -> list[torch.Tensor]:
        outputs = self.forward.run([*tensors, *self.constants])
        torch.autograd.graph.increment_version([tensors[i] for i in self.changed])
        return outputs


def _require_plain_result(result: Any) -> None:
    if isinstance(result, (tuple, list, dict)):
        for part in result.values() if isinstance(result, dict) else result:
            _require_plain_result(part)
    elif not isinstance(result, (_Place, int, float, complex, str, type(None), torch.dtype, torch.device)):
        raise Untraceable(f"the function returns a {type(result).__name__}")


def _differentiate(recorder: Recorder, outputs: list, cotangents: list, leaves: dict[int, Any]) -> dict[int, Any]:
    recorder.in_backward = True
    with (
        torch.autograd.set_multithreading_enabled(False),
        torch.autocast("cpu", enabled=False),
        torch.autocast(outputs[0].device.type, enabled=False),
        recorder.recording(),
    ):
        found = torch.autograd.grad(outputs, list(leaves.values()), cotangents, allow_unused=True)
    return {i: recorder.proxy(gradient) for i, gradient in zip(leaves, found) if gradient is not None}


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, programs: Programs, *tensors: torch.Tensor) -> tuple:
        results = programs.run(tensors)
        outputs, extra = results[: programs.outputs], iter(results[programs.outputs :])
        inputs = [*tensors, *programs.constants]
        ctx.programs, ctx.count = programs, len(tensors)
        ctx.save_for_backward(*[next(extra) if i is None else inputs[i] for i in programs.kept])
        ctx.mark_non_differentiable(*[a for i, a in enumerate(outputs) if i not in programs.differentiable])
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *cotangents: torch.Tensor) -> tuple:
        programs = ctx.programs
        given = [cotangents[i] for i in programs.differentiable]
        given = [a if _is_ready(a) else a.clone(memory_format=torch.contiguous_format) for a in given]
        saved = [as_saved(tensor, *expected) for tensor, expected in zip(ctx.saved_tensors, programs.saved)]
        gradients = dict(zip(programs.with_gradient, programs.backward.run([*saved, *given])))
        return None, *map(gradients.get, range(ctx.count))


def _is_ready(cotangent: torch.Tensor) -> bool:
    return cotangent.is_contiguous() and not (cotangent.data_ptr() % 16 or cotangent.is_conj() or cotangent.is_neg())
