"""A block in which deferring does not pay runs eagerly for a while."""

import pytest
import torch

import nvprims
from nvprims.deferred import interceptor, payoff


@pytest.fixture(autouse=True)
def forgetful():
    payoff._PLACES.clear()


def rests(x, calls, **options):
    before = dict(vars(torch.Tensor))
    with nvprims.TorchRefsNvfuserMode(**options) as mode:
        patched = dict(vars(torch.Tensor)) != before
        y = x
        for _ in range(calls):
            y = y + 1
    assert torch.equal(y, x + calls)
    assert patched != any("give min_bytes" in fallback.reason for fallback in mode.report.fallbacks)
    return not patched


@pytest.mark.parametrize(
    ("calls", "options", "expected"),
    [(30, {}, [False, False, False, True]), (5, {}, [False] * 4), (30, {"min_bytes": 2**20}, [False] * 4)],
)
def test_only_a_long_block_with_the_default_threshold_rests(calls, options, expected, device):
    assert [rests(torch.zeros(4, device=device), calls, **options) for _ in expected] == expected


def test_a_block_is_tried_again_after_its_rest(monkeypatch):
    monkeypatch.setattr(payoff, "REST", 2)
    assert [rests(torch.zeros(4), 30) for _ in range(6)] == [False, False, False, True, True, False]


def test_a_block_is_tried_again_once_it_allocates_much_more(monkeypatch):
    allocated, seen = [0], []
    monkeypatch.setattr(payoff, "allocated_so_far", lambda: sum(allocated))
    for size in (10, 10, 10, 15, 100, 100):
        seen.append(rests(torch.zeros(4), 30))
        allocated.append(size)
    assert seen == [False, False, False, True, True, False]


def test_a_long_block_rests_and_tries_again_without_ending(monkeypatch, device):
    monkeypatch.setattr(interceptor, "LONGEST_ROUND", 20)
    monkeypatch.setattr(payoff, "REST", 1)
    y = torch.zeros(4, device=device)
    with nvprims.TorchRefsNvfuserMode() as mode:
        for _ in range(115):
            y = y + 1
    resting = [fallback is payoff.RESTING for fallback in mode.report.fallbacks]
    assert y.tolist() == [115] * 4
    assert resting == [False] * 59 + [True] * 2 + [False] * 16


def test_modules_are_compiled_while_the_block_rests(device, executor, monkeypatch):
    monkeypatch.setattr(payoff.Payoff, "rests", lambda self: True)
    model, x = torch.nn.Sequential(torch.nn.GELU(), torch.nn.Tanh()), torch.randn(8, device=device, requires_grad=True)
    with nvprims.TorchRefsNvfuserMode(executor=executor) as mode:
        assert not torch._C._len_torch_dispatch_stack()
        gradient = torch.autograd.grad(model(x).sum(), x)
    torch.testing.assert_close(gradient, torch.autograd.grad(model(x).sum(), x))
    assert (len(mode.report.forward.kernels), len(mode.report.backward.kernels)) == (1, 1)


def test_compiling_in_every_round_does_not_pay():
    steady, changing = payoff.Payoff(), payoff.Payoff()
    rounds = [payoff.Round(5, 5, compiles, 2**30, 2**29) for compiles in (0, 1)]
    assert all(steady.pays(rounds[compiles]) for compiles in (1, 1, 0, 1, 0))
    assert [changing.pays(rounds[1]) for _ in range(3)] == [True, True, False]


def test_saving_does_not_pay_while_the_gpu_waits_for_the_host():
    assert [payoff.Round(100, calls, 0, 2**32, 2**32).is_poor() for calls in (10, 100)] == [False, True]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_block_that_pays_stays_fused():
    assert not any(rests(torch.zeros(2**24, device="cuda"), 300) for _ in range(5))
