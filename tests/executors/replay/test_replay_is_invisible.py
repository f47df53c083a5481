"""Whatever a user does, replay gives what the same program gives without it."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nvprims
from executors.replay import parts

pytestmark = pytest.mark.gpu
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CALLS = 6


def layers(x, w):
    return torch.tanh(torch.tanh(x @ w) @ w)


@pytest.fixture
def new(device):
    return lambda *shape, **keywords: torch.randn(shape or (8, 8), device=device, **keywords)


@pytest.fixture
def net(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh()).to(device)


def gradients(model, loss, **keywords):
    return torch.autograd.grad(loss, list(model.parameters()), **keywords)


def test_inputs_may_move_and_no_result_is_overwritten(compiled, watch, new):
    fast, w, xs = compiled(layers), new(), [new() for _ in range(CALLS)]
    results = [fast(x, w) for x in xs]
    assert_close(results, [layers(x, w) for x in xs])
    assert (watch.graphs, watch.replays) == (1, CALLS - 2)
    assert list(watch.notes.values()) == [CALLS]  # listeners hear of every call


def test_inputs_may_be_misaligned_have_gaps_or_be_empty(compiled, watch, new):
    def fn(x, gaps, nothing):
        return x * 2 + gaps, nothing + 1

    fast = compiled(fn)
    for _ in range(CALLS):
        args = new(9001)[1:], new(18000)[::2], new(0)
        assert_close(fast(*args), fn(*args))
    assert watch.replays


def test_more_tensors_than_one_launch_copies(compiled, watch, new):
    fast = compiled(lambda xs: [x * 2 for x in xs])
    for _ in range(3):
        xs = [new(4) for _ in range(130)]
        assert_close(fast(xs), [x * 2 for x in xs])
    assert watch.replays


def test_parameters_may_be_updated_or_rebound(compiled, watch, net, new):
    fast = compiled(net)
    changes = [
        lambda: net[0].weight.mul_(0.5),
        lambda: setattr(net[0].weight, "data", new()),
        lambda: setattr(net[2], "weight", nn.Parameter(new())),
    ]
    with torch.no_grad():
        for change in changes:
            change()
            before = watch.replays
            for _ in range(4):
                x = new()
                assert_close(fast(x), net(x))
            assert watch.replays > before


@pytest.mark.parametrize("moves", [False, True])
def test_updates_in_place_reach_the_input(compiled, watch, new, device, moves):
    def fn(cache, position, x):
        cache[position] = x
        return cache.sum(0)

    fast, cache = compiled(fn), new()
    for step in range(CALLS):
        cache = new() if moves else cache
        expected, version = cache.clone(), cache._version
        position, x = torch.tensor([step], device=device), new(1, 8)
        assert_close(fast(cache, position, x), fn(expected, position, x))
        assert_close(cache, expected)
        assert cache._version > version
    assert watch.replays == CALLS - 2


def test_updates_leave_the_gaps_of_an_input_and_reach_its_aliases(compiled, watch, new):
    def fn(even, everything):
        even.add_(1)
        return everything * 2

    fast, bases = compiled(fn), [new(16), new(16)]
    for step in range(2 * CALLS):
        base = bases[step % 2]
        expected = base.clone()
        assert_close(fast(base[::2], base), fn(expected[::2], expected))
        assert_close(base, expected)
    assert watch.replays


def test_results_keep_their_aliasing(compiled, watch, new):
    def fn(x):
        y = x * 2
        return y, y[1:], y.view(torch.int32), x.t()

    fast = compiled(fn)
    for _ in range(CALLS):
        x = new()
        y, rows, bits, transposed = results = fast(x)
        assert_close(results, fn(x))
        assert y.data_ptr() == bits.data_ptr() == rows.data_ptr() - 32 and transposed.data_ptr() == x.data_ptr()
    assert watch.replays


def test_scalars_of_the_host_may_change(compiled, watch, new):
    def fn(x, w, scale):
        return layers(x, w) * (scale + 1)

    fast, w = compiled(fn), new()
    for step in range(CALLS):
        x, scale = new(), torch.tensor(step / 2)
        assert_close(fast(x, w, scale), fn(x, w, scale))
    assert (watch.graphs, watch.replays) == (1, CALLS - 2)


def test_random_numbers_are_those_without_replay(compiled, watch, new, device):
    def fn(x, w):
        return F.dropout(x @ w, 0.5) @ w + torch.rand_like(x)

    def draws(fast):
        torch.manual_seed(1)
        return [(fast(x, w), torch.rand(2, device=device)) for _ in range(CALLS)]

    x, w = new(), new()
    expected, fast = draws(compiled(fn, cuda_graphs=False)), compiled(fn)
    assert_close([draws(fast), draws(fast)], [expected, expected], rtol=0, atol=0)
    assert watch.replays == 2 * CALLS - 1 and not torch.equal(expected[-1][0], expected[-2][0])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_again(compiled, watch, new, reentrant):
    def fn(x, w):
        return F.dropout(x @ w, 0.5) @ w

    def train(run):
        torch.manual_seed(1)
        x.grad = None
        for _ in range(CALLS):
            run(x, w).sum().backward()
        return x.grad

    x, w, fast = new(requires_grad=True), new(), compiled(fn)
    expected = train(compiled(fn, cuda_graphs=False))
    assert_close(train(fast), expected)
    assert_close(train(lambda *args: checkpoint(fast, *args, use_reentrant=reentrant)), expected)
    assert watch.replays


def test_training_keeps_gradients_and_statistics(compiled, watch, device, new, exact_convolutions):
    model = nn.Sequential(nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Tanh()).to(device)
    twin, fast, kept = copy.deepcopy(model), compiled(model), []
    for step in range(CALLS):
        x = new(2, 2, 6, 6)
        for run, each in ((fast, model), (twin, twin)):
            run(x).square().mean().backward()
            if step % 2:  # two steps add up in `.grad`
                torch.optim.SGD(each.parameters(), lr=0.1).step()
                kept.append([p.grad for p in each.parameters()])
                each.zero_grad()
    assert_close(kept[::2], kept[1::2], rtol=1e-4, atol=1e-5)
    assert_close(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-5)
    assert (watch.graphs, watch.replays) == (2, 2 * (CALLS - 2))


def test_several_forwards_may_precede_a_backward(compiled, watch, net, new):
    fast = compiled(net)
    for _ in range(CALLS):
        xs, before = [new() for _ in range(3)], watch.replays
        losses = [fast(x).sum() for x in xs]
        for x, loss in zip(xs, losses):
            assert_close(gradients(net, loss), gradients(net, net(x).sum()))
    assert watch.replays - before == 6


def test_a_retained_graph_outlasts_later_steps(compiled, watch, net, new):
    fast = compiled(net)

    def train():
        for _ in range(CALLS):
            gradients(net, fast(new()).sum())

    train()
    x, before = new(), watch.replays
    loss = fast(x).sum()
    assert watch.replays == before + 1
    for _ in range(2):
        train()
        assert_close(gradients(net, loss, retain_graph=True), gradients(net, net(x).sum()))


@pytest.mark.parametrize("with_value", [False, True])
def test_second_derivatives_are_those_without_replay(with_value, compiled, watch, net, new):
    def penalty(model, x):
        (slope,) = torch.autograd.grad(value := model(x).sum(), x, create_graph=True)
        return gradients(net, slope.square().sum() + (value if with_value else 0))

    fast = compiled(net)
    for _ in range(CALLS + 2):
        x = new(requires_grad=True)
        assert_close(penalty(fast, x), penalty(net, x))
    assert watch.replays > CALLS


def test_a_gradient_may_be_a_saved_tensor_and_be_changed(compiled, watch, new):
    class Steered(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(product := layers(x, w) @ w)
            return product * 2

        @staticmethod
        def backward(ctx, gradient):
            return ctx.saved_tensors[0], None

    def fn(x, w):
        return Steered.apply(x, w).sum()

    fast, w = compiled(fn), new()
    for _ in range(CALLS + 2):
        x = new(requires_grad=True)
        (gradient,) = torch.autograd.grad(fast(x, w), x)
        assert_close(gradient, torch.autograd.grad(fn(x, w), x)[0])
        gradient.data = torch.zeros_like(gradient)
        del gradient
    assert watch.replays


def test_a_python_float_may_change(compiled, watch, new):
    def fn(x, w, scale):
        return layers(x, w) * scale

    fast, w = compiled(fn), new()
    for scale in [0.5, 0.5, 0.5, 0.25, 0.25, 0.25, 1.5, 0.5]:
        x = new()
        assert_close(fast(x, w, scale), fn(x, w, scale))
    assert watch.replays


@torch.library.custom_op("replay_tests::by_largest", mutates_args=())
def by_largest(x: torch.Tensor) -> torch.Tensor:
    return x / x.abs().max().item()


by_largest.register_fake(torch.empty_like)


def test_what_cannot_be_captured_runs_between_the_parts(compiled, watch, new):
    def fn(x, w):
        early = layers(x, w)
        return layers(by_largest(early), w) + early

    fast, w = compiled(fn), new()
    for _ in range(CALLS):
        x = new()
        assert_close(fast(x, w), fn(x, w), rtol=1e-4, atol=1e-4)
    assert (watch.graphs, watch.replays) == (2, 2 * (CALLS - 2))
    assert "by_largest" in watch.reasons


def updates_between_cuts(x, w):
    y = by_largest(x @ w)
    x.mul_(2)
    w.copy_(y)
    return by_largest(y.sin()), x.t()


def swaps(x, w):
    old = x.clone()
    x.copy_(w)
    w.copy_(old)
    return x @ w


def accumulates_before_a_cut(x, w):
    y = torch.addmm(x @ w, x, x)
    return torch.addmm(y.sin(), by_largest(y), w)


def reaches_beyond_an_input(x, w):
    return x.as_strided((8, 8), (8, 1), 0) @ w


@pytest.mark.parametrize("fn", [updates_between_cuts, swaps, accumulates_before_a_cut, reaches_beyond_an_input])
def test_memory_is_read_and_written_in_the_order_of_the_program(fn, executor, watch, new):
    fast, bases = nvprims.jit(fn, executor=executor, cuda_graphs=True), [new(9, 8), new(9, 8)]
    for step in range(2 * CALLS):
        base, w = bases[step % 2].normal_(), new()
        twins = base.clone(), w.clone()
        assert_close((fast(base[1:], w), base, w), (fn(twins[0][1:], twins[1]), *twins), rtol=1e-4, atol=1e-4)
    assert watch.replays


def test_a_failed_capture_costs_only_time(compiled, watch, memory, new, device, monkeypatch):
    def fn(count, x):
        count.add_(1)
        return torch.linalg.pinv(x * 2) + 1

    def refuse(work, pool, uses_blas):
        raise RuntimeError("it waits for the device")

    monkeypatch.setattr(parts, "_CAPTURED_PRIMS", {"solve"})  # which does wait for a GPU
    if device == "cpu":
        monkeypatch.setattr(memory.device, "capture", refuse)
    fast, count, x = compiled(fn), torch.zeros(8, device=device), torch.eye(8, device=device)
    for _ in range(CALLS):
        assert_close(fast(count, x), x / 2 + 1)
    assert count.tolist() == [CALLS] * 8 and not watch.replays and "capture failed" in watch.reasons
    assert torch.rand(4, device=device).sum() > 0


def test_threads_may_share_a_function(compiled, watch, new):
    fast, w, xs = compiled(layers), new(), [new() for _ in range(60)]
    fast(xs[0], w)
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda x: fast(x, w), xs))
    assert_close(results, [layers(x, w) for x in xs])
    assert watch.replays


def test_a_setting_of_the_libraries_gets_its_own_graph(compiled, watch, new, device):
    def fn(x, w):
        return torch.tanh(x @ w)

    size = 256 if device == "cuda" else 8
    fast, x, w = compiled(fn), new(size, size), new(size, size)
    for precision in ("highest", "high", "highest"):
        torch.set_float32_matmul_precision(precision)
        try:
            for _ in range(3):
                assert_close(fast(x, w), fn(x, w))
        finally:
            torch.set_float32_matmul_precision("highest")
    assert watch.graphs == 2


@needs_cuda
@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_attention_trains_as_without_replay(compiled, watch, new, kernel, dropout):
    def fn(x):
        return F.scaled_dot_product_attention(x * 0.5, x.sin(), x.cos(), dropout_p=dropout).tanh()

    def train(fast):
        torch.manual_seed(1)
        xs = [new(2, 2, 64, 64, dtype=torch.bfloat16, requires_grad=True) for _ in range(CALLS)]
        return [torch.autograd.grad(fast(x).sum(), x) for x in xs]

    with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, kernel)):
        assert_close(train(compiled(fn)), train(compiled(fn, cuda_graphs=False)))
    assert watch.replays and "failed" not in watch.reasons


@needs_cuda
def test_other_streams_replay_side_by_side(compiled, watch, new):
    fast, w, xs = compiled(layers), new(512, 512) / 20, [new(512, 512) for _ in range(40)]
    streams, results = [torch.cuda.Stream(), torch.cuda.Stream()], []
    torch.cuda.synchronize()
    for step, x in enumerate(xs):
        with torch.cuda.stream(streams[step % 2]):
            torch.cuda._sleep(100_000)
            results.append(fast(x + 1, w))
    torch.cuda.synchronize()
    assert_close(results, [layers(x + 1, w) for x in xs], rtol=1e-4, atol=1e-4)
    assert watch.graphs == 2


@needs_cuda
def test_the_user_may_capture_a_function_that_is_replayed(compiled, watch, memory, new):
    fast, x, w, graph = compiled(layers), new(), new(), torch.cuda.CUDAGraph()
    for _ in range(CALLS):
        fast(x, w)
    with torch.cuda.graph(graph):
        result = fast(x, w)
        memory.drop_idle(0)  # our own graphs may die meanwhile
    x.copy_(new())
    graph.replay()
    assert_close(result, layers(x, w))
    assert watch.replays == CALLS - 1


@needs_cuda
def test_another_thread_may_draw_and_wait_during_a_capture(compiled, watch, memory, new, monkeypatch):
    capture, drawn, waits = memory.device.capture, threading.Event(), []

    def meddle():
        total = new().sum().item()
        drawn.set()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return total

    def slow_capture(work, pool, uses_blas):
        def slow_work():
            waits.append(threads.submit(meddle))
            assert drawn.wait(10)
            threading.Event().wait(0.05)
            work()

        return capture(slow_work, pool, uses_blas)

    monkeypatch.setattr(memory.device, "capture", slow_capture)
    fast, x, w = compiled(layers), new(), new()
    with ThreadPoolExecutor(1) as threads:
        for _ in range(CALLS):
            assert_close(fast(x, w), layers(x, w))
    assert waits[0].result() and watch.replays == CALLS - 1


@needs_cuda
def test_the_profiler_sees_replayed_kernels(compiled, watch, new):
    fast, x, w = compiled(layers), new(), new()
    for _ in range(CALLS):
        fast(x, w)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        fast(x, w)
        torch.cuda.synchronize()
    assert watch.replays == CALLS and any(event.key.startswith("fused") for event in profile.key_averages())
