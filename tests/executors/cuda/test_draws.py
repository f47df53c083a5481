"""Random numbers: the same on every executor, and with `numerics="eager"` the ones that eager's dropout draws."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import nvprims

DTYPES = [torch.bfloat16, torch.float32, torch.float64]
INPUTS = {
    "whole vectors": lambda x: x[:3072].view(24, 128),
    "pairs": lambda x: x[:1030],
    "odd": lambda x: x[:1001],
    "channels last": lambda x: x[:3072].view(4, 6, 8, 16).permute(0, 3, 1, 2),
    "odd and transposed": lambda x: x[:1001].view(13, 77).T,
    "with gaps": lambda x: x[:4096].view(32, 128)[:, :64],
    "misaligned": lambda x: x[2:2050],
    "more than the threads": lambda x: x,
}


def twice(x):
    return torch.native_dropout(x, 0.3, True), torch.native_dropout(x, 0.1, True)


def seeded(fn, *args):
    torch.manual_seed(5)
    return fn(*args)


@pytest.mark.parametrize("numerics", ["default", "eager"])
@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("name", INPUTS)
def test_kernels_draw_what_the_prims_define(name, dtype, numerics, device, executor):
    x = INPUTS[name](torch.ones(300_000, dtype=dtype, device=device))
    ours, defined = (seeded(nvprims.jit(twice, executor=e, numerics=numerics), x) for e in (executor, "aten"))
    torch.testing.assert_close(ours, defined, rtol=0, atol=0, check_stride=True)
    assert ours[0][1].float().mean().item() == pytest.approx(0.7, abs=2 / x.numel() ** 0.5)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [49, 197, 1001])
def test_rows_of_odd_width_draw_what_the_prims_define(width, device, executor):
    def masks(executor):
        fast = nvprims.jit(lambda x, b: F.dropout((x + b).softmax(-1), 0.2), executor=executor)
        y = seeded(fast, x, b)
        return y == 0, y, torch.autograd.grad(y, (x, b), x.detach())

    x, b = (torch.randn(n, device=device, requires_grad=True) for n in ((400, width), width))
    torch.testing.assert_close(masks(executor), masks("aten"))


def test_neighbours_that_share_a_word_are_independent(device, executor):
    mask = seeded(nvprims.jit(twice, executor=executor), torch.ones(2**17, dtype=torch.float16, device=device))[0][1]
    assert (torch.corrcoef(mask.view(-1, 8).T.float()).cpu() - torch.eye(8)).abs().max() < 0.035


@pytest.mark.parametrize("numerics", ["default", "eager"])
def test_backward_draws_the_mask_of_forward_between_its_reductions(numerics, device, executor):
    def fn(x, w):
        dropped, mask = torch.native_dropout(x, 0.25, True)
        return F.layer_norm(dropped, w.shape, w), mask

    x, w, grad = (torch.randn(n, device=device).bfloat16().requires_grad_() for n in ((600, 512), 512, (600, 512)))
    y, mask = nvprims.jit(fn, executor=executor, strict=True, numerics=numerics)(x, w)
    expected = F.layer_norm(x.float() * mask / 0.75, w.shape, w.float())
    for ours, right in zip(*(torch.autograd.grad(z, (x, w), grad.to(z)) for z in (y, expected))):
        assert (ours - right).float().norm() < 0.01 * right.float().norm()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="eager draws otherwise on the CPU")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", INPUTS)
def test_eager_numerics_give_eagers_dropout(name, dtype):
    x = INPUTS[name](torch.randn(5_000_000, dtype=dtype, device="cuda"))
    ours = seeded(nvprims.jit(twice, numerics="eager", strict=True), x), torch.rand(4, device="cuda")
    torch.testing.assert_close(ours, (seeded(twice, x), torch.rand(4, device="cuda")), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="eager draws otherwise on the CPU")
def test_a_checkpoint_made_in_the_mode_can_be_computed_again_outside_it():
    x = torch.ones(4096, 2048, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    with nvprims.TorchRefsNvfuserMode() as mode:
        y = checkpoint(lambda a: F.dropout(a * 3, 0.5), x, use_reentrant=False)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert len(mode.report.kernels) == 1
