import copy
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from queue import Queue

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nvprims
from executors.cache import BoundedCache
from executors.program import Unsupported
from nvprims.deferred import batch, interceptor, queue

pytestmark = pytest.mark.filterwarnings("error:nvprims")


@pytest.fixture
def deferring():
    """The aten executor defers as the others do, and compiles nothing."""
    return lambda **options: nvprims.TorchRefsNvfuserMode(**{"executor": "aten", "min_bytes": 0, **options})


@pytest.fixture
def x(device):
    torch.manual_seed(0)
    return torch.randn(6, 8, device=device)


def left_to_pytorch(mode):
    return [fallback.operation for fallback in mode.report.fallbacks]


def test_a_chain_becomes_one_kernel_that_writes_only_the_live_result(x, executor):
    with nvprims.TorchRefsNvfuserMode(executor=executor, min_bytes=0) as mode:
        y = ((x * 2).sin() + x).relu()
    assert type(y) is torch.Tensor
    assert_close(y, ((x * 2).sin() + x).relu())
    (graph,) = mode.report.graphs
    assert len(graph.outputs) == 1
    assert len(mode.report.kernels) == 1
    assert not mode.report.fallbacks


READERS = {
    "tolist": lambda t: t.tolist(),
    "item": lambda t: t[0, 0].item(),
    "numpy": lambda t: t.cpu().numpy().tolist(),
    "asarray": lambda t: numpy.asarray(t.cpu()).tolist(),
    "repr": repr,
    "format": lambda t: f"{t} {t[0, 0]:.3f}",
    "bool": lambda t: bool(t[0, 0] > 0),
    "floats in a list": lambda t: torch.tensor([t[0, 0], t[0, 1]]).tolist(),
    "ints in a list": lambda t: torch.tensor(list((t[0] * 9).long())).tolist(),
    "bools in a list": lambda t: torch.tensor(list(t.view(-1) > 1)).tolist(),
    "pickle": lambda t: pickle.loads(pickle.dumps(t)).tolist(),
    "deepcopy": lambda t: copy.deepcopy(t).tolist(),
    "dlpack": lambda t: torch.from_dlpack(t).tolist(),
    "capsule": lambda t: torch.from_dlpack(torch.utils.dlpack.to_dlpack(t)).tolist(),
    "storage": lambda t: t.untyped_storage().tolist(),
    "sparse": lambda t: t.to_sparse().to_dense().tolist(),
    "matmul": lambda t: (t @ t.t()).tolist(),
    "nonzero": lambda t: (t > 0).nonzero().tolist(),
    "other dtype": lambda t: (t.view(torch.int32) >> 3).tolist(),
    "split points": lambda t: [len(a) for a in t.tensor_split((t[0, :2] * 0).long().cpu() + 2)],
}


@pytest.mark.parametrize("name", READERS)
def test_reading_sees_finished_results(name, x, deferring):
    with deferring():
        seen = READERS[name](x * 2 + 1)
    assert seen == READERS[name](x * 2 + 1)


def test_reading_inside_a_custom_backward_sees_finished_results(x, deferring):
    seen = []

    class Spy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a):
            return a.clone()

        @staticmethod
        def backward(ctx, grad):
            seen.append(grad.tolist())
            return grad

    with deferring():
        (Spy.apply(x.requires_grad_()) * 3).sum().backward()
    assert seen == [[[3.0] * 8] * 6]


def test_another_thread_that_lists_a_tensor_sees_finished_results(x, deferring):
    seen = []
    with deferring():
        y = x + 1
        thread = threading.Thread(target=lambda: seen.append(y.tolist()))
        thread.start()
        thread.join()
    assert seen == [(x + 1).tolist()]


def test_a_tensor_that_is_handed_to_another_thread_is_finished(x, deferring):
    inbox = Queue()
    with ThreadPoolExecutor(2) as pool, deferring():
        waiting = pool.submit(lambda: inbox.get() + 1)
        submitted = pool.submit(torch.neg, x * 2).result()
        inbox.put(x * 3)
        queued = waiting.result()
    assert_close((submitted, queued), (x * -2, x * 3 + 1))


def test_a_data_loader_forks_with_nothing_deferred(x, deferring):
    rows = torch.utils.data.DataLoader(numpy.eye(2), num_workers=1, multiprocessing_context="fork", timeout=60)
    with deferring():
        y = x * 2
        assert [row.tolist() for row in rows] == [[[1, 0]], [[0, 1]]]
    assert_close(y, x * 2)


def test_numpy_may_write_to_an_input_after_the_call(deferring):
    array = numpy.ones(5, dtype="float32")
    with deferring():
        y = torch.from_numpy(array) * 2
        array[:] = 7
    assert y.tolist() == [2.0] * 5


