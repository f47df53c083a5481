"""`verify`: checks each kernel of a call. The arguments, captured tensors and random state stay as they were.

A kernel is judged on the buffers that it really read, so an error is not blamed on the kernels after it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

import prims
from executors.driver.assemble import assemble
from executors.driver.plan import PlannedLaunch, make_plan
from executors.launching.launcher import build_launcher
from executors.options import Options, parse_options
from executors.partition.split import split
from executors.passes.legalize import PARTIAL
from executors.passes.pipeline import optimize
from executors.program import Kernel, Unsupported
from executors.runtime.emulator.target import emulator_target
from executors.runtime.gpu import gpu_target
from executors.target import Target
from nvprims import torch_hooks
from nvprims.calls.body import misaligned_among
from nvprims.capture.guards import Source
from nvprims.capture.state import State
from nvprims.capture.trace import trace
from nvprims.function.api import unwrap
from nvprims.tools.reference import reference
from prims.graph import Graph, Node
from prims.prim import Spec
from refs.core.value import Untraceable

# A kernel diverges if its error is more than `_SLACK` times the aten executor's, plus the noise of its dtype.
_SLACK = 4
_NOISE = {torch.float64: 1e-11, torch.float32: 1e-5}


@dataclass(frozen=True)
class Check:
    """Errors are relative L2 distances, the worst over the kernel's results. For integers, the share that differ."""

    kernel: Kernel
    backward: bool
    from_aten: float = 0.0
    from_float64: float = 0.0
    aten_from_float64: float = 0.0
    diverges: bool = False
    partial: bool = False  # it only accumulates, so it is judged with the kernel that finishes its work


@dataclass(frozen=True, repr=False)
class Verification:
    """True if no kernel diverges. It prints as a table."""

    checks: list[Check]  # one for each kernel, forward then backward

    @property
    def first_divergence(self) -> Check | None:
        return next((check for check in self.checks if check.diverges), None)

    def __bool__(self) -> bool:
        return self.first_divergence is None

    def __str__(self) -> str:
        width = max([6, *(len(check.kernel.name) for check in self.checks)])
        lines = [f"{'':12}{'kernel':{width}}  {'vs aten':>9}  {'vs float64':>10}  {'aten vs float64':>15}"]
        for number, check in enumerate(self.checks):
            errors = f"{check.from_aten:9.1e}  {check.from_float64:10.1e}  {check.aten_from_float64:15.1e}"
            verdict = "  DIVERGES" if check.diverges else ""
            errors = "judged with the kernel that finishes it" if check.partial else errors + verdict
            lines.append(
                f"{number:<3}{'backward' if check.backward else 'forward':9}{check.kernel.name:{width}}  {errors}"
            )
        if (first := self.first_divergence) is None:
            return "\n".join([*lines, "no kernel diverges"])
        lines.append(f"the first to diverge is kernel {self.checks.index(first)}, {first.kernel.name}")
        return "\n".join([*lines, *(f"  from {location}" for location in first.kernel.locations)])

    __repr__ = __str__


def verify(fn: Any, /, *args: Any, executor: str | None = None, **kwargs: Any) -> Verification:
    """Compares each kernel of `jit(fn)(*args, **kwargs)` with the aten executor and with float64.

    Backward kernels are checked on random cotangents. Tensors on the CPU go to the emulator.
    """
    fn, settings = unwrap(fn)
    options = parse_options(executor or settings.executor, False, settings.numerics, None)
    if options.executor == "aten":
        raise ValueError("the aten executor generates no kernels to verify")
    try:
        traced = trace(fn, args, kwargs, State(fn, args, kwargs), Source(), options)
    except Untraceable as refusal:
        raise Unsupported(f"there are no kernels to verify, as the call cannot be traced: {refusal}") from refusal
    graph = optimize(traced.graph, options)
    devices = {node.spec.device for node in graph.nodes if isinstance(node.spec, Spec)}
    gpus = sorted(device.index for device in devices if device.type == "cuda")
    target = gpu_target(gpus[0]) if gpus and options.executor == "nvprims" else emulator_target()
    inputs = [
        t.detach().clone() if t.data_ptr() % t.element_size() else t for t in (*traced.tensors, *traced.constants)
    ]
    with torch.no_grad(), torch_hooks.without_autocast(), torch.random.fork_rng(gpus):
        if not traced.differentiable:
            return Verification(_check_graph(graph, inputs, target, False)[0])
        mutated = {graph.inputs[i] for i in traced.mutated}
        forward, backward, saved = split(graph, traced.outputs, len(traced.differentiable), mutated)
        checks, outputs = _check_graph(forward, inputs, target, False)
        values = dict(zip([*forward.inputs, *forward.outputs], [*inputs, *outputs]))
        cotangents = [_random(node.spec) for node in backward.inputs[len(saved) :]]
        return Verification(checks + _check_graph(backward, [*map(values.get, saved), *cotangents], target, True)[0])


