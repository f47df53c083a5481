"""What is captured, when, and in how much memory."""

import gc

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import nvprims
from executors.launching.executable import Allocate, Call, Executable, Free, Launch, Layout, Pointer, Tensor
from executors.replay import costs, replayer, wrapper
from executors.replay import memory as bounds
from executors.target import Properties
from nvprims.backend import nvprims_backend

pytestmark = pytest.mark.gpu


def deep(x, w):
    for _ in range(12):
        x = torch.tanh(x @ w)
    return x


def shallow(x, w):
    return torch.tanh(x @ w)


@pytest.fixture
def jit(executor, watch):
    return lambda fn, **options: nvprims.jit(fn, executor=executor, **{"cuda_graphs": True, **options})


@pytest.fixture
def new(device):
    return lambda *shape: torch.randn(shape or (8, 8), device=device) / 4


def repeat(fn, *args, times=4):
    return [fn(*args) for _ in range(times)][-1]


@pytest.mark.parametrize(
    ("fn", "cuda_graphs", "reason"),
    [(deep, None, ""), (shallow, None, "too little"), (shallow, True, ""), (deep, False, "cuda_graphs is False")],
)
def test_the_option_decides(compiled, watch, new, fn, cuda_graphs, reason):
    x, w = new(), new()
    assert_close(repeat(compiled(fn, cuda_graphs=cuda_graphs), x, w), fn(x, w))
    (note,) = watch.notes
    assert note.replays == (0 if reason else 3) and reason in watch.reasons


@pytest.mark.parametrize(("mode", "replays"), [("reduce-overhead", 3), ("default", 0)])
def test_reduce_overhead_asks_for_graphs(watch, new, executor, mode, replays):
    def backend(graph, inputs, **settings):  # `torch.compile` takes no options beside a mode
        return nvprims_backend(graph, inputs, options={"executor": executor}, **settings)

    torch.compiler.reset()
    x, w = new(), new()
    assert_close(repeat(torch.compile(shallow, backend=backend, mode=mode), x, w), shallow(x, w))
    assert watch.replays == replays


def test_an_unknown_mode_is_an_error_that_lists_the_known_ones(new):
    torch.compiler.reset()
    with pytest.raises(Exception, match="no mode 'quick'; it has default, reduce-overhead, max-autotune, max-a"):
        torch.compile(shallow, backend=nvprims_backend, mode="quick")(new(), new())


def test_the_report_says_what_was_replayed_and_why_not(compiled, new):
    fast, x, w = compiled(lambda x, w: torch.linalg.inv(shallow(x, w)).cos()), new(), new().requires_grad_()
    with nvprims.record() as report:
        fast(x, w)
    assert "linalg_inv_ex.default, which may need the host" in str(report) and "captured" not in str(report)
    with nvprims.record() as report:
        for _ in range(6):
            fast(x, w).sum().backward()
    assert all("CUDA graphs: " in half for half in str(report).split("\nbackward: "))


@pytest.mark.parametrize("cuda_graphs", [True, False])
def test_the_mode_takes_the_option_too(watch, executor, new, cuda_graphs):
    x, w = new(), new()
    for _ in range(6):
        with nvprims.TorchRefsNvfuserMode(executor=executor, min_bytes=0, cuda_graphs=cuda_graphs):
            result = shallow(x, w) * 2
        assert_close(result, shallow(x, w) * 2)
    assert watch.notes and bool(watch.replays) == cuda_graphs


def test_a_functions_report_tells_of_its_replays(jit, new):
    fast, x, w = jit(shallow), new(), new().requires_grad_()
    fast(x, w)
    assert str(fast.report).count("not replayed: its shapes and inputs have not recurred yet") == 2
    for _ in range(5):
        fast(x, w).sum().backward()  # not the layout of cotangent that backward was first built for
    assert str(fast.report).count("CUDA graphs: 1 captured") == 2 and "not replayed" not in str(fast.report)


@pytest.mark.parametrize(("rows", "width", "pays"), [(1, 2048, True), (200, 768, True), (16384, 2048, False)])
def test_by_default_only_a_step_that_waits_for_the_host_is_replayed(rows, width, pays):
    activation, weight = (Layout((n, width), (width, 1), torch.bfloat16) for n in (rows, width))
    steps = []
    for x in range(1, 41, 2):
        product = Call("matmul", "aten.mm.default", ((Tensor(x), Tensor(0)), ()), (x + 1,), (activation,), None)
        launch = Launch(0, 1, "=QQ", (Pointer(x + 1), Pointer(x + 2, True)))
        steps += [product, Allocate(x + 2, activation, None), launch, Free((x, x + 1))]
    cost = costs.estimate(Executable(2, tuple(steps), (Tensor(41),), (), (), ()), [weight, activation], Properties())
    assert costs.is_host_bound(cost) == pays


