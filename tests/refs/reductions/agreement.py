"""Runs a function in eager and as refs, and compares values, layouts, gradients and what it did to its arguments."""

import torch
from torch.utils._pytree import tree_leaves

import refs


def randn(device, *shape, dtype=torch.float64, grad=True):
    generator = torch.Generator().manual_seed(sum(shape) + len(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(device, dtype).requires_grad_(grad)


def copies(args, device=None):
    def copy(a):
        return a.detach().to(device or a.device, copy=True).requires_grad_(a.requires_grad)

    return [copy(a) if isinstance(a, torch.Tensor) else a for a in args]


def with_gradients(function, args):
    outputs = tree_leaves(function(*args))
    inputs = [a for a in args if isinstance(a, torch.Tensor) and a.requires_grad]
    ends = [a for a in outputs if a is not None and a.requires_grad]
    seeds = [torch.arange(a.numel()).view(a.shape).add(1).sin().to(a.device, a.dtype) for a in ends]
    return outputs, torch.autograd.grad(ends, inputs, seeds, allow_unused=True) if ends else ()


def assert_agrees(function, *args, ours=None, eager_on=None, **tolerance):
    """`ours` stands for the function; by default it is the function under a strict `TorchRefsMode`."""
    eager_args, our_args = copies(args, eager_on), copies(args)
    tolerance["check_device"] = eager_on is None
    expected = with_gradients(function, eager_args)
    if ours is None:
        with refs.TorchRefsMode(strict=True):
            actual = with_gradients(function, our_args)
    else:
        actual = with_gradients(ours, our_args)
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance)
    for got, wanted in zip(our_args, eager_args):
        if isinstance(got, torch.Tensor):
            torch.testing.assert_close(got, wanted, equal_nan=True, **tolerance)
    for got, wanted in zip(actual[0], expected[0]):
        if got is not None and got.numel():
            assert [s for s, n in zip(got.stride(), got.shape) if n > 1] == [
                s for s, n in zip(wanted.stride(), wanted.shape) if n > 1
            ]
