"""How the modes of PyTorch 1.13 and 2.0 put `torch.ops.nvprims` into a `make_fx` graph.

An ATen call is replaced whole or not at all, and its replacement has its values, dtype and strides.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

import torch

from nvprims.capture.arguments import find_tensors
from nvprims.primtorch import ops
from nvprims.primtorch.prim_table import AS_NVPRIMS, lay_out
from nvprims.primtorch.skipping import Skips
from nvprims.torch_hooks import unobserved
from prims.graph import INPUT, Node, ancestors
from prims.layout import is_nested
from prims.prim import Kind, Prim, substitute
from refs.core.registry import lookup
from refs.core.value import Value, convert_leaves
from refs.tracing.tracer import Tracer

aten = torch.ops.aten


def _cudnn_batch_norm(input: torch.Tensor, *arguments: Any) -> tuple:
    return *ops.native_batch_norm(input, *arguments), ops.full([0], 0, dtype=torch.uint8, device=input.device)


# Operators that have an nvprim of their own, where the refs would take them apart.
_WHOLE: dict[Any, Callable[..., Any]] = {
    aten.native_batch_norm.default: ops.native_batch_norm,
    aten._native_batch_norm_legit.default: ops.native_batch_norm,
    aten._native_batch_norm_legit.no_stats: lambda x, w, b, *rest: ops.native_batch_norm(x, w, b, None, None, *rest),
    aten._native_batch_norm_legit_no_training.default: lambda *a: ops.native_batch_norm(*a[:5], False, *a[5:]),
    aten.cudnn_batch_norm.default: _cudnn_batch_norm,
    aten.var_mean.correction: lambda a, dim=None, **options: ops.var_mean.main(a, dim, **options),
    aten.rand_like.default: ops.rand_like,
    aten.alias.default: ops.view_of,
    aten.reciprocal.default: lambda a: ops.reciprocal(a) if a.is_floating_point() else aten.reciprocal(a),
}


def lower(skips: Skips, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Runs an ATen call as nvprims operators if they can express all of it, and else as it is."""
    if op.namespace != "aten" or op is aten.detach.default or skips.cover(op, ()) or _is_exporting():
        return op(*args, **kwargs)
    if op in _WHOLE and not skips.cover(op, [op.overloadpacket.__name__]):
        return _WHOLE[op](*args, **kwargs)
    traced = unobserved(_trace, op, args, kwargs)
    if traced is None or skips.cover(op, [node.prim.name for node in traced[1]]):
        return op(*args, **kwargs)
    tensors, nodes, result = traced
    for node in nodes:
        if node.prim is not INPUT:
            tensors[node] = _run(node.prim, node.spec.strides, substitute(node.args, Node, tensors.__getitem__))
    taken = {node for node in nodes if node.prim is INPUT}

    def own_tensor(node: Node) -> torch.Tensor:
        shared = node in taken
        taken.add(node)
        return (ops.view_of if op.is_view else ops.clone)(tensors[node]) if shared else tensors[node]

    return convert_leaves(result, Node, own_tensor)


def _is_exporting() -> bool:
    """An exported program has to run where there are no nvprims operators."""
    return torch.compiler.is_exporting() or ("torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export())


def _run(prim: Prim, strides: tuple[int, ...], args: tuple) -> torch.Tensor:
    result = AS_NVPRIMS[prim](*args)
    return result if prim.kind is Kind.VIEW else lay_out(result, strides)


def _trace(op: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[dict[Node, torch.Tensor], list[Node], Any] | None:
    """The tensor for each input, the nodes in order, and the result as nodes; None if nvprims cannot express it."""
    function, name = lookup(op), op.overloadpacket.__name__
    if function is None or op._schema.is_mutable or "empty" in name or "lift" in name:
        return None
    if any(type(n) is not int for a in find_tensors((*args, *kwargs.values()), []) for n in a.shape):
        return None  # symbolic sizes, which a ref would fix to their present values
    tracer = Tracer()
    ends: list[Node] = []

    def end(value: Value) -> Node:
        ends.append(tracer.node(value))
        return ends[-1]

    try:
        values, keywords = convert_leaves((args, kwargs), torch.Tensor, tracer.input)
        result = convert_leaves(tracer.run(function, *values, **keywords), Value, end)
    except Exception:  # PyTorch computes the call, or raises its own error
        return None
    nodes = ancestors(ends)
    if not ends or tracer.mutated or tracer.constants or not all(map(_is_expressible, nodes)):
        return None
    return dict(zip(tracer.inputs, tracer.tensors)), nodes, result


def _is_expressible(node: Node) -> bool:
    if node.prim is INPUT:
        return not node.dtype.is_complex
    return node.prim in AS_NVPRIMS and (node.prim.kind is Kind.VIEW or is_nested(node.shape, node.spec.strides))


_swapping: ContextVar[Skips | None] = ContextVar("swapping", default=None)


@functools.cache
def _make_prims_swappable() -> None:
    def implementation(prim: Prim, own: Callable[..., torch.Tensor], *args: Any) -> torch.Tensor:
        skips = _swapping.get()
        return (own if skips is None or skips.cover(None, [prim.name]) else AS_NVPRIMS[prim])(*args)

    for prim in AS_NVPRIMS:
        prim.aten = functools.partial(implementation, prim, prim.aten)


class NvfuserPrimsMode:
    """Swaps each prim that runs on tensors for the nvprim of that name, or for a few that say the same.

    `skip_ops` names what to leave alone, as in `"prims.sin.default"` or `"torch.sin"`.
    """

    def __init__(self, *, skip_ops: Iterable[str] = ()) -> None:
        self._skips = Skips(skip_ops)
        self._exits: list[ExitStack] = []

    def __enter__(self) -> "NvfuserPrimsMode":
        _make_prims_swappable()
        stack = ExitStack()
        stack.callback(_swapping.reset, _swapping.set(self._skips))
        if self._skips.names:
            stack.enter_context(self._skips)
        self._exits.append(stack)
        return self

    def __exit__(self, *exception: Any) -> None:
        self._exits.pop().close()
