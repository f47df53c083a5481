"""Plays a tape under autograd, on proxies to trace it or on real tensors."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Protocol

import torch

from nvprims.autograd.custom import RealTensors
from nvprims.autograd.symbolic import Sizes
from nvprims.autograd.tape import Call, Constant, Leaf, Output, Start, Step, Tape, Use
from nvprims.autograd.taping import TapeRecorder, is_unique
from nvprims.torch_hooks import awaited, grad_switches, is_custom, is_from_dynamo
from prims.graph import INPUT, Node, ancestors, interpret
from prims.prim import Prim, substitute
from prims.sizes import Symbolic
from prims.sizes.symint import SYMBOLIC_TYPES, from_torch
from refs.core.value import Untraceable, convert_leaves, leaves_of
from refs.tracing.proxy import Proxy, stand_in
from refs.tracing.tracer import Storage, Traced
from refs.tracing.wrappers import plain_parts

FIRST_ORDER = "Dynamo has captured a custom Function whose backward depends on the grad mode, with gradients off"


class Diverged(RuntimeError):
    """A custom Function does not compute the same when the tape is played. Playing it eagerly would be no better."""

    def __init__(self) -> None:
        super().__init__(
            "this backward of a compiled function has to apply a custom Function again, which computes something else "
            "now. Python state that it reads has probably changed since forward: pass that as an argument."
        )


class Graft(torch.autograd.Function):
    """The value of one tensor with the history of another."""

    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, history: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return value.data

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple:  # type: ignore[override]
        return None, gradient


class _FirstOrder(torch.autograd.Function):
    """A gradient that depends on `sources` in a way that is not known."""

    @staticmethod
    def forward(ctx: Any, gradient: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        return gradient.data

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple:  # type: ignore[override]
        raise RuntimeError(
            f"a second derivative goes through a compiled function, and {FIRST_ORDER}. "
            "Apply that Function under torch.compiler.disable."
        )


def is_first_order(step: Step) -> bool:
    """Whether it is a Function of Dynamo's whose backward turns gradients off, which the user's need not do."""
    if not (isinstance(step, Call) and step.grad_enabled and step.custom and is_from_dynamo(step.custom)):
        return False
    _, backward, *_ = step.args
    return bool(grad_switches(backward))


def _refuse_second_derivative(args: tuple, returned: Any) -> None:
    inputs, results = leaves_of(args, torch.Tensor), leaves_of(returned, torch.Tensor)

    def mark(gradients: tuple, cotangents: tuple) -> tuple:
        sources = [a for a in (*inputs, *cotangents) if a is not None and a.requires_grad]
        return tuple([g if g is None else _FirstOrder.apply(g, *sources) for g in gradients])

    for node in {result.grad_fn for result in results if is_custom(result.grad_fn)}:
        node.register_hook(mark)  # type: ignore[union-attr]


class Player(Protocol):
    def constant(self, node: Node) -> torch.Tensor: ...

    def run(self, step: Call, args: tuple, kwargs: dict[str, Any]) -> Any: ...

    def may_be(self, tensor: torch.Tensor, node: Node) -> bool: ...

    def correct(self, tensor: torch.Tensor, node: Node, drawn: bool) -> None:
        """Gives a result the value that it had in the call, if it may have another."""


def play(
    tape: Tape, player: Player, inputs: Sequence[torch.Tensor], replace: Mapping[int, Callable[[Any], Any]]
) -> list[Any]:
    """The tape's ends, from a tensor for each of its starts. All later uses of end `k` see `replace[k](it)`."""
    if tape.obstacle:
        raise Untraceable(tape.obstacle)
    slots: dict[int, Any] = {start.slot: tensor for start, tensor in zip(tape.starts, inputs, strict=True)}
    due: dict[int, dict[int, Callable[[Any], Any]]] = defaultdict(dict)
    for k, function in replace.items():
        due[tape.ends[k].step].setdefault(tape.ends[k].use.slot, function)

    def fetch(use: Use) -> torch.Tensor:
        tensor = slots[use.slot]
        if use.requires_grad and not tensor.requires_grad:
            raise Untraceable("a tensor gets its history in a way that tracing cannot see")
        if use.weak and type(tensor) is Proxy:
            tensor.value.weak = True
        return tensor.detach() if tensor.requires_grad and not use.requires_grad else tensor

    for number, step in enumerate([None, *tape.steps], -1):
        if isinstance(step, Call):
            with torch.set_grad_enabled(step.grad_enabled), ExitStack() as stack:
                for device, dtype in step.autocast:
                    stack.enter_context(torch.autocast(device, dtype))
                returned = player.run(step, *convert_leaves((step.args, step.kwargs), Use, fetch))
            if step.custom:
                slots[step.slots[0]] = returned if isinstance(returned, (tuple, list)) else (returned,)
            else:
                slots.update(zip(step.slots, leaves_of(returned, torch.Tensor)))
                for part, node in zip(_plain_tensors(returned), step.nodes):
                    player.correct(part, node, step.draws)
        elif isinstance(step, Output):
            slots[step.slot] = slots[step.of][step.number]
            for part, node in zip(_plain_tensors(slots[step.slot]), step.nodes):
                if not player.may_be(part, node):
                    raise Diverged
                player.correct(part, node, False)
        elif isinstance(step, Constant):
            slots[step.slot] = player.constant(step.node)
        elif isinstance(step, Leaf):
            slots[step.slot].requires_grad_()
        for slot, function in due.get(number, {}).items():
            slots[slot] = function(slots[slot])
    return [fetch(end.use) for end in tape.ends]


def _plain_tensors(returned: Any) -> list[torch.Tensor]:
    """A collective that is under way would still write to its result, so it is awaited."""
    return [part for tensor in leaves_of(returned, torch.Tensor) for part in plain_parts(tensor, awaited)]