def _random(spec: Spec) -> torch.Tensor:
    values = torch.randn(spec.shape, device=spec.device)
    return torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=spec.device).copy_(values)


def _copies(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """They overlap, and are misaligned, as the originals are."""
    storages: dict[int, Any] = {}
    for tensor in tensors:
        if torch_hooks.storage_address(tensor) not in storages:
            storages[torch_hooks.storage_address(tensor)] = tensor.untyped_storage().clone()
    return [
        t.new_empty(0).set_(storages[torch_hooks.storage_address(t)], int(t.storage_offset()), t.shape, t.stride())
        for t in tensors
    ]


def _check_graph(graph: Graph, inputs: list[Any], target: Target, backward: bool) -> tuple[list[Check], list]:
    """Runs the graph's kernels on copies, keeping every buffer. Returns their checks, and the graph's outputs."""
    copies = _copies(inputs)
    plan = make_plan(graph, Options().with_torch_settings(), target.device, target.properties, misaligned_among(copies))
    launches = [step for step in plan.steps if isinstance(step, PlannedLaunch)]
    touched = [{p.source for p in launch.source.parameters if p.kind == "pointer"} for launch in launches]
    results: list[list[tuple[Node, Node]]] = [[] for _ in launches]  # what each wrote, and what that should equal
    for number, launch in enumerate(launches):
        for node in launch.creates:
            later = (i for i in range(number + 1, len(launches)) if node in touched[i])
            if node.prim is not PARTIAL:  # a scatter's buffer is filled by one kernel, and changed by the next
                results[next(later, number) if node.prim is prims.scatter else number].append((node, node))
    for update in plan.graph.updates:
        if not any(step is update for step in plan.steps) and update.target.numel:
            results[max(i for i, nodes in enumerate(touched) if update.target.root in nodes)].append(update)

    called = [step for step in plan.steps if isinstance(step, Node) and isinstance(step.spec, Spec)]
    watched = list(dict.fromkeys([*plan.graph.outputs, *called, *(node for own in results for node, _ in own)]))
    executable = assemble(replace(plan, graph=replace(plan.graph, outputs=watched)))
    builds = [target.build(kernel.code) for kernel in executable.kernels]
    buffers = dict(zip(watched, build_launcher(executable, target, [build().launch for build in builds])(copies)))
    given = {node: buffers[node] for node in called} | dict(zip(plan.graph.inputs, inputs))

    checks = []
    for launch, own, nodes in zip(launches, results, touched):
        read = nodes.difference(node for node, _ in own)
        known = {node: buffers[node] for node in read if node in buffers} | given
        expected = [reference([value for _, value in own], known, wide) for wide in (False, True)]
        errors = [_errors(buffers[node], aten, exact) for (node, _), aten, exact in zip(own, *expected)]
        worst: list[Any] = [max(column) for column in zip(*errors)]
        checks.append(Check(launch.report, backward, *worst) if own else Check(launch.report, backward, partial=True))
    return checks, [buffers[node] for node in plan.graph.outputs]


def _distance(a: torch.Tensor, b: torch.Tensor, among: torch.Tensor) -> float:
    a, b = a[among], b[among]
    scale = b.abs().max().clamp_min(1e-300) if b.numel() else 1.0
    return ((a - b).div(scale).norm() / (b / scale).norm().clamp_min(1.0)).item()


def _errors(got: torch.Tensor, aten: torch.Tensor, exact: torch.Tensor) -> tuple[float, float, float, bool]:
    if not got.is_floating_point():
        shares = [(a != b).sum().item() / max(got.numel(), 1) for a, b in ((got, aten), (got, exact), (aten, exact))]
        return shares[0], shares[1], shares[2], bool(((got != aten) & (got != exact)).any())
    noise = _NOISE.get(got.dtype, torch.finfo(got.dtype).eps)
    rounded, got, aten = exact.to(got.dtype).double(), got.double(), aten.double()
    finite = got.isfinite() & aten.isfinite() & exact.isfinite()
    agrees = [
        (got == other) | (got.isnan() & other.isnan()) | (got.isfinite() & other.isfinite())
        for other in (aten, rounded)
    ]
    ours, theirs = _distance(got, exact, finite), _distance(aten, exact, finite)
    if not (agrees[0] | agrees[1]).all():  # an infinity or NaN that neither has, or none where both have one
        return math.inf, math.inf, theirs, True
    return _distance(got, aten, finite), ours, theirs, ours > _SLACK * theirs + noise
