"""Makes the call in eager and through `jit`, forward and backward, and compares."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from executors.driver.inspection import Compilation, inspecting
from executors.options import parse_options
from executors.program import Unsupported
from nvprims.function.api import jit, unwrap
from nvprims.reporting.recording import record
from nvprims.tools.verification.distances import SLACK, distance, noise
from nvprims.tools.verification.kernels import check_kernels
from nvprims.tools.verification.original import Watch
from nvprims.tools.verification.results import Check, Comparison, Verification
from nvprims.tools.verification.sandbox import Sandbox, tensors_in
from nvprims.torch_hooks import backward_task


class _Observed(NamedTuple):
    tensors: dict[str, torch.Tensor]  # by what a message calls them
    leaves: list[torch.Tensor]  # whose gradients were taken


def verify(fn: Any, /, *args: Any, executor: str | None = None, **kwargs: Any) -> Verification:
    """Checks `jit(fn)(*args, **kwargs)`: each kernel against its prims, and the whole call against `fn` itself.

    Backward is checked on random cotangents. Tensors on the CPU go to the emulator. The module, the arguments, every
    tensor and the random state stay as they were.
    """
    fn, settings = unwrap(fn)
    executor = parse_options(executor or settings.executor).executor
    if executor == "aten":
        raise ValueError("the aten executor generates no kernels to verify")
    sandbox = Sandbox(fn, args, kwargs)
    with sandbox.call() as call, Watch(sandbox) as watch:
        eager = _observe(sandbox, *call)

    checks: list[Check] = []
    thread = threading.get_ident()

    def inspect(made: Compilation, inputs: Sequence[torch.Tensor]) -> None:
        backward = backward_task() >= 0
        if backward or threading.get_ident() == thread:
            checks.extend(check_kernels(made, inputs, backward))

    with sandbox.call() as (copy, copied_args, copied_kwargs), record() as report, inspecting(inspect):
        fused = jit(copy, executor=executor if watch.uses_gpu else "emulator", numerics=settings.numerics)
        ours = _observe(sandbox, fused, copied_args, copied_kwargs, eager.leaves)
    refusals = [
        fallback.reason
        for fallback in report.fallbacks or getattr(fused, "report", report).fallbacks
        if not fallback.library
    ]
    if refusals and not checks:
        raise Unsupported(f"there are no kernels to verify, as PyTorch runs the whole call: {refusals[0]}")

    refs = list(watch.refs.values())
    if watch.draws:
        return Verification(checks, refs, uncompared="it draws random numbers")
    comparisons = _compare(ours, eager, eager)
    if any(comparison.diverges for comparison in comparisons):
        with sandbox.call() as call, Watch(sandbox, jitter=True):
            comparisons = _compare(ours, eager, _observe(sandbox, *call, eager.leaves))
    return Verification(checks, refs + comparisons)


def _observe(
    sandbox: Sandbox, fn: Any, args: tuple, kwargs: dict[str, Any], leaves: list[torch.Tensor] | None = None
) -> _Observed:
    """Calls the function, and copies what it returns, what it updates, and its gradients as one vector."""
    results = tensors_in(fn(*args, **kwargs))
    named = {f"result {number}": tensor for number, tensor in enumerate(results)}
    for number, (tensor, _) in enumerate(list(sandbox.written.values())):
        named[f"updated tensor {number}, of shape {list(tensor.shape)},"] = tensor
    tensors = {name: tensor.detach().to_dense().clone() for name, tensor in named.items()}
    outputs = [tensor for tensor in results if tensor.requires_grad]
    leaves = _leaves_behind(outputs) if leaves is None else leaves
    if outputs and leaves and (gradients := _gradients(outputs, leaves)) is not None:
        tensors["the gradient"] = gradients
    return _Observed(tensors, leaves)


def _leaves_behind(outputs: list[torch.Tensor]) -> list[torch.Tensor]:
    nodes = [tensor.grad_fn for tensor in outputs if tensor.grad_fn is not None]
    seen = set(nodes)
    for node in nodes:
        earlier = [each for each, _ in node.next_functions if each is not None]
        nodes += [each for each in dict.fromkeys(earlier) if each not in seen]
        seen.update(earlier)
    return [node.variable for node in dict.fromkeys(nodes) if hasattr(node, "variable")]


def _gradients(outputs: list[torch.Tensor], leaves: list[torch.Tensor]) -> torch.Tensor | None:
    """One vector in the coarsest dtype: alone, a gradient that is zero but for rounding would be all error.

    It is None if the function has itself called backward, and so has freed the graph.
    """
    generator = torch.Generator().manual_seed(0)
    cotangents = [torch.randn(t.shape, generator=generator).to(t.device, t.dtype) for t in outputs]
    try:
        found = torch.autograd.grad(outputs, leaves, cotangents, retain_graph=True, materialize_grads=True)
    except RuntimeError as failure:
        if "backward through the graph a second time" not in str(failure):
            raise
        return None
    parts = [torch.view_as_real(g.resolve_conj()) if g.is_complex() else g.to_dense() for g in found]
    dtype = max((part.dtype for part in parts), key=noise)
    return torch.cat([part.detach().flatten().to("cpu", dtype) for part in parts])


def _compare(ours: _Observed, eager: _Observed, jittered: _Observed) -> list[Comparison]:
    """Ours may be as far from eager as a few times what jitter does to it."""
    comparisons = []
    for name, expected in eager.tensors.items():
        found = distance(ours.tensors[name], expected) if name in ours.tensors else torch.inf
        spread = distance(jittered.tensors.get(name, expected), expected)
        comparisons.append(Comparison(name, found, SLACK * spread + noise(expected.dtype)))
    return comparisons
