"""What users can see of autograd is what they see in eager. Most of these build no kernel: the graph is the subject."""

import gc
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function, grad
from torch.autograd.graph import (
    disable_saved_tensors_hooks,
    get_gradient_edge,
    register_multi_grad_hook,
    save_on_cpu,
    saved_tensors_hooks,
)
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import nvprims
import prims
from tests.nvprims.ways import WAYS, Way


def leaves(device):
    torch.manual_seed(0)
    return [torch.randn(4, 4, device=device, dtype=torch.float64, requires_grad=True) for _ in range(2)]


def agree(way, device, fn, use):
    expected, given = use(fn, *leaves(device)), leaves(device)
    with way.block():
        got = use(way.wrap(fn), *given)
    torch.testing.assert_close(got, expected)


def chain(a, b):
    feature = (a @ b).tanh()
    normed = F.layer_norm(feature + a, (4,), b[0])
    return feature, normed, normed.square().mean() + feature.sum()


def heads(a, b):
    return a.sin().sum(), b.exp().sum(), (a * b).cos().sum()


def by_gradient_edge(f, a, b):
    feature, _, score = f(a, b)
    return grad(score, [get_gradient_edge(feature)])


def by_backward_with_inputs(f, a, b):
    feature, normed, score = f(a, b)
    score.backward(inputs=[feature, a])
    return feature.grad, a.grad, b.grad


def hook_outlives_the_tensor(f, a, b):
    (feature, _, score), seen = f(a, b), []
    feature.register_hook(seen.append)
    del feature, _
    score.backward()
    return seen, a.grad


def hook_is_added_by_another(f, a, b):
    (feature, _, score), seen = f(a, b), []
    score.register_hook(lambda _: feature.register_hook(seen.append) and None)
    score.backward()
    return seen, a.grad


def hook_is_added_further_down(f, a, b):
    (feature, normed, score), seen = f(a, b), []
    normed.register_hook(lambda _: feature.register_hook(seen.append) and None)
    score.backward()
    return seen, a.grad


def node_prehook(f, a, b):
    _, normed, score = f(a, b)
    normed.grad_fn.register_prehook(lambda gradients: tuple(g if g is None else g.flip(0) for g in gradients))
    score.backward()
    return a.grad, b.grad


def multi_grad_hook(f, a, b):
    (feature, normed, score), seen = f(a, b), []
    register_multi_grad_hook([feature, normed], seen.append)
    score.backward()
    return seen


def feature_is_updated_afterwards(f, a, b):
    _, normed, score = f(a, b)
    normed.retain_grad()
    score.backward(retain_graph=True)
    (normed * 3).relu_().sum().backward()
    return normed.grad, a.grad


def on_another_thread(f, a, b):
    (feature, _, score), found = f(a, b), []
    thread = threading.Thread(target=lambda: found.extend(grad(score, [feature, a])))
    thread.start()
    thread.join()
    return found


def batched_cotangents(f, a, b):
    feature, normed, _ = f(a, b)
    return grad(normed, [feature, b], torch.eye(16).to(a).view(16, 4, 4), is_grads_batched=True)


def penalty_on_a_feature(f, a, b):
    feature, _, score = f(a, b)
    return grad(grad(score, feature, create_graph=True)[0].square().sum(), [a, b])


def hessian(f, a, b):
    return torch.autograd.functional.hessian(lambda a: f(a, b)[2], a, vectorize=True)


def backward_that_creates_a_graph(f, a, b):
    f(a * 2, b)[2].backward(create_graph=True, inputs=[a])
    return grad(a.grad.square().sum(), b)


def vmap_around_backward(f, a, b):
    normed = f(a, b)[1]
    rows = torch.vmap(lambda v: grad(normed, a, v, create_graph=True)[0])(torch.eye(16).to(a).view(16, 4, 4))
    return rows, grad(rows.square().sum(), b)


def hooks_are_forbidden(f, a, b):
    with disable_saved_tensors_hooks("none here"):
        score = f(a * 2, b)[2]
        with pytest.raises(RuntimeError, match="none here"), save_on_cpu():
            pass
    return grad(grad(score, a, create_graph=True)[0].square().sum(), b)


def hook_knows_a_parameter(f, a, b):
    packed = []
    with saved_tensors_hooks(lambda t: packed.append(t) or t, lambda t: t):
        score = f(a, weight := nn.Parameter(b))[2]
    return any(isinstance(t, nn.Parameter) for t in packed), grad(score, weight)


