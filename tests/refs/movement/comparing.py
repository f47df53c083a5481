"""Runs one function eagerly and another way, and holds values, strides, aliasing and gradients equal."""

import torch
from torch.utils._pytree import tree_leaves

import nvprims
import refs


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def _run(function, arguments, device):
    """The results, then the gradients of those that have one; and which results share memory with an argument."""
    arguments = [a.to(device, copy=True).requires_grad_(a.is_floating_point()) for a in arguments]
    results = tree_leaves(function(*arguments))
    storages = [a.untyped_storage().data_ptr() for a in arguments if a.numel()]
    shared = [result.untyped_storage().data_ptr() in storages for result in results]
    ends = [result for result in results if result.requires_grad]
    gradients = ()
    if ends:
        seeds = [torch.arange(end.numel(), device=device).view(end.shape).remainder(5).to(end.dtype) for end in ends]
        gradients = torch.autograd.grad(ends, [a for a in arguments if a.requires_grad], seeds)
    return results, gradients, shared


def _compare(got, want):
    torch.testing.assert_close(got[:2], want[:2], equal_nan=True, rtol=2e-5, atol=2e-5, check_device=False)
    assert got[2] == want[2]
    for ours, eager in zip(got[0], want[0]):
        assert all(n == 1 or a == b for n, a, b in zip(eager.shape, ours.stride(), eager.stride())) or not eager.numel()


def assert_refs_agree(function, arguments, device, eager_on=None):
    want = _run(function, arguments, eager_on or device)
    with refs.TorchRefsMode(strict=True):
        got = _run(function, arguments, device)
    _compare(got, want)


def assert_kernels_agree(function, arguments, device, executor, eager_on=None):
    fused = nvprims.jit(function, executor=executor, strict=True)
    _compare(_run(fused, arguments, device), _run(function, arguments, eager_on or device))
