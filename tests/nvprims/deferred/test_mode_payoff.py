"""A long block whose fusion does not pay is left to eager, until its work changes."""

import pytest
import torch

import nvprims
from nvprims.deferred import payoff


@pytest.fixture(autouse=True)
def forgetful():
    payoff._POOR.clear()


def is_left_alone(x, calls, **options):
    with nvprims.TorchRefsNvfuserMode(**options) as mode:
        y = x
        for _ in range(calls):
            y = y + 1
    assert torch.equal(y, x + calls)
    return [fallback.operation for fallback in mode.report.fallbacks] == ["the whole block"]


@pytest.mark.parametrize(
    ("calls", "options", "expected"),
    [(300, {}, [False, False, True, True]), (20, {}, [False] * 4), (300, {"min_bytes": 2**20}, [False] * 4)],
)
def test_only_a_long_block_with_the_default_threshold_is_left(calls, options, expected, device):
    assert [is_left_alone(torch.zeros(4, device=device), calls, **options) for _ in expected] == expected


def test_a_block_that_allocates_more_is_tried_again(monkeypatch):
    totals = iter([0, 100, 100, 200, 200, 900, 900, 1600, 1600, 2300])
    monkeypatch.setattr(payoff, "allocated_so_far", lambda: next(totals))
    assert [is_left_alone(torch.zeros(4), 300) for _ in range(6)] == [False, False, True, True, False, True]


def test_the_intermediates_that_fusion_spared_are_not_taken_for_new_work(monkeypatch):
    allocated = 0
    monkeypatch.setattr(payoff, "allocated_so_far", lambda: allocated)
    choices = []
    for _ in range(6):
        this = payoff.Round("here")
        choices.append(this.left_alone)
        allocated += 160 if this.left_alone else 100
        this.finish(*((0, 0) if this.left_alone else (300, 120)))
    assert choices == [False, False, True, True, True, True]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_block_that_pays_stays_fused():
    assert not any(is_left_alone(torch.zeros(2**24, device="cuda"), 300) for _ in range(4))
