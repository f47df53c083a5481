"""How `verify` and `benchmark` compile a user's function, and take its gradients."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from executors.options import ExecutorName, parse_options
from nvprims.function.api import unwrap
from nvprims.function.dynamo import Capture
from nvprims.function.jitted import rebuilding
from nvprims.torch_hooks import is_made_since, unwrap_compiled


class Subject:
    """The function that a user gave, without its compiler, and the way to compile a copy of it as they did."""

    def __init__(self, fn: Any, executor: ExecutorName | None) -> None:
        self.original, options = unwrap(fn)
        self.options = replace(options, executor=parse_options(executor or options.executor).executor, strict=False)
        self._by_dynamo = unwrap_compiled(fn)[1] is not None

    def compile(self, copy: Any, gpu: torch.device | None, **changes: Any) -> Callable[..., Any]:
        """Without a GPU, kernels run on the emulator. Nothing is added to the cache of the user's `torch.compile`."""
        options = replace(self.options, **changes)
        if gpu is None and options.executor == "nvprims":
            options = replace(options, executor="emulator")
        if self._by_dynamo:
            capture = Capture(options)
            return lambda *args, **kwargs: capture(copy, args, kwargs, [])
        jit, arguments = rebuilding(copy, options)
        return jit(*arguments)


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
