"""Ctrl-C and forks leave no memory unwritten, no patch in place and no child waiting."""

import os
import signal
import threading

import pytest
import torch
from torch.testing import assert_close

import nvprims
from nvprims.calls import cache
from nvprims.deferred import batch, patches, queue


@pytest.fixture(autouse=True)
def ctrl_c_interrupts():
    """A shell starts its background jobs with the signal ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


def patchable():
    owners = (torch.Tensor, torch.nn.Module, threading.Thread, torch.autograd)
    return (
        [dict(vars(owner)) for owner in owners],
        signal.getsignal(signal.SIGINT),
        torch._C._len_torch_dispatch_stack(),
    )


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def raise_at_once():
    raise KeyboardInterrupt


def once_before(monkeypatch, owner, name, interrupt):
    function, pending = getattr(owner, name), [interrupt]

    def interrupted(*args, **kwargs):
        if pending:
            pending.pop()()
        return function(*args, **kwargs)

    monkeypatch.setattr(owner, name, interrupted)


@pytest.fixture
def mode():
    queue.FUSED.clear()
    return nvprims.TorchRefsNvfuserMode(executor="aten", min_bytes=0)


@pytest.mark.parametrize("interrupt", [press_ctrl_c, raise_at_once])
@pytest.mark.parametrize("place", [(batch, "compile_graph"), (batch.FusedBatch, "run")], ids=["compiling", "running"])
def test_an_interrupted_flush_leaves_the_optimizer_s_state_written(mode, monkeypatch, place, interrupt):
    eager, fused = (torch.nn.Parameter(torch.ones(64)) for _ in range(2))
    eager.grad, fused.grad = torch.arange(64.0), torch.arange(64.0)
    theirs, ours = torch.optim.SGD([eager], 0.1, 0.9), torch.optim.SGD([fused], 0.1, 0.9)
    theirs.step()
    before = patchable()
    once_before(monkeypatch, *place, interrupt)
    with pytest.raises(KeyboardInterrupt), mode:
        ours.step()
    assert patchable() == before
    assert_close(ours.state[fused], theirs.state[eager])
    stopped_before_updating = interrupt is raise_at_once and place[1] == "run"
    assert_close(fused.detach(), torch.ones(64) if stopped_before_updating else eager.detach())


def test_ctrl_c_while_a_call_is_queued_finishes_the_earlier_ones(mode, monkeypatch):
    x, other = torch.arange(8.0), torch.ones(8)
    with mode:
        y = x + 1
        once_before(monkeypatch, queue, "address_of", press_ctrl_c)
        with pytest.raises(KeyboardInterrupt):
            y * other
        z = y * other
    assert_close((y, z), (x + 1, x + 1))


@pytest.mark.parametrize("step", ["apply", "release"])
def test_ctrl_c_while_patching_leaves_no_patch(mode, monkeypatch, step):
    before = patchable()
    once_before(monkeypatch, patches.Patches, step, press_ctrl_c)
    with pytest.raises(KeyboardInterrupt), mode:
        pass
    assert patchable() == before


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_child_of_a_fork_compiles_no_module(mode):
    model = torch.nn.Sequential(torch.nn.GELU(), torch.nn.Tanh())
    with mode:
        if (child := os.fork()) == 0:
            with nvprims.record() as report:
                model(torch.ones(4))
            os._exit(7 + report.traces)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_ctrl_c_while_a_module_is_compiled_leaves_the_block_whole(mode, monkeypatch):
    model, x, before = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Softsign()), torch.ones(4), patchable()
    once_before(monkeypatch, cache, "compile_call", press_ctrl_c)
    with mode:
        y = x + 1
        with pytest.raises(KeyboardInterrupt):
            model(y)
        z = (model(y) * 2).tolist()
    assert z == pytest.approx((model(x + 1) * 2).tolist())
    assert len(mode.report.graphs) == 3 and patchable() == before


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_child_of_a_fork_runs_eagerly_though_another_thread_held_the_queue(mode):
    held, done, x = threading.Event(), threading.Event(), torch.ones(4)

    def hold():
        with mode._blocks[0].queue.lock:
            held.set()
            done.wait()

    with mode:
        y = x + 1
        thread = threading.Thread(target=hold)
        thread.start()
        held.wait()
        if (child := os.fork()) == 0:
            signal.alarm(20)
            os._exit(int((y * 2).sum().item()))
        done.set()
        thread.join()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 16
