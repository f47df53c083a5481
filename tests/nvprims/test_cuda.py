"""CUDA graphs, streams, the profiler and autotuning, which only a GPU has."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import nvprims
from tests.nvprims.ways import Way

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def captured(step):
    """A graph of `step`, which is first warmed up on a side stream as torch advises, and what it returned."""
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph, stream=side):
        results = step()
    return graph, results


def test_a_captured_training_step_draws_a_new_mask_at_each_replay(way):
    fast, x = way.wrap(lambda a: F.dropout(a * 3, 0.5)), torch.ones(64, 256, device="cuda", requires_grad=True)

    def step():
        with way.block():
            y = fast(x)
            return y.detach(), torch.autograd.grad(y, x, torch.ones_like(y))[0]

    (graph, (y, gradient)), masks = captured(step), []
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed)
        x.detach().add_(1)
        graph.replay()
        masks.append(y != 0)
        assert_close((y, gradient), (masks[-1] * x.detach() * 6, masks[-1] * 6.0))
        assert 0.45 < masks[-1].float().mean() < 0.55
    assert torch.equal(masks[0], masks[2]) and not torch.equal(masks[0], masks[1])
    assert way.kernels


def test_a_function_may_first_be_called_during_a_capture():
    fast, x = nvprims.jit(lambda a: (a.asinh() * 2).sum(0), strict=True), torch.randn(3000, 24, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = fast(x)
    x.add_(1)
    graph.replay()
    assert_close(y, (x.asinh() * 2).sum(0), rtol=1e-4, atol=1e-3)


def test_kernels_run_on_the_current_stream(way):
    fast, x, side = way(lambda a: a * 2 + 1), torch.zeros(1 << 16, device="cuda"), torch.cuda.Stream()
    fast(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(50_000_000)  # on any other stream, the kernel would run before the fill
        x.fill_(3)
        y = fast(x)
    side.synchronize()
    assert (y == 7).all()


@pytest.mark.parametrize("name", ["jit", "mode"])
def test_many_threads_with_their_own_streams_share_one_function(name):
    def fn(x):
        return (x - x.mean(0)).square().sum(0)  # column sums, which need scratch memory

    fast = Way(name, "nvprims", strict=True)(fn)

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = (torch.arange(4096.0 * 64, device="cuda") + number).sin().view(4096, 64).mul(number).requires_grad_()
            results = [(y := f(x), torch.autograd.grad(y.sum(), x)) for f in [fn, *[fast] * 8]]
            assert_close(results[1:], results[:1] * 8, rtol=1e-4, atol=1e-4)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(1, 13)))


def test_the_profiler_shows_what_a_kernel_fuses(way):
    fast, x = way(lambda a: F.gelu(a).softmax(-1)), torch.randn(64, 256, device="cuda")
    fast(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        fast(x)
        torch.cuda.synchronize()
    name = way.kernels[0].name
    assert "gelu" in name and "softmax" in name
    assert name in [event.name for event in profile.events()]


@pytest.mark.parametrize("name", ["jit", "backend"])
def test_autotuning_shows_progress_changes_nothing_and_remembers(name, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("NVPRIMS_CACHE_DIR", str(tmp_path))
    for first in (True, False):
        x, state = torch.ones(2000, 1000, device="cuda"), torch.cuda.get_rng_state()
        Way(name, "nvprims", autotune=3)(lambda a: a.add_(a.sum(1, keepdim=True)))(x)
        assert (x == 1001).all() and torch.equal(state, torch.cuda.get_rng_state())
        assert ("tuning" in capsys.readouterr().err) == first


def test_cpu_scalars_fuse_beside_cuda_tensors(way):
    x, scale = torch.randn(100, device="cuda"), torch.tensor(2.0)
    fast = way(lambda a, s: (a * s).sin())
    for _ in range(2):
        assert_close(fast(x, scale.add_(1)), (x * scale).sin())
    assert way.kernels and not way.unfused


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_kernels_run_on_their_tensors_device(way):
    fast = way(lambda a: (a * 2).sum(0))
    for index in (0, 1, 0):
        x = torch.ones(8, 8, device=f"cuda:{index}")
        assert_close(fast(x), (x * 2).sum(0))
    assert torch.cuda.current_device() == 0
