"""Formulas and awkward sizes from vision and diffusion models. See `more_workloads.py`."""

import torch
import torch.nn.functional as F
from workloads import RANDOM, rms_norm, workload

RANDOM.update(["more_drop_path_train", "more_softmax_dropout_197_train"])


@workload
def more_adaln_train(t):
    def fn(x, shift, scale):
        return F.layer_norm(x, (1152,)) * (1 + scale[:, None]) + shift[:, None]

    n = t.batch(32)
    return fn, (t(n, 1024, 1152, grad=True), t(n, 1152, grad=True), t(n, 1152, grad=True))


@workload
def more_softmax_197_train(t):
    return lambda x: torch.softmax(x * 0.125, -1), (t(t.batch(128), 12, 197, 197, grad=True),)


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
def more_squeeze_mean(t):
    return lambda x: F.silu(x).mean((2, 3)), (t(t.batch(256), 1152, 14, 14, channels_last=True),)


@workload
def more_layer_norm_f32_train(t):
    args = (t(*shape, dtype=torch.float32, grad=True) for shape in ((t.batch(25216), 1280), (1280,), (1280,)))
    return lambda x, w, b: F.layer_norm(x, (1280,), w, b), tuple(args)


@workload
def more_window_softmax_train(t):
    return lambda s, b: torch.softmax(s + b, -1), (t(t.batch(4096), 6, 49, 49, grad=True), t(6, 49, 49, grad=True))


@workload
def more_softmax_77(t):
    return lambda s: torch.softmax(s * 0.158, -1), (t(t.batch(16), 8, 4096, 77, dtype=torch.float16),)


@workload
def more_gated_residual_train(t):
    n = t.batch(16)
    return lambda x, y, g: x + g[:, None] * y, (
        t(n, 1024, 3072, grad=True),
        t(n, 1024, 3072, grad=True),
        t(n, 3072, grad=True),
    )


@workload
def more_grn_train(t):
    def fn(x, g, b):
        n = torch.norm(x, p=2, dim=(1, 2), keepdim=True)
        return g * (x * (n / (n.mean(-1, keepdim=True) + 1e-6))) + b + x

    return fn, (t(t.batch(64), 28, 28, 768, grad=True), t(768, grad=True), t(768, grad=True))


@workload
def more_shifted_windows(t):
    def fn(x, w, b):
        x = torch.roll(F.layer_norm(x, (96,), w, b), (-3, -3), (1, 2))
        return x.view(-1, 8, 7, 8, 7, 96).transpose(2, 3).reshape(-1, 49, 96)

    return fn, (t(t.batch(128), 56, 56, 96), t(96), t(96))


@workload
def more_layer_norm_96_train(t):
    return lambda x, w, b: F.layer_norm(x, (96,), w, b), (
        t(t.batch(401408), 96, grad=True),
        t(96, grad=True),
        t(96, grad=True),
    )


@workload
def more_pixel_shuffle(t):
    return lambda x: F.leaky_relu(F.pixel_shuffle(x, 2), 0.2), (t(t.batch(16), 256, 128, 128),)


@workload
def more_upsample_add_train(t):
    n = t.batch(16)
    return lambda x, y: F.interpolate(x, scale_factor=2.0) + y, (
        t(n, 256, 50, 76, grad=True),
        t(n, 256, 100, 152, grad=True),
    )


@workload
def more_instance_norm_train(t):
    return lambda x, w, b: F.relu(F.instance_norm(x, weight=w, bias=b)), (
        t(t.batch(16), 128, 127, 127, grad=True),
        t(128, grad=True),
        t(128, grad=True),
    )


@workload
def more_vae_group_norm(t):
    return lambda x, w, b: F.silu(F.group_norm(x, 32, w, b)), (t(2, 128, 512, 512), t(128), t(128))


@workload
def more_film_group_norm_cl_train(t):
    def fn(x, w, b, s, h):
        return F.silu(F.group_norm(x, 32, w, b) * (1 + s[..., None, None]) + h[..., None, None])

    n = t.batch(32)
    return fn, (
        t(n, 960, 32, 32, grad=True, channels_last=True),
        t(960, grad=True),
        t(960, grad=True),
        t(n, 960, grad=True),
        t(n, 960, grad=True),
    )


@workload
def more_batch_norm_7_train(t):
    return lambda x, m, v, w, b: F.relu(F.batch_norm(x, m, v, w, b, training=True)), (
        t(t.batch(256), 2048, 7, 7, grad=True),
        *t.batch_norm_state(2048, True),
    )


@workload
def more_batch_norm_112_train(t):
    return lambda x, m, v, w, b: F.silu(F.batch_norm(x, m, v, w, b, training=True)), (
        t(t.batch(96), 48, 112, 112, grad=True),
        *t.batch_norm_state(48, True),
    )


@workload
def more_se_scale_train(t):
    n = t.batch(128)
    return lambda x, s: x * s.sigmoid(), (t(n, 480, 28, 28, grad=True), t(n, 480, 1, 1, grad=True))


@workload
def more_channel_layer_norm_train(t):
    def fn(x, w, b):
        c = x - x.mean(1, keepdim=True)
        return c / torch.sqrt(c.pow(2).mean(1, keepdim=True) + 1e-6) * w[:, None, None] + b[:, None, None]

    return fn, (t(t.batch(32), 256, 64, 64, grad=True), t(256, grad=True), t(256, grad=True))