def offloaded(f, a, b):
    with save_on_cpu():
        feature, _, score = f(a, b)
    return grad(score, [feature, a, b])


def checkpointed(f, a, b):
    feature, _, score = checkpoint(f, a * 1, b, use_reentrant=False)
    feature.retain_grad()
    score.backward()
    return feature.grad, a.grad, b.grad


def checkpointed_with_a_penalty(f, a, b):
    score = checkpoint(f, a * 1, b, use_reentrant=False)[2]
    return grad(grad(score, a, create_graph=True)[0].square().sum(), b)


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "use",
    [
        by_gradient_edge, by_backward_with_inputs, hook_outlives_the_tensor, hook_is_added_by_another,
        hook_is_added_further_down, node_prehook, multi_grad_hook, feature_is_updated_afterwards, on_another_thread,
        batched_cotangents, penalty_on_a_feature, hessian, backward_that_creates_a_graph, offloaded, checkpointed,
        checkpointed_with_a_penalty, vmap_around_backward, hooks_are_forbidden, hook_knows_a_parameter,
    ],
)  # fmt: skip
def test_results_that_feed_others(way, use, device):
    agree(Way(way, "aten"), device, chain, use)


def in_turn_from_computed_inputs(f, a, b):
    x, y = a + 1, b + 1
    first, second, both = f(x, y)
    first.backward()
    return grad(grad(both, x, create_graph=True)[0].square().sum(), y), grad(second, y)


def unused_inputs_are_not_in_the_graph(f, a, b):
    first = f(a, b)[0]
    with pytest.raises(RuntimeError, match="not have been used"):
        grad(first, b, retain_graph=True)
    return grad(first, [a, b], allow_unused=True)


def nothing_behind_an_unused_result_runs(f, a, b):
    y, seen = b.sin(), []
    y.register_hook(seen.append)
    f(a, y)[0].backward()
    y.sum().backward()  # its graph has not been freed
    return seen


def twice_raises(f, a, b):
    results = f(a, b)
    for result in results:
        result.backward()
    with pytest.raises(RuntimeError, match="second time"):
        results[0].backward()
    return a.grad, b.grad


def one_input_after_the_other(f, a, b):
    total = sum(f(a, b)[:2])
    return grad(total, a), grad(total, b)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "use",
    [
        in_turn_from_computed_inputs, unused_inputs_are_not_in_the_graph, nothing_behind_an_unused_result_runs,
        twice_raises, one_input_after_the_other,
    ],
)  # fmt: skip
def test_independent_results(way, use, device):
    agree(Way(way, "aten"), device, heads, use)


@pytest.mark.parametrize("way", WAYS)
def test_results_meet_at_an_operator_that_has_several(way, device):
    def fn(a, b):
        inner, outer = (a * b).sin().chunk(2)
        return outer, inner.exp()

    def use(f, a, b):
        (outer, other), calls = f(a, b), []
        outer.register_hook(calls.append)
        other.retain_grad()
        found = grad(other.sum(), outer, retain_graph=True, allow_unused=True)
        return found, other.grad.clone(), grad(other.sum(), a), calls

    agree(Way(way, "aten"), device, fn, use)


@pytest.mark.parametrize("way", WAYS)
def test_a_second_derivative_goes_through_each_of_two_equal_results(way, device):
    def use(f, a, b):
        first, second = f(a, b)
        return grad(grad((first * b + second).sum(), a, create_graph=True)[0].square().sum(), [first, second])

    agree(Way(way, "aten"), device, lambda a, b: (a.tanh(), a.tanh()), use)


def test_a_result_that_saves_nothing_goes_backward_again_alone(device):
    def use(f, a, b):
        first, second = f(a + 1, b)
        (first.sum() + second.sum()).backward()
        return grad(second.sum(), a)

    agree(Way("jit", "aten"), device, lambda a, b: (a.tanh(), a.flip(0)), use)


def test_a_backward_that_stops_at_a_result_frees_nothing_beside_it(device):
    def use(f, a, b):
        inner, outer = f(a, b)
        return grad(outer.sum(), inner), grad(outer.sum(), b)

    def fn(a, b):
        return (inner := a * 2), inner + b.std(0)

    agree(Way("jit", "aten"), device, fn, use)


def test_a_constant_gradient_beside_an_unused_result_is_zero_and_not_none(device):
    agree(Way("jit", "aten"), device, lambda a, b: (a.sin(), a.round() + b), lambda f, a, b: grad(f(a, b)[1].sum(), a))


