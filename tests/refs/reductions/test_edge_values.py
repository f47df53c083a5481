"""Reductions on what OpInfo's samples leave out: infinities, NaN, ties, nothing at all, and `out=`."""

import math

import pytest
import torch
import torch.nn.functional as F

import refs
from tests.refs.reductions.agreement import assert_agrees, randn

INF, NAN = math.inf, math.nan
ROWS = [[1, 2, 2, 0], [-INF] * 4, [0, INF, 1, INF], [3, NAN, 4, NAN], [-INF, 0, 1, -INF], [INF, -INF, 0, 0]]
ALONG_A_DIM = [
    "sum", "nansum", "prod", "mean", "nanmean", "amax", "amin", "max", "min", "argmax", "argmin", "all", "any", "var",
    "std", "count_nonzero", "logsumexp", "softmax", "log_softmax", "cumsum", "cumprod", "cummax", "cummin",
]  # fmt: skip


@pytest.mark.parametrize("name", ALONG_A_DIM)
def test_infinities_nan_and_ties_give_eagers_results(name, device):
    assert_agrees(lambda x: getattr(torch, name)(x, 1), torch.tensor(ROWS, device=device))


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("name", ALONG_A_DIM)
@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (0, 3)])
def test_degenerate_shapes_give_eagers_result_or_error(name, shape, device):
    x = torch.ones(shape, device=device)
    try:
        expected = getattr(torch, name)(x, -1)
    except IndexError:
        with pytest.raises(IndexError):
            getattr(refs, name)(x, -1)
    else:
        torch.testing.assert_close(getattr(refs, name)(x, -1), expected, equal_nan=True)


def test_safe_softmax_gives_zeros_for_a_masked_row(device):
    assert_agrees(lambda x: torch.ops.aten._safe_softmax(x, 1), torch.tensor(ROWS, device=device))


@pytest.mark.parametrize("name", ["max", "min", "amax", "std", "norm"])
def test_a_ref_called_directly_has_eagers_gradient_at_ties_and_zeros(name, device):
    x = torch.tensor([[0, 0, 0], [1, 2, 2.0], [1, 1, 3]], device=device, requires_grad=True)
    assert_agrees(lambda x: getattr(torch, name)(x, dim=1), x, ours=lambda x: getattr(refs, name)(x, dim=1))


def test_half_precision_accumulates_in_float32(device):
    x = torch.full((30000,), 0.25, dtype=torch.bfloat16, device=device)
    assert refs.sum(x) == torch.tensor(7500, dtype=torch.bfloat16)
    assert refs.cumsum(x, 0)[-1] == torch.tensor(7500, dtype=torch.bfloat16)
    assert refs.mean(torch.full((700,), 48000.0, dtype=torch.float16, device=device)) == 48000


def test_out_decides_the_dtype_of_a_sum(device):
    x, out = torch.full((4,), 60000.0, dtype=torch.float16, device=device), torch.empty((), device=device)
    with refs.TorchRefsMode(strict=True):
        torch.sum(x, 0, out=out)
    assert out == 240000
    with pytest.raises(RuntimeError, match="dtype"):
        refs.sum(x, dtype=torch.float64, out=out)


def test_variance_survives_a_large_mean(device):
    variance, mean = refs.var_mean(torch.tensor([1, 2, 3, 4.0], device=device) + 1e6, 0)
    assert (variance.item(), mean.item()) == pytest.approx((5 / 3, 1e6 + 2.5))


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("classes", [[2, -100, 0], [-100] * 3])
def test_ignored_targets_hide_their_rows(classes, reduction, device):
    x = randn(device, 3, 4).detach()
    x[1] = -INF
    arguments = x.requires_grad_(), torch.tensor(classes, device=device), randn(device, 4, grad=False)
    assert_agrees(lambda *args: F.nll_loss(*args, reduction=reduction), *arguments)


@pytest.mark.parametrize("wrong", [4, -1])
def test_a_class_out_of_range_raises(wrong):
    with pytest.raises(IndexError):
        refs.nn.functional.nll_loss(torch.zeros(2, 4), torch.tensor([0, wrong]))


def test_data_that_eager_refuses_is_refused():
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        refs.nn.functional.binary_cross_entropy(torch.tensor([0.5, 1.5]), torch.ones(2))
    with pytest.raises(RuntimeError, match="not finite"):
        refs.histc(torch.tensor([0.5, INF]))
