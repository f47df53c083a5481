"""Elementwise refs on the values that OpInfo's samples leave out: zeros of both signs, infinities, NaN and extremes."""

import math

import pytest
import torch
import torch.nn.functional as F

import refs

FLOATS = [0.0, -0.0, 1, -1, 2, -2, 0.5, -0.5, 3, -3, 2.5, -7.3, 1e-10, 0.97, 30, -100, math.inf, -math.inf, math.nan]
INTEGERS = [1, -1, 2, -2, 3, 7, -7, 12, 18, 55, 64, 89, 127, -128]


def assert_like_eager(function, *args, exact=False):
    expected = function(*args)
    with refs.TorchRefsMode(strict=True):
        actual = function(*args)
    torch.testing.assert_close(actual, expected, equal_nan=True, **({"rtol": 0, "atol": 0} if exact else {}))
    return actual, expected


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "div", "floor_divide", "remainder", "fmod", "copysign", "nextafter"]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_arithmetic_has_eagers_bits(name, dtype, device):
    x = torch.tensor(FLOATS, dtype=dtype, device=device)
    actual, expected = assert_like_eager(getattr(torch, name), x[:, None], x, exact=True)
    assert torch.equal(actual.signbit() & (actual == 0), expected.signbit() & (expected == 0))


@pytest.mark.parametrize(
    "name", ["pow", "logaddexp", "logaddexp2", "xlogy", "fmax", "fmin", "heaviside", "hypot", "atan2", "ldexp"]
)
def test_binary_functions_keep_special_values(name, device):
    x = torch.tensor(FLOATS, device=device)
    assert_like_eager(getattr(torch, name), x[:, None], x)


@pytest.mark.parametrize("name", ["floor_divide", "remainder", "fmod", "gcd", "lcm"])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64])
def test_integer_division_has_eagers_signs(name, dtype, device):
    x = torch.tensor(INTEGERS, device=device).to(dtype)
    assert_like_eager(getattr(torch, name), x[:, None], x)


def test_gcd_finishes_on_its_slowest_input():
    a, b = 1, 1
    while a + b < 2**63:
        a, b = b, a + b
    assert refs.gcd(torch.tensor([a, b]), torch.tensor([b, a])).tolist() == [1, 1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_nextafter_steps_in_half_precision(dtype, device):
    x = torch.tensor(FLOATS, dtype=dtype, device=device)
    assert_like_eager(torch.nextafter, x[:, None], x, exact=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_frexp_handles_subnormal_numbers(dtype):
    x = torch.tensor([*FLOATS[:-3], torch.finfo(dtype).tiny / 12, torch.finfo(dtype).max], dtype=dtype)
    assert_like_eager(torch.frexp, x, exact=True)


def test_ldexp_survives_a_power_that_overflows():
    assert refs.ldexp(torch.tensor([2.0**-100, 0.0]), torch.tensor([200, 5000])).tolist() == [2.0**100, 0.0]


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.7])
def test_constant_powers(exponent, device):
    assert_like_eager(torch.pow, torch.tensor(FLOATS, device=device), exponent)


@pytest.mark.parametrize(
    "activation",
    [
        *[
            getattr(F, name)
            for name in ["relu", "relu6", "silu", "mish", "elu", "selu", "celu", "softplus", "logsigmoid", "leaky_relu"]
        ],
        *[
            getattr(F, name)
            for name in ["hardsigmoid", "hardswish", "hardtanh", "hardshrink", "softshrink", "tanh", "sigmoid"]
        ],
        F.gelu,
        lambda x: F.gelu(x, approximate="tanh"),
    ],
)
def test_activations_and_their_gradients(activation, device):
    def value_and_gradient(x):
        y = activation(x)
        return y, torch.autograd.grad(y, x, torch.ones_like(x))

    # PyTorch's vector and scalar loops differ on the gradient at NaN.
    x = torch.tensor(FLOATS[:-1], dtype=torch.float64, device=device, requires_grad=True)
    assert_like_eager(value_and_gradient, x)


def test_inplace_keyword_writes_the_input():
    x = torch.tensor([-1.0, 2.0])
    assert refs.nn.functional.leaky_relu(x, 0.5, True) is x
    assert x.tolist() == [-0.5, 2.0]


def test_parts_of_a_lazy_conjugate_are_views():
    z = torch.tensor([1 + 2j, 3 - 4j])
    assert refs.imag(refs.conj(z)).tolist() == [-2, 4]
    refs.real(z).zero_()
    assert z.tolist() == [2j, -4j]


def test_an_expanded_tensor_can_be_filled():
    base = torch.zeros(3)
    refs.fill_(base.expand(2, 3), 5)
    assert base.tolist() == [5, 5, 5]


def test_to_returns_its_input_only_when_nothing_changes():
    x = torch.ones(2, 3, 4, 5)
    assert refs.to(x, torch.float32) is x and refs.float(x) is x and refs.to(x, "cpu") is x
    assert refs.to(x, copy=True).data_ptr() != x.data_ptr()
    assert refs.to(x, memory_format=torch.channels_last).is_contiguous(memory_format=torch.channels_last)
    assert refs.to(x, x.half()).dtype is torch.float16


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: refs.masked_fill(torch.ones(2).half(), torch.ones(2).bool(), -1e9), "without overflow"),
        (lambda: refs.clamp(torch.ones(2, dtype=torch.int8), max=300), "without overflow"),
        (lambda: refs.add(torch.ones(2).long(), 1, alpha=0.5), "must not be a floating point"),
        (lambda: refs.sub(torch.ones(2).bool(), 1), "bool tensor"),
        (lambda: refs.pow(torch.ones(2).long(), -1), "negative integer powers"),
        (lambda: refs.div(torch.ones(2), 1, rounding_mode="up"), "rounding_mode"),
        (lambda: refs.complex(torch.ones(2), torch.ones(2), out=torch.ones(2).cdouble()), "Expected out"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(RuntimeError, match=message):
        call()
