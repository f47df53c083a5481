"""Turns a program into one that does the same, and replays what it can."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from executors import events
from executors.cache import BoundedCache
from executors.launching.executable import Call, Executable, Layout
from executors.launching.launcher import build_launcher
from executors.program import Program, ReplayNote
from executors.replay import costs
from executors.replay.chaining import Chain, chain_parts
from executors.replay.cuda import CudaGraphs
from executors.replay.memory import Memory
from executors.replay.parts import Part, made_by, split, with_sizes
from executors.replay.replayer import Replayer, Roles
from executors.target import Target

MOST_SHAPES = 64  # of one program of symbolic sizes
_RECURRENCES_BY_DEFAULT, _RECURRENCES_WHEN_ASKED = 8, 2  # of a shape, before it is prepared for replay
_FEW_LAUNCHES = "it launches too little for a graph to be quicker"

MEMORIES: dict[Target, Memory] = {}


def release_cuda_graphs() -> None:
    """Drops every CUDA graph that nvprims has captured. Those that are still needed are captured again."""
    for memory in list(MEMORIES.values()):
        memory.drop_idle(0)


def replaying(
    program: Program, target: Target, wanted: bool | None, saved_from: int | None, note: ReplayNote
) -> Program:
    """`wanted` is the option `cuda_graphs`. Only backward sees the outputs from position `saved_from` on."""
    if target.device.type == "cuda" and target not in MEMORIES:
        MEMORIES.setdefault(target, Memory(CudaGraphs(target)))
    if target not in MEMORIES:
        return program
    program.replay = note
    if wanted is False:
        note.explain("cuda_graphs is False")
        return program
    return _Replaying(program, MEMORIES[target], bool(wanted), saved_from, note).outer


def _positions(buffers: Sequence[int], among: set[int]) -> list[int]:
    return [position for position, buffer in enumerate(buffers) if buffer in among]


class _Replaying:
    def __init__(self, inner: Program, memory: Memory, asked: bool, saved_from: int | None, note: ReplayNote) -> None:
        self._inner, self._memory, self._asked, self._saved_from, self._note = inner, memory, asked, saved_from, note
        self._target, self._is_capturing = memory.device.target, memory.device.is_capturing
        self._chains: dict[tuple[int, ...], Chain | None] = {}  # None where nothing is replayed
        self._sightings, self._lock = BoundedCache(1024), threading.Lock()
        is_one_of_many = self._target.device.type == "cuda" and torch.cuda.device_count() > 1
        self.outer = replace(inner, run=self._run_on_device if is_one_of_many else self._run)

    def _run(self, inputs: list[torch.Tensor], out: Any = None, sizes: tuple[int, ...] = ()) -> list:
        chain = self._chains[sizes] if sizes in self._chains else self._on_new(sizes)
        if chain is None or self._is_capturing():
            return self._inner.run(inputs, out, sizes)
        if events.listeners:
            self._inner.announce(inputs, sizes)
        return chain(inputs, out)

    def _run_on_device(self, inputs: list[torch.Tensor], out: Any = None, sizes: tuple[int, ...] = ()) -> list:
        with torch.cuda.device(self._target.device):
            return self._run(inputs, out, sizes)

    def _on_new(self, sizes: tuple[int, ...]) -> Chain | None:
        self._inner.wait()
        whole = self.outer.executable = self._inner.executable
        with self._lock:
            if whole and whole.symbols and not self._recurs(sizes):
                return None
            chain = self._chains[sizes] = whole and self._prepare(whole, sizes)
        if chain is None and not (whole and whole.symbols):
            self.outer.run = self._inner.run
        return chain

    def _recurs(self, sizes: tuple[int, ...]) -> bool:
        if len(self._chains) >= MOST_SHAPES:
            self._note.explain(f"shapes beyond the first {MOST_SHAPES} that recurred")
            return False
        count = self._sightings.store(sizes, self._sightings.get(sizes, 0) + 1)
        return count >= (_RECURRENCES_WHEN_ASKED if self._asked else _RECURRENCES_BY_DEFAULT)

    def _prepare(self, whole: Executable, sizes: tuple[int, ...]) -> Chain | None:
        assert self._inner.graph is not None
        graph = self._inner.graph.with_sizes(sizes)
        whole = with_sizes(whole, sizes) if whole.symbols else whole
        inputs = [Layout(node.shape, node.spec.strides, node.dtype) for node in graph.inputs]
        if not self._asked and (reason := self._why_not_by_default(whole, inputs)):
            self._note.explain(reason)
            return None
        elsewhere = {i for i, node in enumerate(graph.inputs) if node.spec.device != self._target.device}
        parts, cuts = split(whole, self._target.device, elsewhere)
        for cut in cuts:
            self._note.explain(cut)
        exceeded = {node.root for node in graph.nodes if node.root is not node and node.exceeds_root}
        anchored = {i for i, node in enumerate(graph.inputs) if node in exceeded}
        replayers = self._replayers(whole, parts, costs.layouts_of(whole, inputs), anchored)
        if not replayers:
            self._note.explain(_FEW_LAUNCHES)
            return None
        runs = [
            replayers[n].run if n in replayers else build_launcher(part.executable, self._target, self._inner.launchers)
            for n, part in enumerate(parts)
        ]
        return chain_parts(whole, parts, runs)

    def _why_not_by_default(self, whole: Executable, inputs: list[Layout]) -> str | None:
        cost = costs.estimate(whole, inputs, self._target.properties)
        if not costs.is_host_bound(cost):
            return "the GPU takes longer than the host, so a graph would only hold memory"
        return _FEW_LAUNCHES if costs.host_saving(cost, 0) <= 0 else None

    def _replayers(
        self, whole: Executable, parts: list[Part], layouts: dict[int, Layout], anchored: set[int]
    ) -> dict[int, Replayer]:
        """By the number of the part, for those that are worth it."""
        seen = whole.outputs[: self._saved_from]
        saved = {output.buffer for output in whole.outputs[len(seen) :]} - {output.buffer for output in seen}
        called = {buffer for step in whole.steps if isinstance(step, Call) for buffer in made_by(step)}
        replayers = {}
        for number, part in enumerate(parts):
            if part.capturable:
                cost = costs.estimate(part.executable, [layouts[b] for b in part.takes], self._target.properties)
                roles = Roles(
                    _positions(part.gives, saved), _positions(part.takes, called), _positions(part.takes, anchored)
                )
                if self._asked or costs.host_saving(cost, len(part.gives) - len(roles.lent)) > 0:
                    kernels = self._inner.launchers
                    replayers[number] = Replayer(
                        part.executable, kernels, roles, cost, self._memory, self._note, self._asked
                    )
        return replayers
