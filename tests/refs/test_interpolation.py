"""Each source of a linear or cubic resizing finds all the results that read it."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import nvprims

TARGETS = [{"size": n} for n in (1, 2, 7, 26, 200)] + [{"scale_factor": f} for f in (0.3, 1.7, 2.0, 3.0, 7.1)]


def gradients(fn, x, executor):
    cotangent = torch.randn_like(fn(x))
    return [torch.autograd.grad(f(x), x, cotangent)[0] for f in (nvprims.jit(fn, executor=executor), fn)]


@pytest.mark.parametrize("align", [False, True])
@pytest.mark.parametrize(("mode", "rank"), [("linear", 1), ("bicubic", 2)])
def test_gradients_agree_at_any_ratio(mode, rank, align):
    torch.manual_seed(0)
    for length, target in itertools.product((1, 4, 13, 37), TARGETS):
        if length * target.get("scale_factor", 1) >= 1:
            x = torch.randn(1, 2, *[length] * rank, dtype=torch.float64, requires_grad=True)
            resize = lambda x, target=target: F.interpolate(x, mode=mode, align_corners=align, **target)  # noqa: E731
            torch.testing.assert_close(*gradients(resize, x, "aten"))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("size", [(48, 64), (37, 101), (9, 11)])
def test_backward_is_right_without_atomics(size, layout, device, executor):
    def resize(x):
        return F.interpolate(x, size, mode="bilinear")

    torch.manual_seed(0)
    x = torch.randn(2, 24, 24, 32, device=device).contiguous(memory_format=layout).requires_grad_()
    torch.testing.assert_close(*gradients(resize, x, executor), rtol=1e-5, atol=1e-4, check_stride=True)
    kernels = nvprims.explain(resize, x, executor=executor).backward.kernels
    assert kernels and not any("nv::atomic_" in kernel.source for kernel in kernels)


def test_a_scale_that_does_not_fit_the_sizes_makes_no_more_work(device, executor):
    def backward(grad):
        return torch.ops.aten.upsample_linear1d_backward(grad, [8], [4, 4, 4], False, 1e7)

    grad = torch.randn(4, 4, 8, device=device)
    torch.testing.assert_close(nvprims.jit(backward, executor=executor)(grad), backward(grad))
    assert sum(kernel.bytes_moved for kernel in nvprims.explain(backward, grad, executor=executor).kernels) < 10_000
