"""One run of a `with` statement: what it puts in place, and how it takes that away again."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from executors import events
from executors.options import Options
from executors.program import Fallback, Program
from nvprims import torch_hooks
from nvprims.capture.guards import MISS
from nvprims.deferred import callers, modules
from nvprims.deferred.barriers import BARRIERS, Lifted
from nvprims.deferred.handover import Declined, Handover
from nvprims.deferred.interceptor import Interceptor, interceptors
from nvprims.deferred.interrupts import postpone_interrupts, uninterrupted
from nvprims.deferred.patches import Patches
from nvprims.deferred.payoff import CALLS_PER_UNPATCHING, RESTING, Payoff
from nvprims.primtorch.modes import run_as_nvprims
from nvprims.primtorch.skipping import Skips
from nvprims.torch_hooks import backward_task, call_module, count_modes, mode_at, push_mode

Log = Callable[[tuple[int, Program | Fallback]], None]  # takes the backward pass, or -1, and what ran in it


class _Open(threading.local):
    def __init__(self) -> None:
        self.blocks: list[Block] = []  # on this thread, the innermost last


_open = _Open()


class Block(events.Listener):
    """With a `payoff`, it stops deferring where that does not pay. `log` is told of all that runs."""

    def __init__(self, options: Options, min_bytes: int, skips: Skips, payoff: Payoff | None, log: Log) -> None:
        # Only an operation that is intercepted can be skipped, or be refused at its own line.
        self.compiles = not (options.strict or skips.names)
        lifted = Lifted if self.compiles else None
        self.interceptor = Interceptor(options, min_bytes, skips, payoff, lifted, partial(run_as_nvprims, skips))
        self.queue = self.interceptor.queue
        self._options, self._skips, self._payoff, self._log = options, skips, payoff, log
        self._in_call = self._has_traced = False
        self._undo = ExitStack()

    @uninterrupted
    def open(self) -> None:
        """If it raises, `close` undoes what it has done."""
        undo = self._undo.callback
        postpone_interrupts(undo)
        for outer in map(mode_at, range(count_modes())):
            if isinstance(outer, Interceptor):
                outer.queue.flush()
                outer.paused += 1
                undo(_resume, outer)
        for register in (_open.blocks, events.listeners):
            register.append(self)
            undo(register.remove, self)
        if self.compiles:
            undo(_CALLS.release, self)
            _CALLS.hold(self)
        if self._payoff is not None and self._payoff.rests_this_run():
            self.queue.closed = True
            events.fell_back(RESTING)
            return
        if self._skips.names:
            self._undo.enter_context(self._skips)
        undo(self._stop_deferring)
        BARRIERS.hold(self.queue)
        # `with` would also set flags of the whole process, which make Dynamo give up the functions of other threads.
        push_mode(self.interceptor)

    @uninterrupted
    def close(self) -> None:
        with self._undo:
            self.queue.flush()
            if not self.queue.closed:
                self.interceptor.end_round()

    def _stop_deferring(self) -> None:
        try:
            with self.queue.lock:
                self.queue.closed = True  # autograd's threads may keep the interceptor
                self.queue.flush()
        finally:
            torch_hooks.remove_mode(self.interceptor)  # a generator's block may end after a later one began
            BARRIERS.release(self.queue)

    # Handing calls to `jit`

    def hands_over(self) -> bool:
        """A checkpoint must save the same tensors when it is computed again, which may be outside any block."""
        if self._in_call or not self.compiles or torch_hooks.dynamo_is_active() or torch_hooks.saving_is_hooked():
            return False
        return not torch_hooks.interception(own_modes=len(interceptors()))

    def call_module(
        self, module: torch.nn.Module, args: tuple, kwargs: dict[str, Any], caller: FrameType | None
    ) -> Any:
        if modules.is_compiled(module):
            return self._call_compiled(call_module, module, args, kwargs)
        if caller and self._payoff and self._payoff.is_heavy(self.queue.round) and callers.adopt(caller.f_code):
            _CALLS.apply()
        forward = modules.forward_of(module, self._options)
        if forward is None or not modules.works_on(self.interceptor.device_types, module, args, kwargs):
            return call_module(module, *args, **kwargs)
        result = self._try(forward, call_module, module, args, kwargs)
        if forward.refusal:
            name = type(module).__name__
            events.fell_back(Fallback(f"the Python of {name}, whose calls are deferred", forward.refusal))
        return result

    def call_function(self, caller: callers.Caller, function: FunctionType, args: tuple, kwargs: dict) -> Any:
        handover = caller.handover(self._options)
        return self._try(handover, handover.__wrapped__, function, args, kwargs)

    def _try(self, handover: Handover, as_usual: Callable[..., Any], callee: Any, args: tuple, kwargs: dict) -> Any:
        refusal, self._has_traced = "", False
        if not handover.refusal:
            try:
                with Lifted(unpatched=False):
                    result = handover.repeat((callee, *args), kwargs)
                if result is MISS:
                    result = self._call_compiled(handover, callee, args, kwargs)
            except Declined as declined:
                refusal = str(declined)
            else:
                handover.review(self._has_traced)
                return result
        result = as_usual(callee, *args, **kwargs)  # a bad call raises here, and says nothing of the next
        handover.refusal = handover.refusal or refusal
        return result

    def _call_compiled(self, run: Callable[..., Any], callee: Any, args: tuple, kwargs: dict) -> Any:
        """Meanwhile torch and the user's functions are as they are outside the block."""
        try:
            self._in_call = True
            self.queue.round.calls += CALLS_PER_UNPATCHING
            _CALLS.release(self)
            with Lifted(unpatched=True):
                return run(callee, *args, **kwargs)
        finally:
            self._in_call = False
            _CALLS.hold(self)

    # As a listener

    def ran(self, program: Program) -> None:
        self._note(program)

    def fell_back(self, fallback: Fallback) -> None:
        self._note(fallback)

    def traced(self) -> None:
        self._has_traced |= self in _open.blocks

    def _note(self, event: Program | Fallback) -> None:
        """Any thread may flush the queue, and autograd's threads work for the innermost block."""
        if self.queue.flusher == threading.get_ident():
            self._log((self.queue.task, event))
            return
        blocks, task = _open.blocks, backward_task()
        if blocks[-1] is self if blocks else task >= 0 and not self.interceptor.paused:
            self._log((task, event))


