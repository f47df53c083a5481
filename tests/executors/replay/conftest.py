"""Runs the tests of replay on a GPU where there is one, and elsewhere on a device that records the emulator."""

import pytest
import torch

import nvprims
from executors import events
from executors.driver import compile as driver
from executors.replay import wrapper
from executors.replay.cuda import CudaGraphs
from executors.replay.memory import Memory
from executors.runtime.gpu import gpu_target
from nvprims.backend.entry_points import nvprims_backend
from tests.executors.replay.recording_device import RecordingDevice

_RECORDING_DEVICE = RecordingDevice()


class Watch:
    """Collects the notes of all programs that run."""

    def __init__(self):
        self.notes = {}

    def ran(self, program):
        if program.replay:
            self.notes[program.replay] = self.notes.get(program.replay, 0) + 1

    def _ignore(self, *args):
        pass

    fell_back = traced = built = spent = _ignore

    @property
    def graphs(self):
        return sum(note.graphs for note in self.notes)

    @property
    def replays(self):
        return sum(note.replays for note in self.notes)

    @property
    def reasons(self):
        return "; ".join(reason for note in self.notes for reason in note.reasons)


@pytest.fixture
def memory(device, monkeypatch):
    """That of the graphs which the test makes."""
    if device == "cuda":
        target = gpu_target(0)
        graphs = wrapper.MEMORIES.setdefault(target, Memory(CudaGraphs(target))).device
    else:
        target = graphs = _RECORDING_DEVICE
        monkeypatch.setattr(driver, "emulator_target", lambda: target)
    monkeypatch.setitem(wrapper.MEMORIES, target, Memory(graphs))
    return wrapper.MEMORIES[target]


@pytest.fixture
def watch(memory):
    events.listeners.append(watch := Watch())
    torch.manual_seed(0)
    yield watch
    events.listeners.remove(watch)


@pytest.fixture(params=["jit", "backend"])
def compiled(request, executor, watch):
    torch.compiler.reset()

    def compile(fn, cuda_graphs=True, dynamic=False):
        options = {"executor": executor, "cuda_graphs": cuda_graphs}
        if request.param == "jit":
            return nvprims.jit(fn, dynamic=dynamic, **options)
        return torch.compile(fn, backend=nvprims_backend, dynamic=dynamic, options=options)

    # On torch 2.11, threads that share a function compiled with `dynamic=False` leave this off for the whole process.
    with torch._dynamo.config.patch(automatic_dynamic_shapes=True):
        yield compile
