"""Programs get tensors that lie otherwise than they expect: at any byte of a mapped file, or moved by a hook."""

import torch

import nvprims
from executors import make_traced


def stray(values):
    tensor = torch.frombuffer(bytearray(values.nbytes + 1), dtype=values.dtype, offset=1).copy_(values)
    assert tensor.data_ptr() % tensor.element_size()
    return tensor


def update(x):
    x[2:].mul_(2)
    return x.sin(), x[1:]


def test_a_traced_call_reads_updates_and_views_the_original():
    expected, actual = torch.arange(9.0), stray(torch.arange(9.0))
    results = make_traced(update)(actual, executor="emulator")
    torch.testing.assert_close((results, actual), (update(expected), expected))
    assert results[1].data_ptr() == actual[1:].data_ptr()


def test_backward_reads_a_saved_input():
    x = stray(torch.arange(9.0)).requires_grad_()
    make_traced(torch.sin)(x, executor="emulator").sum().backward()
    torch.testing.assert_close(x.grad, x.detach().cos())


def test_the_mode_reads_and_updates_the_original():
    expected, actual = torch.arange(9.0), stray(torch.arange(9.0))
    with nvprims.TorchRefsNvfuserMode(executor="emulator", strict=True):
        results = update(actual)
    torch.testing.assert_close((results, actual), (update(expected), expected))


def test_backward_accepts_a_saved_tensor_that_a_hook_laid_out_anew():
    x = torch.arange(12.0).view(3, 4).T.requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda packed: packed):
        y = make_traced(torch.sin)(x, executor="emulator")
    y.sum().backward()
    torch.testing.assert_close(x.grad, x.detach().cos())
