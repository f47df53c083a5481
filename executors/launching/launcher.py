"""Turns an executable into one straight-line Python function, so that a call only allocates, packs and launches."""

import functools
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch

from executors.launching.executable import (
    Allocate,
    Call,
    Conform,
    Copy,
    Executable,
    Formula,
    Free,
    HostElement,
    Launch,
    Pointer,
    Seed,
    Step,
    Tensor,
    Varying,
)
from executors.launching.varying_products import varying_product
from executors.namespace import Namespace
from executors.program import Run
from executors.target import Target
from executors.torch_hooks import (
    address_of,
    matmul_is_ordinary,
    owns_its_memory_alone,
    plain_calls,
    quickest_call,
    reinterpret,
)
from prims.layout import Shape, same_strides
from prims.library import flatten
from prims.prim import PRIMS, Kind
from prims.sizes.size import NAMESPACE

Launcher = Callable[[int, bytes, int], None]


def seed_fields(seed: torch.Tensor) -> list[int]:
    return [0, 0, seed.data_ptr()] if seed.is_cuda else [*seed.tolist(), 0]


def _conform(tensor: torch.Tensor, shape: Shape, strides: Shape) -> torch.Tensor:
    if tensor.shape != shape:
        raise RuntimeError(f"PyTorch returned shape {tuple(tensor.shape)} where its shape rule gave {shape}")
    if same_strides(shape, tensor.stride(), strides) and address_of(tensor) % 16 == 0:
        return tensor
    return tensor.new_empty_strided(shape, strides).copy_(tensor)


def _deliver(results: list[torch.Tensor], out: Any) -> list[torch.Tensor]:
    if all(map(operator.is_, results, out)):
        return results
    with plain_calls():
        return [made if given is None or given is made else given.copy_(made) for made, given in zip(results, out)]


def find_operator(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), torch.ops)


class _Function(Namespace):
    """Buffer 3 is the variable `t3`. Each formula is computed once, at the start."""

    def __init__(self, target: Target, kernels: Sequence[Launcher], inputs: int) -> None:
        super().__init__(NAMESPACE | {
            "empty": target.empty, "current_stream": target.stream, "declare": target.declare, "address": address_of,
            "seed_fields": seed_fields, "conform": _conform, "reinterpret": reinterpret, "flatten": flatten,
            "is_alone": owns_its_memory_alone,
        })  # fmt: skip
        self.target, self.kernels, self.inputs = target, kernels, inputs
        self.formulas: dict[str, str] = {}

    def show(self, value: Any, hidden_views: bool = False) -> str:
        """Python for an argument. With `hidden_views`, a view is made the quick way, unknown to its base."""
        match value:
            case Formula(text):
                return self.formulas.setdefault(text, f"n{len(self.formulas)}")
            case Tensor(buffer, None):
                return f"t{buffer}"
            case Tensor(buffer, view, shift) if view is not None:
                layout = f"{self.show(view.shape)}, {self.show(view.strides)}"
                if hidden_views:
                    return f"reinterpret(t{buffer}, {layout}, {self.show(shift)})"
                offset = f", t{buffer}.storage_offset() + {self.show(shift)}" if shift else ""
                return f"t{buffer}.as_strided({layout}{offset})"
            case Pointer(buffer):
                return f"address(t{buffer})"
            case Seed(buffer):
                return f"*seed_fields(t{buffer})"
            case HostElement(buffer, None):
                return f"t{buffer}.item()"
            case HostElement(buffer, shift):
                return f"t{buffer}.as_strided((), (), t{buffer}.storage_offset() + {self.show(shift)}).item()"
            case tuple():
                return f"({''.join(f'{self.show(item, hidden_views)}, ' for item in value)})"
        return self.constant(value)

    def lines(self, step: Step) -> list[str]:
        match step:
            case Allocate():
                return self.allocate(step)
            case Launch():
                return self.launch(step)
            case Call(varying=Varying() as varying):
                return [f"if not ordinary or ({self.product(step, varying)}) is None: {self.call(step)}"]
            case Call():
                return [self.call(step)]
            case Conform(buffer, (shape, strides, _)):
                t, layout = f"t{buffer}", self.show((shape, strides))
                return [f"if ({t}.shape, {t}.stride()) != {layout} or address({t}) & 15: {t} = conform({t}, *{layout})"]
            case Copy(target, value):
                return [f"{self.show(target)}.copy_({self.show(value)})"]
        assert isinstance(step, Free)
        return [f"del {', '.join(f't{buffer}' for buffer in step.buffers)}"]

    def allocate(self, step: Allocate) -> list[str]:
        shape, strides, dtype = step.layout
        lines, memory = [], f"empty({self.show(shape)}, {self.show(strides)}, {self.constant(dtype)})"
        if step.reuses and step.reuses.buffer < self.inputs:
            # Once we have let go of the input itself, whoever else holds it shows as a user of its storage.
            dead, alias = f"t{step.reuses.buffer}", Tensor(step.reuses.buffer, step.layout)
            lines.append(f"{dead} = {self.show(alias, hidden_views=True)}")
            memory = f"({dead} if is_alone({dead}) and not address({dead}) & 15 else {memory})"
        elif step.reuses:
            memory = self.show(step.reuses, hidden_views=True)
        if step.output is not None:
            memory += f" if out is None or out[{step.output}] is None else out[{step.output}]"
        return [*lines, f"t{step.buffer} = {memory}"]

    def launch(self, step: Launch) -> list[str]:
        packed = f"{self.constant(_packer(step.format))}({', '.join(map(self.show, step.arguments))})"
        line = f"{self.constant(self.kernels[step.kernel])}({self.show(step.blocks)}, {packed}, stream)"
        if not self.target.checks_bounds:
            return [line]
        return [f"declare([{', '.join(f't{a.buffer}' for a in step.arguments if type(a) is Pointer)}])", line]

    def product(self, step: Call, varying: Varying) -> str:
        *bias, left, right = step.args[0]
        layouts = self.show((*left.view.shape, *left.view.strides, *right.view.shape, *right.view.strides))
        addresses = [
            f"address(t{each.buffer})"
            + (f" + {varying.dtype.itemsize} * {self.show(each.shift)}" if each.shift else "")
            for each in (left, right, *bias)
        ]
        multiply = self.constant(varying_product(varying, self.target))
        return f"t{step.results[0]} := {multiply}({layouts}, {', '.join([*addresses, '0'][:3])}, stream)"

    def call(self, step: Call) -> str:
        prim = PRIMS[step.prim]
        if step.operator is None:
            return f"t{step.results[0]} = {self.constant(prim.run)}({self.show(step.args)})"
        op = find_operator(step.operator)
        if prim.kind is not Kind.LIBRARY:
            text = f"{self.constant(prim.run)}(({self.constant(op)}, *{self.show(step.args)}))"
        else:
            hidden, (args, keywords) = not op.is_view, step.args
            given = [*(self.show(a, hidden) for a in args), *(f"{k}={self.show(a, hidden)}" for k, a in keywords)]
            text = f"{self.constant(quickest_call(op))}({', '.join(given)})"
            returns = [str(result.type) for result in op._schema.returns]
            if returns == ["Tensor"]:
                return text if step.results[0] is None else f"t{step.results[0]} = {text}"
            if not returns or any(kind.startswith("List") for kind in returns):
                text = f"flatten({text})"
        if all(buffer is None for buffer in step.results):
            return text
        names = ["_" if buffer is None else f"t{buffer}" for buffer in step.results]
        return f"{', '.join(names)}, = {text}" + ("; del _" if "_" in names else "")


