"""Turns a plan, which speaks of nodes, into an executable, which speaks of numbered buffers."""

from collections import Counter, defaultdict
from typing import Any

import torch

import prims
from executors.cuda.parameters import Parameter
from executors.driver.aten import as_fallback
from executors.driver.plan import Plan, PlannedLaunch
from executors.launching.executable import (
    Allocate,
    Call,
    Conform,
    Copy,
    Executable,
    Formula,
    Free,
    HostElement,
    KernelCode,
    Launch,
    Layout,
    Pointer,
    Seed,
    Step,
    Tensor,
    Varying,
)
from executors.runtime import cublas
from prims.graph import INPUT, PICK, Node, Update
from prims.prim import Kind, Spec
from prims.sizes import Symbolic, Symbols, identical
from refs.tracing.fallback import FALLBACK

_ADDMM = torch.ops.aten.addmm
ACCUMULATING = {_ADDMM.default: _ADDMM.out, _ADDMM.dtype: _ADDMM.dtype_out}  # these can write over what they add to


def _plain(value: Any) -> Any:
    if isinstance(value, Symbolic):
        return Formula(value.text)
    return tuple(map(_plain, value)) if isinstance(value, tuple) else value


def _layout(spec: Spec) -> Layout:
    return Layout(_plain(spec.shape), _plain(spec.strides), spec.dtype)


def _device(node: Node) -> torch.device | None:
    return node.operands[0].spec.device if node.operands else None


def _is_ordinary_product(node: Node, device: torch.device) -> bool:
    """Whether it multiplies two half-precision matrices on the device, and at most adds a contiguous row."""
    if node.prim is not prims.matmul or node.args[0] not in (torch.ops.aten.mm.default, _ADDMM.default):
        return False
    _, (*bias, left, right), keywords = node.args
    adds_row = all(identical((*row.shape, *row.spec.strides), (right.shape[1], 1)) for row in bias)
    unscaled = all(type(factor) in (int, float) and factor == 1 for _, factor in keywords)
    return adds_row and unscaled and left.dtype in cublas.TYPES and left.spec.device == device


def _varying_products(plan: Plan, device: torch.device) -> dict[Node, Varying]:
    """The products that may share cuBLAS's choice of a kernel among their shapes."""
    calls = [step for step in plan.steps if isinstance(step, Node) and step not in plan.reused]
    operands = {node: node.args[1] for node in calls if _is_ordinary_product(node, device)}
    sides = {node: _plain((*left.shape, right.shape[1])) for node, (*_, left, right) in operands.items()}
    uses = Counter(sides.values())
    return {
        node: Varying(varies, uses[each], node.spec[0].dtype, has_bias=len(operands[node]) == 3)
        for node, each in sides.items()
        if any(varies := tuple(type(side) is Formula for side in each))
    }


