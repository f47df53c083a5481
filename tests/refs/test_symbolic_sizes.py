"""The operators of real models take batches and lengths that change by one trace, forward and backward."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import nvprims
from prims.sizes import Symbols
from prims.sizes.size import bounds
from prims.sizes.symint import from_torch, to_torch

# Odd and even, multiples of 8 and not, and either of the two the larger.
SIZES = [(3, 13), (12, 9), (5, 32), (2, 19), (11, 11)]
torch.manual_seed(0)
ATTENTION = nn.MultiheadAttention(8, 2, batch_first=True).double()
CELLS = nn.LSTMCell(8, 8).double(), nn.GRUCell(8, 8, bias=False).double()


def masked_attention(x):
    return ATTENTION(x, x, x, key_padding_mask=(x[..., 0] > 1) & (torch.arange(x.shape[1]) > 0))[0]


def bags(x):
    batch, length, _ = x.shape
    return F.embedding_bag(x.argmax(2).flatten(), x[0, :8], torch.arange(batch) * length, mode="mean")


ON_SEQUENCES = {
    "batched product": lambda x: x @ x.mT,
    "product with a shared operand": lambda x: (x @ x[0].T) + (x[0] @ x.mT) + (x[:1] @ x.mT) + (x @ x[:1].mT),
    "product with a vector": lambda x: x @ x[0, 0] + x[0, 0] @ x.mT,
    "attention by products": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "multihead attention": masked_attention,
    "cells": lambda x: CELLS[1](CELLS[0](x[:, 0], (x[:, 1], x[:, 2]))[0], x[:, 3]),
    "embedding bags": bags,
    "searchsorted": lambda x: x * torch.searchsorted(x[0, :, 0].sort()[0], x + 1e-3),
    "take_along_dim": lambda x: x.take_along_dim(x[:1].argsort(1), 1),
    "one_hot": lambda x: x * F.one_hot(x.argmax(1), x.shape[1]).mT,
    "slices and diff": lambda x: x.diff(dim=1).sum(1) + x[:, 1::2].sum(1),
    "diagonals": lambda x: x.diagonal(1).sum() + (x[0] @ x[0].T).trace(),
    "unfold": lambda x: x.unfold(1, 3, 2) * 2,
    "padding to a multiple": lambda x: F.pad(x, (0, 0, 0, -x.shape[1] % 8)) + 1,
    "pooling": lambda x: F.max_pool1d(x.mT, 3, 2, 1, ceil_mode=True),
    "pooling over the whole length": lambda x: F.max_pool1d(x.mT, x.shape[1]) + F.avg_pool1d(x.mT, x.shape[1]),
    "linspace": lambda x: x.mT * torch.linspace(0, x.shape[1] - 1, x.shape[1], dtype=x.dtype),
    "repeat": lambda x: x[0, 0].repeat(*x.shape[:2], 1) * x,
    "a band": lambda x: (x @ x.mT).tril(12).triu(-12),
    "soft targets": lambda x: F.cross_entropy(x.mT, x.mT.cos().softmax(1), x[0, 0].detach().abs(), label_smoothing=0.1),
    "soft targets, unreduced": lambda x: F.cross_entropy(x, x.cos().softmax(1), reduction="none"),
    "weighted binary loss": lambda x: F.binary_cross_entropy(x.sigmoid(), x.detach().cos().abs(), x[0].detach().abs()),
    "topk": lambda x: x.topk(3, 1)[0],
    "fft": lambda x: torch.fft.irfft(torch.fft.rfft(x, 2 * x.shape[1], 1) * 2, dim=1),
}
ON_IMAGES = {
    "convolution": lambda x: F.conv_transpose2d(F.conv2d(x, x[:, :, :3, :3] * 2, None, 2, 1), x[:, :, :2, :2] * 2),
    "max pooling": lambda x: F.max_pool2d(x, 3, 2, 1),
    "average pooling": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
    "pooling over the whole image": lambda x: F.avg_pool2d(x, x.shape[2:]) + F.max_pool2d(x, kernel_size=x.shape[2:]),
    "adaptive average pooling": lambda x: F.adaptive_avg_pool2d(x, (3, 4)),
    "adaptive max pooling": lambda x: F.adaptive_max_pool2d(x, 3) + F.adaptive_max_pool2d(x, 1),
    "nearest by a factor": lambda x: F.interpolate(x, scale_factor=(2, 3)),
    "nearest to a size": lambda x: F.interpolate(x[..., ::2, ::2], x.shape[2:], mode="nearest-exact"),
    "bilinear by a factor": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "bilinear by a fraction": lambda x: F.interpolate(x, scale_factor=(0.5, 1.5), mode="bilinear"),
    "antialiased to a size": lambda x: F.interpolate(x, (8, 40), mode="bicubic", antialias=True),
    "bicubic to a size": lambda x: F.interpolate(x, (7, 6), mode="bicubic", align_corners=True),
}


def check(function, shapes, executor="aten"):
    jitted = nvprims.jit(function, executor=executor, dynamic=True)
    for number, shape in enumerate(shapes):
        x = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0), requires_grad=True)
        with nvprims.record() as report:
            result = jitted(x)
            gradient = torch.autograd.grad(result.sin().sum(), x)
        expected = function(x)
        torch.testing.assert_close(result, expected, check_stride=True)
        torch.testing.assert_close(gradient, torch.autograd.grad(expected.sin().sum(), x))
        assert report.traces == (number == 0), f"at {shape}"
        assert all(fallback.library for fallback in report.fallbacks)
        assert bool(report.kernels) == (executor == "emulator")


@pytest.mark.parametrize("name", ON_SEQUENCES)
def test_sequences(name):
    check(ON_SEQUENCES[name], [(batch, length, 8) for batch, length in SIZES])


@pytest.mark.parametrize("name", ON_IMAGES)
def test_images(name):
    check(ON_IMAGES[name], [(batch, 2, batch + 7, length) for batch, length in SIZES])


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["causal", "padded", "learned bias", "padded with shared heads"])
def test_attention_takes_any_length(kind):
    device = "cuda" if torch.cuda.is_available() else "cpu"

    def attend(query, key, bias):
        mask = {"causal": None, "learned bias": bias}.get(kind, bias[:, :1, :1] > -1)
        return F.scaled_dot_product_attention(
            query, key, key, mask, is_causal=mask is None, enable_gqa="shared" in kind
        )

    jitted = nvprims.jit(attend, executor="nvprims" if device == "cuda" else "aten", dynamic=True)
    for number, (batch, length) in enumerate(SIZES):
        shapes = (batch, 4, length, 32), (batch, 2 if "shared" in kind else 4, length, 32), (batch, 4, length, length)
        args = [torch.randn(shape, dtype=torch.float16, device=device, requires_grad=True) for shape in shapes]
        with nvprims.record() as report:
            result = jitted(*args)
            gradients = torch.autograd.grad(result.sum(), args, materialize_grads=True)
        expected = attend(*args)
        torch.testing.assert_close(result, expected, atol=1e-2, rtol=1e-2)
        wanted = torch.autograd.grad(expected.sum(), args, materialize_grads=True)
        torch.testing.assert_close(gradients, wanted, atol=3e-2, rtol=1e-2)
        assert report.traces == (number == 0)
        assert not any("cudnn" in fallback.operation for fallback in report.fallbacks)


def test_a_sliding_window_is_dropped_only_while_it_hides_nothing_but_the_future():
    def attend(x):
        position = torch.arange(x.shape[2])
        mask = (position <= position[:, None]) & (position > position[:, None] - 12)
        return F.scaled_dot_product_attention(x, x, x, mask[None, None])

    jitted, seen = nvprims.jit(attend, executor="emulator", dynamic=True), []
    for length in (5, 12, 13, 30):
        x = torch.randn(2, 2, length, 8, dtype=torch.float64)
        with nvprims.record() as report:
            torch.testing.assert_close(jitted(x), attend(x))
        seen.append((report.traces, len(report.kernels)))  # a kernel makes the mask
    assert seen == [(1, 0), (0, 0), (1, 1), (0, 1)]


def traces_of(function, calls):
    jitted, traces = nvprims.jit(function, executor="aten"), []
    for args in calls:
        with nvprims.record() as report:
            torch.testing.assert_close(jitted(*args), function(*args))
        traces.append(report.traces)
    return traces


def test_the_len_of_a_batch_stays_symbolic():
    traces = traces_of(lambda x: x.view(len(x), -1).sum(0) / len(x), [[torch.rand(n, 2, 3)] for n in range(2, 9)])
    assert not any(traces[3:])


def test_a_count_of_routed_tokens_is_symbolic_from_the_first_call():
    def route(x, gates):
        token, choice = torch.where(gates > 0)
        return torch.zeros_like(x).index_add_(0, token, x[token].tanh() * gates[token, choice, None])

    calls = [(torch.rand(6, 4), count - 0.5 - torch.arange(12.0).view(6, 2)) for count in (5, 9, 3, 1, 0, 7, 0, 1)]
    traces = traces_of(route, calls)
    assert traces[1:3] + traces[5:] == [0] * 5  # counts of 0 and 1 have a trace each


@pytest.mark.parametrize("name", ["max pooling", "adaptive average pooling", "bilinear by a factor"])
def test_kernels_on_images(name):
    check(ON_IMAGES[name], [(batch, 2, batch + 7, length) for batch, length in SIZES], "emulator")


def test_autocast_comes_before_our_composition():
    def step(x):
        with torch.autocast("cpu"):
            return x @ x.mT

    jitted = nvprims.jit(step, executor="aten", dynamic=True)
    for batch, length in SIZES:
        x = torch.randn(batch, length, 8)
        torch.testing.assert_close(jitted(x), step(x))


def test_the_backend_resizes_to_a_size_that_varies():
    def resize(table, x):
        return F.interpolate(table, (x.shape[0] // 2, x.shape[1] // 2), mode="bicubic")

    compiled = torch.compile(resize, backend="nvprims", dynamic=True, options={"executor": "aten"})
    for shape in [(12, 15), (17, 10)]:
        args = torch.rand(1, 2, 4, 4), torch.empty(shape)
        torch.testing.assert_close(compiled(*args), resize(*args))


def test_a_bad_call_raises_what_eager_does():
    with pytest.raises(RuntimeError, match="must match the size"):
        nvprims.jit(torch.matmul, executor="aten", dynamic=True)(torch.ones(2, 3, 4), torch.ones(5, 4, 3))


def test_a_remainder_is_seen_to_be_less_than_its_divisor():
    (n,) = Symbols([13]).sizes
    assert bounds(n % 8) == bounds(-n % 8) == (0, 7)
    assert bounds(n - 4 * (n // 2 // 2)) == (0, 3)


@pytest.mark.parametrize("scaled", [lambda n: n * 0.5, lambda n: n / 3, lambda n: -1.25 * n, lambda n: n / 1.5])
@pytest.mark.parametrize("rounded", ["__ceil__", "__floor__", "__trunc__"])
def test_a_size_that_is_scaled_and_rounded_stays_symbolic(scaled, rounded):
    symbols = Symbols([13])
    result = from_torch(getattr(scaled(to_torch(symbols.sizes[0])), rounded)())
    assert not any("==" in guard for guard in symbols.guards)
    for n in range(2, 50):
        assert symbols.converter([n])(result) == getattr(scaled(n), rounded)()
