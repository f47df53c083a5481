"""Gradients through `jit`, and what is saved for them."""

import functools
import itertools
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nvprims
from executors.partition.min_cut import SINK, SOURCE, Network

jit = functools.partial(nvprims.jit, executor="aten")


@pytest.fixture
def leaf(device):
    torch.manual_seed(0)
    return lambda *shape, **settings: torch.randn(shape, device=device, requires_grad=True, **settings)


def traced_whole(fast):
    return all(fallback.library for fallback in fast.report.fallbacks)


def agree(fn, *args, loss=lambda y: y.square().sum(), executor="aten", order=1):
    """Checks the loss and its gradients, `order` times over, against eager's."""
    fast, results = nvprims.jit(fn, executor=executor), []
    for function in (fast, fn):
        values = [loss(function(*args))]
        for left in reversed(range(order)):
            total = sum(value.square().sum() for value in values if value is not None)
            values = torch.autograd.grad(total, args, create_graph=left > 0, allow_unused=True)
        results.append((total, values))
    assert_close(*results, rtol=2e-4, atol=2e-4)
    assert traced_whole(fast), fast.report
    return fast.report


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -2 * gradient


def test_backward_is_generated_and_reported_apart(leaf, executor):
    def fn(x, w, b):
        return F.gelu(F.layer_norm(x, (32,), w, b))

    report = agree(fn, leaf(8, 32), leaf(32), leaf(32), executor=executor)
    assert len(report.forward.kernels) == 1 and report.backward.kernels
    assert report.kernels == report.forward.kernels + report.backward.kernels
    assert report.saved_bytes <= 2 * 8 * 4


def test_cross_entropy_saves_the_logits_and_numbers_for_each_row(leaf, device):
    labels = torch.arange(8, device=device)
    assert agree(lambda x: F.cross_entropy(x, labels), leaf(8, 500)).saved_bytes <= 4 * 8 * 4


def test_a_pointwise_chain_saves_only_its_input(leaf):
    report = agree(lambda x: x.cos().cos().cos().sin(), leaf(64))
    assert not report.saved and len(report.backward.graphs[0].inputs) == 2


def test_dropout_saves_its_seed_and_follows_manual_seed(leaf, executor):
    fast, x = nvprims.jit(lambda x: F.dropout(x, 0.5), executor=executor, strict=True), leaf(400)
    torch.manual_seed(1)
    first, second = fast(x), fast(x)
    torch.manual_seed(1)
    assert torch.equal(fast(x), first) and not torch.equal(first, second)
    assert_close(torch.autograd.grad(first.sum(), x)[0], (first != 0) * 2.0)
    assert fast.report.saved == ["i64[2]"]


def test_a_residual_stream_is_not_recomputed_from_its_start(leaf, device):
    def fn(x, w):
        for _ in range(8):
            x = x + (F.layer_norm(x, (16,)).bfloat16() @ w.bfloat16())
        return x

    report = nvprims.explain(fn, leaf(64, 16), leaf(16, 16), executor="aten")
    assert report.saved.count("f32[64, 16]") >= 5
    assert len(report.backward.fallbacks) == 16  # no product is made again


def test_a_half_precision_residual_stream_is_saved_in_half_precision(leaf):
    def fn(x, w):
        for _ in range(6):
            x = x + (x.float() * x.float().square().mean(-1, keepdim=True).rsqrt()).bfloat16() @ w
        return x

    x, w = leaf(64, 16, dtype=torch.bfloat16), leaf(16, 16, dtype=torch.bfloat16)
    assert set(nvprims.explain(fn, x, w, executor="aten").saved) == {"bf16[64, 16]", "f32[64, 1]"}


def test_an_unused_output_adds_neither_a_gradient_nor_nan(leaf):
    def fn(x, y):
        return x * 2, (x * 0).log() * y

    agree(fn, leaf(5), leaf(5), loss=lambda pair: pair[0].sum())


