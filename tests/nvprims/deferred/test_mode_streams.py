import pytest
import torch
from torch.testing import assert_close

import nvprims
from nvprims.deferred import barriers

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="streams need a GPU")]


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(1 << 20, device="cuda")


def fusing():
    return nvprims.TorchRefsNvfuserMode(min_bytes=0)


@pytest.mark.parametrize(
    "call",
    [
        torch.cuda.synchronize,
        torch.accelerator.synchronize,
        lambda: torch.cuda.current_stream().synchronize(),
        lambda: torch.cuda.Event().record(),
        lambda: torch.cuda.Stream().wait_stream(torch.cuda.current_stream()),
    ],
)
def test_stream_calls_launch_what_is_deferred(x, call):
    with fusing():
        y = x + 1
        call()
        assert not any(queue.record for queue in barriers.BARRIERS.holders)
    assert_close(y, x + 1)


def test_forward_and_backward_on_a_side_stream(x):
    side = torch.cuda.Stream()
    with fusing():
        a = x.requires_grad_() * 2
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(10_000_000)
            b = a.sin()
        torch.cuda.current_stream().wait_stream(side)
        (b * 3).sum().backward()
    assert_close(x.grad, 6 * (x.detach() * 2).cos())


def test_a_captured_graph_replays_fused_work_with_new_random_numbers(x):
    graph = torch.cuda.CUDAGraph()
    with fusing():
        y = x.sin() + 1
    with fusing(), torch.cuda.graph(graph):
        y = x.sin() + 1
        noise = torch.rand_like(x)
    x.mul_(2)
    graph.replay()
    first = noise.clone()
    graph.replay()
    assert_close(y, x.sin() + 1)
    assert not torch.equal(first, noise)


def test_a_graph_is_replayed_inside_the_block_with_new_random_numbers(x):
    graph, draws = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        noise = torch.rand_like(x) + x
    with fusing():
        x.zero_()
        for _ in range(3):
            graph.replay()
            draws.append(noise * 1)
    assert all(0 <= draw.min() < draw.max() <= 1 for draw in draws)
    assert not torch.equal(draws[0], draws[1]) and not torch.equal(draws[1], draws[2])
