"""Random refs draw other numbers than eager, so they are held to their distributions."""

import pytest
import scipy.stats as stats
import torch

import nvprims
import refs

COUNT = 20_000


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("draw", "law"),
    [
        (torch.rand_like, stats.uniform()),
        (torch.randn_like, stats.norm()),
        (lambda x: x.uniform_(-2, 3), stats.uniform(-2, 5)),
        (lambda x: x.normal_(1, 3), stats.norm(1, 3)),
        (lambda x: torch.normal(x + 1, x + 3), stats.norm(1, 3)),
        (lambda x: torch.normal(1.0, x + 3), stats.norm(1, 3)),
        (lambda x: x.exponential_(4), stats.expon(scale=0.25)),
        (lambda x: x.cauchy_(1, 2), stats.cauchy(1, 2)),
        (lambda x: x.log_normal_(0, 0.5), stats.lognorm(0.5)),
        (lambda x: torch.randn(COUNT, dtype=torch.complex64, device=x.device).imag, stats.norm(0, 0.5**0.5)),
        (lambda x: torch.randint(10**12, x.shape, device=x.device), stats.uniform(0, 10**12)),
        (lambda x: x.long().random_(), stats.uniform(0, 2.0**63)),
        (lambda x: x.long().random_(-(2**63), None), stats.uniform(-(2.0**63), 2.0**64)),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_continuous_draws_follow_their_law(draw, law, dtype, device):
    with refs.TorchRefsMode(strict=True):
        sample = draw(torch.zeros(COUNT, dtype=dtype, device=device))
    assert stats.kstest(sample.cpu().double(), law.cdf).pvalue > 1e-4


@pytest.mark.parametrize(
    ("draw", "law"),
    [
        (lambda x: x.bernoulli_(0.2), stats.bernoulli(0.2)),
        (lambda x: torch.bernoulli(x + 0.7), stats.bernoulli(0.7)),
        (lambda x: x.geometric_(0.3), stats.geom(0.3)),
        (lambda x: torch.randint_like(x, -2, 5), stats.randint(-2, 5)),
        (lambda x: x.random_(3), stats.randint(0, 3)),
        (lambda x: torch.poisson(x + 2), stats.poisson(2)),
        (lambda x: torch.multinomial(x[:4] + 1, COUNT, True), stats.randint(0, 4)),
    ],
)
def test_discrete_draws_follow_their_law(draw, law, device):
    with refs.TorchRefsMode(strict=True):
        sample = draw(torch.zeros(COUNT, device=device))
    for value in range(-3, 7):
        assert (sample == value).float().mean().item() == pytest.approx(law.pmf(value), abs=0.015)


def test_draws_follow_the_seed(device):
    first, second = refs.randn(100, device=device), refs.randn(100, device=device)
    torch.manual_seed(0)
    assert torch.equal(refs.randn(100, device=device), first) and not torch.equal(first, second)


def test_half_precision_never_rounds_up_to_one(device):
    assert refs.rand(COUNT, dtype=torch.bfloat16, device=device).max() < 1


def test_a_generator_is_left_to_pytorch():
    with refs.TorchRefsMode():
        actual = torch.rand(5, generator=torch.Generator().manual_seed(3))
    assert torch.equal(actual, torch.rand(5, generator=torch.Generator().manual_seed(3)))


def test_dropout_keeps_the_layout_and_its_gradient_uses_its_mask(device):
    x = torch.rand(8, 16, 10, 12, device=device).add(1).to(memory_format=torch.channels_last).requires_grad_()
    with refs.TorchRefsMode(strict=True):
        y, mask = torch.native_dropout(x, 0.25, True)
        (gradient,) = torch.autograd.grad(y, x, torch.ones_like(y))
    assert y.stride() == mask.stride() == x.stride()
    assert mask.float().mean().item() == pytest.approx(0.75, abs=0.015)
    torch.testing.assert_close(y, x * mask / 0.75)
    torch.testing.assert_close(gradient, mask / 0.75)


def test_dropout_does_not_hide_nan(device):
    assert refs.nn.functional.dropout(torch.full((64,), torch.nan, device=device), 0.5).isnan().all()


def test_alpha_dropout_keeps_mean_and_variance(device):
    y = refs.nn.functional.alpha_dropout(torch.randn(COUNT, device=device), 0.3, training=True)
    assert (y.mean().item(), y.var().item()) == pytest.approx((0, 1), abs=0.04)


def test_rrelu_backward_uses_the_slopes_that_were_drawn(device):
    x = torch.randn(500, device=device, requires_grad=True)
    with refs.TorchRefsMode(strict=True):
        y = torch.rrelu(x, 0.1, 0.3, training=True)
        (slopes,) = torch.autograd.grad(y.sum(), x)
    torch.testing.assert_close(y, x * slopes)
    assert (slopes[x > 0] == 1).all() and 0.1 <= slopes[x < 0].min() < slopes[x < 0].max() <= 0.3


@pytest.mark.parametrize("draw", [torch.bernoulli, lambda std: torch.normal(0.0, std)])
def test_a_parameter_out_of_range_is_an_error(draw):
    bad = torch.tensor([0.5, -0.5])
    with refs.TorchRefsMode(strict=True), pytest.raises(RuntimeError, match="expects all elements"):
        draw(bad)
    fused = nvprims.jit(draw, executor="emulator", strict=True)
    assert fused(bad.abs()).isfinite().all()
    with pytest.raises((IndexError, RuntimeError), match="index"):
        fused(bad)
