"""A function with much work between its modules goes to `jit` whole, and is left as it was."""

import gc
import inspect
import marshal
import threading
import types
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import nvprims
from nvprims.deferred import callers, mode, payoff

pytestmark = pytest.mark.filterwarnings("error:nvprims")


@pytest.fixture
def fusing(executor, monkeypatch):
    """Any work counts as much."""
    monkeypatch.setattr(mode, "MIN_BYTES", 0)
    monkeypatch.setattr(payoff, "HEAVY_BYTES", 1)
    payoff._PLACES.clear()
    callers._CONSIDERED.clear()
    return lambda: nvprims.TorchRefsNvfuserMode(executor=executor)


@pytest.fixture
def x(device):
    torch.manual_seed(0)
    return torch.randn(6, 8, device=device, requires_grad=True)


def make_energy(device):
    linear, settings = nn.Linear(8, 8, device=device), {"scale": 2.0}

    def energy(x, /, shift=1.0, *others, power=2, **unused):
        return (linear((x + shift).sin().cos()) * settings["scale"]).pow(power).sum() + len(others)

    return energy, linear, settings


def is_whole(block):
    """Whether the matmul ran in one program with all the kernels."""
    programs = block.report.forward._programs
    return len(programs) == 1 and programs[0].fallbacks and programs[0].kernels


def test_it_is_one_program_from_its_third_call_on_and_follows_what_it_reads(x, fusing):
    energy, linear, settings = make_energy(x.device)
    code, signature, whole = energy.__code__, inspect.signature(energy), []
    for args, kwargs, scale in [*[((), {}, 2.0)] * 3, ((), {}, 3.0), ((0.5, 7), {"power": 3, "a": 1}, 3.0)]:
        settings["scale"] = scale
        with fusing() as block:
            y = energy(x, *args, **kwargs)
            assert inspect.signature(energy) == signature
        whole.append(bool(is_whole(block)))
        assert energy.__code__ is code
        expected = energy(x, *args, **kwargs)
        assert_close(*[(z, torch.autograd.grad(z, (x, linear.weight))) for z in (y, expected)])
    assert whole == [False, False, True, True, True]


def test_one_with_a_side_effect_has_it_at_every_call(x, fusing):
    linear, seen = nn.Linear(8, 8, device=x.device), []

    def logged(a):
        seen.append(len(seen))
        return linear(a.sin().cos())

    for _ in range(4):
        with fusing() as block:
            y, code = logged(x), logged.__code__
        assert block.report.kernels and not is_whole(block)
    assert seen == [0, 1, 2, 3] and code is logged.__code__
    assert_close(y, logged(x))


def test_one_that_takes_the_step_s_number_is_given_back(x, fusing, monkeypatch):
    monkeypatch.setattr(callers, "PATIENCE", 2)
    (energy, _, _), whole = make_energy(x.device), []
    for number in range(5):
        with fusing() as block:
            y = energy(x, number)
        whole.append(bool(is_whole(block)))
        assert_close(y, energy(x, number))
    assert whole == [False, False, True, True, False]


@pytest.mark.filterwarnings("ignore")
def test_other_threads_and_other_compilers_get_the_function_itself(x, fusing, executor):
    (energy, _, settings), results = make_energy(x.device), []
    jitted = nvprims.jit(lambda a: energy(a), executor=executor)
    with fusing() as block:
        code = energy.__code__
        energy(x), block.flush(), energy(x)
        assert energy.__code__ is not code
        for settings["scale"] in (3.0, 4.0):
            thread = threading.Thread(target=lambda: results.append(energy(x)))
            thread.start()
            thread.join()
            results[-1] = results[-1], jitted(x)
    for settings["scale"], got in zip((3.0, 4.0), results, strict=True):
        assert_close(got, (energy(x), energy(x)))


def test_neither_it_nor_its_model_is_kept_alive(x, fusing):
    energy, linear, _ = make_energy(x.device)
    for _ in range(3):
        with fusing() as block:
            energy(x)
    held = [weakref.ref(energy), weakref.ref(linear)]
    del energy, linear
    gc.collect()
    assert is_whole(block) and [reference() for reference in held] == [None, None]


def test_its_source_can_be_read_and_a_copy_is_a_function_of_its_own(x, fusing):
    energy, linear, _ = make_energy(x.device)
    code, source = energy.__code__, inspect.getsource(energy)
    with fusing() as block:
        energy(x), block.flush(), energy(x)
        assert energy.__code__ is not code and inspect.getsource(energy) == source
        stored = marshal.dumps(energy.__code__)  # as cloudpickle sends a function to another process
    closure = types.CellType(linear), types.CellType({"scale": 4.0})
    assert_close(types.FunctionType(marshal.loads(stored), {}, None, None, closure)(x, 1.0, power=2), 4 * energy(x))
