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
