"""The norms in every layout and spelling, forward and backward."""

import math

import pytest
import torch
import torch.nn.functional as F

import refs
from tests.refs.reductions.agreement import assert_agrees, randn

aten = torch.ops.aten
LAYOUTS = {
    "contiguous": lambda x: x,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.transpose(2, 3),
    "strided": lambda x: x[:, :, ::2],
}
NORMS = {
    "batch": lambda x, w, b, mean, var: F.batch_norm(x, mean, var, w, b, True, 0.25),
    "batch_inference": lambda x, w, b, mean, var: F.batch_norm(x, mean, var, w, b),
    "instance": lambda x, w, b, mean, var: F.instance_norm(x, mean, var, w, b),
    "group": lambda x, w, b, mean, var: F.group_norm(x, 2, w, b),
    "layer": lambda x, w, b, mean, var: F.layer_norm(x, (6,), w, b),
    "rms": lambda x, w, b, mean, var: F.rms_norm(x, (6,), w),
}


def state(device, dtype=torch.float64):
    """Weight, bias, running mean and running variance."""
    w, b, mean, var = randn(device, 4, 6, dtype=dtype, grad=False)
    return w.clone().requires_grad_(), b.clone().requires_grad_(), mean.clone(), var.abs() + 0.5


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("norm", NORMS)
def test_values_layouts_and_gradients_are_eagers(norm, layout, device):
    assert_agrees(lambda x, *rest: NORMS[norm](LAYOUTS[layout](x), *rest), randn(device, 3, 6, 6, 6), *state(device))


@pytest.mark.parametrize("norm", ["batch", "batch_inference", "layer"])
@pytest.mark.parametrize("missing", [(0,), (1,), (0, 1)])
def test_weight_and_bias_are_each_optional(norm, missing, device):
    parameters = [None if i in missing else a for i, a in enumerate(state(device))]
    # CUDA's batch norm fails in backward when it has a bias and no weight.
    assert_agrees(NORMS[norm], randn(device, 3, 6, 6), *parameters, eager_on="cpu" if missing == (0,) else None)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("parameters", [torch.float16, torch.float32])
def test_batch_norm_saves_eagers_pair_for_half_input(parameters, training, device):
    x = randn(device, 4, 6, 5, dtype=torch.float16)
    arguments = x, *state(device, parameters), training, 0.1, 1e-5
    assert_agrees(torch.native_batch_norm, *arguments, atol=2e-2, rtol=1e-2)


@pytest.mark.parametrize(
    "spelling",
    [
        lambda *a: aten._native_batch_norm_legit(*a, True, 0.1, 1e-5),
        lambda *a: aten._native_batch_norm_legit(*a[:3], True, 0.1, 1e-5),
        lambda *a: aten._native_batch_norm_legit_functional(*a, True, 0.1, 1e-5),
        lambda *a: aten._native_batch_norm_legit_no_training(*a, 0.1, 1e-5),
        lambda *a: aten._batch_norm_with_update(*a, 0.1, 1e-5)[:3],
        lambda *a: aten._batch_norm_with_update_functional(*a, 0.1, 1e-5)[4:],
    ],
)
def test_every_spelling_of_batch_norm(spelling, device):
    assert_agrees(spelling, *[a.detach() for a in (randn(device, 4, 6, 5), *state(device))])


def test_the_spelling_that_only_the_cpu_has(device):
    arguments = [a.detach() for a in (randn(device, 4, 6, 5), *state(device))]
    assert_agrees(lambda *a: aten._batch_norm_no_update(*a, 0.1, 1e-5)[0], *arguments, eager_on="cpu")


def test_the_cudnn_spelling_and_its_backward_are_native_batch_norm(device):
    x, rest = randn(device, 4, 6, 5), state(device)
    with refs.TorchRefsMode(strict=True):
        output = aten.cudnn_batch_norm(x, *rest, True, 0.1, 1e-5)[0]
        gradients = torch.autograd.grad(output.sin().sum(), (x, *rest[:2]))
    expected = torch.native_batch_norm(x, *rest, True, 0.1, 1e-5)[0].sin().sum()
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, (x, *rest[:2])))


def test_the_fused_rms_norm_and_its_backward(device):
    x, w, grad = randn(device, 5, 6), randn(device, 6), randn(device, 6, 5, grad=False).t()
    expected = x * (x.square().mean(1, keepdim=True) + 1e-3).rsqrt() * w
    with torch.no_grad(), refs.TorchRefsMode(strict=True):
        output, rstd = aten._fused_rms_norm(x, (6,), w, 1e-3)
        gradients = aten._fused_rms_norm_backward(grad, x, (6,), rstd, w, (True, True))
    torch.testing.assert_close((output, gradients), (expected, torch.autograd.grad(expected, (x, w), grad)))


@pytest.mark.parametrize("dim", [0, 2])
def test_weight_norm(dim, device):
    g = randn(device, *[4 if d == dim else 1 for d in range(3)])
    assert_agrees(lambda v, g: torch._weight_norm(v, g, dim), randn(device, 4, 3, 4), g)


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
def test_an_extreme_value_spoils_only_its_channel(value, device):
    x, (w, b, mean, var) = randn(device, 4, 6, 5, grad=False), state(device)
    x[1, 2, 3] = value
    output, saved_mean, invstd = refs.native_batch_norm(x, w, b, mean, var, True, 0.1, 1e-5)
    spoilt = torch.arange(6, device=device) == 2
    assert torch.equal(output.isnan(), spoilt[:, None].expand(4, 6, 5))
    assert all(torch.equal(a, spoilt) for a in (invstd.isnan(), var.isnan(), ~saved_mean.isfinite()))


def test_running_statistics_stay_out_of_the_autograd_graph(device):
    w, b, mean, var = state(device)
    assert refs.native_batch_norm(randn(device, 4, 6), w, b, mean, var, True, 0.1, 1e-5)[0].requires_grad
    assert not mean.requires_grad and not var.requires_grad


def test_bad_batch_norm_calls_raise_and_change_nothing(device):
    x, (w, b, mean, var) = randn(device, 4, 6), state(device)
    before = mean.clone()
    with pytest.raises(ValueError, match="both"):
        refs.native_batch_norm(x, w, b, mean, None, True, 0.1, 1e-5)
    with pytest.raises(RuntimeError, match="evaluation mode"):
        refs.native_batch_norm(x, w, b, None, None, False, 0.1, 1e-5)
    with pytest.raises(RuntimeError, match="no elements"):
        refs.native_batch_norm(x[:0], w, b, mean, var, True, 0.1, 1e-5)
    with pytest.raises(RuntimeError, match="6 elements"):
        refs.native_batch_norm(x, w, b, mean, var[:5], True, 0.1, 1e-5)
    assert refs.nn.functional.batch_norm(x[:0], mean, var, training=True).shape == (0, 6)
    assert torch.equal(mean, before)