def _resume(interceptor: Interceptor) -> None:
    interceptor.paused -= 1


def _in_child() -> None:
    """The child of a fork, such as a data loader's worker, runs eagerly."""
    for block in _open.blocks:
        block.compiles = False


os.register_at_fork(after_in_child=_in_child)


def _handing_block() -> Block | None:
    blocks = _open.blocks
    return blocks[-1] if blocks and blocks[-1].hands_over() else None


@torch_hooks.skipped_by_dynamo
def _call_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """What calling any module does, on any thread, while some block is open."""
    if is_dynamo_compiling() or (block := _handing_block()) is None:
        return call_module(module, *args, **kwargs)
    return block.call_module(module, args, kwargs, sys._getframe(1).f_back)


@torch_hooks.skipped_by_dynamo
def call_function(code: CodeType, scope: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    """The same for a function that has a trampoline, which has filled in the defaults."""
    function = FunctionType(code, scope.__globals__, code.co_name, None, scope.__closure__)
    if is_dynamo_compiling() or (block := _handing_block()) is None or not (caller := callers.CALLERS.get(id(code))):
        return function(*args, **kwargs)
    return block.call_function(caller, function, args, kwargs)


def _instead_of(original: None) -> Callable[..., Any]:
    return _call_module


_CALLS = Patches(lambda: [(*torch_hooks.MODULE_CALL, _instead_of), *callers.targets()])
