"""A custom operator with a shape rule, a derivative and a ref. Run `pytest` in this folder to check them."""

import torch

import refs


@torch.library.custom_op("mylib::softcap", mutates_args=())
def softcap(x: torch.Tensor, cap: float = 30.0) -> torch.Tensor:
    return cap * torch.tanh(x / cap)


@softcap.register_fake
def _(x, cap=30.0):
    return torch.empty_like(x)


def keep(ctx, inputs, output):
    ctx.save_for_backward(output)
    ctx.cap = inputs[1]


def backward(ctx, gradient):
    return gradient * (1 - (ctx.saved_tensors[0] / ctx.cap) ** 2), None


softcap.register_autograd(backward, setup_context=keep)


@refs.register(softcap)
def _(x, cap):
    return cap * refs.tanh(x / cap)
