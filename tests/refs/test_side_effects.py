"""What an operator does besides returning its results survives tracing."""

import pytest
import torch

import nvprims
import refs
from refs.core import dispatch
from refs.core.registry import lookup

aten = torch.ops.aten


@pytest.mark.parametrize("with_ref", [True, False])
def test_running_statistics_are_updated_though_the_schema_hides_it(with_ref, device, monkeypatch):
    def step(x, mean, var):
        torch.native_batch_norm(x, None, None, mean, var, True, 0.25, 1e-5)
        return mean + var

    if not with_ref:
        monkeypatch.setattr(dispatch, "lookup", lambda op: None if op is aten.native_batch_norm.default else lookup(op))
    x = torch.arange(12.0, device=device).view(4, 3)
    expected, actual = ([torch.zeros(3, device=device), torch.ones(3, device=device)] for _ in range(2))
    jitted = nvprims.jit(step, executor="aten")
    for _ in range(2):
        torch.testing.assert_close((jitted(x, *actual), actual), (step(x, *expected), expected))


def _checked(x):
    torch._assert_async((x > 0).all(), "not positive")
    return x + 1


def test_an_assertion_is_kept_in_a_graph():
    jitted = nvprims.jit(_checked, executor="emulator")  # on a GPU, a failed assertion would end the process
    assert jitted(torch.ones(3)).tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="not positive"):
        jitted(torch.zeros(3))


def test_an_assertion_runs_as_a_ref(device):
    with refs.TorchRefsMode(strict=True):
        _checked(torch.ones(3, device=device))
        with pytest.raises(RuntimeError, match="not positive"):
            _checked(torch.zeros(3, device=device))


def test_a_gradient_that_is_a_zero_tensor_has_a_ref(device):
    x = torch.tensor([-1.0, 2.0], device=device, requires_grad=True)
    with refs.TorchRefsMode(strict=True):
        (gradient,) = torch.autograd.grad((x.sgn() * x).sum(), x)
    assert gradient.tolist() == [-1, 1]
