"""Decides for each ATen call whether it joins the queue or runs now. A call that runs now sees finished operands.

Every operation in the block passes through here, so the usual path is short and traces nothing.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from executors import events
from executors.cache import BoundedCache
from executors.options import Options
from executors.program import Fallback, Unsupported
from nvprims import torch_hooks as hooks
from nvprims.capture.arguments import find_tensors, key_arguments
from nvprims.deferred.calls import Call, probe
from nvprims.deferred.operators import OPERATORS, Operator, Role, describe_operator
from nvprims.deferred.payoff import LONGEST_ROUND, RESTING, Payoff, Round
from nvprims.deferred.queue import Queue
from nvprims.primtorch.skipping import Skips
from refs.core.dispatch import Dispatcher, by_ref
from refs.core.registry import Ref
from refs.core.value import Untraceable
from refs.torch_hooks import has_subclass, honour_lazy_bits

CALLS = BoundedCache(16384)
_DEVICE_TYPES = {"nvprims": ("cuda",), "emulator": ("cpu",), "aten": ("cpu", "cuda")}
_METADATA, _COMPUTE, _READ = Role.METADATA, Role.COMPUTE, Role.READ


class Interceptor(Dispatcher):
    """`lifted` makes the context in which compiled code runs unseen, if it may. `under_tracing` gets the calls that
    are made while `make_fx` records.
    """

    supports_higher_order_operators = True
    fuses_eagerly = True  # so a jitted function that runs as eager code under it has not fallen back

    def __init__(
        self,
        options: Options,
        min_bytes: int,
        skips: Skips,
        payoff: Payoff | None,
        lifted: Callable[[bool], AbstractContextManager] | None,
        under_tracing: Callable[[Any, tuple, dict], Any],
    ) -> None:
        super().__init__()
        self.queue, self.payoff, self.lifted, self.under_tracing = Queue(options), payoff, lifted, under_tracing
        self.refuses = options.refuses
        self.strict, self.min_bytes = options.strict, 0 if options.strict else min_bytes
        self.skips = skips if skips.names else None
        self.device_types = _DEVICE_TYPES[options.executor]
        self.eager_random = not options.strict and (options.numerics == "eager" or min_bytes > 0)
        self.resting = False  # whether calls pass straight through, as deferring them has not paid
        self.paused = 0  # by inner modes

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's wrapper for this would slow every call

    @hooks.hidden_from_dynamo
    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        operator = OPERATORS.get(id(op))
        if operator is None:
            if hooks.is_higher_order(op):
                return self._run_higher_order(op, args, kwargs or {})
            operator = describe_operator(op)
        observed = hooks.count_modes()
        self.queue.round.calls += not observed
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
        if self.queue.round.calls >= LONGEST_ROUND:
            self.end_round()
        if self.paused or self.resting or self.queue.closed:
            honour_lazy_bits()
            return operator.run(*args, **kwargs)
        if operator.unversioned:
            hooks.bump_versions(args[0])
        if operator.role is not _COMPUTE:
            return self._run_now(operator, args, kwargs, None, None if operator.role is _READ else operator.left)
        return self.dispatch(op, args, kwargs)

    def end_round(self) -> None:
        """A long block cannot take its mode off the stack, since a context such as inference mode would put it back."""
        queue, payoff = self.queue, self.payoff
        with queue.lock:
            if payoff is not None and not queue.closed:
                queue.flush()
                if self.resting:
                    events.fell_back(RESTING)
                    self.resting = payoff.rests()
                else:
                    self.resting = not payoff.pays(queue.round)
            queue.round = Round()

    def call(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        operator = OPERATORS[id(op)]
        self.queue.round.computing_calls += 1
        return by_ref(
            op,
            lambda function: self._queue_or_run(operator, function, args, kwargs),
            lambda reason: self._run_now(operator, args, kwargs, None, operator.left),
        )

    def _run_higher_order(self, op: Any, args: tuple, kwargs: dict) -> Any:
        self.queue.flush()
        if not (self.paused or self.queue.closed or hooks.count_modes()):
            self._leave(Fallback(op.name(), "a higher-order operator", library=True), allowed=False)
        return op(*args, **kwargs)

    def _leave(self, fallback: Fallback, allowed: bool) -> None:
        """Notes a call that PyTorch runs. A strict mode raises, unless the call is `allowed`."""
        if self.strict and not allowed and self.refuses(fallback.library):
            raise _unsupported(fallback)
        events.fell_back(fallback)

    def _queue_or_run(self, operator: Operator, function: Ref, args: tuple, kwargs: dict) -> Any:
        try:
            call, tensors, floats = _find_call(operator, function, args, kwargs, operator.scaled)
            if floats and (call.refusal or max(map(abs, floats)) > call.largest_float):
                call, tensors, floats = _find_call(operator, function, args, kwargs, False)
        except (Untraceable, RuntimeError) as reason:  # sparse and nested tensors have no strides to ask for
            return self._run_now(operator, args, kwargs, None, operator.because(str(reason)))
        if self.skips is not None and self.skips.cover(operator.op, call.prim_names):
            return self._run_now(operator, args, kwargs, tensors, operator.because("it is in skip_ops"), allowed=True)
        if call.refusal is not None:
            allowed = call.raised or call.refusal.reason == "a copy to another device"
            result = self._run_now(operator, args, kwargs, tensors, call.refusal, allowed)
            if call.raised and self.strict:  # only now is it known that the call was a good one
                raise _unsupported(call.refusal)
            return result
        queue = self.queue
        if call.device.type not in self.device_types:
            note = None if call.on_host_scalars else operator.because("the executor has no kernels for its device")
        elif call.seeds and (_is_capturing(call.device) or (self.eager_random and not _draws_as_eager(call))):
            return self._run_now(operator, args, kwargs, tensors, operator.because("it must draw as eager does"), True)
        elif call.written and not self.strict and _overlaps(call, tensors):
            note = operator.because("it writes to memory that it also reaches through another view")
        else:
            with queue.lock:
                if queue.stream is not None:
                    queue.follow_stream()
                if call.bytes_per_tensor >= self.min_bytes or (
                    queue.record and operator.joins and queue.blocks(tensors, operator.writes)
                ):
                    return queue.add(call, tensors, floats)
            note = operator.because("its work is under min_bytes")
        return self._run_now(operator, args, kwargs, tensors, note)

    def _run_now(
        self,
        operator: Operator,
        args: tuple,
        kwargs: dict,
        tensors: list[torch.Tensor] | None,
        note: Fallback | None,
        allowed: bool = False,
    ) -> Any:
        if note is not None:
            self._leave(note, allowed or (self.skips is not None and self.skips.cover(operator.op, ())))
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


def interceptors() -> list[Interceptor]:
    """Those at the top of this thread's stack of dispatch modes, the innermost first."""
    found = []
    for depth in reversed(range(hooks.count_modes())):
        if type(mode := hooks.mode_at(depth)) is not Interceptor:
            break
        found.append(mode)
    return found


def _unsupported(fallback: Fallback) -> Unsupported:
    return Unsupported(f"strict mode would have to leave {fallback.operation} to PyTorch: {fallback.reason}")


def _find_call(
    operator: Operator, function: Ref, args: tuple, kwargs: dict, variable_floats: bool
) -> tuple[Call, list[torch.Tensor], list[float] | None]:
    key: list[Any] = [operator, function, torch.get_default_dtype()]
    tensors: list[torch.Tensor] = []
    floats: list[float] | None = [] if variable_floats else None
    key_arguments(args, key, tensors, floats)
    if kwargs:
        if (device := kwargs.get("device")) is not None and device.index is None and device.type == "cuda":
            kwargs = {**kwargs, "device": torch.device("cuda", torch.cuda.current_device())}
        key += kwargs
        key_arguments(kwargs.values(), key, tensors, floats)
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