def test_only_shapes_that_recur_are_captured(compiled, watch, new):
    fast, w = compiled(shallow, dynamic=True), new()
    for rows in [*range(10, 20), *[5, 6] * 5]:
        x = new(rows, 8)
        assert_close(fast(x, w), shallow(x, w))
        assert watch.graphs == 0 or rows < 10
    assert watch.graphs == 2


def test_shapes_that_recur_train_by_default_in_bounded_memory(compiled, watch, memory, new, monkeypatch):
    monkeypatch.setattr(wrapper, "MOST_SHAPES", 2)
    monkeypatch.setattr(wrapper, "_RECURRENCES_BY_DEFAULT", 3)
    fast, w = compiled(deep, cuda_graphs=None, dynamic=True), new().requires_grad_()
    for rows in [20, 21, 22] * 7:
        x = new(rows, 8)
        assert_close(*(torch.autograd.grad(fn(x, w).sum(), w) for fn in (fast, deep)), rtol=1e-4, atol=1e-4)
    assert watch.graphs == 4 and "beyond the first 2" in watch.reasons


def test_layers_that_share_a_program_get_a_graph_each_and_share_a_pool(jit, watch, memory, new, monkeypatch):
    monkeypatch.setattr(costs, "free_copy_bytes", lambda *args: 0)  # as for large weights
    fast, weights = jit(shallow), [nn.Parameter(new(), requires_grad=False) for _ in range(3)]
    for _ in range(4):
        before = watch.replays
        for w in weights:
            x = new()
            assert_close(fast(x, w), shallow(x, w))
    assert (watch.graphs, watch.replays - before, len(memory._pools)) == (3, 3, 1)


def test_a_large_cache_that_moves_gets_a_new_graph_and_is_never_copied(jit, watch, new, monkeypatch):
    monkeypatch.setattr(costs, "free_copy_bytes", lambda *args: 0)
    fast, caches = jit(lambda cache: cache.add_(1).sum()), [new() for _ in range(3)]
    for cache in caches:
        expected = cache + 4
        assert_close(repeat(fast, cache), expected.sum())
        assert_close(cache, expected)
    assert (watch.graphs, watch.replays) == (3, 9)


def test_forwards_that_never_get_their_backward_make_only_so_many_graphs(jit, watch, new, monkeypatch):
    monkeypatch.setattr(replayer, "MOST_GRAPHS", 2)
    fast, x, w = jit(deep), new(), new().requires_grad_()
    results = [fast(x, w) for _ in range(12)]
    assert_close(results, [deep(x, w)] * 12)
    assert watch.graphs == 2 and "2 graphs already" in watch.reasons


def test_graphs_keep_to_their_share_of_memory(jit, watch, memory, new, monkeypatch):
    monkeypatch.setattr(memory.device, "total_bytes", 256)
    x, w = new(), new()
    assert_close(repeat(jit(deep), x, w), deep(x, w))
    assert not memory.held_bytes and "more memory" in watch.reasons


@pytest.mark.parametrize("how", ["the function dies", "it is idle", "on request"])
def test_memory_is_given_back(jit, watch, memory, new, device, monkeypatch, how):
    def reserved():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    size = 1024 if device == "cuda" else 8
    fast, x, w = jit(deep), new(size, size), new(size, size)
    repeat(fast, x, w)
    held, before = memory.held_bytes, reserved()
    if how == "the function dies":
        del fast
    elif how == "it is idle":
        monkeypatch.setattr(bounds, "IDLE", 4)
        monkeypatch.setattr(bounds, "IDLE_WHEN_SHORT", 4)
        for _ in range(8):
            memory.count_call()
    else:
        nvprims.release_cuda_graphs()
    after = reserved()
    assert held and not memory.held_bytes
    assert device == "cpu" or after <= before - held


def test_results_may_go_into_the_users_tensors(jit, watch, new):
    fast, w = jit(shallow), new()
    for _ in range(5):
        x, out = new(), new()
        fast.into(out, x, w)
        assert_close(out, shallow(x, w))
    assert watch.replays == 3