@functools.lru_cache(maxsize=1024)
def _packer(format: str) -> Callable[..., bytes]:
    return struct.Struct(format).pack


def build_launcher(
    executable: Executable, target: Target, kernels: Sequence[Launcher], prelude: str = "", **names: Any
) -> Run:
    """`kernels` has a launcher for each of the executable's. `prelude` is a first statement, which uses `names`."""
    function, steps = _Function(target, kernels, executable.inputs), executable.steps
    body = [line for step in steps for line in function.lines(step)]
    body.append(f"results = [{', '.join(map(function.show, executable.outputs))}]")
    if any(isinstance(step, (Call, Copy)) for step in steps) or any(output.view for output in executable.outputs):
        body = _inside(function.constant(plain_calls), body)
    multiplies = any(isinstance(step, Call) and step.varying for step in steps)
    launches = multiplies or bool(kernels)
    if launches and target.device.type == "cuda" and torch.cuda.device_count() > 1:
        body = _inside(function.constant(lambda: torch.cuda.device(target.device)), body)
    lines = [
        "def run(inputs, out=None, sizes=()):",
        prelude,
        *([f"[{', '.join(f's{i}' for i in range(executable.symbols))}] = sizes"] if executable.symbols else []),
        *(f"{name} = {text}" for text, name in function.formulas.items()),
        f"[{', '.join(f't{i}' for i in range(executable.inputs))}] = inputs",
        "inputs.clear()",
        *(["stream = current_stream()"] if launches else []),
        *([f"ordinary = {function.constant(matmul_is_ordinary)}()"] if multiplies else []),
        *body,
        f"return results if out is None else {function.constant(_deliver)}(results, out)",
    ]
    scope = function.scope | names
    exec(compile("\n    ".join(lines), "<nvprims launcher>", "exec"), scope)
    return scope["run"]


def _inside(manager: str, lines: list[str]) -> list[str]:
    return [f"with {manager}():", *(f"    {line}" for line in lines)]