def test_an_eager_write_waits_for_deferred_reads(x, deferring):
    expected = x * 2
    with deferring(skip_ops=["aten.zero_"]):
        y = x * 2
        x.zero_()
    assert_close(y, expected)


def test_changing_a_tensors_metadata_does_not_change_a_deferred_call(x, deferring):
    expected = x * 2
    with deferring():
        y = x * 2
        x.t_()
        x.data = torch.zeros(3, device=x.device)
        y.unsqueeze_(0)
    assert_close(y, expected[None])


def test_views_of_results_see_later_writes(x, deferring):
    def program():
        y = x + 1
        row, flat = y[2], y.view(-1)
        y[:, 1::2].mul_(3)
        row.zero_()
        return flat, y.t() - 1, row

    with deferring() as mode:
        got = program()
    assert_close(got, program())
    assert len(mode.report.graphs) == 1


def test_a_program_for_overlapping_inputs_is_not_reused_at_other_offsets(device, deferring):
    def program(start):
        memory = torch.arange(32.0, device=device)
        with deferring():
            memory[:8].add_(100)
            return memory[start : start + 8] * 1

    assert program(4).tolist() == [104, 105, 106, 107, 8, 9, 10, 11]
    assert program(8).tolist() == list(range(8, 16))


def test_an_exception_leaves_finished_results_and_torch_as_it_was(x, deferring):
    before = dict(vars(torch.Tensor))
    with pytest.raises(KeyError), deferring():
        y = x + 1
        raise KeyError
    assert_close(y, x + 1)
    assert dict(vars(torch.Tensor)) == before


@pytest.mark.parametrize("strict", [False, True])
def test_a_bad_call_raises_pytorchs_error_at_its_own_line(x, deferring, strict):
    with deferring(strict=strict):
        y = x + 1
        with pytest.raises(RuntimeError, match="must match the size"):
            y + y.t()
        with pytest.raises(IndexError):
            y.sum(5)
        with pytest.raises(RuntimeError, match="alpha"):
            y.long().add(1, alpha=0.5)
    assert_close(y, x + 1)


def test_writing_to_an_overlapping_operand_raises_as_in_eager(x, deferring):
    with deferring(), pytest.raises(RuntimeError, match="single memory location"):
        x.view(-1)[1:].add_(x.view(-1)[:-1])


@pytest.mark.parametrize("write", [lambda a: a.add_(1), lambda a: torch._foreach_add_([a], 1.0)])
def test_autograd_notices_a_write_to_a_saved_tensor(x, deferring, write):
    with deferring():
        y = x.requires_grad_().exp()
        with torch.no_grad():
            write(y)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_a_dropped_result_is_freed_before_the_flush_and_nothing_is_kept_after(x, deferring):
    source = x.clone()
    with deferring() as mode:
        middle = source + 1
        memories = [weakref.ref(torch._C.TensorBase.untyped_storage(a)) for a in (middle, source)]
        result = middle * 2
        del middle, source
        assert [memory() is None for memory in memories] == [True, False]
    gc.collect()
    assert memories[1]() is None
    assert len(mode.report.graphs) == 1
    assert_close(result, (x + 1) * 2)


def test_a_repeated_sequence_traces_nothing(x, deferring, monkeypatch):
    def step(a, rate):
        with deferring():
            return (a * rate).softmax(1).add(a, alpha=rate)

    step(x, 0.5)
    monkeypatch.setattr(interceptor, "probe", None)
    monkeypatch.setattr(queue, "fuse", None)
    assert_close(step(x + 1, 0.25), ((x + 1) * 0.25).softmax(1).add(x + 1, alpha=0.25))


def test_small_work_runs_eagerly_unless_it_uses_a_deferred_result(x, deferring):
    large = x.repeat(100, 1)
    with deferring(min_bytes=large.nbytes) as mode:
        small = x.cos()
        total = large.sin().sum(0).tanh()
    assert left_to_pytorch(mode) == ["aten.cos.default"]
    assert "min_bytes" in mode.report.fallbacks[0].reason
    assert len(mode.report.graphs) == 1
    assert_close((small, total), (x.cos(), large.sin().sum(0).tanh()))


def test_a_library_call_on_other_tensors_does_not_cut_the_queue(x, deferring):
    with deferring() as mode:
        y = x.sin()
        product = x @ x.t()
        y = y.cos()
    assert len(mode.report.graphs) == 1
    assert [fallback.library for fallback in mode.report.fallbacks] == [True]
    assert_close((y, product), (x.sin().cos(), x @ x.t()))


@pytest.mark.parametrize("name", ["torch.sin", "aten.sin.default", "aten.sin", "prims.sin.default"])
def test_skip_ops_leaves_a_call_to_pytorch(x, deferring, name):
    with deferring(skip_ops=[name], strict=True) as mode:
        y = torch.sin(x + 1).exp()
    assert left_to_pytorch(mode) == ["aten.sin.default"]
    assert_close(y, torch.sin(x + 1).exp())


