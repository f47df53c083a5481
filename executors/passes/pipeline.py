"""Every rewrite of a graph, in the order in which they run. A new pass is a file in this folder and a line here.

Two stages come between steps 1 and 2: the partition of a training graph, and the regions of `executors/products/`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from executors.options import Options
from executors.passes.cats import join_in_steps
from executors.passes.chunking.unroll import compute_logits_in_chunks
from executors.passes.complex_pairs import compute_in_pairs
from executors.passes.dropout import use_cheap_masks
from executors.passes.layouts import transpose_large_operands, transpose_small_operands
from executors.passes.legalize import Destination, Legalized, Rule, Sweep
from executors.passes.matmul_padding import pad_matmuls
from executors.passes.one_hot import one_hot_scatter, one_hot_sum
from executors.passes.patches import multiply_patches
from executors.passes.precision import choose_precision, round_as_eager
from executors.passes.reductions import apply_strategy, drop_empty_reduction, drop_single_reduction
from executors.passes.reinplace import copy_updates_from_inputs, scatter_in_place
from executors.passes.scans import cut_long_scan
from executors.passes.scatters import drop_empty_scatter, widen_for_atomics
from prims.graph import Graph


class Pass(NamedTuple):
    rewrite: Callable[[Graph], Graph]
    applies: Callable[[Options], bool] = lambda options: True


def _own_masks(options: Options) -> bool:
    return options.numerics != "eager" and not options.eager_masks


def _own_numerics(options: Options) -> bool:
    return options.executor != "aten" and options.numerics != "eager"


def _eager_numerics(options: Options) -> bool:
    return options.executor != "aten" and options.numerics == "eager"


# 1. On the whole graph. A training graph is partitioned afterwards, so its forward and backward agree on these.
WHOLE_GRAPH = [
    Pass(use_cheap_masks, _own_masks),
    Pass(compute_in_pairs, _own_numerics),
    Pass(multiply_patches, _own_numerics),
    Pass(pad_matmuls, _own_numerics),
    Pass(choose_precision, _own_numerics),
    Pass(round_as_eager, _eager_numerics),
]

# 2. On each graph that is to become kernels.
EACH_GRAPH = [
    Pass(compute_logits_in_chunks, _own_numerics),
    Pass(transpose_large_operands),
]

# 3. In one sweep, on each node that PyTorch does not keep. The first rule that answers replaces the node.
EACH_NODE: list[Rule] = [
    transpose_small_operands,
    drop_empty_reduction,
    one_hot_sum,
    drop_single_reduction,
    apply_strategy,
    join_in_steps,
    cut_long_scan,
    drop_empty_scatter,
    one_hot_scatter,
    widen_for_atomics,
]

# 4. On the graph's updates of its inputs. These change `Sweep.result`, and leave the nodes in it as they are.
UPDATES: list[Callable[[Sweep], None]] = [
    scatter_in_place,
    copy_updates_from_inputs,
]


def _run(passes: list[Pass], graph: Graph, options: Options) -> Graph:
    for rewrite, applies in passes:
        if applies(options):
            graph = rewrite(graph)
    return graph


def optimize(graph: Graph, options: Options) -> Graph:
    """Step 1. The result is marked, and so are the halves of its partition, so that nothing goes through twice."""
    if graph.optimized:
        return graph
    graph = _run(WHOLE_GRAPH, graph, options)
    return graph if options.executor == "aten" or graph.optimized else replace(graph, optimized=True)


def legalize(graph: Graph, destination: Destination, options: Options) -> Legalized:
    """Steps 2 to 4, on a graph that `optimize` has seen."""
    sweep = Sweep(_run(EACH_GRAPH, graph, options), destination, options)
    sweep.run(EACH_NODE)
    for finish in UPDATES:
        finish(sweep)
    return sweep.result
