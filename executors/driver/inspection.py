"""Shows each run of generated kernels to whoever inspects it, and runs it again with every buffer kept."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch

import prims
from executors import events
from executors.driver.assemble import assemble
from executors.driver.plan import Plan, PlannedLaunch, make_plan
from executors.driver.reuse import reuse_buffers
from executors.launching.launcher import build_launcher
from executors.options import Options
from executors.passes.split_reductions import PARTIAL
from executors.program import Kernel, Program
from executors.target import Target
from prims.graph import Graph, Node
from prims.prim import Spec


class Compilation(NamedTuple):
    """What a program of generated kernels was made from."""

    graph: Graph
    options: Options
    target: Target
    misaligned: Collection[int]


class KernelRun(NamedTuple):
    kernel: Kernel
    known: dict[Node, torch.Tensor]  # all that it could read
    results: list[tuple[torch.Tensor, Node]]  # what it wrote, and the node which that should equal


Inspector = Callable[[Compilation, Sequence[torch.Tensor]], None]
_inspectors: list[Inspector] = []


@contextmanager
def inspecting(inspector: Inspector) -> Iterator[None]:
    """While anyone listens to `events`, `inspector` is called before each run, with its plain sizes and inputs."""
    _inspectors.append(inspector)
    try:
        yield
    finally:
        _inspectors.remove(inspector)


def announce(program: Program, made: Compilation, inputs: Sequence[torch.Tensor], sizes: tuple[int, ...]) -> None:
    events.ran(program)
    for inspector in tuple(_inspectors):
        inspector(made._replace(graph=made.graph.with_sizes(sizes)), inputs)


def run_keeping_buffers(made: Compilation, inputs: Sequence[torch.Tensor]) -> list[KernelRun]:
    """Runs the kernels on copies of the inputs. A kernel that only accumulates has no results of its own."""
    graph, options, target, misaligned = made
    plan = reuse_buffers(make_plan(graph, options, target.device, target.properties, misaligned))
    launches = [step for step in plan.steps if isinstance(step, PlannedLaunch)]
    touched = [{p.source for p in launch.source.parameters if p.kind == "pointer"} for launch in launches]
    written = _written(plan, launches, touched)
    called = [step for step in plan.steps if isinstance(step, Node) and isinstance(step.spec, Spec)]
    kept = list(dict.fromkeys([*called, *(buffer for own in written for buffer, _ in own)]))

    executable = assemble(replace(plan, graph=replace(plan.graph, outputs=kept), reused={}))
    builds = [target.build(kernel.code) for kernel in executable.kernels]
    run = build_launcher(executable, target, [build().launch for build in builds])
    buffers = dict(zip(kept, run(_copies(inputs))))
    given = {node: buffers[node] for node in called} | dict(zip(plan.graph.inputs, inputs))

    runs = []
    for launch, own, nodes in zip(launches, written, touched):
        read = {node: buffers[node] for node in nodes.difference(buffer for buffer, _ in own) if node in buffers}
        runs.append(KernelRun(launch.report, read | given, [(buffers[buffer], value) for buffer, value in own]))
    return runs


def _written(plan: Plan, launches: list[PlannedLaunch], touched: list[set[Node]]) -> list[list[tuple[Node, Node]]]:
    """For each launch, the buffers that it finishes, each with the node of its value."""
    written: list[list[tuple[Node, Node]]] = [[] for _ in launches]
    for number, launch in enumerate(launches):
        for node in launch.creates:
            later = (i for i in range(number + 1, len(launches)) if node in touched[i])
            if node.prim is not PARTIAL:  # a scatter's buffer is filled by one kernel, and changed by the next
                written[next(later, number) if node.prim is prims.scatter else number].append((node, node))
    for update in plan.graph.updates:
        if not any(step is update for step in plan.steps) and update.target.numel:
            written[max(i for i, nodes in enumerate(touched) if update.target.root in nodes)].append(update)
    return written


def _copies(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """They overlap, and are misaligned, as the originals are."""
    clones = {storage: storage.clone() for storage in {tensor.untyped_storage() for tensor in tensors}}
    return [
        t.new_empty(0).set_(clones[t.untyped_storage()], int(t.storage_offset()), t.shape, t.stride()) for t in tensors
    ]
