"""What the backend has compiled once, a later process neither traces, plans nor builds."""

import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nvprims
from executors.driver import generated
from nvprims.autograd import function
from refs.core import registry
from tests.nvprims.test_faults import python


def afresh(fn, calls, executor, use=lambda y, args: y):
    """The results, and how many traces they took, with nothing in memory."""
    torch.compiler.reset()
    fast = torch.compile(fn, backend="nvprims", options={"executor": executor})
    with nvprims.record() as report:
        results = [use(fast(*args), args) for args in calls]
    assert report.kernels
    assert_close(results, [use(fn(*args), args) for args in calls])
    return report.traces


CHECKPOINT_IS_A_FUNCTION = hasattr(torch.utils.checkpoint, "_NoopSaveInputs")  # and so is traced again


def block(x, w):
    def norm(x):
        return F.layer_norm(x @ w, (8,))

    y = norm(x) if CHECKPOINT_IS_A_FUNCTION else checkpoint(norm, x, use_reentrant=False)
    return (y[: len(x) // 2].tanh() * torch.tensor([1.0, 2.0] * 4, device=x.device)).mean(0), x.shape[0] + 1


def test_a_stored_trace_serves_backward_and_changing_sizes(device, executor, monkeypatch):
    w = torch.randn(8, 8, device=device, requires_grad=True)
    calls = [(torch.randn(rows, 8, device=device), w) for rows in (4, 6, 10)]

    def use(result, args):
        return result, torch.autograd.grad(result[0].sum(), w)

    assert afresh(block, calls, executor, use) == 2
    monkeypatch.setattr(generated, "make_plan", None)
    monkeypatch.setattr(function, "partition", None)
    assert afresh(block, calls, executor, use) == 0


def test_a_stored_trace_gives_second_derivatives(device, executor):
    def use(y, args):
        return torch.autograd.grad(torch.autograd.grad(y, args, create_graph=True)[0].square().sum(), args)

    calls = [(torch.randn(8, device=device, requires_grad=True),)]
    first, second = (afresh(lambda x: F.softplus(x).sum(), calls, executor, use) for _ in range(2))
    assert second == first - 1


def test_the_key_tells_apart_all_that_a_trace_depends_on(device, executor):
    def fn(a, b):
        a.add_(0)
        return a @ b + 1

    x, y = torch.randn(2, 8, 8, device=device).clone().unbind()
    other = y.clone()
    assert [afresh(fn, [args], executor) for args in ((x, other), (x, other), (x, y), (x, other.t()))] == [1, 0, 1, 1]
    with torch.autocast(device, torch.bfloat16), torch.no_grad():
        assert afresh(lambda a: a + 1, [(x,)], executor) == 1
    assert afresh(lambda a: a + 1.0, [(x,)], executor) == 1


def test_a_graph_with_a_user_s_ref_is_traced_again(device, executor, monkeypatch, own_traces):
    monkeypatch.setitem(registry._BY_OPERATOR, "aten.sinh", lambda x: (x.exp() - (-x).exp()) / 2)
    calls = [(torch.randn(8, device=device),)]
    assert [afresh(lambda x: x.cos(), calls, executor) for _ in range(2)] == [1, 1] and not own_traces


def test_a_second_process_traces_and_builds_nothing(device, executor, tmp_path, monkeypatch):
    monkeypatch.setenv("NVPRIMS_CACHE_DIR", str(tmp_path))
    script = f"""if True:
        import torch, nvprims
        x = torch.ones(9, 43, device="{device}", requires_grad=True)
        fast = torch.compile(lambda x: x.sinh().sum(), backend="nvprims", options=dict(executor="{executor}"))
        with nvprims.record() as report:
            fast(x).backward()
        print(report.traces, report.builds > 0, len(report.kernels), round(x.grad[0, 0].item(), 3))
    """
    first, second = python(script), python(script)
    assert (first.stdout, second.stdout) == ("1 True 2 1.543\n", "0 False 2 1.543\n"), first.stderr + second.stderr
