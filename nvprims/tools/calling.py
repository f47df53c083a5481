"""How `verify` and `benchmark` compile a user's function, and take its gradients."""

from dataclasses import replace
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from executors.options import Options, parse_options
from nvprims.function.api import jit, unwrap
from nvprims.torch_hooks import is_made_since


def original_and_options(fn: Any, executor: str | None) -> tuple[Any, Options]:
    fn, options = unwrap(fn)
    return fn, replace(options, executor=parse_options(executor or options.executor).executor)


def jit_like(fn: Any, options: Options, gpu: torch.device | None) -> Any:
    """Without a GPU, kernels run on the emulator."""
    executor: Any = "emulator" if gpu is None and options.executor == "nvprims" else options.executor
    return jit(fn, executor=executor, numerics=options.numerics, autotune=options.autotune)


def edges_behind(outputs: list[torch.Tensor], since: int) -> list[GradientEdge]:
    """Where gradients leave the nodes that were made `since` that number: at leaves, and at older history."""
    nodes: list[Any] = list(dict.fromkeys(t.grad_fn for t in outputs if t.grad_fn and is_made_since(t.grad_fn, since)))
    seen, edges = set(nodes), {}
    for node in nodes:
        for earlier, position in node.next_functions:
            if earlier is None or earlier in seen:
                continue
            if is_made_since(earlier, since):
                seen.add(earlier)
                nodes.append(earlier)
            else:
                edges[earlier, position] = GradientEdge(earlier, position)
    return list(edges.values())


def gradients(
    outputs: list[torch.Tensor], edges: list[GradientEdge], cotangents: list[torch.Tensor]
) -> tuple[torch.Tensor | None, ...] | None:
    """None if the function has itself called backward, and so has freed the graph."""
    try:
        return torch.autograd.grad(outputs, edges, cotangents, allow_unused=True)
    except RuntimeError as failure:
        if "backward through the graph a second time" not in str(failure):
            raise
        return None
