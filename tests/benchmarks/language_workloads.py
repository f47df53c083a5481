"""Formulas and awkward sizes from language models. See `more_workloads.py`."""

import torch
import torch.nn.functional as F
from workloads import RANDOM, rms_norm, rotate, workload

RANDOM.update(["more_causal_softmax_dropout_train", "more_dropout_odd_train"])


@workload
def more_geglu_train(t):
    n = t.batch(4096)
    return lambda a, b: F.gelu(a) * b, (t(n, 10240, grad=True), t(n, 10240, grad=True))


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
def more_interleaved_rope(t):
    def fn(x, cos, sin):
        even, odd = x[..., ::2], x[..., 1::2]
        return torch.stack((even * cos - odd * sin, odd * cos + even * sin), -1).flatten(-2)

    n = t.batch(4096)
    return fn, (t(4, 24, n, 128), t(n, 64), t(n, 64))


@workload
def more_block_quantize(t):
    def fn(x):
        blocks = x.view(x.shape[0], -1, 128).float()
        scale = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448
        return (blocks / scale).to(torch.float8_e4m3fn).view_as(x), scale

    return fn, (t(t.batch(8192), 7168),)


@workload
def more_gemma_sandwich_train(t):
    def norm(x, w):
        f = x.float()
        return (f * torch.rsqrt(f.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + w.float())).type_as(x)

    def fn(x, r, w1, w2):
        h = r + norm(x, w1)
        return norm(h, w2), h

    m = t.batch(8192)
    return fn, (t(m, 3584, grad=True), t(m, 3584, grad=True), t(3584, grad=True), t(3584, grad=True))


@workload
def more_qk_norm_rope_train(t):
    n = t.batch(2048)
    return lambda q, w, c, s: rotate(rms_norm(q, w).transpose(1, 2), c, s), (
        t(4, n, 40, 128, grad=True),
        t(128, grad=True),
        t(n, 128),
        t(n, 128),
    )


@workload
def more_partial_rope(t):
    def fn(q, c, s):
        q = q.transpose(1, 2)
        return torch.cat((rotate(q[..., :32], c, s), q[..., 32:]), -1)

    n = t.batch(4096)
    return fn, (t(4, n, 32, 80), t(n, 32), t(n, 32))


@workload
def more_clamped_swiglu_train(t):
    def fn(x, b):
        x = x + b
        g, u = x[..., ::2].clamp(max=7.0), x[..., 1::2].clamp(-7.0, 7.0)
        return (u + 1) * g * torch.sigmoid(1.702 * g)

    return fn, (t(t.batch(8192), 5760, grad=True), t(5760, grad=True))


@workload
def more_bias_gelu_train(t):
    return lambda x, b: F.gelu(x + b), (t(t.batch(25216), 3072, grad=True), t(3072, grad=True))


@workload
def more_moe_combine_train(t):
    n = t.batch(4096)
    return lambda y, w: (y * w.softmax(-1)[..., None]).sum(1), (t(n, 8, 2048, grad=True), t(n, 8, grad=True))


@workload
def more_kl_distill_train(t):
    n = t.batch(2048)
    return lambda s, q: F.kl_div(
        F.log_softmax(s.float() / 2, -1), F.softmax(q.float() / 2, -1), reduction="batchmean"
    ), (t(n, 32000, grad=True), t(n, 32000))


@workload
def more_smooth_zloss_train(t):
    def fn(x, y):
        x = x.float()
        return F.cross_entropy(x, y, label_smoothing=0.1) + 1e-4 * x.logsumexp(-1).square().mean()

    n = t.batch(2048)
    return fn, (t(n, 49155, grad=True), t.indices(49155, n))


@workload
def more_logprob_entropy(t):
    def fn(x, y):
        logs = torch.log_softmax(x.float(), -1)
        return logs.gather(-1, y[:, None]).squeeze(-1), -(logs.exp() * logs).sum(-1)

    n = t.batch(1024)
    return fn, (t(n, 151936), t.indices(151936, n))


@workload
def more_causal_softmax_dropout_train(t):
    def fn(s, bias):
        n = s.shape[-1]
        mask = torch.ones(n, n, dtype=torch.bool, device=s.device).triu(1)
        return F.dropout(torch.softmax((s * 0.1 + bias).masked_fill(mask, float("-inf")).float(), -1).to(s.dtype), 0.1)

    return fn, (t(t.batch(4), 16, 1024, 1024, grad=True), t(16, 1, 1024))


@workload
def more_column_quantize(t):
    def fn(w):
        s = w.abs().amax(0, keepdim=True).float() / 127
        return (w / s).round().clamp(-127, 127).to(torch.int8), s

    return fn, (t(t.batch(14336), 4096),)


@workload
def more_cast_transpose(t):
    def fn(x, s):
        q = (x.float() * s).clamp(-448, 448).to(torch.float8_e4m3fn)
        return q, q.t().contiguous(), x.abs().max()

    return fn, (t(t.batch(8192), 8192), t(1, dtype=torch.float32))


@workload
def more_dequant_int4(t):
    def fn(p, s):
        q = torch.stack((p & 15, p >> 4), -1).view(p.shape[0], -1, 128)
        return ((q.to(s.dtype) - 8) * s).flatten(1)

    n = t.batch(14336)
    return fn, (t.indices(256, n, 2048).to(torch.uint8), t(n, 32, 1))


