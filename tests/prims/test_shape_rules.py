"""The rules written by hand agree with PyTorch's own."""

import logging
import random

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from prims.layout import same_strides
from prims.library import call, infer
from prims.prim import Spec, substitute
from prims.shape_rules import results_by_hand

aten = torch.ops.aten


def agreed(op, *args):
    ours, theirs = results_by_hand(op.default, args, ()), infer(call, op.default, args, ())
    assert ours == theirs
    return ours


def operand(length, layout, device):
    strides = {"contiguous": (48 * length, 16 * length, 16, 1), "packed": (144 * length, 16, 144, 1)}[layout]
    return Spec((2, 3, length, 16), torch.bfloat16, torch.device(device), strides)


@pytest.mark.parametrize("layout", ["contiguous", "packed"])
def test_attention(layout):
    q, k = operand(5, layout, "cuda:0"), operand(7, layout, "cuda:0")
    out, lse, *_, seed, offset, _ = agreed(aten._scaled_dot_product_flash_attention, q, k, k)
    lengths = (None, None, 5, 7, 0.0, False)
    agreed(aten._scaled_dot_product_flash_attention_backward, q, q, k, k, out, lse, *lengths, seed, offset)
    out, lse, *_, seed, offset, _ = agreed(aten._scaled_dot_product_cudnn_attention, q, k, k, None, True)
    agreed(aten._scaled_dot_product_cudnn_attention_backward, q, q, k, k, out, lse, seed, offset, None, *lengths)
    agreed(aten._scaled_dot_product_efficient_attention, q, k, k, None, False)
    saved = agreed(aten._scaled_dot_product_efficient_attention, q, k, k, None, True)
    wanted = (True, True, True, False)
    agreed(aten._scaled_dot_product_efficient_attention_backward, q, q, k, k, None, *saved, 0.0, wanted)
    bias = Spec.contiguous((2, 3, 5, 7), q.dtype, q.device)
    agreed(aten._scaled_dot_product_efficient_attention_backward, q, q, k, k, bias, *saved, 0.0, (True,) * 4)
    q, k = operand(5, layout, "cpu"), operand(7, layout, "cpu")
    saved = agreed(aten._scaled_dot_product_flash_attention_for_cpu, q, k, k)
    agreed(aten._scaled_dot_product_flash_attention_for_cpu_backward, q, q, k, k, *saved, 0.0, False)


def as_eager(op, *args):
    """Whether there is a rule for the call. If so, it agrees with PyTorch's kernel."""
    ours = results_by_hand(op, substitute(args, torch.Tensor, Spec.of), ())
    for spec, tensor in zip(ours, call(op, args, ())) if ours else ():
        if spec is not None:
            assert (spec.shape, spec.dtype) == (tensor.shape, tensor.dtype)
            assert same_strides(spec.shape, spec.strides, tensor.stride())
    return ours is not None


def test_convolutions():
    rng, answered = random.Random(0), 0

    def drawn(*shape):
        inner = torch.randn(shape).movedim(1, -1).contiguous().movedim(-1, 1)
        return inner if rng.random() < 0.3 else inner.contiguous()

    for _ in range(200):
        rank, groups, transposed = rng.randint(1, 3), rng.randint(1, 2), rng.random() < 0.3
        ins, outs = rng.choices((1, 3), k=2)
        x = drawn(rng.randint(1, 2), ins * groups, *rng.choices(range(1, 8), k=rank))
        channels = (ins * groups, outs) if transposed else (outs * groups, ins)
        weight, bias = drawn(*channels, *rng.choices((1, 2, 3), k=rank)), torch.randn(outs * groups)
        stride, padding, dilation = (rng.choices(values, k=rank) for values in ((1, 2), (0, 1), (1, 2)))
        geometry = stride, padding, dilation, transposed, [(s - 1) * transposed for s in stride], groups
        if as_eager(aten.convolution.default, x, weight, bias, *geometry):
            grad = drawn(*aten.convolution(x, weight, bias, *geometry).shape)
            answered += as_eager(aten.convolution_backward.default, grad, x, weight, bias.shape, *geometry, [True] * 3)
    assert answered > 100


@pytest.mark.parametrize("x", [torch.rand(4, 6), torch.rand(6, 4).T, torch.rand(12, 4).T[:, ::2]])
def test_sorting_and_sampling(x):
    assert as_eager(aten.sort.default, x, 0)
    assert as_eager(aten.topk.default, x, 2)
    assert as_eager(aten.multinomial.default, x, 2)
    assert results_by_hand(aten.topk.default, (Spec.of(x), 7), ()) is None


def test_a_rule_that_raises_logs_nothing(monkeypatch):
    records = []
    monkeypatch.setattr(logging.getLogger(FakeTensorMode.__module__), "callHandlers", records.append)
    with pytest.raises(RuntimeError):
        infer(call, aten.mm.default, (Spec.of(torch.ones(2, 3)),) * 2, ())
    assert not records
