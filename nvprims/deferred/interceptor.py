"""Decides for each ATen call whether it joins the queue or runs now. A call that runs now sees finished operands.

Every operation in the block passes through here, so the usual path is short and traces nothing.
"""

from collections.abc import Callable
from typing import Any

import torch

from executors import events
from executors.cache import BoundedCache
from executors.options import Options
from executors.program import Fallback, Unsupported
from nvprims import torch_hooks as hooks
from nvprims.capture.arguments import find_tensors
from nvprims.deferred.calls import Call, probe, sign
from nvprims.deferred.operators import Operator, Role, describe_operator
from nvprims.deferred.queue import Queue
from nvprims.primtorch.skipping import Skips
from refs.core.registry import Ref, lookup
from refs.core.value import Untraceable
from refs.torch_hooks import TorchDispatchMode, decompose, has_subclass, honour_lazy_bits

CALLS = BoundedCache(16384)
_OPERATORS: dict[int, Operator] = {}  # by id, as an overload's hash is computed in Python
_DEVICE_TYPES = {"nvprims": ("cuda",), "emulator": ("cpu",), "aten": ("cpu", "cuda")}
_METADATA, _COMPUTE, _READ = Role.METADATA, Role.COMPUTE, Role.READ

Note = Fallback | tuple[Operator, str]  # the pair stands for a Fallback, which takes longer to make


class Interceptor(TorchDispatchMode):
    """`under_tracing` gets the calls that are made while `make_fx` records."""

    def __init__(
        self,
        options: Options,
        min_bytes: int,
        skips: Skips,
        log: Callable[[Any], None],
        under_tracing: Callable[[Any, tuple, dict], Any],
    ) -> None:
        super().__init__()
        self.queue, self.log, self.under_tracing = Queue(options, log), log, under_tracing
        self.strict, self.min_bytes = options.strict, 0 if options.strict else min_bytes
        self.skips = skips if skips.names else None
        self.device_types = _DEVICE_TYPES[options.executor]
        self.eager_random = not options.strict and (options.numerics == "eager" or min_bytes > 0)
        self.calls = 0
        self.paused = 0  # by inner modes, and for good at the end of the block: other threads may keep the mode

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's wrapper for this would slow every call

    @hooks.hidden_from_dynamo
    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        operator = _OPERATORS.get(id(op)) or _OPERATORS.setdefault(id(op), describe_operator(op))
        observed = hooks.count_modes()
        self.calls += not observed
        if operator.role is _METADATA and not (observed or types or kwargs):
            return operator.run(*args)
        kwargs = kwargs or {}
        if observed and not self.paused:
            if hooks.is_tracing_graph():
                self.queue.flush()
                return self.under_tracing(op, args, kwargs)
            if hooks.has_no_data():
                self.queue.flush()
                return op(*args, **kwargs)
        if types and has_subclass(types):
            self.queue.flush()
            return NotImplemented  # a tensor subclass goes first; its inner calls come back here
        if operator.role is _METADATA:
            return operator.run(*args, **kwargs)
        if self.paused:
            honour_lazy_bits()
            return operator.run(*args, **kwargs)
        if operator.unversioned:
            hooks.bump_versions(args[0])
        if operator.role is not _COMPUTE:
            return self._run_now(operator, args, kwargs, None, None if operator.role is _READ else operator.left)
        if (function := lookup(op)) is None:
            if not operator.composite:
                return self._run_now(operator, args, kwargs, None, operator.left)
            hooks.push_mode(self)
            try:
                return decompose(op, args, kwargs)
            finally:
                hooks.pop_mode(None)
        return self._queue_or_run(operator, function, args, kwargs)

    def _queue_or_run(self, operator: Operator, function: Ref, args: tuple, kwargs: dict) -> Any:
        try:
            call, tensors, floats = _find_call(operator, function, args, kwargs, operator.scaled)
            if floats and call.refusal:
                call, tensors, floats = _find_call(operator, function, args, kwargs, False)
        except (Untraceable, RuntimeError) as reason:  # sparse and nested tensors have no strides to ask for
            return self._run_now(operator, args, kwargs, None, (operator, str(reason)))
        if self.skips is not None and self.skips.cover(operator.op, call.prim_names):
            return self._run_now(operator, args, kwargs, tensors, (operator, "it is in skip_ops"), allowed=True)
        if call.refusal is not None:
            allowed = call.raised or call.refusal.reason == "a copy to another device"
            result = self._run_now(operator, args, kwargs, tensors, call.refusal, allowed)
            if call.raised and self.strict:  # only now is it known that the call was a good one
                raise _unsupported(call.refusal)
            return result
        queue = self.queue
        if call.device.type not in self.device_types:
            note = None if call.on_host_scalars else (operator, "the executor has no kernels for its device")
        elif call.seeds and (_is_capturing(call.device) or (self.eager_random and not _draws_as_eager(call))):
            return self._run_now(operator, args, kwargs, tensors, (operator, "it must draw as eager does"), True)
        elif call.written and not self.strict and _overlaps(call, tensors):
            note = (operator, "it writes to memory that it also reaches through another view")
        else:
            with queue.lock:
                if queue.stream is not None:
                    queue.follow_stream()
                if call.nbytes >= self.min_bytes or (
                    queue.record and operator.joins and queue.blocks(tensors, operator.writes)
                ):
                    return queue.add(call, tensors, floats)
            note = (operator, "its work is under min_bytes")
        return self._run_now(operator, args, kwargs, tensors, note)

    def _run_now(
        self,
        operator: Operator,
        args: tuple,
        kwargs: dict,
        tensors: list[torch.Tensor] | None,
        note: Note | None,
        allowed: bool = False,
    ) -> Any:
        if note is not None:
            if self.strict and not allowed and not (self.skips and self.skips.cover(operator.op, frozenset())):
                raise _unsupported(note)
            self.log((hooks.backward_task(), note))
            if events.listeners:
                events.fell_back(as_fallback(note))
        queue = self.queue
        with queue.lock:
            if queue.record:
                if tensors is None:
                    tensors = find_tensors(kwargs.values(), find_tensors(args, []))
                if operator.opaque or queue.blocks(tensors, operator.writes):
                    queue.flush()
                else:
                    queue.follow_stream()
        honour_lazy_bits()
        return operator.run(*args, **kwargs)