def test_cotangents_may_lie_anyhow_in_memory(leaf, executor, device):
    x = leaf(8, 8)
    y = nvprims.jit(torch.sin, executor=executor, strict=True)(x)
    memory = torch.randn(65, device=device)
    for cotangent in (memory[:64].view(8, 8).t(), memory[1:].view(8, 8), memory[0].expand(8, 8)):
        assert_close(torch.autograd.grad(y, x, cotangent, retain_graph=True)[0], cotangent * x.cos())


def test_gradients_accumulate_and_hooks_fire_once_a_backward(leaf):
    x, w, seen = leaf(5), leaf(5), []
    w.register_hook(seen.append)
    fast = jit(lambda x: (x * Reverse.apply(w) + w).sum(), strict=True)
    for _ in range(3):
        fast(x).backward()
    assert_close((w.grad, x.grad, len(seen)), (3 * (1 - 2 * x), 3 * w, 3))


def test_a_captured_intermediate_gets_its_gradient_once(leaf):
    w = leaf(5)
    doubled = w * 2
    jit(lambda: (w * doubled).sum(), strict=True)().backward()
    assert_close(w.grad, 4 * w)


def test_a_custom_function_that_returns_a_view_keeps_its_backward(leaf):
    agree(Reverse.apply, leaf(5))


def test_results_can_be_updated_in_place(leaf):
    agree(lambda x, w: x @ w, leaf(2, 3, 4), leaf(4, 4), loss=lambda y: y.relu_().sum())
    agree(lambda x: (x * 2)[1:], leaf(4), loss=lambda y: y.mul_(3).sum())


def test_views_of_an_input_and_updates_to_it_have_eager_s_history(leaf):
    def fn(x, w):
        x.mul_(w).sin_()
        return x[1:]

    def run(function):
        y = x * 1
        function(y, w).mul_(2)
        return y, torch.autograd.grad(y.sum(), (x, w))

    x, w = leaf(5), leaf(5)
    assert_close(run(jit(fn, strict=True)), run(fn))
    with pytest.raises(RuntimeError, match="leaf Variable"):
        jit(fn)(x, w)


def test_backward_sees_an_updated_input_as_it_was(leaf):
    def fn(x, scale):
        y = x * (scale + 0)
        scale.add_(1)
        return y

    x, scale = leaf(5), leaf(5).detach()
    before = scale.clone()
    jit(fn, strict=True)(x, scale).sum().backward()
    assert_close((x.grad, scale), (before, before + 1))


def test_saved_tensors_are_freed_by_backward_and_checked_for_changes(leaf):
    fast, x = jit(torch.sin), leaf(5)
    middle = x * 2
    y, reference = fast(middle).sum(), weakref.ref(middle.untyped_storage())
    del middle
    y.backward(retain_graph=True)
    assert reference() is not None
    y.backward()
    assert reference() is None
    with pytest.raises(RuntimeError, match="a second time"):
        y.backward()
    y = fast(middle := x * 2).sum()
    middle.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_autocast_gives_eager_s_dtypes_and_gradients(leaf, device):
    model, x, results = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8)).to(device), leaf(4, 8), []
    for function in (jit(model), model):
        with torch.autocast(device, torch.bfloat16):
            y = function(x)
        results.append((y, torch.autograd.grad(y.sum(), [x, *model.parameters()])))
    assert_close(*results, rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_checkpointing_replays_the_same_dropout(leaf, inside, reentrant):
    def block(x):
        return F.dropout(x @ identity, 0.5).square()

    x = leaf(16, 16)
    identity = torch.eye(16, device=x.device)
    run = functools.partial(checkpoint, block if inside else jit(block), use_reentrant=reentrant)
    y = (jit(run) if inside else run)(x)
    y.sum().backward()
    assert_close(x.grad, (y != 0) * 8 * x)


def test_hooks_may_return_saved_tensors_in_another_layout(leaf, executor):
    x = leaf(6, 4)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.contiguous(), lambda t: t):
        y = nvprims.jit(torch.sin, executor=executor)(x.t())
    assert_close(torch.autograd.grad(y.sum(), x)[0], x.cos())


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: F.layer_norm(x + w, (6,)).tanh() * w,
        lambda x, w: (x @ w.t()).softmax(-1),
        lambda x, w: (x * w).sin() * x.detach(),
        lambda x, w: Reverse.apply(x * w).exp(),
    ],
)
def test_double_backward(leaf, fn):
    x, w = leaf(3, 6, dtype=torch.float64), leaf(3, 6, dtype=torch.float64)
    agree(fn, x, w, order=2)
    fast, results = jit(fn), []
    for function in (fast, fn):  # one argument now comes from the other, and nobody else holds it
        (first,) = torch.autograd.grad(function(w * x, w).square().sum(), w, create_graph=True)
        results.append((first, torch.autograd.grad(first.square().sum(), (x, w))))
    assert_close(*results)


