"""Writes the tape while a call is traced."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

import prims
from nvprims import torch_hooks
from nvprims.autograd.custom import Application, RealTensors, running_function, watching_functions
from nvprims.autograd.flow import autograd_nodes
from nvprims.autograd.tape import Call, Constant, End, Leaf, Output, Start, Step, Tape, Use
from prims.graph import PICK, Node
from prims.prim import Kind, Prim
from refs.core.value import convert_leaves, leaves_of
from refs.torch_hooks import OpOverload, forward_call_number, is_transformed, tensors_are_fake
from refs.tracing.proxy import Proxy
from refs.tracing.recorder import Recorder
from refs.tracing.tracer import Storage, Traced
from refs.tracing.wrappers import is_wrapper, plain_parts

aten = torch.ops.aten


def is_unique(prim: Prim) -> bool:
    """Whether each application is a node of its own, whatever its arguments are."""
    return prim is prims.seed or (prim.kind in (Kind.LIBRARY, Kind.GRAPH) and prim is not PICK)


class TapeRecorder(Recorder):
    """Also writes the tape.

    Autograd runs above the recorder, and sets some histories unseen: those of a custom Function's results, of a saved
    result that it unpacks, and of a new leaf. Such a tensor is born without history, so it is looked at when used.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._taping = True
        self._steps: list[Step] = []
        self._starts: list[Start] = []
        self._slots: dict[int, int] = {}  # by the id of a proxy; a new proxy of the same id takes its place
        self._births: list[int] = []  # the step of each slot
        self._writes: dict[Storage, int] = {}  # the last step that may have changed the history of its views
        self._untracked: dict[int, Call] = {}  # the slots that were born without history
        self._detached_from: dict[int, int] = {}
        self._unique: list[Node] = []
        self._obstacle: str | None = None
        self._application: Application | None = None  # of the custom Function which is running
        self._customs: list[Call] = []
        self._custom_numbers: list[int] = []  # at least autograd's number of each one's node, and less than the next's
        self._inner: set[int] = set()  # the slots that no step gives, as those born in a custom Function, until used
        self._outputs: dict[tuple[int, int], int] = {}
        self._real_tensors = RealTensors()
        self._wrappers: dict[int, torch.Tensor] = {}  # those that have a slot, by id
        self._unwrapping: Call | None = None  # the operator that a tensor subclass is carrying out

    @contextmanager
    def recording(self) -> Iterator[None]:
        with watching_functions(self._note_function), super().recording():
            yield

    def release(self) -> None:
        self._application, self._wrappers = None, {}
        super().release()

    def start(self, proxy: Proxy, position: int | None) -> None:
        slot, value = self._new_slot(proxy, step=-1), proxy.value
        self._starts.append(Start(slot, value.cached, proxy.requires_grad, value.storage.size, position))

    def proxy(self, tensor: torch.Tensor) -> Proxy:
        count = len(self.given)
        proxy = super().proxy(tensor)
        if len(self.given) > count:
            with torch._C.DisableTorchFunction():
                self.start(proxy, count)
        if proxy is not tensor and (running_function() or (self.in_backward and not torch.is_grad_enabled())):
            self._real_tensors.note_use(tensor, self.given[id(tensor)].node)
        return proxy

    def wrap(self, value: Traced, inference: bool | None = None) -> Proxy:
        proxy = super().wrap(value, inference)
        if self._taping:
            self._new_slot(proxy, len(self._steps))
        return proxy

    def add(self, prim: Prim, args: tuple) -> Node:
        node = super().add(prim, args)
        if is_unique(prim):
            self._unique.append(node)
        return node

    def call(self, op: OpOverload, args: tuple, kwargs: dict[str, Any]) -> Any:
        if application := running_function():
            self._note_function(application)
        if not self._taping:
            return super().call(op, args, kwargs)
        if self._unwrapping or application:
            return self._call_within(self._unwrapping or self._customs[-1], op, args, kwargs)
        self._application = None
        if op in (aten.lift_fresh.default, aten.lift_fresh_copy.default) and type(args[0]) is not Proxy:
            literal = super().call(op, args, kwargs)
            self._steps.append(Constant(self._slots[id(literal)], self.node(literal.value)))
            return literal

        given, keywords = convert_leaves((args, kwargs), torch.Tensor, self._use)
        step = Call(op, given, keywords, torch.is_grad_enabled())
        variable = self.variable
        result = self._run(step, op, args, kwargs, step.grad_enabled)
        results = leaves_of(result, Proxy)
        if variable is not self.variable:  # the step has the float's present value, and not the input that it is
            self._note_values(results or leaves_of(args[0], Proxy), op._schema.is_mutable)
        elif results or op._schema.is_mutable:
            step.origin = self.origin
            step.slots = [self._slots[id(proxy)] for proxy in results]
            step.nodes = [self.node(proxy.value) for proxy in results]
            self._note_histories(step)
            self._steps.append(step)
        return result

    def call_on_wrappers(self, op: OpOverload, args: tuple, kwargs: dict[str, Any], mode: Any) -> Any:
        if not self._taping or self._unwrapping is not None or running_function() is not None:
            return NotImplemented
        with torch._C.DisableTorchFunctionSubclass():
            tensors = leaves_of((args, kwargs), torch.Tensor)
            if not self._wrappers and not (torch.is_grad_enabled() and any(each.requires_grad for each in tensors)):
                return NotImplemented
            self._application = None
            given, keywords = convert_leaves((args, kwargs), torch.Tensor, self._use)
            step = self._unwrapping = Call(op, given, keywords, torch.is_grad_enabled())
            try:
                with mode:
                    result = op(*args, **kwargs)
            finally:
                self._unwrapping = None
            for tensor in leaves_of(result, torch.Tensor):
                is_given = any(tensor is each for each in tensors)
                step.slots.append(self._slots[id(tensor)] if is_given else self._new_slot(tensor, len(self._steps)))
                step.nodes += self._nodes_of(tensor)
        self._steps.append(step)
        return result

    def finish(self, results: Sequence[Proxy]) -> Tape:
        """Stops taping."""
        settings = {name: getattr(self, name) for name in ("has_symbols", "keeps_eager_masks", "eager_draws")}
        if not self._taping:
            return Tape(self._starts, [], [], self._known, settings, False, None, self._obstacle)
        uses = [self._use(proxy, tracking=True) for proxy in results]
        ends = [
            End(use, max(self._births[use.slot], self._writes.get(proxy.value.storage, -1)))
            for use, proxy in zip(uses, results)
        ]
        for node in autograd_nodes(results):
            if torch_hooks.is_custom(node):
                self._custom_behind(node)
        self._taping, self._application = False, None
        real = self._real_tensors if self._customs else None
        return Tape(self._starts, self._steps, ends, self._known, settings, bool(self._wrappers), real, self._obstacle)

    def _run(self, step: Call, op: OpOverload, args: tuple, kwargs: dict[str, Any], tracked: bool) -> Any:
        """Records the operator as prims, and notes on `step` what it draws and writes."""
        contents: dict[Storage, Node] = {}
        if tracked and op._schema.is_mutable:
            operands = map(self.proxy, leaves_of((args, kwargs), torch.Tensor))
            contents = {proxy.value.storage: proxy.value.storage.content for proxy in operands}
        self._unique = []
        result = super().call(op, args, kwargs)
        step.unique += self._unique
        step.draws |= bool(self._unique) and not set(self._unique).isdisjoint(self.draws.values())
        for storage, content in contents.items():
            if storage.content is not content:
                self._writes[storage] = len(self._steps) - (step.custom is not None)
        return result

    def _note_values(self, results: list[Proxy], are_updated: bool) -> None:
        """Tapes what an operator gives in place of the operator, which ran with gradients off."""
        if not are_updated:
            self._inner.update(self._slots[id(proxy)] for proxy in results)
            return
        for proxy in results:
            target, source, node = self._use(proxy), self._new_slot(None, len(self._steps)), self.node(proxy.value)
            self._steps.append(Constant(source, node))
            self._steps.append(Call(aten.copy_.default, (target, Use(source, False)), {}, False, [target.slot], [node]))

    def _note_histories(self, step: Call) -> None:
        if step.function is aten.detach.default:
            self._detached_from[step.slots[0]] = step.args[0].slot
        tracked = step.grad_enabled and step.function is not aten.detach.default
        tracked = tracked and any(use.requires_grad for use in leaves_of((step.args, step.kwargs), Use))
        for slot in step.slots:
            if tracked:
                self._untracked.pop(slot, None)
            elif self._births[slot] == len(self._steps):
                self._untracked[slot] = step

    def _note_function(self, application: Application) -> None:
        """Makes a step of it, unless it has one."""
        if application is self._application or not self._taping or self._unwrapping or tensors_are_fake():
            return
        self._application = application
        kind, function, *arguments, autocast = application
        if any(map(is_transformed, leaves_of(arguments, torch.Tensor))):
            self._taping, self._obstacle = False, f"{kind.__name__} is under a torch.func transform"
            return
        self._real_tensors.note_arguments(leaves_of(arguments, torch.Tensor))
        with torch._C.DisableTorchFunction():
            given, keywords = convert_leaves(arguments, torch.Tensor, lambda tensor: self._use(tensor, tracking=True))
        step = Call(function, given, keywords, False, custom=kind, autocast=autocast)
        step.slots.append(self._new_slot(None, len(self._steps)))
        self._steps.append(step)
        self._customs.append(step)
        self._custom_numbers.append(forward_call_number())

    def _call_within(self, step: Call, op: OpOverload, args: tuple, kwargs: dict[str, Any]) -> Any:
        """An operator that is only a part of this step."""
        first = len(self._births)
        variable, result = self.variable, self._run(step, op, args, kwargs, tracked=True)
        if variable is not self.variable:
            self._obstacle = "it scales a tensor subclass by a float that changes between calls"
        self._inner.update(slot for slot in range(first, len(self._births)) if self._births[slot] >= 0)
        step.origin = self.origin
        return result

    def _new_slot(self, tensor: Any, step: int) -> int:
        if is_wrapper(tensor):
            self._wrappers[id(tensor)] = tensor
        self._births.append(step)
        self._slots[id(tensor)] = len(self._births) - 1
        return len(self._births) - 1

    def _nodes_of(self, tensor: torch.Tensor) -> list[Node]:
        return [self.node(self.proxy(part).value) for part in plain_parts(tensor)]

    def _use(self, tensor: torch.Tensor, tracking: bool = False) -> Use:
        if is_wrapper(tensor):
            if id(tensor) not in self._wrappers:
                self._explain_wrapper(tensor)
            return Use(self._slots[id(tensor)], tensor.requires_grad)
        proxy = self.proxy(tensor)
        slot = self._slots[id(proxy)]
        if slot in self._inner:
            slot = self._leave_function(proxy, slot)
        is_unexplained = slot in self._untracked and proxy.requires_grad and (tracking or torch.is_grad_enabled())
        if is_unexplained and not proxy._is_view():  # asking a view for its history can make autograd call operators
            slot = self._explain_history(proxy, slot)
        self._slots[id(proxy)] = slot
        return Use(slot, proxy.requires_grad, proxy.value.weak)

    def _explain_wrapper(self, wrapper: Any) -> None:
        """Gives a slot to one that no taped operator has made: a custom Function has, or its constructor."""
        if wrapper.requires_grad and torch_hooks.is_custom(wrapper.grad_fn):
            self._slots[id(wrapper)] = self._output(wrapper, self._new_slot(wrapper, len(self._steps)))
            return
        names, context = wrapper.__tensor_flatten__()
        parts = convert_leaves({name: getattr(wrapper, name) for name in names}, torch.Tensor, self._use)
        slot = self._new_slot(wrapper, len(self._steps))
        arguments = (parts, context, wrapper.shape, wrapper.stride())
        self._steps.append(Call(type(wrapper).__tensor_unflatten__, arguments, {}, False, [slot]))
        if wrapper.requires_grad and wrapper.is_leaf:
            self._steps.append(Leaf(slot))

    def _leave_function(self, proxy: Proxy, slot: int) -> int:
        self._inner.remove(slot)
        if proxy.requires_grad and torch_hooks.is_custom(proxy.grad_fn):
            return self._output(proxy, slot)
        self._births[slot] = len(self._steps)
        self._steps.append(Constant(slot, self.node(proxy.value)))
        self._untracked[slot] = Call(aten.detach.default, (), {}, False)
        return slot

    def _output(self, tensor: torch.Tensor, slot: int) -> int:
        custom = self._custom_behind(tensor.grad_fn)
        if custom is None:
            return slot
        key = (custom.slots[0], tensor.output_nr)
        if key not in self._outputs:
            self._outputs[key], self._births[slot] = slot, len(self._steps)
            self._steps.append(Output(slot, self._nodes_of(tensor), *key))
        return self._outputs[key]

    def _custom_behind(self, node: Any) -> Call | None:
        """The step that made this node, and so ran with gradients on."""
        index = bisect_left(self._custom_numbers, node._sequence_nr())
        if index == len(self._customs) or self._customs[index].custom is not node._forward_cls:
            self._obstacle = f"tracing has not seen {node._forward_cls.__name__} being applied"
            return None
        self._customs[index].grad_enabled = True
        return self._customs[index]

    def _explain_history(self, proxy: Proxy, slot: int) -> int:
        """Makes the tape give the slot its history, or returns the slot that has both its value and its history."""
        birth, history = self._untracked.pop(slot), proxy.grad_fn
        if history is None:
            self._steps.append(Leaf(slot))
        elif history.name() == "torch::autograd::Error":
            self._obstacle = "a custom Function is marked once_differentiable"
        elif history.name() == "torch::autograd::CopySlices":  # a view of it was written
            pass
        elif slot in self._detached_from:  # autograd has unpacked a saved tensor
            slot = self._detached_from[slot]
            while slot in self._untracked and slot in self._detached_from:
                slot = self._detached_from[slot]
        else:  # an operator whose derivative is a Function of its own, which turns gradients off around it
            birth.grad_enabled = True
        return slot
