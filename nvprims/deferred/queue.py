"""The calls that have returned their tensors but not yet filled them.

The queue keeps its inputs alive, and never its results: one that the caller drops is freed at once, as in eager,
and no kernel writes it. Memory is followed by storage, so views need no record. All of a queue runs on one stream.
"""

import threading
import warnings
from collections.abc import Sequence
from typing import Any
from weakref import ref as weak

import torch

import prims
from executors import events
from executors.cache import BoundedCache
from executors.options import Options
from executors.program import Unsupported
from nvprims import torch_hooks as hooks
from nvprims.deferred.batch import Batch, FusedBatch, fuse, run_unfused, salvage
from nvprims.deferred.calls import Call, host_scalar
from nvprims.deferred.interrupts import uninterrupted
from nvprims.deferred.payoff import Round
from nvprims.torch_hooks import address_of, alias_of, current_stream, storage_of, unobserved
from prims.prim import Spec
from refs.tracing.recorder import user_line

MAX_CALLS = 512
MAX_HELD_BYTES = 256 << 20  # of inputs that eager might have freed; a queue of larger calls may hold four calls' worth

_is_resizable = torch.UntypedStorage.resizable
FUSED = BoundedCache(2048)  # by batch: its `FusedBatch`, or the reason why it has none


class Buffer:
    """A storage that the queue uses.

    If it holds inputs, `views` has the position of each by its layout and offset, and `number` is that of the first.
    If not, it is result `number`. It is `dirty` while its memory lacks what the caller believes it has.
    """

    __slots__ = ("storage", "dtype", "number", "views", "dirty")

    def __init__(self, storage: Any, dtype: torch.dtype, number: int, views: dict[tuple, int] | None) -> None:
        self.storage, self.dtype, self.number = weak(storage), dtype, number
        self.views, self.dirty = views, views is None


