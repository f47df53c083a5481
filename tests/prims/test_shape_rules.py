"""The rules written by hand agree with PyTorch's own."""

import pytest
import torch

from prims.library import call, infer
from prims.prim import Spec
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
    q, k = operand(5, layout, "cpu"), operand(7, layout, "cpu")
    saved = agreed(aten._scaled_dot_product_flash_attention_for_cpu, q, k, k)
    agreed(aten._scaled_dot_product_flash_attention_for_cpu_backward, q, q, k, k, *saved, 0.0, False)