@pytest.mark.parametrize("way", WAYS)
def test_one_sum_goes_backward_to_one_input_after_the_other(way, device):
    def use(f, a, b):
        total = f(a, b)
        return grad(total, a), grad(total, b)

    agree(Way(way, "aten"), device, lambda a, b: a.sin().sum() + b.cos().sum(), use)


def test_batched_cotangents_need_no_more_than_plain_ones(device):
    def use(f, a, b):
        y = f(a, bias := b[0] * 1)
        bias.add_(1)  # only a replay would read it
        return grad(y, a, torch.eye(4).to(a), is_grads_batched=True)

    agree(Way("jit", "aten"), device, lambda a, bias: F.linear(a, a, bias).sin().sum(0), use)


def test_gradients_that_nobody_asks_for_are_not_computed(device):
    a, b = leaves(device)
    y = nvprims.jit(lambda a, b: (a @ b).tanh().sum(), executor="aten")(a, b)
    with FlopCounterMode(display=False) as counter:
        grad(y, a)
    assert counter.get_total_flops() == 2 * 4**3


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("swapped", [lambda t: t * 2, lambda t: t.new_empty(0), lambda t: t.float()])
def test_data_that_is_swapped_after_forward_is_not_read(order, swapped, device):
    def use(f, a, b):
        y = f(a, b)
        a.data = swapped(a.data)
        return grad(y if order == 1 else grad(y, b, create_graph=True)[0].square().sum(), b)

    agree(Way("jit", "aten"), device, lambda a, b: (a.exp() * b).sin().sum(), use)


def test_a_saved_tensor_that_a_result_views_as_complex_is_checked(device, executor):
    a, b = leaves(device)
    z, y = nvprims.jit(lambda a, b: (torch.view_as_complex((c := a @ b).view(4, 2, 2)), c.sin()), executor=executor)(
        a, b
    )
    z.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        grad(y.sum(), a)


@pytest.mark.parametrize(
    "unpack, error",
    [(lambda t: t[:2], "shape"), (lambda t: None, "has to return a tensor"), (lambda t: t.to("meta"), "meta")],
)
def test_what_an_unpack_hook_returns_is_checked(unpack, error, device, executor):
    with saved_tensors_hooks(lambda t: t, unpack):
        y = nvprims.jit(lambda a, b: (a * b).sin(), executor=executor)(*leaves(device))
    with pytest.raises((RuntimeError, TypeError), match=error):
        y.sum().backward()


def test_a_saved_tensor_whose_memory_was_freed_is_not_read(device, executor):
    a, b = leaves(device)
    with saved_tensors_hooks(lambda t: t, lambda t: t):
        y = nvprims.jit(lambda a, b: (a * b).sin(), executor=executor)(a, b)
    a.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        grad(y.sum(), b)


def test_a_call_frees_all_without_the_garbage_collector(device):
    fast, (a, b) = nvprims.jit(chain, executor="aten"), leaves(device)
    fast(a * 1, b)
    gc.disable()
    try:
        results = fast(a * 1, b)
        results[0].sum().backward()
        nodes = [weakref.ref(result.grad_fn) for result in results]
        del results
        assert not any(node() for node in nodes)
    finally:
        gc.enable()


def test_training_on_forces_is_fused(way, device):
    network = nn.Sequential(nn.Linear(4, 4), nn.Softplus(100), nn.Linear(4, 4), nn.SiLU()).to(device, torch.float64)

    def use(f, a, b):
        forces = grad(f(a).sum(), a, create_graph=True)[0]
        return forces, grad((forces - b).square().mean(), [*network.parameters()])

    agree(way, device, network, use)
    assert way.name == "mode" or not way.unfused


def test_higher_derivatives_repeat_no_product_of_forward(device):
    network = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(4, 4), nn.Tanh())))

    def use(f, a, b):
        slope = grad(f(a).sum(), a, create_graph=True)[0]
        return grad(grad(slope[:, 0].sum(), a, create_graph=True)[0].square().sum(), network[0].weight)

    agree(way := Way("jit", "aten"), device, network.to(device, torch.float64), use)
    calls = [node for graph in way.reports[0].graphs for node in graph.nodes if node.prim is prims.matmul]
    assert sum(call.args[0] is torch.ops.aten.addmm.default for call in calls) == 3


