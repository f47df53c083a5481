"""A convolution over patches of few channels becomes a product."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import nvprims

pytestmark = pytest.mark.gpu


def embed(x, w, b, **geometry):
    convolve = F.conv2d if x.ndim == 4 else F.conv3d
    return convolve(x, w, b, **{"stride": w.shape[2:], **geometry})


def convolves(fast):
    return any("convolution" in fallback.operation for fallback in fast.report.forward.fallbacks)


@pytest.fixture
def new(device):
    torch.manual_seed(0)
    return lambda *shape: torch.randint(-3, 4, shape, device=device).bfloat16()  # sums of these are exact


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x, w: (x, w),
        lambda x, w: [t.contiguous(memory_format=torch.channels_last) for t in (x, w)],
        lambda x, w: (x.mT[:, :, 1:], w.mT),
        lambda x, w: (x[:, :, None], w[:, :, None]),
    ],
)
def test_it_gives_the_values_and_strides_of_the_convolution(arrange, new, executor):
    args = [t.requires_grad_() for t in (*arrange(new(2, 3, 17, 18), new(8, 3, 4, 2)), new(8))]
    fast = nvprims.jit(embed, executor=executor)
    got, expected = fast(*args), embed(*args)
    assert_close(got, expected, rtol=0, atol=0, check_stride=True)
    assert_close(*(torch.autograd.grad(y, args, expected.detach().sign()) for y in (got, expected)))
    assert fast.report.kernels and not convolves(fast)


def test_the_image_and_the_batch_may_vary(new, executor):
    fast, w = nvprims.jit(embed, executor=executor), new(8, 3, 4, 4)
    for shape in [(2, 3, 16, 20), (5, 3, 24, 12), (4, 3, 19, 21)]:
        x = new(*shape)
        assert_close(fast(x, w, None), embed(x, w, None), rtol=0, atol=0)
    assert not convolves(fast)


@pytest.mark.parametrize("geometry", [{"stride": 2}, {"padding": 1}, {"dilation": 2}, {"groups": 2}])
def test_other_convolutions_stay(geometry, new, executor):
    args = new(2, 6, 16, 16), new(8, 6 // geometry.get("groups", 1), 4, 4), None
    fast = nvprims.jit(lambda *args: embed(*args, **geometry), executor=executor)
    assert_close(fast(*args), embed(*args, **geometry))
    assert convolves(fast)