@workload
def more_layer_norm_odd_train(t):
    return lambda x, w, b: F.layer_norm(x, (1001,), w, b), (
        t(t.batch(32768), 1001, grad=True),
        t(1001, grad=True),
        t(1001, grad=True),
    )


@workload
def more_rms_16384_train(t):
    return rms_norm, (t(t.batch(4096), 16384, grad=True), t(16384, grad=True))


@workload
def more_causal_conv(t):
    def fn(x, w):
        p = F.pad(x, (0, 0, 3, 0))
        n = x.shape[1]
        return F.silu(sum(p[:, i : i + n] * w[i] for i in range(4)))

    return fn, (t(t.batch(8), 2048, 4096), t(4, 4096))


@workload
def more_cumsum(t):
    return lambda x: x.softmax(-1).cumsum(-1), (t(t.batch(1024), 32000, dtype=torch.float32),)


@workload
def more_repeat_kv_train(t):
    def fn(k):
        k = k.transpose(1, 2)
        b, h, n, d = k.shape
        return k[:, :, None].expand(b, h, 4, n, d).reshape(b, 4 * h, n, d)

    return fn, (t(4, t.batch(4096), 8, 128, grad=True),)


@workload
def more_gated_group_rms_train(t):
    def fn(x, z, w):
        h = (x.float() * F.silu(z.float())).view(x.shape[0], 8, -1)
        return ((h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-5)).flatten(1) * w).to(x.dtype)

    n = t.batch(8192)
    return fn, (t(n, 5120, grad=True), t(n, 5120, grad=True), t(5120, grad=True))


@workload
def more_embedding_train(t):
    return lambda ids, table: F.embedding(ids, table) * 32, (
        t.indices(32000, t.batch(64), 512),
        t(32000, 1024, grad=True),
    )


@workload
def more_dpo_train(t):
    def fn(logits, y):
        p = logits.float().log_softmax(-1).gather(-1, y[..., None]).squeeze(-1).sum(-1)
        a, b = p.chunk(2)
        return -F.logsigmoid(0.01 * (a - b)).mean()

    n = t.batch(4)
    return fn, (t(n, 200, 128256, grad=True), t.indices(128256, n, 200))


@workload
def more_mx_quant(t):
    def fn(x):
        b = x.view(-1, 32).float()
        e = torch.floor(torch.log2(b.abs().amax(-1, keepdim=True))) - 8
        return (b * torch.exp2(-e)).clamp(-448, 448).to(torch.float8_e4m3fn), (e + 127).to(torch.uint8)

    return fn, (t(t.batch(16384), 2880),)


@workload
def more_swiglu_quant(t):
    def fn(x):
        g, u = x.chunk(2, -1)
        h = (F.silu(g) * u).float()
        s = h.abs().amax(-1, keepdim=True) / 448
        return (h / s).to(torch.float8_e4m3fn), s

    return fn, (t(t.batch(3000), 2 * 18944),)


@workload
def more_group_limited_router(t):
    def fn(x, b):
        s = x.float().sigmoid() + b
        g = s.view(-1, 8, 32).amax(-1)
        keep = g >= g.mean(-1, keepdim=True)
        return s.masked_fill(~keep.repeat_interleave(32, -1), 0)

    return fn, (t(t.batch(131072), 256), t(256, dtype=torch.float32))


@workload
def more_mamba_discretize(t):
    def fn(dt, A, B, u):
        d = F.softplus(dt.float())
        return torch.exp(d[..., None] * -A.exp()[None, :, None]).to(u.dtype), (
            d[..., None] * B[:, None] * u[..., None]
        ).to(u.dtype)

    n = t.batch(2)
    return fn, (t(n, 1536, 1000), t(1536, 16, dtype=torch.float32), t(n, 1000, 16), t(n, 1536, 1000))


@workload
def more_dropout_odd_train(t):
    n = t.batch(20001)
    return lambda x, r, b: r + F.dropout(x + b, 0.1), (t(n, 1601, grad=True), t(n, 1601, grad=True), t(1601, grad=True))


@workload
def more_add_rms_odd_train(t):
    def fn(x, r, w):
        h = x + r
        return rms_norm(h, w), h

    n = t.batch(9001)
    return fn, (t(n, 2879, grad=True), t(n, 2879, grad=True), t(2879, grad=True))


@workload
def more_complex_rope_train(t):
    def fn(x, angles):
        pairs = torch.view_as_complex(x.to(angles.dtype).reshape(*x.shape[:-1], -1, 2))
        return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)[:, None]).flatten(3).type_as(x)

    n = t.batch(2048)
    return fn, (t(4, n, 32, 128, grad=True), t(n, 64, dtype=torch.float32))


@workload
def more_mean_pool_train(t):
    def fn(h, mask):
        mask = mask[..., None].to(h.dtype)
        return F.normalize((h * mask).sum(1) / mask.sum(1).clamp(min=1), dim=-1)

    n = t.batch(128)
    return fn, (t(n, 512, 1024, grad=True), t.indices(2, n, 512))


@workload
def more_snake_train(t):
    return lambda x, a: x + torch.sin(a * x).pow(2) / (a.abs() + 0.5), (
        t(t.batch(8), 384, 11025, grad=True),
        t(384, 1, grad=True),
    )
