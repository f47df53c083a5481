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
    mask = create_block_mask(lambda b, h, i, j: (i >= j) & (documents[i] == documents[j]), None, None, 128, 128, device)

    def layer(x, slopes):
        q = F.layer_norm(x, (16,))
        k, v = q[:, :2].sin(), q[:, 2:]
        y, extras = flex_attention(
            q, k, v, lambda s, b, h, i, j: s + slopes[h] * (j - i), mask, enable_gqa=True, return_aux=AuxRequest(trains)
        )
        return F.gelu(y) + (extras.lse[..., None] if trains else 0)

    def fn(x, slopes):
        return checkpoint(layer, layer(x, slopes), slopes, use_reentrant=False)

    given = [torch.randn(2, 4, 128, 16, device=device), torch.rand(4, device=device) / 9]
    given = [each.requires_grad_(trains) for each in given]
    way, rows, compiled = Way(name, executor, strict="fusible"), [], len(library._calls)
    for run in (fn, way.wrap(fn)):
        with way.block():
            y = run(*given)
            rows.append((y, trains and torch.autograd.grad(y.sin().mean(), given)))
    assert_close(*rows, rtol=2e-3, atol=2e-3)
    assert all(name in operations(way.kernels) for name in ("layer_norm", "gelu")) and not way.unfused
    assert "flex_attention" in {fallback.operation for fallback in way.reports[-1].fallbacks}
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
