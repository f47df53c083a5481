"""A block in which deferring does not pay runs eagerly for a while."""

import pytest
import torch

import nvprims
from nvprims.deferred import payoff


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


def test_compiling_in_every_round_does_not_pay():
    steady, changing, saved = payoff.Payoff(), payoff.Payoff(), 10 * payoff.BYTES_PER_CALL
    assert all(steady.pays(5, compiles, saved) for compiles in (1, 1, 0, 1, 0))
    assert [changing.pays(5, 1, saved) for _ in range(3)] == [True, True, False]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_block_that_pays_stays_fused():
    assert not any(rests(torch.zeros(2**24, device="cuda"), 300) for _ in range(5))
