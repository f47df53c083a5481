"""The same refs as generated kernels, with nothing left to PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F

import nvprims
from tests.refs.reductions.agreement import assert_agrees, randn

INF, NAN = math.inf, math.nan
ROWS = [[1, 2, 2, 0], [-INF] * 4, [0, INF, 1, INF], [3, NAN, 4, NAN], [-INF, 0, 1, -INF], [INF, -INF, 0, 0]]


def test_infinities_nan_and_ties(device, executor):
    def along_rows(x):
        safe = torch.ops.aten._safe_softmax(x, 1)
        return x.softmax(1), x.log_softmax(1), safe, x.logsumexp(1), x.max(1), x.min(1), x.var(1)

    fused = nvprims.jit(along_rows, executor=executor, strict=True)
    assert_agrees(along_rows, torch.tensor(ROWS, device=device), ours=fused)


def test_running_extremes_with_their_indices(device, executor):
    def running(x):
        return x.cummax(1), x.cummin(0)

    assert_agrees(running, torch.tensor(ROWS, device=device), ours=nvprims.jit(running, executor=executor, strict=True))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_training_step_through_the_norms_and_cross_entropy(memory_format, device, executor):
    def step(x, w, b, mean, var, target):
        x = F.group_norm(F.batch_norm(x, mean, var, w, b, True), 2, w, b)
        return F.cross_entropy(F.layer_norm(x, (6,), w, b), target, ignore_index=3)

    x, (w, b) = randn(device, 3, 6, 5, 6).contiguous(memory_format=memory_format), randn(device, 2, 6)
    mean, var = (torch.full((6,), value, dtype=torch.float64, device=device) for value in (0, 1))
    target = torch.arange(90, device=device).view(3, 5, 6) % 6
    assert_agrees(step, x, w, b, mean, var, target, ours=nvprims.jit(step, executor=executor, strict=True))


@pytest.mark.parametrize("width", [1, 8])
def test_equal_gradients_on_flat_rows_cancel_exactly(width, device, executor):
    def norms(x):
        columns = F.batch_norm(x.expand(2, -1, -1), None, None, training=True)
        return F.layer_norm(x, (width,)), F.group_norm(x, 1), columns

    x = torch.tensor([[1.0], [-2.0], [4.0]], device=device).repeat(1, width).requires_grad_()
    results = nvprims.jit(norms, executor=executor, strict=True)(x)
    (gradient,) = torch.autograd.grad(results, x, [torch.full_like(result, 0.7) for result in results])
    assert not gradient.any()


@pytest.mark.parametrize("dim", [0, 1])
def test_a_running_logsumexp_rounds_once(dim, device, executor):
    fused = nvprims.jit(lambda x: x.logcumsumexp(dim), executor=executor, strict=True)
    x = (randn(device, 40, 300) + 100).float()
    error = (fused(x) - x.double().logcumsumexp(dim)).abs().max()
    assert error < 0.75 * 64 * torch.finfo(torch.float32).eps  # the spacing of floats near 100
    special = torch.tensor(ROWS, device=device)
    torch.testing.assert_close(fused(special), special.logcumsumexp(dim), equal_nan=True)