def test_strict_refuses_a_library_call_at_its_line(x, deferring):
    with deferring(strict=True):
        y = x + 1
        with pytest.raises(Unsupported, match="aten.mm"):
            y @ y.t()
    assert_close(y, x + 1)


def test_the_innermost_mode_decides(x, deferring):
    with deferring() as outer:
        a = x + 1
        with deferring(skip_ops=["torch.sin"]) as inner:
            b = torch.sin(a) * 2
        c = torch.sin(b)
    assert (left_to_pytorch(outer), left_to_pytorch(inner)) == ([], ["aten.sin.default"])
    assert_close(c, torch.sin(torch.sin(x + 1) * 2))


@pytest.mark.filterwarnings("error:Dynamo")
def test_torch_compile_does_not_compile_the_mode_itself(x, deferring):
    graphs = []
    compiled = torch.compile(lambda a: a.sin() * 2, backend=lambda gm, inputs: graphs.append(gm) or gm)
    with deferring() as mode:
        y = compiled(x + 1)
    assert_close(y, (x + 1).sin() * 2)
    assert (len(graphs), len(mode.report.graphs)) == (0, 1)


def test_torch_func_transforms_give_eagers_results(x, deferring):
    per_sample = torch.vmap(torch.func.grad(lambda a: (a.sin() * a).sum()))
    with deferring():
        got = per_sample(x + 1), torch.func.jvp(torch.exp, (x + 1,), (x,))
    assert_close(got, (per_sample(x + 1), torch.func.jvp(torch.exp, (x + 1,), (x,))))


def test_inference_mode_fuses_composite_operators(x, deferring):
    with torch.inference_mode(), deferring(strict=True):
        y = F.layer_norm(x.t().contiguous().to(torch.float64), (6,)).flatten()
    assert_close(y, F.layer_norm(x.t().double(), (6,)).flatten())


def test_random_numbers_follow_the_seed_at_the_time_of_the_call(x, deferring):
    with deferring():
        torch.manual_seed(1)
        first, other = torch.rand_like(x), torch.rand_like(x)
        torch.manual_seed(1)
        second = torch.rand_like(x)
    assert torch.equal(first, second)
    assert not torch.equal(first, other)


def test_a_checkpoint_draws_the_same_mask_twice(x, deferring, executor):
    with deferring(executor=executor):
        y = checkpoint(lambda a: F.dropout(a, 0.5), x.requires_grad_(), use_reentrant=False)
        y.sum().backward()
    assert 0 < (y == 0).sum() < y.numel()
    assert_close(x.grad, (y != 0) * 2.0)


def test_eager_numerics_give_eagers_dropout_mask(x, deferring):
    torch.manual_seed(3)
    with deferring(numerics="eager"):
        y = F.dropout(x + 1, 0.5)
    torch.manual_seed(3)
    assert_close(y, F.dropout(x + 1, 0.5))


def test_kernels_that_conjugate_internally_stay_right(device, deferring):
    a = torch.randn(3, 3, dtype=torch.complex128, device=device)
    with deferring():
        inverse = torch.linalg.pinv(a * 2)
    assert_close(inverse, torch.linalg.pinv(a * 2))


def test_a_sequence_that_fails_to_compile_runs_unfused(x, deferring, monkeypatch):
    def fail(*args):
        raise RuntimeError("planted")

    monkeypatch.setattr(batch, "compile_graph", fail)
    with pytest.warns(UserWarning, match="planted"), deferring() as mode:
        y = torch.var_mean((x.atan() * 1.5)[1:].add_(x[0], alpha=2.0), 0)
    assert_close(y, torch.var_mean((x.atan() * 1.5)[1:] + 2 * x[0], 0))
    assert all("planted" in fallback.reason for fallback in mode.report.fallbacks)


def test_a_long_sequence_is_cut_into_bounded_programs(x, deferring):
    with deferring() as mode:
        y = x.long()
        for _ in range(queue.MAX_CALLS + 5):
            y = y + 1
    assert len(mode.report.graphs) == 2
    assert_close(y, x.long() + queue.MAX_CALLS + 5)


def test_the_caches_are_bounded():
    cache = BoundedCache(8)
    for i in range(100):
        cache.store(i, i)
    assert 99 in cache
    assert len(cache) <= 8


@pytest.mark.parametrize(
    "options, error",
    [
        ({"executor": "fast"}, ValueError),
        ({"min_bytes": -1}, ValueError),
        ({"numerics": "exact"}, ValueError),
        ({"skip_ops": "torch.sin"}, TypeError),
        ({"skip_ops": [torch.sin]}, TypeError),
    ],
)
def test_bad_options_are_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        nvprims.TorchRefsNvfuserMode(**options)
