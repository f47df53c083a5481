"""Threads, streams, settings and unusual modules around a compiled function."""

import threading
import time

import torch
import torch.nn.functional as F
from torch import nn

from tests.nvprims.faults.harness import agree, assert_same, case, leaf, param, rand


def gpu_only(fn):
    fn.gpu_only = True
    return fn


@case
def another_thread_counts_during_the_first_call(compile, device):
    class Server:
        scale = 2.0

        def __init__(self):
            self.requests = 0

        def run(self, x):
            time.sleep(0.3)
            return x * self.scale

    server, x = Server(), torch.ones(4, device=device)
    compile(lambda x: x * 2.0)(x)
    fast, visitor = compile(server.run), threading.Timer(0.15, lambda: setattr(server, "requests", server.requests + 1))
    visitor.start()
    fast(x)
    visitor.join()
    server.requests += 100
    fast(x)
    assert server.requests == 101, server.requests


@case
def parameter_data_is_swapped_before_backward(compile, device):
    def use(f, w):
        loss = f(w)
        w.data = torch.zeros_like(w)
        loss.backward()
        return w.grad

    agree(compile, device, lambda w: w.exp().sum(), leaf([1.0, 1.0]), use=use)


@case
def saved_tensor_comes_back_in_another_dtype(compile, device):
    def use(f, x):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.bfloat16(), lambda t: t):
            y = f(x)
        y.backward()
        return x.grad

    agree(compile, device, lambda x: x.sin().sum(), param(64, 64), use=use, slack=2000)


@case
def lazy_module(compile, device):
    assert compile(nn.LazyLinear(4, device=device))(torch.ones(3, 5, device=device)).shape == (3, 4)


@case
def conditional(compile, device):
    agree(compile, device, lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,)) + 1, rand(4))


@case
def setting_is_changed_inside(compile, device):
    def fn(x):
        torch.set_float32_matmul_precision("medium")
        return x + 1

    fast, seen = compile(fn), []
    for _ in range(3):
        fast(torch.ones(4, device=device))
        seen.append(torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
    assert seen == ["medium"] * 3, seen


@case
@gpu_only
def precision_is_raised_around_one_product(compile, device):
    def fn(x):
        torch.set_float32_matmul_precision("highest")
        y = x @ x
        torch.set_float32_matmul_precision("high")
        return y

    x, fast = rand(512, 512).to(device), compile(fn)
    try:
        expected = fn(x)
        assert_same([fast(x), fast(x)], [expected, expected])
    finally:
        torch.set_float32_matmul_precision("highest")


def reads_after_waiting(compile, device, fn, side, ready):
    fast, a, b = compile(fn), torch.ones(2**20, device=device), torch.zeros(2**20, device=device)
    for _ in range(4):
        b.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(50_000_000)
            b.fill_(5)
            ready.record()
        assert fast(a, b)[1][0].item() == 5, "it read before the other stream had written"
        torch.cuda.synchronize()


@case
@gpu_only
def waits_for_a_stream(compile, device):
    side, ready = torch.cuda.Stream(), torch.cuda.Event()

    def fn(a, b):
        torch.cuda.current_stream().wait_stream(side)
        return a + 1, b.abs()

    reads_after_waiting(compile, device, fn, side, ready)


@case
@gpu_only
def waits_for_an_event(compile, device):
    side, ready = torch.cuda.Stream(), torch.cuda.Event()

    def fn(a, b):
        y = a.relu()
        ready.wait()
        return y, b.relu()

    reads_after_waiting(compile, device, fn, side, ready)


@case
def three_wide_norms(compile, device):
    """Its backward asks for more shared memory than an H100 has."""

    def fn(x, *affine):
        for weight, bias in zip(affine[::2], affine[1::2]):
            x = F.layer_norm(x, weight.shape, weight, bias)
        return x

    rows = 512 if device == "cuda" else 8
    agree(compile, device, fn, param(rows, 14336), *(param(14336, seed=n) for n in range(6)), slack=1000)


@case
def roll_of_one_channels_last_image(compile, device):
    x = rand(1, 8, 3, 2).contiguous(memory_format=torch.channels_last)
    agree(compile, device, lambda x: x.roll(1, 0), x, use=lambda f, x: f(x).stride()[1:])
