"""The one way from a graph to a program."""

from collections import Counter
from collections.abc import Collection

import torch

from executors.driver.aten import as_fallback, compile_aten, refuse_if_strict
from executors.driver.autotune import tuner
from executors.driver.generated import compile_generated
from executors.driver.realigning import realigning
from executors.driver.variants import Variants
from executors.options import Options
from executors.passes.pipeline import optimize
from executors.program import Program, ReplayNote, Unsupported
from executors.replay.wrapper import replaying
from executors.runtime.emulator.target import emulator_target
from executors.runtime.gpu import gpu_target
from executors.target import Target
from prims.graph import Graph
from prims.prim import Kind, Spec

MAX_NODES = 1_000_000
NOT_ON_GPU = 'its tensors are not on a GPU (executor="emulator" runs kernels on the CPU)'


def target_for(graph: Graph, executor: str) -> Target | None:
    """None if the graph has no tensor that the executor's kernels could take."""
    if executor == "emulator":
        return emulator_target()
    devices = Counter(node.spec.device for node in graph.nodes if isinstance(node.spec, Spec))
    gpus = [device for device, _ in devices.most_common() if device.type == "cuda"]
    return gpu_target(gpus[0].index) if gpus else None


def compile_graph(
    graph: Graph,
    options: Options,
    misaligned: Collection[int] = (),
    saved_from: int | None = None,
    note: ReplayNote | None = None,
) -> Program:
    """`misaligned` lists the inputs that do not start at a multiple of 16 bytes.

    The outputs from position `saved_from` on are only saved for backward: the user never gets them.
    Programs that are reported as one share a `note`.

    The program holds for all sizes that meet the guards which the graph's symbols have when this returns.
    """
    if options.executor == "aten":
        return compile_aten(optimize(graph, options))
    if len(graph.nodes) > MAX_NODES:
        raise Unsupported(f"the graph has {len(graph.nodes)} prims, and the limit is {MAX_NODES}; compile it in parts")
    target = target_for(graph, options.executor)
    if target is None:
        return _leave_to_pytorch(graph, options)

    note = note or ReplayNote()

    def compile_variant(graph: Graph) -> Program:
        tunes = options.autotune is not None and target.device.type == "cuda" and graph.symbols is None
        may_time = tunes and not torch.cuda.is_current_stream_capturing()
        chooser = tuner(target, options.autotune or 0) if may_time else None
        program = compile_generated(graph, options, target, misaligned, chooser)
        return replaying(program, target, options.cuda_graphs, saved_from, note)

    graph = optimize(graph, options)
    if graph.symbols is None:
        program = compile_variant(graph)
    else:
        program = Variants(graph, compile_variant, adapts=not options.deterministic).as_program()
    return realigning(program, graph, misaligned) if misaligned and target.device.type == "cpu" else program


def _leave_to_pytorch(graph: Graph, options: Options) -> Program:
    program = compile_aten(graph)
    computed = [node for node in graph.nodes if node.prim.kind not in (Kind.VIEW, Kind.GRAPH, Kind.LIBRARY)]
    program.fallbacks += dict.fromkeys(as_fallback(node, NOT_ON_GPU) for node in computed)
    refuse_if_strict(program.fallbacks, options)
    return program
