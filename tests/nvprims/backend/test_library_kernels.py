"""FlexAttention and users' Triton kernels are library calls, with all around them fused."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from nvprims.backend import flex_attention as library
from nvprims.backend import nodes, region
from tests.nvprims.backend.test_unusual_parts import operations
from tests.nvprims.ways import Way

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore")]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("name", ["jit", "backend"])
def test_flex_attention(name, device, executor, monkeypatch):
    """PyTorch has kernels for its backward only on a GPU. Elsewhere the call is spelt again for Dynamo alone."""
    trains = device == "cuda"
    if not trains:
        monkeypatch.setattr(nodes, "is_on_gpu", lambda node: True)
        monkeypatch.setattr(
            region, "flex_attention_call", functools.partial(library.flex_attention_call, backend="eager")
        )
    torch.manual_seed(0)
    documents = torch.arange(128, device=device) // 50

    def visible(b, h, i, j):
        return (i >= j) & (documents[i] == documents[j])

    mask = create_block_mask(visible, None, None, 128, 128, device)

    def flex(q, k, v, slopes):
        def score(s, b, h, i, j):
            return s + slopes[h] * (j - i)

        y, extras = flex_attention(q, k, v, score, mask, enable_gqa=True, return_aux=AuxRequest(lse=trains))
        return y + extras.lse[..., None] if trains else y

    def dense(q, k, v, slopes):
        """The reference, as the uncompiled operator of torch 2.11 gives `slopes` a wrong gradient."""
        i, j = torch.arange(128, device=device)[:, None], torch.arange(128, device=device)
        k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        scores = (q @ k.mT / 4 + slopes[:, None, None] * (j - i)).masked_fill(~visible(0, 0, i, j), -torch.inf)
        return scores.softmax(-1) @ v + trains * scores.logsumexp(-1, True)

    def model(attend):
        def layer(x, slopes):
            q = F.layer_norm(x, (16,))
            return F.gelu(attend(q, q[:, :2].sin(), q[:, 2:], slopes))

        return lambda x, slopes: checkpoint(layer, layer(x, slopes), slopes, use_reentrant=False)

    given = [torch.randn(2, 4, 128, 16, device=device), torch.rand(4, device=device) / 9]
    given = [each.requires_grad_(trains) for each in given]
    way, rows, compiled = Way(name, executor, strict="fusible"), [], len(library._calls)
    for run in (way.wrap(model(flex)), model(dense)):
        with way.block():
            y = run(*given)
            rows.append((y, trains and torch.autograd.grad(y.sin().sum(), given)))
    assert_close(*rows, rtol=2e-3, atol=2e-3)
    assert all(name in operations(way.kernels) for name in ("layer_norm", "gelu")) and not way.unfused
    assert "flex_attention" in {fallback.operation for fallback in way.reports[0].fallbacks}
    assert 0 < len(library._calls) <= compiled + 2


@needs_gpu
def test_a_user_s_triton_kernel():
    from tests.nvprims.backend.triton_kernel import doubled

    def fn(x):
        return F.gelu(doubled(F.layer_norm(x, (64,))))

    way, x = Way("backend", "nvprims", strict="fusible"), torch.randn(8, 64, device="cuda")
    fast = way(fn)
    assert_close([fast(x), fast(-x)], [fn(x), fn(-x)])
    assert all(name in operations(way.kernels) for name in ("layer_norm", "gelu"))