class Queue:
    """Autograd's threads share it, so hold `lock` to use it."""

    def __init__(self, options: Options) -> None:
        self.options, self.lock = options, threading.RLock()
        self.thread = threading.get_ident()  # that opened it
        self.flusher: int | None = None  # the thread that is running its calls now
        self.closed = False  # whether calls should run at once from now on
        self.round = Round()
        self.device: Any = None
        self.stream: Any = None
        self.task = -1  # the backward pass that made the last call, if any
        self._clear()

    def abandon(self) -> None:
        """For the child of a fork, in which a thread that held the lock no longer exists."""
        self.lock, self.closed = threading.RLock(), True
        self._clear()

    def _clear(self) -> None:
        self.record: list[Any] = []
        self.buffers: dict[int, Buffer] = {}  # by the id of the storage, which a later one may reuse
        self.inputs: list[torch.Tensor] = []
        self.placement: list[int] = []  # which inputs share storage, and their addresses modulo 16
        self.results: list[tuple[Any, Spec]] = []
        self.calls = self.held = self.largest = 0

    def blocks(self, tensors: list[torch.Tensor], writes: bool) -> bool:
        """Whether the queue must run before these tensors are read, or if `writes` also changed."""
        buffers = self.buffers
        for tensor in tensors:
            try:
                storage = storage_of(tensor)
            except (RuntimeError, NotImplementedError):  # it keeps its elements in other tensors
                return True
            buffer = buffers.get(id(storage))
            if buffer is not None and (writes or buffer.dirty) and buffer.storage() is storage:
                return True
            if not storage.resizable():  # lent by or to another library, so another storage may have this memory
                return True
        return False

    def follow_stream(self) -> None:
        """Flushes if the stream has changed since the queue began, as autograd changes it without telling."""
        if self.stream is not None and current_stream(self.stream[1]) != self.stream:
            self.flush()

    def add(self, call: Call, tensors: list[torch.Tensor], floats: list[float] | None) -> Any:
        """Queues a call, and returns what its operator would."""
        try:
            fresh = [allocate() for allocate in call.allocators]
        except torch.OutOfMemoryError:
            if not self.record:
                raise
            self.flush()  # which lets go of the inputs
            return self.add(call, tensors, floats)
        storages = list(map(storage_of, tensors))
        lent, options = not all(map(_is_resizable, storages)), self.options.with_torch_settings()
        if self.record:
            changed = options is not self.options or call.device != self.device
            if lent or changed or self._retypes(storages, call.operands):
                self.flush()
        if not self.record:
            self.options, self.device = options, call.device
            self.stream = current_stream(call.device.index) if call.device.type == "cuda" else None
        try:
            self._append(call, tensors, storages, floats, fresh)
        except BaseException:  # an interrupt. The record is whole, but what goes with it may not be
            self.flush()
            self._clear()
            raise
        if lent or self.calls >= MAX_CALLS or (self.held > MAX_HELD_BYTES and self.held > 4 * self.largest):
            self.flush()
        return call.pack(fresh + tensors)

    def _append(
        self,
        call: Call,
        tensors: list[torch.Tensor],
        storages: list[torch.UntypedStorage],
        floats: list[float] | None,
        fresh: list[torch.Tensor],
    ) -> None:
        buffers, inputs, results = self.buffers, self.inputs, self.results
        entry: list[Any] = [call]
        for tensor, storage, layout in zip(tensors, storages, call.layouts):
            buffer = buffers.get(id(storage))
            if buffer is None or buffer.storage() is not storage:
                buffer = buffers[id(storage)] = Buffer(storage, tensor.dtype, len(inputs), {})
                self.held += min(storage.nbytes(), tensor.nbytes)
            if buffer.views is None:
                entry.append((buffer.number, tensor.storage_offset()))
                continue
            position = buffer.views.setdefault((layout, tensor.storage_offset()), len(inputs))
            if position == len(inputs):
                inputs.append(alias_of(tensor))  # the caller may reshape its tensor, and autograd counts its owners
                self.placement.append(buffer.number * 16 + address_of(tensor) % 16)
            entry.append(position)
        for i in call.written:
            buffers[id(storages[i])].dirty = True
        if floats or call.seeds:
            scalars = [*map(host_scalar, floats or ()), *[prims.seed.aten(*draw) for draw in call.seeds]]
            entry += range(len(inputs), len(inputs) + len(scalars))
            inputs += scalars
        self.record += entry
        for tensor, spec in zip(fresh, call.results):
            storage = storage_of(tensor)
            buffer = buffers[id(storage)] = Buffer(storage, spec.dtype, len(results), None)
            results.append((buffer.storage, spec))
        self.calls += 1
        self.task = hooks.backward_task()
        if call.nbytes > self.largest:
            self.largest = call.nbytes

    def _retypes(self, storages: list[torch.UntypedStorage], specs: Sequence[Spec]) -> bool:
        """Whether memory that the queue uses is now seen as another dtype, which no graph can express."""
        for buffer, spec in zip(map(self.buffers.get, map(id, storages)), specs):
            if buffer is not None and buffer.dtype is not spec.dtype and buffer.storage() is not None:
                return True
        return False

    @uninterrupted
    @hooks.hidden_from_dynamo
    def flush(self) -> None:
        """Launches all that is queued. Whatever then runs on the current stream sees the results."""
        with self.lock:
            if not self.record:
                return
            results = enumerate([(reference(), spec) for reference, spec in self.results])
            live = {number: result for number, result in results if result[0] is not None}
            batch, stream = Batch(self.record, self.inputs, self.placement, live), self.stream
            self._clear()
            self.stream = None
            try:
                self.flusher = threading.get_ident()
                self._run_on(stream, batch)
            finally:
                self.flusher = None

    def _run_on(self, stream: Any, batch: Batch) -> None:
        if stream is None or current_stream(stream[1]) == stream:
            unobserved(self._run, batch)
            return
        own = torch.cuda.Stream(stream_id=stream[0], device_index=stream[1], device_type=stream[2])
        with torch.cuda.stream(own):
            unobserved(self._run, batch)
        torch.cuda.current_stream(own.device).wait_stream(own)  # any event recorded for this came too early

    def _run(self, batch: Batch) -> None:
        """The calls have returned, so their results are owed whatever goes wrong."""
        try:
            fused = self._find(batch)
        except BaseException:
            run_unfused(batch)
            raise
        if isinstance(fused, str):
            run_unfused(batch)
            for call in batch.calls:
                events.fell_back(call.operator.because(fused))
            return
        self.round.eager_bytes += fused.eager_bytes
        self.round.saved_bytes += fused.saved_bytes
        try:
            fused.run(batch)
        except (KeyboardInterrupt, SystemExit):
            salvage(batch)
            raise

    def _find(self, batch: Batch) -> FusedBatch | str:
        key: tuple = (self.options, *batch.record, None, *batch.placement, None, *batch.live)
        fused = FUSED.get(key)
        if type(fused) is FusedBatch and fused.pinned:
            fused = FUSED.get((key, _extents(batch.inputs)))
        if fused is None:
            fused = FUSED.store(key, self._compile(batch))
            if type(fused) is FusedBatch and fused.pinned:
                FUSED.store((key, _extents(batch.inputs)), fused)
        return fused

    def _compile(self, batch: Batch) -> FusedBatch | str:
        self.round.compiles += 1
        try:
            fused = fuse(batch, self.options)
        except Exception as failure:
            if self.options.strict:
                raise failure if isinstance(failure, Unsupported) else Unsupported(str(failure)) from failure
            reason = f"compiling raised {failure!r}"
            events.log.info("deferred calls run unfused", exc_info=True)
            warnings.warn(f"nvprims runs deferred calls unfused, as {reason} ({user_line()})", stacklevel=2)
            return reason
        fused.program.wait()
        return fused


def _extents(inputs: list[torch.Tensor]) -> tuple:
    return tuple([(tensor.storage_offset(), storage_of(tensor).nbytes()) for tensor in inputs])