class _Assembler:
    def __init__(self, plan: Plan, varying: dict[Node, Varying]) -> None:
        self.plan, self.varying, graph = plan, varying, plan.graph
        self.steps: list[Step] = []
        self.kernels: dict[KernelCode, int] = {}
        self.numbers = {node: number for number, node in enumerate(graph.inputs)}
        self.count = len(graph.inputs)
        self.last_use: dict[int, int] = {}  # the step, for each buffer
        self.supplied = {node: i for i, node in reversed(list(enumerate(graph.outputs)))}
        self.picks: dict[Node, list[Node]] = defaultdict(list)
        # Results that only go on to another library call, as attention's workspaces do, are passed on untouched.
        self.inspected = {node.root for node in graph.nodes if node.root is not node}
        self.inspected.update(operand.root for node in varying for operand in node.operands)
        for step in plan.steps:
            if isinstance(step, PlannedLaunch):
                self.inspected.update(p.source for p in step.source.parameters if p.kind == "pointer")
            elif isinstance(step, Node) and step.prim is PICK:
                self.picks[step.args[0]].append(step)

    def new_buffer(self, *nodes: Node) -> int:
        self.numbers |= dict.fromkeys(nodes, self.count)
        self.count += 1
        return self.buffer(nodes[0])

    def buffer(self, node: Node) -> int:
        """Its number, for use by the next step."""
        number = self.numbers[self.plan.aliases.get(node, node)]
        self.last_use[number] = len(self.steps)
        return number

    def tensor(self, node: Node) -> Tensor:
        return Tensor(self.buffer(node)) if node.root is node else self.view(node)

    def view(self, node: Node) -> Tensor:
        return Tensor(self.buffer(node.root), _layout(node.spec), _plain(node.spec.offset - node.root.spec.offset))

    def argument(self, arg: Any) -> Any:
        if isinstance(arg, Node):
            return self.tensor(arg)
        return tuple(map(self.argument, arg)) if isinstance(arg, tuple) else _plain(arg)

    def parameter(self, parameter: Parameter) -> Any:
        if parameter.kind == "pointer":
            return Pointer(self.buffer(parameter.source), written=not parameter.type.startswith("const "))
        if parameter.kind == "seed":
            return Seed(self.buffer(parameter.source))
        if parameter.kind == "host":
            node, shift = parameter.source
            return HostElement(self.buffer(node), None if identical((node.numel, shift), (1, 0)) else _plain(shift))
        return _plain(parameter.source)

    def allocate(self, node: Node) -> None:
        layout, reuses = _layout(node.spec), None
        if dead := self.plan.reused.get(node):
            is_alike = dead.prim not in (INPUT, PICK) and _layout(dead.spec) == layout  # their strides may differ
            reuses = Tensor(self.buffer(dead), None if is_alike else layout)
        self.steps.append(Allocate(self.new_buffer(node), layout, self.supplied.get(node), reuses))

    def launch(self, planned: PlannedLaunch) -> None:
        for node in planned.creates:
            self.allocate(node)
        source = planned.source
        kernel = self.kernels.setdefault(KernelCode(source.code, planned.blocks_per_sm), len(self.kernels))
        arguments = tuple(map(self.parameter, source.parameters))
        self.steps.append(Launch(kernel, _plain(source.blocks), source.format, arguments))

    def call_operator(self, node: Node) -> None:
        operator, *args = node.args
        if total := self.plan.reused.get(node):
            operator, args = ACCUMULATING[operator], [args[0], (*args[1], ("out", total))]
        picks = [[pick for pick in self.picks[node] if pick.args[1] == i] for i in range(len(node.spec))]
        arguments = (tuple(map(self.view, args[0])), ()) if node in self.varying else self.argument(tuple(args))
        results = tuple(self.new_buffer(*nodes) if nodes else None for nodes in picks)
        layouts = tuple(_layout(nodes[0].spec) if nodes else None for nodes in picks)
        call = Call(node.prim.name, str(operator), arguments, results, layouts, _device(node), self.varying.get(node))
        self.steps.append(call)
        is_plain_product = node.prim is prims.matmul and not operator.name().startswith("aten::_")
        for nodes in picks:
            if not (is_plain_product or self.inspected.isdisjoint(nodes)):  # cuBLAS's result is always contiguous
                self.steps.append(Conform(self.buffer(nodes[0]), _layout(nodes[0].spec)))

    def add(self, step: PlannedLaunch | Node | Update) -> None:
        if isinstance(step, PlannedLaunch):
            self.launch(step)
        elif isinstance(step, Update):
            self.steps.append(Copy(self.tensor(step.target), self.tensor(step.value)))
        elif step.prim.kind is Kind.LIBRARY or step.prim is FALLBACK:
            self.call_operator(step)
        elif step not in self.plan.extern_calls:
            self.allocate(step)  # it has no elements
        elif step.prim is not PICK:
            arguments, results = self.argument(step.args), (self.new_buffer(step),)
            self.steps.append(Call(step.prim.name, None, arguments, results, (_layout(step.spec),), _device(step)))

    def with_frees(self) -> tuple[Step, ...]:
        """The steps, each followed by the release of what it was the last to use."""
        dead: dict[int, list[int]] = defaultdict(list)
        for buffer, position in self.last_use.items():
            dead[position].append(buffer)
        steps: list[Step] = []
        for position, step in enumerate(self.steps):
            steps.append(step)
            if position in dead:
                steps.append(Free(tuple(dead[position])))
        return tuple(steps)


def assemble(plan: Plan, symbols: Symbols | None = None, multiplies_on: torch.device | None = None) -> Executable:
    """`symbols` are those that the plan was made in, whose guards become the executable's.

    On the device `multiplies_on`, products of varying sides need not run by the kernels that eager would use.
    """
    assembler = _Assembler(plan, _varying_products(plan, multiplies_on) if symbols and multiplies_on else {})
    for step in plan.steps:
        assembler.add(step)
    outputs = tuple(map(assembler.tensor, plan.graph.outputs))
    return Executable(
        inputs=len(plan.graph.inputs),
        steps=assembler.with_frees(),
        outputs=outputs,
        kernels=tuple(assembler.kernels),
        reports=tuple(step.report for step in plan.steps if isinstance(step, PlannedLaunch)),
        fallbacks=tuple(as_fallback(node, reason) for node, reason in plan.extern_calls.items() if reason),
        symbols=len(symbols.sizes) if symbols else 0,
        guards=tuple(symbols.guards) if symbols else (),
    )
