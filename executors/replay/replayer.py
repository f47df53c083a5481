"""Runs one capturable part: by a graph that holds for the call, by a new one if such calls recur, or else plainly."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from executors import events
from executors.cache import BoundedCache
from executors.launching.executable import Call, Executable, HostElement, Seed
from executors.launching.launcher import Launcher, build_launcher
from executors.program import ReplayNote
from executors.replay import costs
from executors.replay.copies import copy_kernel
from executors.replay.memory import IDLE_WHEN_SHORT, Memory
from executors.replay.parts import is_work, mentions, written_by
from executors.replay.placement import Placement, Places
from executors.replay.recording import Recording
from executors.replay.tensors import LENT, extent_of, forms_of, picker
from executors.torch_hooks import address_of, library_settings, saving_is_hooked

MOST_GRAPHS = 64  # of one part: for other parameters, streams or settings, and for forwards that await their backward
_RECURRENCES = 2  # of calls that one graph would serve, before it is captured
_MOST_MISSES = 256  # in a row, after which only some calls are looked at, since looking costs too
_LOOK_EVERY, _LOOK_AT = 64, 4


class Roles(NamedTuple):
    """Positions among a part's outputs or inputs."""

    lent: Sequence[int]  # outputs that only backward sees
    foreign: Sequence[int]  # inputs whose layouts PyTorch chose
    anchored: Sequence[int]  # inputs whose storage is used beyond their own elements


class Replayer:
    """`asked` says that the user asked for graphs, so that they need not pay."""

    def __init__(
        self,
        executable: Executable,
        kernels: Sequence[Launcher],
        roles: Roles,
        cost: costs.Cost,
        memory: Memory,
        note: ReplayNote,
        asked: bool,
    ) -> None:
        self._executable, self._kernels, self._memory, self._note, self._cost = executable, kernels, memory, note, cost
        self._lent, self._asked, self._target = roles.lent, asked, memory.device.target
        self._plain = build_launcher(executable, self._target, kernels)
        self._calls_library = any(isinstance(step, Call) for step in executable.steps)
        used = {each.buffer for each in mentions(executable.steps) if not isinstance(each, (Seed, HostElement))}
        self._on_device = [i for i in range(executable.inputs) if i in used]
        written = written_by(executable.steps).intersection(self._on_device)
        free_bytes = costs.free_copy_bytes(cost, self._target.properties)
        self._placement = Placement(self._on_device, written, roles.foreign, roles.anchored, free_bytes)
        self._graphs: list[
            tuple[tuple, Recording]
        ] = []  # newest first, with stream and settings; never changed in place
        self._sightings = BoundedCache(4 * MOST_GRAPHS)
        self._patience, self._misses, self._failed = _RECURRENCES, 0, False
        self._lock = threading.Lock()
        memory.register(self)
        copy_kernel(self._target)

    def run(self, inputs: list[torch.Tensor], out: Any = None, sizes: tuple[int, ...] = ()) -> list:
        if self._failed and not self._graphs:
            return self._plain(inputs, out)
        if self._lent and saving_is_hooked():  # a hook may read them on another stream, or be meant to free them
            self._note.explain("checkpointing or another hook takes the tensors that are saved for backward")
            return self._plain(inputs, out)
        now, stream = self._memory.count_call(), self._target.stream()
        context = (stream, library_settings() if self._calls_library else ())
        addresses = list(map(address_of, inputs))
        for captured_in, graph in self._graphs:
            if captured_in == context and (results := graph.replay(inputs, addresses, out, stream)) is not None:
                break
        else:
            new = self._on_miss(inputs, addresses, context)
            if new is None or (results := new.replay(inputs, addresses, out, stream)) is None:
                return self._plain(inputs, out)
            graph = new
        graph.last_used, self._misses = now, 0
        self._note.replays += 1
        inputs.clear()
        return results

    def drop_unused_since(self, call: int) -> None:
        kept = [(context, graph) for context, graph in self._graphs if graph.last_used >= call]
        if len(kept) < len(self._graphs):
            self._graphs = kept
            self._patience += _RECURRENCES  # so that graphs which push each other out do so ever more seldom

    def _on_miss(self, inputs: list[torch.Tensor], addresses: list[int], context: tuple) -> Recording | None:
        self._misses += 1
        if self._misses == _MOST_MISSES and not self._note.reasons:
            self._note.explain("large weights, or inputs that it updates, keep moving")
        is_skipped = self._misses > _MOST_MISSES and self._misses % _LOOK_EVERY >= _LOOK_AT
        if self._failed or is_skipped or not self._lock.acquire(blocking=False):
            return None
        try:
            places = self._placement.observe(inputs, addresses)
            # The libraries set themselves up for each thread, which they must have done before a capture.
            forms, thread = forms_of(picker(places.checked)(inputs)), threading.get_ident()
            key = (thread, context, places.staged, tuple(picker(places.pinned)(addresses)), forms)
            # The graph that has lent an input has seen its own calls recur.
            is_lent = any(tensor.untyped_storage() in LENT for tensor in picker(places.pinned)(inputs))
            credit = is_lent and self._sightings.get((thread, context), False)
            self._sightings.store((thread, context), True)
            if self._sightings.store(key, self._sightings.get(key, 0) + 1) + credit < self._patience:
                return None
            self._sightings.pop(key)
            return self._capture(inputs, context, places)
        finally:
            self._lock.release()

    def _capture(self, inputs: list[torch.Tensor], context: tuple, places: Places) -> Recording | None:
        if reason := self._objection(inputs, places):
            return self._put_off(reason)
        needed = self._cost.memory + sum(extent_of(inputs[i]) for i in places.staged)
        try:
            if (pool := self._memory.pool_for(needed, context[0], bool(self._lent), self._asked)) is None:
                return self._put_off("a graph would hold more memory than graphs may")
            graph = Recording(self._executable, self._kernels, self._memory.device, pool, inputs, places, self._lent)
        except torch.OutOfMemoryError:
            return self._put_off("the device ran out of memory during capture")
        except Exception as failure:  # nothing has run, and the plain run will raise again if the call is at fault
            events.log.debug("a capture failed", exc_info=True)
            self._failed = True
            self._note.explain(f"capture failed: {str(failure).strip().partition(chr(10))[0] or repr(failure)}")
            return None
        graph.last_used = self._memory.calls
        self._graphs = [(context, graph), *self._graphs]
        self._note.graphs += 1
        self._note.launches += sum(map(is_work, self._executable.steps))
        return graph

    def _objection(self, inputs: list[torch.Tensor], places: Places) -> str | None:
        if any(inputs[i].device != self._target.device for i in self._on_device):
            return f"a library call takes a tensor that is not on {self._target.device}"
        if len(self._graphs) >= MOST_GRAPHS:
            self.drop_unused_since(self._memory.calls - IDLE_WHEN_SHORT)
        if len(self._graphs) >= MOST_GRAPHS:
            return f"it has {MOST_GRAPHS} graphs already, which are all in use"
        copied = sum(size for k, size in enumerate(self._cost.outputs) if k not in self._lent)
        copied += sum(extent_of(inputs[i]) for i in (*places.staged, *places.updated))
        if not (self._asked or costs.copies_pay(self._cost, copied, self._target.properties)):
            return "copying its inputs and results would cost more than replay saves"
        return None

    def _put_off(self, reason: str) -> Recording | None:
        self._note.explain(reason)
        self._patience += 1
        return None
