"""`torch.compile` with the nvprims backends."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nvprims.calls.cache


@pytest.fixture(autouse=True)
def reports(monkeypatch):
    """One report for each trace."""
    torch.compiler.reset()
    torch.manual_seed(0)
    made, original = [], nvprims.calls.cache.compile_call

    def spy(*args, **kwargs):
        compiled = original(*args, **kwargs)
        made.append(compiled.report)
        return compiled

    monkeypatch.setattr(nvprims.calls.cache, "compile_call", spy)
    return made


def compiled(fn, executor="aten", **settings):
    return torch.compile(fn, backend="nvprims", options={"executor": executor}, **settings)


def only_library_calls(reports):
    return bool(reports) and all(fallback.library for report in reports for fallback in report.fallbacks)


def test_a_model_trains_as_in_eager(device, executor, reports):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU()).to(device)
    twin, x = copy.deepcopy(model), torch.randn(16, 8, device=device)
    fast = compiled(twin, executor)
    for _ in range(2):
        for each in (model, fast):
            each(x).square().sum().backward()
    assert_close(twin.state_dict(), model.state_dict())
    assert_close([p.grad for p in twin.parameters()], [p.grad for p in model.parameters()], rtol=1e-4, atol=1e-4)
    assert len(reports) == 1 and reports[0].backward.kernels and only_library_calls(reports)


@pytest.mark.parametrize("name", ["nvprims_aten", "nvprims_nvfuser"])
def test_the_old_names_work(name, device, reports):
    x = torch.randn(4, device=device)
    with nvprims.record() as report:
        assert_close(torch.compile(lambda x: x.sin() + 1, backend=name)(x), x.sin() + 1)
    assert len(reports) == 1 or "not on a GPU" in report.fallbacks[0].reason


def test_an_unknown_option_is_named():
    with pytest.raises(Exception, match="no option 'executer'"):
        torch.compile(lambda x: x + 1, backend="nvprims", options={"executer": "aten"})(torch.ones(2))


@pytest.mark.parametrize("dynamic", [None, True])
def test_shapes_may_change(dynamic, reports):
    def fn(x):
        return F.layer_norm(x.reshape(x.shape[0] * 2, -1), (3,), eps=1e-3) / x.shape[0], x.shape[0] + 1

    fast = compiled(fn, dynamic=dynamic)
    for rows in (2, 3, 5, 3):
        x = torch.randn(rows, 6)
        assert_close(fast(x), fn(x))
    assert only_library_calls(reports)


def test_a_changing_float_is_not_traced_again(device, executor, reports):
    def fn(p, g, rate):
        p.mul_(1 - rate * 0.1)
        return p - g * rate

    fast, g = compiled(fn, executor), torch.randn(8, device=device)
    for rate in (0.1, 0.2, 0.3, 0.4, 0.5):
        assert_close(fast(g + 1, g, rate), fn(g + 1, g, rate))
    assert len(reports) == 2 and only_library_calls(reports)


def test_graph_breaks_and_updated_inputs(reports):
    def fn(x, count):
        y = x.sin()
        count += 1
        y = y.relu_() if y.sum() > -100 else y
        return y * count

    x, results = torch.randn(6, requires_grad=True), []
    for function in (compiled(fn), fn):
        count = torch.ones(())
        y = function(x, count)
        results.append((y, count, torch.autograd.grad(y.sum(), x)))
    assert_close(*results)
    assert len(reports) == 2 and only_library_calls(reports)


def test_custom_functions_checkpoints_and_contexts_are_traced(reports):
    class Halved(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0] / 2

    def fn(x):
        with torch.no_grad():
            scale = x.abs().amax()
        with torch.autocast("cpu", torch.bfloat16):
            y = x @ x
        return checkpoint(lambda t: (t @ t).tanh(), Halved.apply(x) / scale, use_reentrant=False) + y

    x = torch.randn(4, 4, requires_grad=True)
    assert_close(*[(y := f(x), torch.autograd.grad(y.sum(), x)) for f in (compiled(fn, fullgraph=True), fn)])
    assert only_library_calls(reports) and len(reports[0].backward.fallbacks) == 5
    assert all(fallback.location.startswith(__file__) for fallback in reports[0].fallbacks)


def test_a_trace_that_stops_inside_a_context_leaves_it(reports):
    def fn(x):
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            return (x @ x).nonzero()

    x = torch.eye(3)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_close(compiled(fn, fullgraph=True)(x), fn(x))
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    assert reports[0].fallbacks[0].operation == "aten.mm.default"


def test_other_higher_order_operators_give_eager_s_results():
    def fn(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)) + 1

    fast, x = compiled(fn), torch.ones(3)
    assert_close([fast(x), fast(-x)], [x.sin() + 1, x.cos() + 1])
    assert_close(compiled(torch.func.vmap(torch.func.grad(lambda x: x.sin())))(x), x.cos())


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_an_optimizer_step_is_fused_and_a_new_rate_is_not_traced_again(kind, foreach, device, reports):
    model = nn.Linear(3, 3).to(device)
    models = model, copy.deepcopy(model)
    ours, theirs = (kind(each.parameters(), weight_decay=0.1, foreach=foreach) for each in models)
    step = compiled(ours.step)
    for rate in (0.1, 0.05, 0.04, 0.0, 0.02):
        ours.param_groups[0]["lr"] = theirs.param_groups[0]["lr"] = rate
        for each in models:
            each(torch.ones(3, device=device)).square().sum().backward()
        step()
        theirs.step()
    assert_close(*[each.state_dict() for each in models])
    assert only_library_calls(reports) and len(reports) <= 3


def test_a_changing_factor_is_told_from_an_equal_constant():
    def fn(x, y, alpha):
        with torch.no_grad():
            return x.add(2.0, alpha=alpha), x.add(y, alpha=alpha), torch._foreach_mul([x.long()], alpha)

    fast, x = compiled(fn), torch.arange(4.0)
    for alpha in (0.5, 2.0, 1.0, 3.0):
        assert_close(fast(x, x + 1, alpha), fn(x, x + 1, alpha))


def test_a_compiled_function_may_call_backward(device, executor, reports):
    def step(x):
        F.layer_norm(x, (4,)).pow(3).sum().backward()
        return x.grad * 2

    x = torch.randn(3, 4, device=device)
    assert_close(compiled(step, executor)(x.clone().requires_grad_()), step(x.clone().requires_grad_()))
    assert len(reports) == 2  # and none for the code that runs backward


def test_identical_layers_compile_once(device, executor, reports):
    def stack(x, weights):
        for weight in weights:
            x = x + F.gelu(F.layer_norm(x, (24,))) @ weight
        return x

    x, weights = torch.randn(5, 24, device=device, requires_grad=True), torch.randn(12, 24, 24, device=device) / 24
    for depth in (4, 12):
        compiled(stack, executor, dynamic=False)(x, list(weights[:depth])).sum().backward()
    few, many = ({kernel.source for kernel in report.kernels} for report in reports)
    assert many == few and len(reports[-1].kernels) > 2 * len(many)


def test_grad_mode_stays_as_the_function_leaves_it(reports):
    fast = compiled(lambda x: (torch.set_grad_enabled(False), x * 2)[1])
    for _ in range(2):
        with torch.enable_grad():
            assert not fast(torch.ones(2, requires_grad=True)).requires_grad and not torch.is_grad_enabled()
    assert len(reports) == 1


def test_a_cut_graph_that_raises_leaves_the_attention_kernels_as_they_were():
    def fn(x):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return x[x > 0][x.long()] + 1

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True), pytest.raises(IndexError):
        torch.compile(fn, backend="nvprims_aten")(torch.full((2,), 9.0))
    assert torch.backends.cuda.flash_sdp_enabled()


def test_data_may_be_assigned_between_two_uses_of_a_parameter(device, executor):
    def fn(x, weight):
        y = (x * weight).sin()
        weight.data = weight.data.clamp(max=2)
        return y + x * weight

    x, weight = (torch.rand(4, device=device, requires_grad=True) for _ in range(2))
    fast = torch.compile(fn, backend="nvprims", options={"executor": executor})
    with nvprims.record() as report:
        torch.testing.assert_close(*[torch.autograd.grad(f(x, weight).sum(), (x, weight)) for f in (fast, fn)])
    assert report.kernels
