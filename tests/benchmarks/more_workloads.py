"""Other formulas and awkward sizes, to check that the schedules' rules are general: `run.py --more more_workloads`."""

import torch
import torch.nn.functional as F
from workloads import rms_norm, workload


@workload
def more_adaln_train(t):
    def fn(x, shift, scale):
        return F.layer_norm(x, (1152,)) * (1 + scale[:, None]) + shift[:, None]

    n = t.batch(32)
    return fn, (t(n, 1024, 1152, grad=True), t(n, 1152, grad=True), t(n, 1152, grad=True))


@workload
def more_geglu_train(t):
    n = t.batch(4096)
    return lambda a, b: F.gelu(a) * b, (t(n, 10240, grad=True), t(n, 10240, grad=True))


@workload
def more_softmax_197_train(t):
    return lambda x: torch.softmax(x * 0.125, -1), (t(t.batch(128), 12, 197, 197, grad=True),)


@workload
def more_rms_norm_5120_train(t):
    return rms_norm, (t(t.batch(12000), 5120, grad=True), t(5120, grad=True))


@workload
def more_softcap_cross_entropy_train(t):
    n = t.batch(1024)
    return lambda x, y: F.cross_entropy(30 * torch.tanh(x.float() / 30), y), (
        t(n, 151936, grad=True),
        t.indices(151936, n),
    )


@workload
def more_log_softmax_30522(t):
    return lambda x: torch.log_softmax(x, -1), (t(t.batch(2048), 30522),)


@workload
def more_batch_norm_14_train(t):
    def fn(x, mean, var, w, b):
        return F.hardswish(F.batch_norm(x, mean, var, w, b, training=True))

    return fn, (t(t.batch(256), 672, 14, 14, grad=True), *t.batch_norm_state(672, True))


@workload
def more_channel_layer_norm(t):
    def fn(x, w, b):
        centred = x - x.mean(1, keepdim=True)
        return centred * torch.rsqrt(centred.pow(2).mean(1, keepdim=True) + 1e-6) * w[:, None, None] + b[:, None, None]

    return fn, (t(t.batch(64), 192, 56, 56), t(192), t(192))


@workload
def more_interleaved_rope(t):
    def fn(x, cos, sin):
        even, odd = x[..., ::2], x[..., 1::2]
        return torch.stack((even * cos - odd * sin, odd * cos + even * sin), -1).flatten(-2)

    n = t.batch(4096)
    return fn, (t(4, 24, n, 128), t(n, 64), t(n, 64))


@workload
def more_squeeze_mean(t):
    return lambda x: F.silu(x).mean((2, 3)), (t(t.batch(256), 1152, 14, 14, channels_last=True),)


@workload
def more_block_quantize(t):
    def fn(x):
        blocks = x.view(x.shape[0], -1, 128).float()
        scale = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448
        return (blocks / scale).to(torch.float8_e4m3fn).view_as(x), scale

    return fn, (t(t.batch(8192), 7168),)


@workload
def more_layer_norm_f32_train(t):
    args = (t(*shape, dtype=torch.float32, grad=True) for shape in ((t.batch(25216), 1280), (1280,), (1280,)))
    return lambda x, w, b: F.layer_norm(x, (1280,), w, b), tuple(args)