@workload
def more_segmentation_loss_train(t):
    n = t.batch(8)
    return lambda x, y: F.cross_entropy(x.float(), y), (t(n, 21, 512, 512, grad=True), t.indices(21, n, 512, 512))


@workload
def more_nchw_to_tokens_norm(t):
    return lambda x, p, w, b: F.layer_norm(x.flatten(2).transpose(1, 2) + p, (768,), w, b), (
        t(t.batch(256), 768, 14, 14),
        t(196, 768),
        t(768),
        t(768),
    )


@workload
def more_focal_train(t):
    def fn(x, y):
        p = x.sigmoid()
        ce = F.binary_cross_entropy_with_logits(x, y, reduction="none")
        return (ce * (1 - (p * y + (1 - p) * (1 - y))) ** 2).sum()

    n = t.batch(400000)
    return fn, (t(n, 91, dtype=torch.float32, grad=True), t(n, 91, dtype=torch.float32))


@workload
def more_max_pool(t):
    return lambda x: F.max_pool2d(F.relu(x), 3, 2, 1), (t(t.batch(64), 64, 112, 112, channels_last=True),)


@workload
def more_cfg_rescale(t):
    def fn(e):
        u, c = e.chunk(2)
        g = u + 7.5 * (c - u)
        return g * (0.7 * c.std((1, 2, 3), keepdim=True) / g.std((1, 2, 3), keepdim=True) + 0.3)

    return fn, (t(2 * t.batch(64), 16, 128, 128),)


@workload
def more_pool_stem_train(t):
    return lambda x, m, v, w, b: F.max_pool2d(F.relu(F.batch_norm(x, m, v, w, b, training=True)), 3, 2, 1), (
        t(t.batch(128), 64, 112, 112, grad=True, channels_last=True),
        *t.batch_norm_state(64, True),
    )


@workload
def more_drop_path_train(t):
    def fn(x, y, g):
        m = torch.empty(x.shape[0], 1, 1, 1, device=x.device, dtype=x.dtype).bernoulli_(0.9) / 0.9
        return x + (y * g).permute(0, 3, 1, 2) * m

    n = t.batch(64)
    return fn, (t(n, 192, 56, 56, grad=True), t(n, 56, 56, 192, grad=True), t(192, grad=True))


@workload
def more_convnext_ln_train(t):
    return lambda x, w, b: F.layer_norm(x.permute(0, 2, 3, 1), (384,), w, b), (
        t(t.batch(128), 384, 28, 28, grad=True),
        t(384, grad=True),
        t(384, grad=True),
    )


@workload
def more_rel_bias_softmax_train(t):
    def fn(s, table, idx):
        return torch.softmax(s + table[idx].permute(2, 0, 1), -1)

    return fn, (t(t.batch(128), 16, 144, 144, grad=True), t(529, 16, grad=True), t.indices(529, 144, 144))


@workload
def more_flux_rope_train(t):
    def fn(q, w, f):
        x = rms_norm(q, w).float().reshape(*q.shape[:-1], -1, 1, 2)
        return (f[..., 0] * x[..., 0] + f[..., 1] * x[..., 1]).reshape(q.shape).type_as(q)

    n = t.batch(4608)
    return fn, (t(2, 24, n, 128, grad=True), t(128, grad=True), t(1, 1, n, 64, 2, 2, dtype=torch.float32))


@workload
def more_skip_cat_group_norm_train(t):
    n = t.batch(16)
    return lambda a, s, w, b: F.silu(F.group_norm(torch.cat([a, s], 1), 32, w, b)), (
        t(n, 640, 48, 48, grad=True),
        t(n, 320, 48, 48, grad=True),
        t(960, grad=True),
        t(960, grad=True),
    )


@workload
def more_bilinear_up_train(t):
    return lambda x: F.interpolate(x, scale_factor=2.0, mode="bilinear"), (t(t.batch(16), 256, 64, 64, grad=True),)


@workload
def more_poolformer_train(t):
    return lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False) - x, (t(t.batch(128), 96, 56, 56, grad=True),)


@workload
def more_box_iou(t):
    def fn(a, b):
        wh = (torch.min(a[:, None, 2:], b[:, 2:]) - torch.max(a[:, None, :2], b[:, :2])).clamp(min=0)
        i = wh[..., 0] * wh[..., 1]
        first, second = (((x[:, 2] - x[:, 0]) * (x[:, 3] - x[:, 1])).abs() + 20 for x in (a, b))
        return i / (first[:, None] + second - i)

    return fn, (t(t.batch(40000), 4, dtype=torch.float32), t(999, 4, dtype=torch.float32))


@workload
def more_softmax_dropout_197_train(t):
    return lambda x: F.dropout(x.softmax(-1), 0.1), (t(t.batch(128), 12, 197, 197, grad=True),)


@workload
def more_video_channel_rms_train(t):
    return lambda x, g: F.silu(F.normalize(x, dim=1) * 96**0.5 * g), (
        t(1, 96, t.batch(9), 240, 208, grad=True),
        t(96, 1, 1, 1, grad=True),
    )


@workload
def more_dice_train(t):
    def fn(x, y):
        p, hot = x.float().softmax(1), F.one_hot(y, 14).permute(0, 3, 1, 2)
        return 1 - ((2 * (p * hot).sum((0, 2, 3)) + 1) / ((p + hot).sum((0, 2, 3)) + 1)).mean()

    n = t.batch(16)
    return fn, (t(n, 14, 384, 384, grad=True), t.indices(14, n, 384, 384))
