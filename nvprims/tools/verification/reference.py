"""What a kernel should have computed from the very buffers that it read, prim by prim and again in float64."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F

import prims
from executors.passes.accumulators import ACCUMULATORS
from executors.passes.split_reductions import FINISH, PARTIAL
from executors.products.attention_calls import as_attention
from executors.products.rewriting import GENERATED
from prims.graph import Node, ancestors, interpret
from prims.library import flatten

_FINISHES = {pair: getattr(prims, name) for name, pair in ACCUMULATORS.items() if name != "mean"}
_FINISHES |= {("Welford", "mean"): prims.mean, ("SumExp", "peak"): prims.amax}
_BY_BITS = (prims.bitcast, prims.nextafter, prims.uniform)  # in another dtype they would be other functions


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    """The whole storage is converted, as a view may reach any of it."""
    count = tensor.untyped_storage().nbytes() // tensor.element_size()
    return (
        tensor.as_strided((count,), (1,), 0).double().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    )


def _attention_in_float64(node: Node, args: tuple) -> tuple[torch.Tensor]:
    """The fused operators take no float64 on a GPU."""
    attention, spec = as_attention(node), node.spec[0]
    assert attention is not None
    values = {arg: value for arg, value in zip(flatten(node.args), flatten(args)) if isinstance(arg, Node)}
    query, key, value = (values[operand] for operand in (attention.query, attention.key, attention.value))
    bias = values[attention.bias] if attention.bias else None
    result = F.scaled_dot_product_attention(query, key, value, bias, scale=attention.scale, enable_gqa=True)
    return (result.new_empty_strided(spec.shape, spec.strides).copy_(result),)


def _in_float64(node: Node, args: tuple) -> Any:
    """A cast that the program asks for still rounds. Only the roundings of arithmetic go."""
    if node.prim is prims.demote:
        return args[0].clone()
    if node.prim is prims.attention:
        return _attention_in_float64(node, args)
    if node.prim in _BY_BITS:
        args = tuple([a.to(old.dtype) if _is_float(a) else a for a, old in zip(args, node.args)])
    result = node.prim.run(args)
    return _widened(result) if _is_float(result) and result.dtype is not torch.float64 else result


def _finished(node: Node, source: torch.Tensor) -> torch.Tensor:
    """With the partial results before it, it is one plain reduction."""
    accumulator, field, (part, *_) = node.args
    source = source.float() if _is_float(source) and source.element_size() < 4 else source
    return _FINISHES[accumulator, field].run((source, part.args[1]))


def reference(ends: Sequence[Node], known: Mapping[Node, torch.Tensor], wide: bool) -> list[torch.Tensor]:
    def compute(node: Node, args: tuple) -> Any:
        if node.prim is PARTIAL:
            return args[0]
        if node.prim is FINISH:
            return _finished(node, args[2][0])
        if node.prim is GENERATED:
            kernel, operands = args
            return tuple(interpret(kernel.graph.outputs, dict(zip(kernel.graph.inputs, operands)), compute))
        return _in_float64(node, args) if wide else node.prim.run(args)

    read = {node: known[node] for node in ancestors(ends, known.__contains__) if node in known}
    return interpret(ends, {node: _widened(t) if wide and _is_float(t) else t for node, t in read.items()}, compute)
