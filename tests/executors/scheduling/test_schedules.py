"""Every part of the kernel template, at sizes that choose it by themselves."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import nvprims
from executors.runtime.emulator.target import emulator_target
from executors.runtime.nvrtc import compile_cubin
from executors.target import Properties

BF16, F32 = torch.bfloat16, torch.float32


def with_backward(fn):
    def run(*args):
        args = [a.detach().requires_grad_() for a in args]
        y = fn(*args)
        return y, torch.autograd.grad(y, args, (torch.arange(y.numel(), device=y.device) % 7 - 2).view(y.shape).to(y))

    return run


def layer_norm(x, w, b):
    return F.layer_norm(x, w.shape, w, b)


def group_norm(x, w, b):
    return F.silu(F.group_norm(x, 4, w, b))


def rotate(x):
    low, high = (x * torch.rsqrt(x.square().mean(-1, keepdim=True))).chunk(2, -1)
    return torch.cat((-high, low), -1) + x


def channel_norm(x, w):
    return x * torch.rsqrt(x.square().mean(1, keepdim=True) + 1e-6) * w


def channels_last_norm(x, w, b):
    return F.batch_norm(x.permute(0, 3, 1, 2), None, None, w, b, training=True)


# name: function, shapes, dtype, whether to train, launches, and what one of its schedules must be like
CASES = {
    "flat": (lambda x, b: F.gelu(x + b), [(40, 512), (512,)], BF16, False, 1, lambda s: s.vector == 8),
    "flat_tail": (torch.sigmoid, [(10007,)], BF16, False, 1, lambda s: s.peeled and s.vector == 8),
    "straddling": (lambda x, c: x * c.exp(), [(9, 33, 49), (33, 1)], BF16, False, 1, lambda s: s.vector == 8),
    "transposed": (lambda x, y: x + y.t(), [(264, 320), (320, 264)], BF16, False, 1, lambda s: s.unroll == 8),
    "transposed_odd": (lambda x: x.mT.contiguous(), [(3, 128, 197)], BF16, False, 1, lambda s: s.threads_y == 16 and s.unroll == 1),
    "short_rows": (rotate, [(300, 128)], BF16, False, 1, lambda s: s.threads_x < 32 and s.threads_y > 1),
    "block_rows": (lambda x: x.softmax(-1), [(5, 4096)], F32, False, 1, lambda s: s.threads_x > 32),
    "odd_rows": (lambda x: x.softmax(-1), [(37, 197)], BF16, True, 2, lambda s: s.peeled and s.vector == 8),
    "cluster": (lambda x: x.log_softmax(-1), [(3, 50257)], BF16, False, 1, lambda s: s.cluster > 1 and s.hold == "shared"),
    "stream": (lambda x: (x.logsumexp(-1), x.var(-1), x.argmax(-1)), [(3, 40001)], F32, False, 1, lambda s: s.hold == "stream"),
    "split_row": (lambda x: (x.var(), x.argmin(), x.sum()), [(300, 1000)], F32, False, 2, lambda s: s.tiles > 1),
    "columns": (lambda x: x.sum(0), [(1000, 136)], BF16, False, 2, lambda s: s.row_blocks > 1 and s.unroll > 1),
    "across": (lambda x: x.softmax(1), [(3, 24, 100)], F32, False, 1, lambda s: s.vector == 1 and s.threads_y > 1),
    "packs": (lambda x: x.softmax(1), [(2, 150, 60, 60)], BF16, True, 2, lambda s: s.pack == 4 and s.threads_x > 1),
    "packs_alone": (lambda x: (x.logsumexp(1), x.argmax(1)), [(2, 21, 160, 162)], BF16, False, 1, lambda s: s.pack == 2 and s.threads_x == 1),
    "packs_and_columns": (channel_norm, [(5, 300, 26, 28), (300, 1, 1)], F32, True, 3, lambda s: s.pack == 4 and s.blocks_per_sm > 1),
    "packs_of_one_image": (channel_norm, [(1, 13, 300, 300), (13, 1, 1)], BF16, True, 3, lambda s: s.threads_y > 32 and s.blocks_per_sm > 1),
    "odd_packs_and_columns": (channel_norm, [(9, 100, 15, 15), (9, 100, 1, 1)], F32, True, 3, lambda s: s.pack == 1 and s.blocks_per_sm > 1),
    "odd_runs": (lambda x, y: (x * y).sum((0, 2)), [(4, 30, 1025)] * 2, BF16, False, 2, lambda s: s.peeled and s.vector == 8),
    "rows_and_columns": (layer_norm, [(1200, 1024), (1024,), (1024,)], F32, True, 3, lambda s: s.depth > 1),
    "segments": (group_norm, [(4, 16, 48, 48), (16,), (16,)], F32, True, 3, lambda s: s.hold == "shared"),
    "hoisted": (channels_last_norm, [(4, 20, 20, 64), (64,), (64,)], F32, False, 3, lambda s: s.unroll > 1),
    "three_warps": (layer_norm, [(300, 3072), (3072,), (3072,)], BF16, True, 3, lambda s: s.threads_x % 96 == 0),
    "windows": (lambda x, c: x[:, 1::2] * c.repeat_interleave(2, -1), [(9, 256), (9, 64)], BF16, False, 1, lambda s: s.vector == 8),
    "scan": (lambda x: x.sin().cumsum(-1), [(5, 9000)], F32, False, 1, lambda s: s.hold == "stream" and s.threads_x > 32),
    "scan_across": (lambda x: x.logcumsumexp(0), [(20, 300)], F32, False, 1, lambda s: s.threads_x == 1),
    "scan_in_pieces": (lambda x: x.abs().cumsum(0), [(70001,)], F32, False, 3, lambda s: s.hold == "registers"),
    "long_runs": (lambda x, a, b, c: (x - a) * b.exp() + c, [(5, 20001), (5, 1), (5, 1), (5, 1)], BF16, False, 1, lambda s: s.peeled and s.tiles == 10),
    "short_odd_rows": (lambda x: x.softmax(-1), [(300, 49)], BF16, False, 1, lambda s: s.peeled and s.vector == 4),
    "streamed_twice": (lambda x: F.layer_norm(x, x.shape[1:]), [(17, 300_008)], F32, False, 1, lambda s: s.hold == "stream" and s.cluster > 1),
    "prefetched_columns": (lambda x, y, z: (x * y + z).sum(0), [(3000, 136)] * 3, BF16, False, 2, lambda s: s.depth > 1),
    "odd_images": (lambda x: F.batch_norm(x, None, None, training=True), [(40, 64, 7, 7)], F32, True, 6, lambda s: s.vector == 4 and s.unroll > 1),
    "transposed_columns": (lambda x, y: (x * y.mT).sum((0, 1)), [(3, 328, 72), (3, 72, 328)], BF16, False, 2, lambda s: s.unroll == 8),
    "transposed_total": (lambda x, y: (x - y.mT).square().sum(), [(3, 197, 128), (3, 128, 197)], F32, False, 2, lambda s: s.tiles > 1),
    "turned_operand": (lambda x, w, b: layer_norm(x.mT, w, b), [(3, 320, 200), (320,), (320,)], BF16, True, 5, lambda s: s.unroll == 8),
    "tiny_rows": (lambda x: x / x.abs().amax(-1, keepdim=True), [(140_001, 32)], BF16, False, 1, lambda s: s.threads_x == 4 and s.unroll == 4),
    "odd_columns": (lambda x, a, b, c: x * a + b * c, [(130, 999), (999,), (999,), (999,)], BF16, False, 1, lambda s: s.vector == 1 and s.unroll == 8),
    "stencil": (lambda x: F.avg_pool2d(x, 3, 1, 1), [(2, 16, 9, 48)], BF16, True, 2, lambda s: s.vector == 8),
    "shared_windows": (lambda x: F.max_pool2d(x.relu(), 2), [(3, 8, 48, 64)], BF16, True, 2, lambda s: s.vector == 8),
    "joined_rows": (lambda x, y: torch.cat([x, y], 1).softmax(-1), [(3, 9000), (3, 12000)], BF16, False, 1, lambda s: s.hold == "shared"),
    "narrow_scatter": (lambda x, y: x.index_add(0, torch.arange(5, device=x.device) * 3, y), [(40, 33), (5, 33)], BF16, False, 2, lambda s: s.vector > 1),
    "scatter": (lambda x: x.index_add(0, torch.arange(7, device=x.device) % 3, x), [(7, 64)], F32, False, 2, lambda s: s.vector == 4),
}  # fmt: skip


def arguments(name, device):
    torch.manual_seed(0)
    return [torch.randn(shape).to(device, CASES[name][2]) for shape in CASES[name][1]]


def check(name, device, executor):
    fn, _, dtype, trains, *_ = CASES[name]
    args, wrap = arguments(name, device), with_backward if trains else lambda fn: fn
    got = wrap(nvprims.jit(fn, executor=executor, strict=True))(*args)
    exact, eager = wrap(fn)(*(a.double() for a in args)), wrap(fn)(*args)
    for ours, theirs, right in zip(*map(tree_leaves, (got, eager, exact)), strict=True):
        assert ours.dtype == theirs.dtype
        error, allowed = ((x.double() - right).norm() / right.double().norm() for x in (ours, theirs))
        assert error <= 1.5 * allowed + 1e-6
    again = wrap(nvprims.jit(fn, executor=executor, strict=True))(*args)
    if name != "scatter":
        torch.testing.assert_close(again, got, rtol=0, atol=0)


def kernels(name, device, executor):
    args = [a.requires_grad_(CASES[name][3]) for a in arguments(name, device)]
    return nvprims.explain(CASES[name][0], *args, executor=executor).kernels


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_is_as_accurate_as_eager_and_repeats_its_bits(name, device, executor):
    check(name, device, executor)


@pytest.mark.parametrize("name", CASES)
def test_takes_the_expected_launches_and_schedule(name, device, executor):
    found, (*_, launches, expected) = kernels(name, device, executor), CASES[name]
    assert len(found) == launches
    assert any(expected(kernel.schedule) for kernel in found)


@pytest.fixture
def before_hopper(monkeypatch):
    older = Properties((8, 0), 108, shared_per_multiprocessor=164 * 1024, shared_per_block=163 * 1024, max_cluster=1)
    monkeypatch.setattr("executors.driver.compile.emulator_target", lambda: emulator_target(older))


@pytest.mark.parametrize("name", CASES)
def test_compiles_for_sm_90_without_spills(name):
    for kernel in kernels(name, "cpu", "emulator"):
        assert " 0 bytes spill stores" in compile_cubin(kernel.source, (9, 0))[1]


@pytest.mark.parametrize("name", CASES)
def test_runs_without_clusters_and_compiles_for_sm_80(name, before_hopper):
    check(name, "cpu", "emulator")
    for kernel in kernels(name, "cpu", "emulator"):
        assert kernel.schedule.cluster == 1
        assert compile_cubin(kernel.source, (8, 0))[0]