def test_a_second_derivative_sees_the_same_dropout(device, executor):
    a, _ = leaves(device)
    y = nvprims.jit(lambda a: F.dropout(a**3), executor=executor)(a)
    curvature = grad(grad(y.sum(), a, create_graph=True)[0].sum(), a)[0]
    torch.testing.assert_close(curvature, 12 * a * (y != 0))


def test_one_trace_serves_second_derivatives_at_any_size(device):
    def use(f, x):
        return grad(grad(f(x, b)[2], x, create_graph=True)[0].square().sum(), b)

    fast, b = nvprims.jit(chain, executor="aten", dynamic=True), leaves(device)[1]
    traces = []
    with nvprims.record() as report:
        for rows in (5, 9, 6):
            x = torch.randn(rows, 4).to(b).requires_grad_()
            torch.testing.assert_close(use(fast, x), use(chain, x))
            traces.append(report.traces)
    assert traces[0] == traces[-1]


class Scaled(Function):
    @staticmethod
    def forward(x, factor=2.0):
        factor = 1 + factor
        return x.sin() * factor

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.factor = inputs[1]
        ctx.save_for_backward(inputs[0], output.abs())

    @staticmethod
    def backward(ctx, gradient):
        x, size = ctx.saved_tensors
        return gradient * x.cos() * size * ctx.factor, None


scaled = Scaled.apply


def penalty(f, a, b):
    return grad(grad(f(a).sum(), a, create_graph=True)[0].square().sum(), a)


def test_a_custom_function_gives_its_own_second_derivative(device):
    agree(Way("jit", "aten"), device, lambda a: scaled(scaled(a * 2, 0.5), 3.0).cos(), penalty)
    assert "__getattribute__" not in vars(type(Function))


def test_a_custom_function_whose_state_has_changed_refuses_a_second_derivative(device):
    class Noisy(Function):
        factor = 2.0

        @staticmethod
        def forward(ctx, x):
            ctx.factor = Noisy.factor
            return x * ctx.factor

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.factor

    a, _ = leaves(device)
    y = nvprims.jit(lambda a: Noisy.apply(a).sin().sum(), executor="aten")(a)
    Noisy.factor = 3.0
    with pytest.raises(RuntimeError, match="computes something else now"):
        grad(y, a, create_graph=True)
    Noisy.factor = 2.0
    torch.testing.assert_close(grad(y, a, create_graph=True)[0], 2 * (2 * a).cos())


class Tracked(Function):
    @staticmethod
    def forward(ctx, x, norm):
        ctx.norm, ctx.factor = norm, norm.running_mean.add_(x.mean(0)) * 2
        return x * ctx.factor

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor * ctx.norm.weight, None


def test_a_custom_function_that_is_given_a_module_is_replayed_on_each_call_s_own(device):
    def use(f, a, b):
        norms, found = [nn.BatchNorm1d(4).to(a) for _ in b], []
        for norm, row in zip(norms, b.detach()):
            norm.weight.data.copy_(row), norm.running_mean.copy_(row)
            found += penalty(lambda a, norm=norm: f(a, norm), a, b)
            found += grad(f(a, norm), a, torch.eye(16).to(a).view(16, 4, 4), is_grads_batched=True)
        return found, [norm.running_mean for norm in norms]

    agree(Way("jit", "aten"), device, lambda a, norm: Tracked.apply(a * 2, norm).sin(), use)


class Steered(Function):
    @staticmethod
    def forward(ctx, x, direction):
        ctx.save_for_backward(direction)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0], None


@pytest.mark.parametrize("name", ["jit", "backend"])
def test_an_input_may_get_a_gradient_only_at_the_second_order(name, device):
    def use(f, a, b):
        return grad(grad(f(a, b * 2).sum(), a, create_graph=True)[0].square().sum(), [a, b])

    agree(Way(name, "aten"), device, lambda a, b: Steered.apply(a, b.sin()).cos(), use)


