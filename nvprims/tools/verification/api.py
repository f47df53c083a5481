"""Makes the call in eager and through `jit`, forward and backward, and compares."""

import threading
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import GradientEdge

from executors.driver.inspection import Compilation, inspecting
from executors.options import ExecutorName
from executors.program import Unsupported
from nvprims.reporting.recording import record
from nvprims.tools.calling import Subject, edges_behind, gradients
from nvprims.tools.sandbox import Sandbox, tensors_in
from nvprims.tools.verification.distances import SLACK, distance, noise
from nvprims.tools.verification.kernels import check_kernels
from nvprims.tools.verification.original import Jitter, Watch
from nvprims.tools.verification.results import Check, Comparison, Verification
from nvprims.torch_hooks import backward_task


class _Observed(NamedTuple):
    tensors: dict[str, torch.Tensor]  # by what a message calls them
    edges: list[GradientEdge]
    gradients: tuple[torch.Tensor | None, ...]  # at those


def verify(fn: Any, /, *args: Any, executor: ExecutorName | None = None, **kwargs: Any) -> Verification:
    """Checks `jit(fn)(*args, **kwargs)`: each kernel against its prims, and the whole call against `fn` itself.

    A function from `torch.compile` goes through Dynamo and the backend. Backward is checked on random cotangents.
    Tensors on the CPU go to the emulator. The module, the arguments, every tensor and the random state stay as they
    were.
    """
    subject = Subject(fn, executor)
    if subject.options.executor == "aten":
        raise ValueError("the aten executor generates no kernels to verify")
    sandbox = Sandbox(subject.original, args, kwargs)
    with sandbox.call() as call, Watch(sandbox) as watch:
        eager = _observe(sandbox, *call)

    checks: list[Check] = []
    thread = threading.get_ident()

    def inspect(made: Compilation, inputs: Sequence[torch.Tensor]) -> None:
        backward = backward_task() >= 0
        if backward or threading.get_ident() == thread:
            checks.extend(check_kernels(made, inputs, backward))

    with sandbox.call() as (copy, copied_args, copied_kwargs), record() as report, inspecting(inspect):
        fused = subject.compile(copy, watch.gpu, autotune=None, cuda_graphs=False)
        ours = _observe(sandbox, fused, copied_args, copied_kwargs, eager.edges)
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
        with sandbox.call() as call, Jitter(sandbox):
            comparisons = _compare(ours, eager, _observe(sandbox, *call, eager.edges))
    return Verification(checks, refs + comparisons)


def _observe(
    sandbox: Sandbox, fn: Any, args: tuple, kwargs: dict[str, Any], edges: list[GradientEdge] | None = None
) -> _Observed:
    """Calls the function, and copies what it returns, what it updates, and its gradients at `edges`."""
    results = tensors_in(fn(*args, **kwargs))
    named = {f"result {number}": tensor for number, tensor in enumerate(results)}
    for number, (tensor, _) in enumerate(list(sandbox.written.values())):
        named[f"updated tensor {number}, of shape {list(tensor.shape)},"] = tensor
    tensors = {name: tensor.detach().to_dense().clone() for name, tensor in named.items()}
    outputs = [tensor for tensor in results if tensor.requires_grad]
    edges = edges_behind(outputs, sandbox.first_node) if edges is None else edges
    generator = torch.Generator().manual_seed(0)
    cotangents = [torch.randn(t.shape, generator=generator).to(t.device, t.dtype) for t in outputs]
    return _Observed(tensors, edges, (gradients(outputs, edges, cotangents) if outputs and edges else None) or ())


def _gradient_vector(run: _Observed, eager: _Observed) -> torch.Tensor:
    """All in one, in the coarsest dtype: alone, a gradient that is zero but for rounding would be all error."""
    parts = []
    for found, expected in zip_longest(run.gradients, eager.gradients):
        if expected is not None:
            part = torch.zeros_like(expected) if found is None else found
            parts.append(torch.view_as_real(part.resolve_conj()) if part.is_complex() else part.to_dense())
    dtype = max((part.dtype for part in parts), key=noise)
    return torch.cat([part.detach().flatten().to("cpu", dtype) for part in parts])


def _compare(ours: _Observed, eager: _Observed, jittered: _Observed) -> list[Comparison]:
    """Ours may be as far from eager as a few times what jitter does to it."""

    def compare(subject: str, found: torch.Tensor | None, expected: torch.Tensor, moved: torch.Tensor) -> Comparison:
        allowed = SLACK * distance(moved, expected) + noise(expected.dtype)
        return Comparison(subject, torch.inf if found is None else distance(found, expected), allowed)

    comparisons = [
        compare(name, ours.tensors.get(name), expected, jittered.tensors.get(name, expected))
        for name, expected in eager.tensors.items()
    ]
    if any(gradient is not None for gradient in eager.gradients):
        found, moved = _gradient_vector(ours, eager), _gradient_vector(jittered, eager)
        comparisons.append(compare("the gradient", found, _gradient_vector(eager, eager), moved))
    return comparisons
