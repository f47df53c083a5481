"""A constant mask that hides nothing, or only the future, does not reach PyTorch's attention kernel."""

import pytest
import torch
import torch.nn.functional as F

import nvprims


def positions(q):
    return torch.arange(q.shape[2], device=q.device)


MASKS = {
    "everything": (lambda q: (positions(q)[:, None] >= 0).expand(2, 1, 8, 8), True),
    "causal": (lambda q: (positions(q)[:, None] >= positions(q)).expand(2, 1, 8, 8), True),
    "added": (lambda q: q.new_full((1, 1, 8, 8), -torch.inf).triu(1), True),
    "window": (lambda q: ((positions(q)[:, None] - positions(q)).abs() < 3)[None, None], False),
    "one column": (lambda q: (positions(q) < 1)[None, None, None], False),
    "bias": (lambda q: positions(q).to(q).expand(1, 1, 8, 8).contiguous(), False),
    "data": (lambda q: (q[:, :1, :, :8] < 9).detach(), False),
}


@pytest.mark.gpu
@pytest.mark.parametrize("numerics", ["default", "eager"])
@pytest.mark.parametrize("name", MASKS)
def test_attention_keeps_eagers_results_and_strides(name, numerics, device, executor):
    mask, removable = MASKS[name]

    def fn(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, attn_mask=mask(q), scale=0.3)

    torch.manual_seed(0)
    args = [torch.randn(2, 8, 3, 16, device=device).transpose(1, 2).requires_grad_() for _ in range(3)]
    fast = nvprims.jit(fn, executor=executor, numerics=numerics)
    ours, theirs = fast(*args), fn(*args)
    torch.testing.assert_close(ours, theirs, check_stride=True)
    gradients = [torch.autograd.grad(y.square().sum(), args) for y in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
    operations = {operation for kernel in nvprims.explain(fast, *args).kernels for operation in kernel.operations}
    builds_mask = any(operation.split(".")[1] in ("arange", "triu", "lt") for operation in operations)
    assert builds_mask != (removable and numerics == "default")
