"""Turns a plan into one straight-line Python function, so that a call does nothing but allocate, pack and launch."""

import operator
import struct
from collections.abc import Callable
from typing import Any

import torch

from executors.cuda.parameters import Parameter
from executors.driver.plan import Launch, Plan
from executors.program import Run
from executors.target import Target
from executors.torch_hooks import address_of, plain_calls
from prims.graph import PICK, Node, Update
from prims.layout import same_strides
from prims.library import call as library_call
from prims.prim import Kind, Spec

Launcher = Callable[[int, bytes, int], None]


def _seed_fields(seed: torch.Tensor) -> list[int]:
    return [0, 0, seed.data_ptr()] if seed.is_cuda else [*seed.tolist(), 0]


def _as_planned(tensor: torch.Tensor, spec: Spec) -> torch.Tensor:
    """PyTorch's result, copied if its kernel chose another layout than the one that later steps were made for."""
    if same_strides(spec.shape, tensor.stride(), spec.strides) and tensor.shape == spec.shape:
        if tensor.data_ptr() % 16 == 0:
            return tensor
    elif tensor.shape != spec.shape:
        raise RuntimeError(f"PyTorch returned shape {tuple(tensor.shape)} where its shape rule gave {spec.shape}")
    return torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=tensor.device).copy_(tensor)


class _Function:
    def __init__(self, plan: Plan, target: Target) -> None:
        self.plan, self.target = plan, target
        self.scope: dict[str, Any] = {"empty": target.empty, "current_stream": target.stream, "declare": target.declare}
        self.scope |= {"seed_fields": _seed_fields, "as_planned": _as_planned, "address": address_of}
        self.names: dict[Node, str] = {node: f"x{i}" for i, node in enumerate(plan.graph.inputs)}
        self.supplied = {node: i for i, node in reversed(list(enumerate(plan.graph.outputs)))}
        self.lines: list[str] = []
        self.uses: dict[Node, int] = {}  # the last line that needs each buffer
        # Results that only go on to another library call, as attention's workspaces do, are passed on untouched.
        self.inspected = {
            p.source
            for step in plan.steps
            if isinstance(step, Launch)
            for p in step.source.parameters
            if p.kind == "pointer"
        }
        self.inspected |= {node.root for node in plan.graph.nodes if node.root is not node}

    def constant(self, value: Any) -> str:
        if value is None or type(value) in (bool, int):
            return repr(value)
        name = f"k{len(self.scope)}"
        self.scope[name] = value
        return name

    def buffer(self, node: Node) -> str:
        node = self.plan.aliases.get(node, node)
        self.uses[node] = len(self.lines)
        return self.names[node]

    def tensor(self, node: Node) -> str:
        root = self.buffer(node.root)
        if node.root is node:
            return root
        shift = node.spec.offset - node.root.spec.offset
        offset = f", {root}.storage_offset() + {shift}" if shift else ""
        return f"{root}.as_strided({node.shape}, {node.spec.strides}{offset})"

    def argument(self, arg: Any) -> str:
        if isinstance(arg, Node):
            return self.tensor(arg)
        if type(arg) is tuple:
            return f"({''.join(f'{self.argument(item)}, ' for item in arg)})"
        return self.constant(arg)

    def assign(self, node: Node, text: str) -> None:
        self.names[node] = f"t{len(self.names)}"
        self.uses[node] = len(self.lines)
        self.lines.append(f"{self.names[node]} = {text}")

    def allocate(self, node: Node) -> None:
        text = f"empty({node.shape}, {node.spec.strides}, {self.constant(node.dtype)})"
        if node in self.supplied:
            text = f"{text} if out is None or out[{self.supplied[node]}] is None else out[{self.supplied[node]}]"
        self.assign(node, text)

    def parameter(self, parameter: Parameter) -> str:
        if parameter.kind == "pointer":
            return f"address({self.buffer(parameter.source)})"
        if parameter.kind == "seed":
            return f"*seed_fields({self.buffer(parameter.source)})"
        if parameter.kind == "host":
            buffer, shift = parameter.source
            name = self.buffer(buffer)
            single = buffer.numel == 1 and not shift
            return (
                f"{name}.item()" if single else f"{name}.as_strided((), (), {name}.storage_offset() + {shift}).item()"
            )
        return self.constant(parameter.source)

    def launch(self, step: Launch, name: str) -> None:
        for node in step.creates:
            self.allocate(node)
        source = step.source
        if self.target.checks_bounds:
            self.lines.append(
                f"declare([{', '.join(self.buffer(p.source) for p in source.parameters if p.kind == 'pointer')}])"
            )
        packed = (
            f"{self.constant(struct.Struct(source.format).pack)}({', '.join(map(self.parameter, source.parameters))})"
        )
        self.lines.append(f"{name}({source.blocks}, {packed}, stream)")

    def call(self, node: Node) -> None:
        if node.prim is PICK:
            text = f"{self.buffer(node.args[0])}[{node.args[1]}]"
            self.assign(node, f"as_planned({text}, {self.constant(node.spec)})" if node in self.inspected else text)
        elif node not in self.plan.external:
            self.allocate(node)  # it has no elements
        elif node.prim.kind is Kind.LIBRARY:
            self.assign(node, f"{self.constant(library_call)}(*{self.argument(node.args)})")
        else:
            self.assign(node, f"{self.constant(node.prim.run)}({self.argument(node.args)})")

    def with_frees(self) -> list[str]:
        """The lines, each followed by the release of what it was the last to use."""
        dead: list[list[str]] = [[] for _ in self.lines]
        for node, number in self.uses.items():
            dead[number].append(self.names[node])
        lines = []
        for line, names in zip(self.lines[:-1], dead):
            lines += [line, f"del {', '.join(names)}"] if names else [line]
        return [*lines, self.lines[-1]]


def build_launcher(plan: Plan, target: Target, kernels: list[Launcher]) -> Run:
    function, graph = _Function(plan, target), plan.graph
    launches = 0
    for step in plan.steps:
        if isinstance(step, Launch):
            function.launch(step, function.constant(kernels[launches]))
            launches += 1
        elif isinstance(step, Update):
            function.lines.append(f"{function.tensor(step.target)}.copy_({function.tensor(step.value)})")
        else:
            function.call(step)
    function.lines.append(f"results = [{', '.join(function.tensor(node) for node in graph.outputs)}]")
    body = function.with_frees()
    if launches < len(plan.steps) or any(node.root is not node for node in graph.outputs):
        body = _inside(function.constant(plain_calls), body)
    if launches and target.device.type == "cuda" and torch.cuda.device_count() > 1:
        body = _inside(function.constant(lambda: torch.cuda.device(target.device)), body)
    lines = [
        "def run(inputs, out=None):",
        f"[{', '.join(function.names[x] for x in graph.inputs)}] = inputs",
        "inputs.clear()",
        *(["stream = current_stream()"] if launches else []),
        *body,
        f"return results if out is None else {function.constant(_deliver)}(results, out)",
    ]
    exec(compile("\n    ".join(lines), "<nvprims launcher>", "exec"), function.scope)
    return function.scope["run"]


def _inside(manager: str, lines: list[str]) -> list[str]:
    return [f"with {manager}():", *(f"    {line}" for line in lines)]


def _deliver(results: list[torch.Tensor], out: Any) -> list[torch.Tensor]:
    if all(map(operator.is_, results, out)):
        return results
    with plain_calls():
        return [made if given is None or given is made else given.copy_(made) for made, given in zip(results, out)]