def as_fallback(note: Note) -> Fallback:
    return note if isinstance(note, Fallback) else Fallback(str(note[0].op), note[1])


def _unsupported(note: Note) -> Unsupported:
    fallback = as_fallback(note)
    return Unsupported(f"strict mode would have to leave {fallback.operation} to PyTorch: {fallback.reason}")


def _find_call(
    operator: Operator, function: Ref, args: tuple, kwargs: dict, variable_floats: bool
) -> tuple[Call, list[torch.Tensor], list[float] | None]:
    key: list[Any] = [operator, function, torch.get_default_dtype()]
    tensors: list[torch.Tensor] = []
    floats: list[float] | None = [] if variable_floats else None
    sign(args, key, tensors, floats)
    if kwargs:
        if (device := kwargs.get("device")) is not None and device.index is None and device.type == "cuda":
            kwargs = {**kwargs, "device": torch.device("cuda", torch.cuda.current_device())}
        key += kwargs
        sign(kwargs.values(), key, tensors, floats)
    signature = tuple(key)
    call = CALLS.get(signature)
    if call is None:
        call = CALLS.store(signature, hooks.unobserved(probe, operator, function, args, kwargs, tensors, floats))
    return call, tensors, floats


def _draws_as_eager(call: Call) -> bool:
    return call.device.type == "cuda" and call.operator.op is torch.ops.aten.native_dropout.default


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _overlaps(call: Call, tensors: list[torch.Tensor]) -> bool:
    """Whether a written storage is seen through two views, which PyTorch may refuse."""
    if len(tensors) < 2:
        return False
    storages = [hooks.storage_of(tensor) for tensor in tensors]
    if len(set(map(id, storages))) == len(storages):
        return False
    views = [(spec, tensor.storage_offset()) for spec, tensor in zip(call.operands, tensors)]
    written = {id(storages[i]): views[i] for i in call.written}
    return any(written.get(id(storage), view) != view for storage, view in zip(storages, views))
