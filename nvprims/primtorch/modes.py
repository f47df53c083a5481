"""How the modes of PyTorch 1.13 and 2.0 put `torch.ops.nvprims` into a `make_fx` graph.

An ATen call is replaced whole or not at all, and its replacement has its values, dtype and strides.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from nvprims.capture.arguments import find_tensors
from nvprims.primtorch import ops
from nvprims.primtorch.prim_table import AS_NVPRIMS, lay_out
from nvprims.primtorch.skipping import Skips
from nvprims.torch_hooks import unobserved
from prims.graph import INPUT, Node, ancestors, interpret
from prims.layout import is_nested
from prims.prim import Kind, Prim, implementations
from refs.core.dispatch import by_ref
from refs.core.registry import Ref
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


class _Traced(NamedTuple):
    tensors: dict[Node, torch.Tensor]  # for each input
    ends: list[Node]
    result: Any  # what the operator returns, with those nodes for its tensors


def run_as_nvprims(skips: Skips, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Runs an ATen call as nvprims operators if they can express all of it, and else as it is."""
    if op.namespace != "aten" or op is aten.detach.default or skips.cover(op, ()) or _is_exporting():
        return op(*args, **kwargs)
    if op in _WHOLE and not skips.cover(op, [op.overloadpacket.__name__]):
        return _WHOLE[op](*args, **kwargs)
    traced = by_ref(op, lambda function: unobserved(_trace, op, function, args, kwargs), lambda reason: None)
    if traced is None or skips.cover(op, [node.prim.name for node in ancestors(traced.ends)]):
        return op(*args, **kwargs)
    taken = set(traced.tensors)
    values = dict(zip(traced.ends, interpret(traced.ends, traced.tensors, _run)))

    def own_tensor(node: Node) -> torch.Tensor:
        shared = node in taken
        taken.add(node)
        return (ops.view_of if op.is_view else ops.clone)(values[node]) if shared else values[node]

    return convert_leaves(traced.result, Node, own_tensor)


def _is_exporting() -> bool:
    """An exported program has to run where there are no nvprims operators."""
    return torch.compiler.is_exporting() or ("torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export())


def _run(node: Node, args: tuple) -> torch.Tensor:
    result = AS_NVPRIMS[node.prim](*args)
    return result if node.prim.kind is Kind.VIEW else lay_out(result, node.spec.strides)


def _trace(op: Any, function: Ref, args: tuple, kwargs: dict[str, Any]) -> _Traced | None:
    """None if nvprims cannot express the call."""
    name = op.overloadpacket.__name__
    if op._schema.is_mutable or "empty" in name or "lift" in name:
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
    return _Traced(dict(zip(tracer.inputs, tracer.tensors)), ends, result)


def _is_expressible(node: Node) -> bool:
    if node.prim is INPUT:
        return not node.dtype.is_complex
    return node.prim in AS_NVPRIMS and (node.prim.kind is Kind.VIEW or is_nested(node.shape, node.spec.strides))


def _implementation(skips: Skips, prim: Prim) -> Callable[..., Any]:
    return AS_NVPRIMS[prim] if prim in AS_NVPRIMS and not skips.cover(None, [prim.name]) else prim.aten


class NvfuserPrimsMode:
    """Swaps each prim that runs on tensors for the nvprim of that name, or for a few that say the same.

    `skip_ops` names what to leave alone, as in `"prims.sin.default"` or `"torch.sin"`.
    """

    def __init__(self, *, skip_ops: Iterable[str] = ()) -> None:
        self._skips = Skips(skip_ops)
        self._exits: list[ExitStack] = []

    def __enter__(self) -> "NvfuserPrimsMode":
        stack = ExitStack()
        stack.callback(implementations.reset, implementations.set(functools.partial(_implementation, self._skips)))
        if self._skips.names:
            stack.enter_context(self._skips)
        self._exits.append(stack)
        return self

    def __exit__(self, *exception: Any) -> None:
        self._exits.pop().close()
