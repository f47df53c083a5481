"""A roll keeps channels-last where eager does."""

import pytest
import torch

import nvprims


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("shifts, dims", [(1, 0), (1, 1), (8, 1), (0, 3), ((1, 0), (1, 2)), ((1, -1), (2, 2))])
def test_a_roll_of_channels_last_has_eagers_strides(batch, shifts, dims, device, executor):
    x = torch.rand(batch, 8, 3, 2, device=device).contiguous(memory_format=torch.channels_last)
    got = nvprims.jit(lambda x: x.roll(shifts, dims), executor=executor, strict=True)(x)
    expected = x.roll(shifts, dims)
    assert torch.equal(got, expected) and got.stride()[1:] == expected.stride()[1:]
