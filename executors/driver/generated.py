"""The executor that fuses a graph into generated kernels, for a GPU or for the emulator."""

import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from executors import events
from executors.driver import plan_cache
from executors.driver.assemble import assemble
from executors.driver.aten import compile_aten, refuse_if_strict
from executors.driver.inspection import Compilation, announce
from executors.driver.jobs import Chooser
from executors.driver.plan import make_plan
from executors.driver.reuse import reuse_buffers
from executors.launching.executable import Executable, KernelCode
from executors.launching.launcher import Launcher, build_launcher
from executors.launching.varying_products import shares_kernels
from executors.options import Options
from executors.program import Fallback, Program
from executors.target import BuildError, Target
from prims.graph import Graph
from prims.prim import Spec
from prims.sizes import Symbols, guarded, hint, is_symbolic
from prims.sizes.symbols import LEAST

_SPILL_BYTES = 64  # of local memory; CUDA's trigonometric functions alone take up to this much stack


def _start_build(kernel: KernelCode, target: Target) -> Callable[[], Launcher]:
    """If the kernel spills, it is built again with the registers of fewer blocks on a multiprocessor."""
    code, blocks = kernel
    pending = target.build(code)

    def wait() -> Launcher:
        built = pending()
        if built.local_bytes <= _SPILL_BYTES or blocks == 1:
            return built.launch
        heading, fewer = f"NV_KERNEL({code.threads}, {{}})", blocks * 2 // 3
        text = code.text.replace(heading.format(blocks), heading.format(fewer))
        return _start_build(KernelCode(replace(code, text=text), fewer), target)()

    return wait


def _save_reproducer(graph: Graph, executable: Executable, failure: BuildError) -> str:
    with tempfile.NamedTemporaryFile("w", prefix="nvprims_", suffix=".txt", delete=False) as file:
        file.write("\n\n".join([str(failure), str(graph), *(kernel.code.text for kernel in executable.kernels)]))
    return file.name


def _print_for_debugging(graph: Graph, executable: Executable) -> None:
    texts = [kernel.code.text for kernel in executable.kernels]
    print(graph, *(text[text.index("struct alignas(8) Params") :] for text in texts), sep="\n\n", file=sys.stderr)


def _in_symbols(graph: Graph, symbols: Symbols) -> Graph:
    """A dim such as `s0 // 2` that is now 0 or 1 becomes a constant, since planning gives such dims no axis."""
    graph = graph.with_sizes(symbols.sizes)
    shapes = (node.shape for node in graph.nodes if isinstance(node.spec, Spec))
    tiny: list[Any] = [n for shape in shapes for n in shape if is_symbolic(n) and hint(n) < LEAST]
    for n in tiny:
        guarded(n)
        if is_symbolic(symbols.simplified(n)):
            symbols.fix(n)
    return graph.with_sizes(symbols.sizes) if tiny else graph


def plan_graph(
    graph: Graph, options: Options, target: Target, misaligned: Collection[int], chooser: Chooser | None = None
) -> Executable:
    """Planning gets symbols of its own, so that the executable's guards are just those that planning added."""

    def plan() -> Executable:
        with events.stage("plan"):
            symbols = graph.symbols and Symbols(graph.symbols.values)
            own = _in_symbols(graph, symbols) if symbols else graph
            planned = make_plan(own, options, target.device, target.properties, misaligned, chooser)
            shares = options.numerics != "eager" and shares_kernels(target)
            return assemble(reuse_buffers(planned), symbols, target.device if shares else None)

    if not options.persistent:
        return plan()
    as_planned = options if chooser else replace(options, autotune=None)  # nothing is timed during a capture
    return plan_cache.fetch(graph, as_planned, target, misaligned, plan)


def compile_generated(
    graph: Graph, options: Options, target: Target, misaligned: Collection[int], chooser: Chooser | None = None
) -> Program:
    executable = plan_graph(graph, options, target, misaligned, chooser)
    refuse_if_strict(executable.fallbacks, options)
    if os.environ.get("NVPRIMS_DEBUG"):
        _print_for_debugging(graph, executable)
    builds = [_start_build(kernel, target) for kernel in executable.kernels]

    def wait() -> None:
        """All kernels are built before any runs, so that a failure leaves the inputs as they were."""
        if program.run is not first_run:
            return
        try:
            with events.stage("build"):
                kernels = program.launchers = [build() for build in builds]
                telling = "if events.listeners: tell(inputs, sizes)"
                tell = program.announce = partial(announce, program, Compilation(graph, options, target, misaligned))
                program.run = build_launcher(executable, target, kernels, telling, events=events, tell=tell)
        except BuildError as failure:
            if options.strict or any(hasattr(node.prim, "cuda_source") for node in graph.nodes):
                raise
            path = _save_reproducer(graph, executable, failure)
            warnings.warn(f"a kernel failed to compile, so PyTorch runs this graph; see {path}", stacklevel=2)
            program.kernels.clear()
            program.fallbacks.append(Fallback("the whole graph", f"a kernel failed to compile; see {path}"))
            program.run, program.executable = compile_aten(graph, program.fallbacks).run, None

    def first_run(
        inputs: list[torch.Tensor], out: Sequence[torch.Tensor | None] | None = None, sizes: tuple[int, ...] = ()
    ) -> list:
        wait()
        return program.run(inputs, out, sizes)

    program = Program(first_run, list(executable.reports), list(executable.fallbacks), wait, graph, executable)
    return program
