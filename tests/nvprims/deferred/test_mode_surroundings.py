"""Torch's settings, compiled functions and higher-order operators in the mode."""

import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention
from torch.testing import assert_close

import nvprims


@pytest.fixture
def fusing(executor):
    return lambda **options: nvprims.TorchRefsNvfuserMode(executor=executor, min_bytes=0, **options)


@pytest.fixture
def x(device):
    torch.manual_seed(0)
    return torch.randn(6, 8, device=device)


@pytest.mark.gpu
def test_a_scatter_is_not_atomic_once_determinism_is_asked_for(x, fusing):
    index, atomic = torch.tensor([0, 1, 0, 1, 2, 2], device=x.device), []
    try:
        for deterministic in (False, True, False):
            with fusing() as mode:
                torch.use_deterministic_algorithms(deterministic)
                y = x.index_add(0, index, x)
                torch.use_deterministic_algorithms(not deterministic)  # before the flush, and after the call
            atomic.append(any("atomic" in kernel.source.rpartition("Params")[2] for kernel in mode.report.kernels))
            assert_close(y, x.index_add(0, index, x))
    finally:
        torch.use_deterministic_algorithms(False)
    assert atomic == [True, False, True]


def test_fusible_strictness_allows_only_library_calls(x, fusing):
    with fusing(strict="fusible") as mode:
        y = (x.sin() @ x.t()).cos()
        with pytest.raises(nvprims.Unsupported, match="nonzero"):
            y.nonzero()
    assert_close(y, (x.sin() @ x.t()).cos())
    assert len(mode.report.kernels) == 2


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_function_is_compiled_again_after_the_block(x, fusing, fullgraph):
    runs = []

    def backend(graph, inputs):
        return lambda *args: runs.append(graph) or graph(*args)

    torch.compiler.reset()
    compiled = torch.compile(lambda a: a.sin() * 2, backend=backend, fullgraph=fullgraph)
    for done in range(2):
        with fusing() as mode:
            y = compiled(x)
        assert len(runs) == done and len(mode.report.kernels) == 1
        assert_close(y, compiled(x))
    assert len(runs) == 2


def test_that_holds_if_dynamo_is_first_imported_in_the_block():
    script = """if True:
        import torch, nvprims
        graphs = []
        with nvprims.TorchRefsNvfuserMode():
            compiled = torch.compile(lambda a: a * 2, backend=lambda graph, inputs: graphs.append(graph) or graph)
            compiled(torch.ones(2))
        compiled(torch.ones(2))
        assert len(graphs) == 1
    """
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[3], check=True, timeout=120)


def gradients(fn, x, block):
    a, weight = x.clone().requires_grad_(), x[0].clone().requires_grad_()
    with block:
        y = fn(a * 2, weight.exp()).cos()
        y.sum().backward()
    return y, a.grad, weight.grad


@pytest.mark.filterwarnings("ignore")
@pytest.mark.gpu
def test_cond_differentiates_what_its_branches_close_over(x, fusing):
    def branch(a, weight):
        return torch.cond(a.sum() > -99, lambda b: b.sin() * weight, lambda b: b.cos(), (a,))

    mode = fusing()
    assert_close(gradients(branch, x, mode), gradients(branch, x, torch.enable_grad()))
    assert mode.report.forward.kernels and mode.report.backward.kernels


@pytest.mark.filterwarnings("ignore")
@pytest.mark.gpu
def test_flex_attention(x, fusing):
    def attend(a, bias):
        q = a.repeat(1, 2)[None, None]
        return flex_attention(q, q, q + 1, lambda score, b, h, i, j: score + bias[j])

    def run(block):
        if x.is_cuda:  # on the CPU it has no backward
            return gradients(attend, x, block)
        with block:
            return attend(x * 2, x[0].exp()).cos()

    mode = fusing()
    assert_close(run(mode), run(torch.enable_grad()), rtol=1e-4, atol=1e-4)
    assert mode.report.kernels


def test_blocks_of_generators_may_end_in_any_order(x, fusing):
    def waves(k):
        with fusing():
            yield (x * k).sin()

    first, second = waves(1), waves(2)
    with nvprims.record() as report:
        results = [next(first), next(second), *first, *second]
    assert_close(results, [x.sin(), (x * 2).sin()])
    assert report.kernels and not torch._C._len_torch_dispatch_stack()


def test_threads_may_share_a_mode(x, fusing):
    mode, entered, left, results = fusing(), threading.Event(), threading.Event(), []

    def later():
        with mode:
            entered.set()
            left.wait()
            y = x.cos()
        results.extend([y, torch._C._len_torch_dispatch_stack()])

    with mode:
        (thread := threading.Thread(target=later)).start()
        entered.wait()
    depth = torch._C._len_torch_dispatch_stack()
    left.set()
    thread.join()
    assert_close([*results, depth], [x.cos(), 0, 0])
    assert mode.report.kernels
