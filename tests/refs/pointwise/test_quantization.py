"""Quantisation arithmetic, on inputs that include ties and values out of range."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed  # noqa: F401  (defines torch.ops.quantized_decomposed)

import refs

exported = torch.ops.quantized_decomposed
X = torch.linspace(-40, 40, 321).view(3, 107)
SCALES, ZEROS = torch.tensor([0.5, 0.1, 0.25]), torch.tensor([0, 3, -7], dtype=torch.int32)
INT8 = (-128, 127, torch.int8)


@pytest.mark.parametrize(
    "fake",
    [
        lambda torch, x: torch.fake_quantize_per_tensor_affine(x, 0.5, 3, -20, 20),
        lambda torch, x: torch.fake_quantize_per_tensor_affine(x, SCALES[1:2], ZEROS[1:2], 0, 255),
        lambda torch, x: torch.fake_quantize_per_channel_affine(x, SCALES, ZEROS, 0, -128, 127),
    ],
)
def test_fake_quantisation_and_its_gradient(fake):
    x = X.clone().requires_grad_()
    expected = fake(torch, x)
    with refs.TorchRefsMode(strict=True):
        actual = fake(torch, x)
        gradient = torch.autograd.grad(actual.sum(), x)
    torch.testing.assert_close((actual, gradient), (expected, torch.autograd.grad(expected.sum(), x)))
    torch.testing.assert_close(fake(refs, X), expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda: exported.quantize_per_tensor(X, 0.1, 3, *INT8),
        lambda: exported.quantize_per_channel(X, SCALES, ZEROS.long(), 0, *INT8),
        lambda: exported.dequantize_per_tensor(X.char(), 0.1, 3, *INT8),
        lambda: exported.dequantize_per_channel(X.char(), SCALES, ZEROS.long(), 0, *INT8),
    ],
)
def test_exported_operators(call):
    with refs.TorchRefsMode(strict=True):
        actual = call()
    torch.testing.assert_close(actual, call())


@pytest.mark.parametrize("zero", [1.0, -2.3, 40.0])
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_learnt_scales_and_zero_points_get_eagers_gradients(axis, zero, device):
    x = (torch.arange(20.0, device=device).sin() * 2).view(4, 5).requires_grad_()
    count = 1 if axis is None else x.shape[axis]
    scale = torch.linspace(0.11, 0.3, count, device=device).requires_grad_()
    zero_point = torch.full((count,), zero, device=device, requires_grad=True)

    def step():
        if axis is None:
            y = torch._fake_quantize_learnable_per_tensor_affine(x, scale, zero_point, -8, 7, 0.5)
        else:
            y = torch._fake_quantize_learnable_per_channel_affine(x, scale, zero_point, axis, -8, 7, 0.5)
        return y, torch.autograd.grad(y, (x, scale, zero_point), x.cos())

    with refs.TorchRefsMode(strict=True):
        found = step()
    torch.testing.assert_close(found, step())


def test_a_scale_and_a_zero_point_in_tensors(device):
    x, operators = torch.arange(50.0, device=device).sin() * 20, torch.ops.quantized_decomposed
    rest = (torch.tensor([0.13], device=device), torch.tensor([3], device=device), -128, 127, torch.int8)

    def round_trip():
        levels = operators.quantize_per_tensor.tensor(x, *rest)
        return levels, operators.dequantize_per_tensor.tensor(levels, *rest)

    with refs.TorchRefsMode(strict=True):
        found = round_trip()
    torch.testing.assert_close(found, round_trip())
