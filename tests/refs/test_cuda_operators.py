"""The operators that only CUDA calls are traced, planned and compiled. None is run, so no GPU is needed."""

import pytest
import torch

from executors.driver.plan import PlannedLaunch, make_plan
from executors.options import Options
from executors.passes.pipeline import optimize
from executors.runtime.nvrtc import compile_cubin
from executors.target import Properties
from prims.layout import channels_last_strides, contiguous_strides, same_strides
from prims.library import call, flatten, infer
from prims.prim import Kind, Spec, substitute
from refs.core.registry import lookup
from refs.core.value import Value
from refs.tracing.tracer import Tracer

pytestmark = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="it needs PyTorch's shape rules for CUDA")

aten, CUDA = torch.ops.aten, torch.device("cuda", 0)


class Calls:
    """Traces ATen calls on CUDA, and holds each ref's results against PyTorch's shape rule."""

    def __init__(self):
        self.tracer = Tracer()

    def tensor(self, *shape, dtype=torch.float16, layout=contiguous_strides):
        """Without a GPU, the shape rules assume that cuDNN lacks bfloat16."""
        value = self.tracer.placeholder(Spec(shape, dtype, CUDA, layout(shape), 0))
        self.tracer.inputs.append(value.storage.content)
        return value

    def __call__(self, op, *args, **kwargs):
        result = self.tracer.run(lookup(op), *args, **kwargs)
        expected = infer(call, op, *substitute((args, tuple(kwargs.items())), Value, lambda value: value.spec))
        for ours, theirs in zip(flatten(result), expected, strict=True):
            if isinstance(ours, Value):
                assert ours.spec[:3] == theirs[:3] and same_strides(ours.shape, ours.strides, theirs.strides), op
        return result

    def kernels(self, *outputs):
        """How many kernels compute the outputs. All else must be library calls."""
        plan = make_plan(optimize(self.tracer.graph(outputs), Options()), Options(), CUDA, Properties())
        assert all(node.prim.kind is Kind.LIBRARY for node, reason in plan.extern_calls.items() if reason)
        launches = [step for step in plan.steps if isinstance(step, PlannedLaunch)]
        assert all(compile_cubin(launch.source.code.text, (9, 0))[0] for launch in launches)
        return len(launches)


@pytest.fixture
def calls():
    return Calls()


def _flash(calls, grad, *qkv):
    out, lse, *rest, seed, offset, _ = calls(aten._scaled_dot_product_flash_attention.default, *qkv, 0.1, True)
    op = aten._scaled_dot_product_flash_attention_backward.default
    return out, *calls(op, grad, *qkv, out, lse, *rest, 0.1, True, seed, offset)


def _cudnn(calls, grad, *qkv):
    forward = aten._scaled_dot_product_cudnn_attention.default
    out, lse, *rest, seed, offset, _ = calls(forward, *qkv, None, True, 0.1, True)
    op = aten._scaled_dot_product_cudnn_attention_backward.default
    return out, *calls(op, grad, *qkv, out, lse, seed, offset, None, *rest, 0.1, True)


def _efficient(calls, grad, *qkv):
    bias = calls.tensor(2, 4, 32, 32)
    out, *saved = calls(aten._scaled_dot_product_efficient_attention.default, *qkv, bias, True, 0.1)
    op = aten._scaled_dot_product_efficient_attention_backward.default
    return out, *calls(op, grad, *qkv, bias, out, *saved, 0.1, [True, True, True, False])[:3]


@pytest.mark.parametrize("attention", [_flash, _cudnn, _efficient])
def test_attention_and_its_gradients(attention, calls):
    operands = [calls(aten.transpose.int, calls.tensor(2, 32, 4, 64), 1, 2) for _ in range(4)]
    results = attention(calls, *(calls(aten.sin.default, a) for a in operands))
    assert 2 <= calls.kernels(*(calls(aten.cos.default, a) for a in results)) <= 8


@pytest.mark.parametrize("layout", [contiguous_strides, channels_last_strides])
def test_convolution_with_batch_norm(layout, calls):
    x, grad = calls.tensor(4, 8, 16, 16, layout=layout), calls.tensor(4, 16, 16, 16, layout=layout)
    weight, geometry = calls.tensor(16, 8, 3, 3, layout=layout), ([1, 1], [1, 1], [1, 1], False, [0, 0], 1)
    gain, shift, mean, var = (calls.tensor(16, dtype=torch.float32) for _ in range(4))
    y = calls(aten.convolution.default, x, weight, calls.tensor(16), *geometry)
    z, *saved, reserve = calls(aten.cudnn_batch_norm.default, y, gain, shift, mean, var, True, 0.1, 1e-5)
    dy, *of_norm = calls(aten.cudnn_batch_norm_backward.default, y, grad, gain, mean, var, *saved, 1e-5, reserve)
    of_convolution = calls(aten.convolution_backward.default, dy, x, weight, [16], *geometry, [True] * 3)
    assert all(same_strides(a.shape, a.strides, layout(a.shape)) for a in (y, z, dy, *of_convolution[:2]))
    assert calls.kernels(z, *of_norm, *of_convolution) <= 6


def test_dropout_fuses_with_rms_norm(calls):
    x, weight, grad = calls.tensor(512, 768), calls.tensor(768), calls.tensor(512, 768)
    dropped, mask = calls(aten.native_dropout.default, x, 0.1, True)
    y, rstd = calls(aten._fused_rms_norm.default, dropped, [768], weight, None)
    assert calls.kernels(y, rstd, mask) == 1
    of_x, of_weight = calls(aten._fused_rms_norm_backward.default, grad, dropped, [768], rstd, weight, [True, True])
    assert calls.kernels(calls(aten.native_dropout_backward.default, of_x, mask, 1 / 0.9), of_weight) <= 3
