"""The executor that fuses a graph into generated kernels, for a GPU or for the emulator."""

import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import torch

from executors.driver.aten import as_fallback, compile_aten
from executors.driver.launcher import Launcher, build_launcher
from executors.driver.plan import Chooser, Launch, make_plan
from executors.options import Options
from executors.program import Fallback, Program, Unsupported
from executors.target import BuildError, Code, Target
from prims.graph import Graph

_SPILL_BYTES = 64  # of local memory; CUDA's trigonometric functions alone take up to this much stack


def _start_build(code: Code, resident: int, target: Target) -> Callable[[], Launcher]:
    """If the kernel spills, it is built again with the registers of fewer resident blocks."""
    pending = target.build(code)

    def wait() -> Launcher:
        built = pending()
        if built.local_bytes <= _SPILL_BYTES or resident == 1:
            return built.launch
        heading = f"NV_KERNEL({code.threads}, {{}})"
        fewer = resident * 2 // 3
        text = code.text.replace(heading.format(resident), heading.format(fewer))
        return _start_build(replace(code, text=text), fewer, target)()

    return wait


def _save_reproducer(graph: Graph, codes: list[Code], failure: BuildError) -> str:
    with tempfile.NamedTemporaryFile("w", prefix="nvprims_", suffix=".txt", delete=False) as file:
        file.write("\n\n".join([str(failure), str(graph), *(code.text for code in codes)]))
    return file.name


def compile_generated(
    graph: Graph, options: Options, target: Target, misaligned: Collection[int], chooser: Chooser | None = None
) -> Program:
    plan = make_plan(graph, target.device, target.properties, misaligned, chooser)
    fallbacks = [as_fallback(node, reason) for node, reason in plan.external.items() if reason]
    if options.strict and fallbacks:
        raise Unsupported(f"a strict run cannot leave {fallbacks[0].operation} to PyTorch: {fallbacks[0].reason}")
    launches = [step for step in plan.steps if isinstance(step, Launch)]
    if os.environ.get("NVPRIMS_DEBUG"):
        print(
            graph,
            *(launch.report.source[launch.report.source.index("struct alignas(8) Params") :] for launch in launches),
            sep="\n\n",
            file=sys.stderr,
        )
    builds = [_start_build(launch.source.code, launch.report.schedule.resident, target) for launch in launches]
    program = Program(lambda inputs, out=None: [], [launch.report for launch in launches], fallbacks)

    def wait() -> None:
        """All kernels are built before any runs, so that a failure leaves the inputs as they were."""
        if program.run is not first_run:
            return
        try:
            program.run = build_launcher(plan, target, [build() for build in builds])
        except BuildError as failure:
            if options.strict or any("namespace user" in launch.report.source for launch in launches):
                raise
            path = _save_reproducer(graph, [launch.source.code for launch in launches], failure)
            warnings.warn(f"a kernel failed to compile, so PyTorch runs this graph; see {path}", stacklevel=2)
            program.run = compile_aten(graph).run
            program.kernels.clear()
            program.fallbacks.append(Fallback("the whole graph", f"a kernel failed to compile; see {path}"))

    def first_run(inputs: list[torch.Tensor], out: Sequence[torch.Tensor | None] | None = None) -> list:
        wait()
        return program.run(inputs, out)

    program.run, program.wait = first_run, wait
    return program
