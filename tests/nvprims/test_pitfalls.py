"""Programs that tensor compilers get wrong agree with eager through every way in."""

import pytest
import torch
from torch.testing._comparison import default_tolerances
from torch.utils._pytree import tree_leaves

from tests.nvprims.pitfalls import CASES
from tests.nvprims.ways import WAYS, Way


def assert_same(got, expected):
    for a, b in zip(tree_leaves(got), tree_leaves(expected), strict=True):
        if isinstance(b, torch.Tensor):
            rtol, atol = default_tolerances(b)
            torch.testing.assert_close(a, b, rtol=10 * rtol, atol=10 * atol, equal_nan=True)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("way_name", WAYS)
@pytest.mark.gpu
def test_it_agrees_with_eager(name, way_name, device, executor, request):
    if (way_name, name) == ("backend", "negative_zero_scalar"):
        reason = "Dynamo's own guard takes -0.0 for 0.0, so no backend is asked again; backend='eager' fails too"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError))
    torch.manual_seed(0)
    eager, eager_calls = CASES[name](device)
    torch.manual_seed(0)
    fn, calls = CASES[name](device)
    way = Way(way_name, executor, strict=True)
    compiled = way(fn)
    with torch._dynamo.config.patch(recompile_limit=32):
        for args, eager_args in zip(calls, eager_calls, strict=True):
            assert_same(compiled(*args), eager(*eager_args))
            assert_same(args, eager_args)
    assert way.kernels and way.unfused == []
