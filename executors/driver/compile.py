"""The one way from a graph to a program."""

from collections import Counter
from collections.abc import Collection

import torch

from executors.driver.aten import as_fallback, compile_aten
from executors.driver.autotune import tuner
from executors.driver.generated import compile_generated
from executors.driver.realigning import realigning
from executors.options import Options
from executors.passes import precision
from executors.passes.complex_pairs import compute_in_pairs
from executors.passes.matmul_padding import pad_matmuls
from executors.program import Program, Unsupported
from executors.runtime.emulator.target import emulator_target
from executors.runtime.gpu import gpu_target
from executors.target import Target
from prims.graph import Graph
from prims.prim import Kind, Spec

MAX_NODES = 1_000_000


def settle(graph: Graph, options: Options) -> Graph:
    """Decides where the graph rounds. A training graph is settled whole, so that its two halves agree."""
    if graph.settled:
        return graph
    like_eager = options.numerics == "eager"
    graph = graph if like_eager or options.eager_masks else precision.quick_draws(graph)
    if options.executor == "aten":
        return graph
    return precision.settle(graph if like_eager else pad_matmuls(compute_in_pairs(graph)), like_eager)


def _target(graph: Graph, executor: str) -> Target | None:
    if executor == "emulator":
        return emulator_target()
    devices = Counter(node.spec.device for node in graph.nodes if isinstance(node.spec, Spec))
    gpus = [device for device, _ in devices.most_common() if device.type == "cuda"]
    return gpu_target(gpus[0].index) if gpus else None


def compile_graph(graph: Graph, options: Options, misaligned: Collection[int] = ()) -> Program:
    """`misaligned` lists the inputs that do not start at a multiple of 16 bytes."""
    if options.executor == "aten":
        return compile_aten(settle(graph, options))
    if len(graph.nodes) > MAX_NODES:
        raise Unsupported(f"the graph has {len(graph.nodes)} prims, and the limit is {MAX_NODES}; compile it in parts")
    target = _target(graph, options.executor)
    if target is not None:
        tunes = options.autotune is not None and options.executor != "emulator"
        chooser = (
            tuner(target, options.autotune or 0) if tunes and not torch.cuda.is_current_stream_capturing() else None
        )
        program = compile_generated(settle(graph, options), options, target, misaligned, chooser)
        return realigning(program, graph, misaligned) if misaligned and target.device.type == "cpu" else program
    program = compile_aten(graph)
    computed = [node for node in graph.nodes if node.prim.kind not in (Kind.VIEW, Kind.GRAPH, Kind.LIBRARY)]
    reason = 'its tensors are not on a GPU (executor="emulator" runs kernels on the CPU)'
    program.fallbacks += dict.fromkeys(as_fallback(node, reason) for node in computed)
    if options.strict and program.fallbacks:
        raise Unsupported(f"a strict run cannot leave {program.fallbacks[0].operation} to PyTorch: {reason}")
    return program