def _call(step: Call, args: tuple, kwargs: dict[str, Any]) -> Any:
    if step.function is torch.ops.aten.detach.default:  # it also stands for `.data`, whose writes autograd ignores
        return args[0].data
    return step.function(*args, **kwargs)


class Retracer(TapeRecorder):
    """Plays a tape on proxies. Every value is the very node that it was when the tape was written."""

    def __init__(self, tape: Tape) -> None:
        super().__init__(like_eager=True)
        vars(self).update(tape.settings)
        self._known, self._real_tensors = dict(tape.known), tape.real_tensors or RealTensors()
        self._has_functions = tape.real_tensors is not None
        self._begun: dict[Node | None, Proxy] = {}
        self._expected: deque[Node] | None = None
        self._inputs_by_storage: dict[int, Storage] = {}
        with torch.enable_grad():
            self._examples = torch.empty(()), torch.empty((), requires_grad=True).clone()

    def begin(self, node: Node, requires_grad: bool, storage_bytes: int = 0) -> tuple[Proxy, Proxy]:
        """A proxy for a start of this recorder's own tape, and the leaf at which its gradient arrives."""
        storage = self._inputs_by_storage.setdefault(node.args[1], Storage(node, storage_bytes))
        if storage_bytes:
            storage.inputs.append(node)
        value = Traced(node, storage if storage_bytes else Storage(node))
        proxy, leaf = stand_in(self._examples[requires_grad], value)
        self.start(proxy, None)
        self._begun[node] = proxy
        return proxy, leaf

    def proxy(self, tensor: torch.Tensor) -> Proxy:
        """A real tensor stands for the input that it was when the tape was written."""
        if type(tensor) is Proxy or not self._has_functions:
            return super().proxy(tensor)
        if (proxy := self._begun.get(self._real_tensors.input_for(tensor))) is None:
            raise Diverged
        return proxy

    def add(self, prim: Prim, args: tuple) -> Node:
        if self._expected is None or not is_unique(prim):
            return super().add(prim, args)
        if not self._expected or self._expected[0].prim is not prim:
            raise Untraceable("a custom Function does not compute the same when it is called again")
        self._unique.append(self._expected.popleft())
        return self._unique[-1]

    def constant_of(self, node: Node) -> Proxy:
        proxy = self.wrap(Traced(node, Storage(node.root)))
        self._steps.append(Constant(self._slots[id(proxy)], node))
        return proxy

    def run_step(self, step: Call, args: tuple, kwargs: dict[str, Any]) -> Any:
        self._expected, self.location = deque(step.unique), step.origin.location if step.origin else ""
        if step.draws:
            self.draws |= {(node,): node for node in step.unique}
        try:
            return _call(step, args, kwargs)
        finally:
            self._expected = None


class OnProxies:
    def __init__(self, recorder: Retracer) -> None:
        self.constant, self.run, self._recorder = recorder.constant_of, recorder.run_step, recorder
        self._is_exact = True  # whether each value so far is its old node, and not just an equal one

    def may_be(self, tensor: Any, node: Node) -> bool:
        if self._is_exact and not self._recorder.inputs:  # a Function makes its literals anew
            return self._recorder.node(tensor.value) is node
        return tensor.dtype is node.dtype

    def correct(self, tensor: Any, node: Node, drawn: bool) -> None:
        self._is_exact &= self._recorder.node(tensor.value) is node


class OnTensors:
    """`values` has what the call kept. An input that it did not keep is one that no derivative reads."""

    def __init__(self, values: dict[Node, torch.Tensor], sizes: Sizes) -> None:
        self._values, self._sizes = values, sizes

    def _plain(self, n: Any) -> Any:
        n = from_torch(n)
        return n.symbols.converter(self._sizes)(n) if isinstance(n, Symbolic) else n

    def begin(self, start: Start, history: torch.Tensor | None) -> torch.Tensor:
        value = self._value(start.node)
        if history is not None:
            return Graft.apply(value, history)
        return Graft.apply(value, value.detach().requires_grad_()) if start.requires_grad else value

    def constant(self, node: Node) -> torch.Tensor:
        steps = ancestors([node], self._values.__contains__)
        known = {step: self._value(step) for step in steps if step in self._values or step.prim is INPUT}
        return interpret([node], known, self._compute)[0].clone()

    def _compute(self, node: Node, args: tuple) -> Any:
        return node.prim.run(substitute(args, Symbolic, self._plain))

    def run(self, step: Call, args: tuple, kwargs: dict[str, Any]) -> Any:
        if self._sizes:
            args, kwargs = convert_leaves((args, kwargs), SYMBOLIC_TYPES, self._plain)
        if not step.draws:
            returned = _call(step, args, kwargs)
            if is_first_order(step):
                _refuse_second_derivative(args, returned)
            return returned
        devices = {node.spec.device for node in step.nodes}
        with torch.random.fork_rng([device for device in devices if device.type == "cuda"]):
            return _call(step, args, kwargs)

    def may_be(self, tensor: torch.Tensor, node: Node) -> bool:
        return tensor.dtype is node.dtype

    def correct(self, tensor: torch.Tensor, node: Node, drawn: bool) -> None:
        if drawn:
            tensor.data.copy_(self.constant(node))
        elif node.prim is not INPUT and node in self._values:
            tensor.data.copy_(self._values[node])

    def _value(self, node: Node) -> torch.Tensor:
        if node in self._values:
            return self._values[node]
        shape, dtype, device, strides, _ = substitute(tuple(node.spec), Symbolic, self._plain)
        filling = torch.nan if dtype.is_floating_point or dtype.is_complex else 0
        return torch.empty_strided(shape, strides, dtype=dtype, device=device).fill_(filling)