class Weighted(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * torch.tensor([1.0, 2.0, 3.0, 4.0], device=x.device)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


def test_a_custom_function_with_a_literal_is_replayed_eagerly(device):
    with pytest.warns(UserWarning, match="literal"):
        agree(Way("jit", "aten"), device, lambda a: Weighted.apply(a * 2).sin(), penalty)


@pytest.mark.parametrize("name", ["jit", "backend"])
@pytest.mark.parametrize(
    "fn", [lambda h: h.mul_(2).sin(), lambda h: F.silu(h, True).sin(), lambda h: h.tanh_(), lambda h: h.relu_() @ h]
)
def test_a_second_derivative_goes_through_an_updated_argument(name, fn, device):
    def use(f, a, b):
        total = f(h := a * 2).sin().sum()
        return grad(grad(total, a, create_graph=True)[0].square().sum(), [a, h])

    agree(Way(name, "aten"), device, fn, use)


def test_some_results_go_backward_though_a_buffer_was_updated(device):
    def fn(a, b, average):
        first = (a * (average * 2 + a)).sin()
        average.add_(1)
        return first, a.round() + b

    agree(Way("jit", "aten"), device, fn, lambda f, a, b: grad(f(a, b, b.detach().clone())[1].sum(), [a, b]))


def test_a_second_derivative_sees_a_float_that_changes_as_it_was(device):
    def fn(a, average, rate):
        with torch.no_grad():
            shifted = torch.add(a, a.cos(), alpha=rate)
            average.lerp_(a, rate)
        return (a * shifted + average).sin()

    def use(f, a, b):
        average = b.detach().clone()
        return [penalty(lambda a, rate=rate: f(a, average, rate), a, b) for rate in (0.1, 0.2, 0.3, 0.4)], average

    agree(Way("backend", "aten"), device, fn, use)


def test_a_checkpoint_is_computed_again_alike_after_sizes_have_become_symbolic(device):
    def use(f, a, b):
        batches = [torch.randn(rows, 4).to(b).requires_grad_() for rows in (2, 64, 5)]
        return grad(sum(checkpoint(f, x, b, use_reentrant=False).sum() for x in batches), b)

    agree(Way("jit", "aten"), device, lambda x, w: ((x @ w).softmax(0) * x.sum(1, keepdim=True).exp()).sin() @ w, use)


class Exp(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.exp())
        return y

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


@pytest.mark.parametrize("name", ["jit", "backend"])
def test_a_custom_function_that_dynamo_captured_gives_a_fused_second_derivative(name, device):
    calls, way = [], Way(name, "aten")

    def fn(a):
        calls.append(None)  # so jit needs Dynamo too
        return Exp.apply(Scaled.apply(a * 2, 0.5)).cos()

    agree(way, device, fn, penalty)
    assert len(calls) == 2 and not any("backward" in fallback.operation for fallback in way.unfused)


def exp_with(backward):
    return type("Exp", (Exp,), {"backward": staticmethod(backward)})


def is_recorded():
    return torch.is_grad_enabled()


def with_a_constant_factor(ctx, gradient):
    with torch.no_grad():
        factor = ctx.saved_tensors[0] * 2
    return gradient * factor


def by_the_grad_mode(ctx, gradient):
    return gradient * (ctx.saved_tensors[0] if is_recorded() else ctx.saved_tensors[0].detach())


def by_another_function(ctx, gradient):
    return Scaled.apply(gradient, 0.5)


@pytest.mark.parametrize("backward", [with_a_constant_factor, by_the_grad_mode, by_another_function])
def test_a_backward_that_dynamo_cannot_capture_for_both_grad_modes_refuses_a_second_derivative(backward, device):
    kind = exp_with(backward)
    with pytest.raises(RuntimeError, match="depends on the grad mode"):
        penalty(Way("backend", "aten").wrap(lambda a: kind.apply(a * 2).cos()), *leaves(device))
    apply = torch.compiler.disable(lambda x: kind.apply(x))
    agree(Way("backend", "aten"), device, lambda a: apply(a * 2).cos(), penalty)


@pytest.mark.parametrize("backward", [with_a_constant_factor, by_the_grad_mode, by_another_function])
@pytest.mark.parametrize("name", ["jit", "mode"])
def test_jit_and_the_mode_leave_such_a_function_to_python(name, backward, device):
    calls, apply, way = [], exp_with(backward).apply, Way(name, "aten")

    class Model(nn.Module):
        def forward(self, a):
            calls.append(None)  # so it needs Dynamo
            return apply(a * 2).cos()

    agree(way, device, Model(), penalty)
    assert len(calls) == 2


def test_a_second_derivative_may_go_past_such_a_backward(device):
    kind = exp_with(with_a_constant_factor)

    def use(f, a, b):
        by_a, by_b = grad(f(a, b), [a, b], create_graph=True)
        return by_a, grad(by_b.square().sum(), b)

    agree(Way("backend", "aten"), device, lambda a, b: kind.apply(a).sum() + b.sin().sum(), use)
