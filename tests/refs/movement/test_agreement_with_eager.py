"""Each case takes a path that OpInfo's samples miss or reach only rarely, forward and backward."""

import pytest
import torch
import torch.nn.functional as F

from tests.refs.movement.comparing import assert_kernels_agree, assert_refs_agree, channels_last, randn

IMAGES = randn(2, 4, 9, 10)
NHWC = channels_last(IMAGES)
EXTREMAL = IMAGES.masked_fill(IMAGES > 1.9, torch.nan).masked_fill(IMAGES < 0.4, -torch.inf)
MATRIX = randn(6, 7)
ROWS = torch.tensor([4, 0, 4, 2])
GRID = randn(2, 3, 5, 2)


def assigned(x, rows):
    x = x.clone()
    x[rows[1:], -2] = 3.0
    x[x > 0.5] = -1.0
    return x


CASES = {
    "views": (lambda x: (x.T[1::2, None].expand(-1, 3, -1), x.diagonal(2), x.unfold(1, 3, 2), x[-1]), MATRIX),
    "split and stack": (lambda x: torch.stack(x.split([3, 3]), -1) * 2, MATRIX),
    "cat keeps channels-last": (lambda x: torch.cat([x, x.flip(2)], 1), NHWC),
    "cat promotes and skips empty vectors": (lambda x, i: torch.cat([x[0], x.new_zeros(0), i]), MATRIX, ROWS),
    "slice_scatter with a step": (lambda x: x.slice_scatter(x[:, :3] * 2, 1, 1, None, 2), MATRIX),
    "roll twice along one dim": (lambda x: x.roll((2, -9, 1), (1, 1, 0)), MATRIX),
    "repeat and triangles": (lambda x: (x.repeat(2, 1, 2).tril(1), torch.diag_embed(x, -1, 0, 2)), MATRIX),
    "constant pad that also cuts": (lambda x: F.pad(x, (2, -3, -1, 1), value=1.5), NHWC),
    "reflect pad": (lambda x: F.pad(x, (3, 8, 0, 2), "reflect"), IMAGES),
    "replicate pad that also cuts": (lambda x: F.pad(x, (3, -2, -1, 4), "replicate"), IMAGES),
    "indices apart, and negative": (lambda x, i: x[:, i - 4, :, i[:, None] - 10], NHWC, ROWS),
    "assignment by index and by mask": (assigned, MATRIX, ROWS),
    "index_add with repeats": (lambda x, i: x.index_add(0, i, x[:4], alpha=2), MATRIX, ROWS),
    "scatter mean without self": (
        lambda x, i: x[0].scatter_reduce(0, i, x[1, :4], "mean", include_self=False),
        MATRIX,
        ROWS,
    ),
    "masked_scatter": (lambda x: x.masked_scatter(x > 0, x.T * 2), MATRIX),
    "searchsorted with NaN": (lambda x: torch.searchsorted(x[0, 0, 0], x[1], right=True), EXTREMAL),
    "embedding by frequency": (lambda x, i: F.embedding(i, x, 2, scale_grad_by_freq=True), MATRIX, ROWS),
    "embedding_bag max": (lambda x, i: F.embedding_bag(i.view(2, 2), x, mode="max"), MATRIX, ROWS),
    "max pool of NaN and -inf": (lambda x: F.max_pool2d(x, 3, 2, 1, 1, True, True), EXTREMAL),
    "max pool, dilated": (lambda x: F.max_pool2d(x, 2, 1, 1, 3, False, True), NHWC),
    "max pool, wide": (lambda x: F.max_pool2d(x, 7, 1, 3, 1, False, True), EXTREMAL),
    "max pool of one transposed sequence": (lambda x: F.max_pool1d(x.T[None], 2, return_indices=True), MATRIX),
    "avg pool at the edges": (lambda x: F.avg_pool2d(x, 3, 2, 1, True, False), NHWC),
    "avg pool, wide": (lambda x: F.avg_pool2d(x, 7, 1, 2), IMAGES),
    "adaptive avg pool, uneven": (lambda x: F.adaptive_avg_pool2d(x, (4, 13)), IMAGES),
    "adaptive max pool, uneven": (lambda x: F.adaptive_max_pool2d(x, (4, 3), True), EXTREMAL),
    "fractional max pool": (
        lambda x, r: F.fractional_max_pool2d(x, 2, (5, 4), _random_samples=r[:, :, :2, 0].float() / 7),
        IMAGES,
        torch.arange(32).view(2, 4, 4, 1) % 7,
    ),
    "nearest by a whole ratio": (lambda x: F.interpolate(x, scale_factor=(2, 3)), NHWC),
    "nearest where 1/41 rounds down": (lambda x: F.interpolate(x[None], scale_factor=41), MATRIX),
    "bilinear": (lambda x: F.interpolate(x, (13, 4), mode="bilinear"), NHWC),
    "bicubic, antialiased": (lambda x: F.interpolate(x, (4, 3), mode="bicubic", antialias=True), IMAGES),
    "unfold, dilated": (lambda x: F.unfold(x, (3, 2), 2, 1, (2, 3)), IMAGES),
    "pixel shuffle": (lambda x: F.pixel_shuffle(x, 2), NHWC),
    "grid_sample": (lambda x, g: F.grid_sample(x, g, padding_mode="reflection", align_corners=False), IMAGES, GRID),
    "ranges": (
        lambda x: (
            torch.arange(0.5, 4, 0.3, device=x.device),
            torch.linspace(-1, 2, 7, device=x.device),
            torch.triu_indices(5, 4, -1, device=x.device),
            torch.tril_indices(6, 3, -2, device=x.device),
        ),
        ROWS,
    ),
}
# Here CUDA's gradients are not those of its own forward pass. Channels-last average pooling forgets the padding
# (torch 2.11), and nearest interpolation rounds its positions another way. Ours are the CPU's.
EAGER_ON = {"avg pool at the edges": "cpu", "nearest where 1/41 rounds down": "cpu"}


@pytest.mark.parametrize("name", CASES)
def test_refs_agree(name, device):
    function, *arguments = CASES[name]
    assert_refs_agree(function, arguments, device, EAGER_ON.get(name))


@pytest.mark.parametrize("name", CASES)
def test_kernels_agree(name, device, executor):
    function, *arguments = CASES[name]
    assert_kernels_agree(function, arguments, device, executor, EAGER_ON.get(name))
