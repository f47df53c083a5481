"""Special functions against SciPy, over ranges that cross every change of formula."""

import math

import numpy as np
import pytest
import scipy.special as scipy
import torch

from refs import special

POSITIVE = torch.cat([torch.logspace(-6, 1.8, 300, dtype=torch.float64), torch.tensor([2.0, 4.0, 8.0]).double()])
BOTH = torch.cat([POSITIVE, -POSITIVE])
OFF_POLES = torch.cat([POSITIVE, -torch.arange(0.3, 30, 1.0, dtype=torch.float64)])
PROBABILITIES = torch.cat([torch.logspace(-35, -0.31, 200, dtype=torch.float64), torch.linspace(0.6, 0.9999, 50)])

# Each with the size below which only the absolute error counts, for the functions that cross zero.
FUNCTIONS = {
    "bessel_j0": (scipy.j0, BOTH, 1),
    "bessel_j1": (scipy.j1, BOTH, 1),
    "bessel_y0": (scipy.y0, POSITIVE, 1),
    "bessel_y1": (scipy.y1, POSITIVE, 1),
    "i0": (scipy.i0, BOTH, 0),
    "i1": (scipy.i1, BOTH, 0),
    "i0e": (scipy.i0e, BOTH, 0),
    "i1e": (scipy.i1e, BOTH, 0),
    "modified_bessel_k0": (scipy.k0, POSITIVE, 0),
    "modified_bessel_k1": (scipy.k1, POSITIVE, 0),
    "scaled_modified_bessel_k0": (scipy.k0e, POSITIVE, 0),
    "scaled_modified_bessel_k1": (scipy.k1e, POSITIVE, 0),
    "airy_ai": (lambda x: scipy.airy(x)[0], BOTH[BOTH > -12], 1),
    "digamma": (scipy.digamma, OFF_POLES, 1),
    "ndtri": (scipy.ndtri, PROBABILITIES, 0),
    "log_ndtr": (scipy.log_ndtr, BOTH, 1),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_error_is_a_few_roundings(name, dtype):
    reference, points, floor = FUNCTIONS[name]
    x = points.to(dtype)
    expected = torch.from_numpy(reference(x.double().numpy()))
    error = (getattr(special, name)(x) - expected).abs() / expected.abs().clamp_min(floor)
    assert error.max() < 32 * torch.finfo(dtype).eps


def test_zeta_and_polygamma():
    s = torch.tensor([1.001, 1.5, 2, 3, 7, 40], dtype=torch.float64)[:, None]
    torch.testing.assert_close(
        special.zeta(s, POSITIVE), torch.from_numpy(scipy.zeta(s.numpy(), POSITIVE.numpy())), rtol=1e-13, atol=0
    )
    single = s[1:].float(), POSITIVE.float()
    torch.testing.assert_close(special.zeta(*single), torch.special.zeta(*single), rtol=1e-6, atol=1e-37)
    x = torch.cat([OFF_POLES, -(POSITIVE[:1] ** 3)])
    for n in (2, 3, 6):
        torch.testing.assert_close(special.polygamma(n, x), torch.polygamma(n, x), rtol=1e-12, atol=0)


def test_ndtri_outside_its_domain():
    actual = special.ndtri(torch.tensor([0, 1, -1e-20, 2, math.nan]))
    np.testing.assert_array_equal(actual, [-math.inf, math.inf, math.nan, math.nan, math.nan])


def test_beta_is_scipys():
    x = torch.tensor([1e-8, 0.3, 1, 2, 3, 9.5, 12, 150.25, 0, -0.5, -1, -2.5, -4, -7.75, math.nan], dtype=torch.float64)
    a, b = x[:, None], x[:-1]
    expected = torch.from_numpy(scipy.beta(a.numpy(), b.numpy()))
    torch.testing.assert_close(special.beta(a, b), expected, rtol=1e-11, atol=0, equal_nan=True)


def test_beta_does_not_cancel_for_a_large_argument():
    a = torch.tensor([1e3, 1e9, 1e15], dtype=torch.float64)
    torch.testing.assert_close(special.beta(a, 2), 1 / (a * (a + 1)), rtol=1e-13, atol=0)


@pytest.mark.parametrize("name", [name for name in special.__all__ if "polynomial" in name])
def test_polynomials_of_every_kind_of_degree(name):
    x = torch.tensor([0, 1, -1, 0.5, -0.3, 0.97, 2.5, -7.3], dtype=torch.float64)[:, None]
    n = torch.tensor([0, 1, 2, 3.5, -1, -0.5, 9, 12, 41], dtype=torch.float64)
    torch.testing.assert_close(getattr(special, name)(x, n), getattr(torch.special, name)(x, n))


@pytest.mark.parametrize("name", [name for name in special.__all__ if "polynomial" in name])
def test_a_polynomial_of_nan_is_nan(name):
    assert getattr(special, name)(torch.tensor(math.nan), torch.tensor([1.0, 2, 5, 20])).isnan().all()