def test_a_jacobian_can_be_vectorised(leaf):
    x = leaf(4)
    jacobian = functools.partial(torch.autograd.functional.jacobian, inputs=x, vectorize=True)
    assert_close(jacobian(jit(lambda x: x.softmax(0))), jacobian(lambda x: x.softmax(0)))


def test_attention_keeps_the_kernel_that_eager_picks(leaf):
    q, k, v = (leaf(2, 2, 16, 16) for _ in range(3))
    attend = functools.partial(F.scaled_dot_product_attention, is_causal=True)
    (call,) = agree(attend, q, k, v).forward.fallbacks
    chosen = type(attend(q, k, v).grad_fn).__name__.removesuffix("Backward0").lower()
    assert chosen in call.operation.replace("_", "")


def test_a_long_chain_splits_without_recursion(leaf):
    def fn(x):
        for _ in range(1500):
            x = x.sin() + x
        return x

    assert not nvprims.explain(fn, leaf(4), executor="aten").saved


def test_the_cut_is_the_cheapest():
    generator = random.Random(0)
    for _ in range(100):
        network = Network()
        inner = [network.vertex() for _ in range(6)]
        ends = ([SOURCE, *inner], [*inner, SINK])
        edges = [(*map(generator.choice, ends), generator.randint(1, 9)) for _ in range(18)]
        for edge in edges:
            network.connect(*edge)
        sides = [network.sink_side(), *({SINK, *c} for n in range(7) for c in itertools.combinations(inner, n))]
        costs = [sum(cost for tail, head, cost in edges if tail not in side and head in side) for side in sides]
        assert costs[0] == min(costs)


def test_outputs_that_are_one_value_keep_their_own_histories(leaf):
    def fn(x):
        y = x.exp()
        return y.detach(), y, Reverse.apply(y), y.detach()

    x = leaf(5)
    agree(fn, x, loss=lambda ys: (ys[0] * ys[1] + ys[2].square() * ys[3]).sum())
    assert [y.requires_grad for y in jit(fn)(x)] == [False, True, True, False]


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_nothing_is_recorded_when_gradients_are_off(leaf, context):
    def fn(x):
        return x[1:], x.detach()[1:], (x * 2).t()

    x, fast = leaf(3, 3), jit(fn, strict=True)
    fast(x)
    with context():
        got, expected = fast(x), fn(x)
    assert_close(got, expected)
    assert [(y.requires_grad, y.grad_fn) for y in got] == [(y.requires_grad, y.grad_fn) for y in expected]


def test_changing_a_view_of_a_saved_result_is_noticed(leaf, executor):
    y = nvprims.jit(lambda x: x.softmax(0).view(2, 2), executor=executor)(x := leaf(4))
    try:
        (gradient,) = torch.autograd.grad(y.mul_(2)[0, 0], x)
    except RuntimeError as failure:
        assert "modified by an inplace operation" in str(failure)
    else:
        assert_close(gradient, torch.autograd.grad(x.softmax(0)[0] * 2, x)[0])


def test_a_view_of_a_tensor_written_later_has_the_new_history(leaf):
    def fn(x):
        y = x * 2
        view = y.t()[1:]
        y.sin_()
        return view

    agree(fn, leaf(3, 4))
