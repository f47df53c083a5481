"""Refs that lean on loops, bits or random numbers give the same results as generated kernels."""

import math

import pytest
import scipy.special as scipy
import torch

import nvprims


def fused(function, executor):
    return nvprims.jit(function, executor=executor, strict=True)


def test_incomplete_gamma_in_every_region(device, executor):
    a = torch.tensor([0, 1e-10, 0.01, 0.5, 1, 7.5, 31, 500, 9e4, 2e5, math.inf, -1], dtype=torch.float64)
    fixed = [torch.full_like(a, x) for x in (0, 1e-30, 0.9, 1.9, 40, math.inf)]
    x = torch.stack([*fixed, a, a + 1, a + 3 * a.sqrt(), 2 * a])
    actual = fused(lambda a, x: (torch.igamma(a, x), torch.igammac(a, x)), executor)(a.to(device), x.to(device))
    for ours, reference in zip(actual, (scipy.gammainc, scipy.gammaincc)):
        expected = torch.from_numpy(reference(a.numpy(), x.numpy()))
        torch.testing.assert_close(ours.cpu(), expected, rtol=1e-11, atol=1e-300, equal_nan=True)


def test_incomplete_gamma_of_nan_at_a_boundary(device, executor):
    def both(a, x):
        return torch.igamma(a, x), torch.igammac(a, x)

    edges = torch.tensor([math.nan, 0, math.inf, 1, -1], dtype=torch.float64, device=device)
    a, x = edges[:, None], edges
    torch.testing.assert_close(fused(both, executor)(a, x), both(a, x), equal_nan=True)


def test_polynomials_loop_to_each_elements_degree(device, executor):
    def polynomials(x, n):
        names = ("chebyshev_polynomial_u", "hermite_polynomial_h", "laguerre_polynomial_l", "legendre_polynomial_p")
        return [getattr(torch.special, name)(x, n) for name in names]

    x = torch.tensor([0, 1, -1, 0.5, -0.3, 2.5], dtype=torch.float64, device=device)[:, None]
    n = torch.tensor([0, 1, 2, 3.5, -1, 9, 41], dtype=torch.float64, device=device)
    torch.testing.assert_close(fused(polynomials, executor)(x, n), polynomials(x, n))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_operations_on_a_floats_bits(dtype, device, executor):
    def bits(x):
        return *torch.frexp(x), torch.nextafter(x, -x), torch.copysign(x, -0.0)

    x = torch.tensor([0.0, -0.0, 1, -3.5, 1e-30, 3e38], dtype=dtype, device=device)
    torch.testing.assert_close(fused(bits, executor)(x), bits(x), rtol=0, atol=0)


def test_a_seed_gives_the_same_draws_on_every_executor(device, executor):
    def draws(x):
        return torch.native_dropout(x, 0.3, True), torch.randn_like(x), torch.randint_like(x, 9), x.double().uniform_()

    x = torch.ones(2, 8, 3, 5, device=device).to(memory_format=torch.channels_last)
    torch.manual_seed(0)
    expected = nvprims.jit(draws, executor="aten")(x)
    torch.manual_seed(0)
    torch.testing.assert_close(fused(draws, executor)(x), expected, check_stride=True)
