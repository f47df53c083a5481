"""Prints a graph as the Python function that computes it."""

import math
from typing import Any

import torch

from prims.graph import INPUT, PICK, Graph, Node
from prims.prim import Spec

SHORT_DTYPES = {
    torch.bool: "b8", torch.uint8: "u8", torch.int8: "i8", torch.int16: "i16", torch.int32: "i32", torch.int64: "i64",
    torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32", torch.float64: "f64",
    torch.complex32: "c32", torch.complex64: "c64", torch.complex128: "c128",
}  # fmt: skip


def describe(spec: Spec) -> str:
    """For example `bf16[8, 256]`."""
    return SHORT_DTYPES.get(spec.dtype, str(spec.dtype).removeprefix("torch.")) + str(list(spec.shape))


def as_python(graph: Graph) -> str:
    names = {node: f"x{i}" for i, node in enumerate(graph.inputs)}

    def show(arg: Any) -> str:
        if isinstance(arg, Node):
            return names[arg]
        if isinstance(arg, tuple):
            return f"({', '.join(map(show, arg))}{',' if len(arg) == 1 else ''})"
        if isinstance(arg, torch.device):
            return f"torch.device({str(arg)!r})"
        if isinstance(arg, float) and not math.isfinite(arg):
            return f"float({str(arg)!r})"
        return f"torch.ops.{arg}" if isinstance(arg, torch._ops.OpOverload) else repr(arg)

    parameters = ", ".join(f'{names[node]}: "{describe(node.spec)}"' for node in graph.inputs)
    lines = [f"def graph({parameters}):"]
    for number, node in enumerate(node for node in graph.nodes if node.prim is not INPUT):
        names[node] = f"t{number}"
        if node.prim is PICK:
            call = f"{show(node.args[0])}[{node.args[1]}]"
        else:
            call = f"{node.prim!r}({', '.join(map(show, node.args))})"
        lines.append(f"    t{number} = {call}" + (f"  # {describe(node.spec)}" if isinstance(node.spec, Spec) else ""))
    lines += [f"    {show(target)}.copy_({show(value)})" for target, value in graph.updates]
    return "\n".join([*lines, f"    return {show(tuple(graph.outputs))}"])
