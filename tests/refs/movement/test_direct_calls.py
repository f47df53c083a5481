"""What holds when a ref is called by name, and what the refs refuse."""

import pytest
import torch
import torch.nn.functional as F

import refs
from tests.refs.movement.comparing import randn

nn = refs.nn.functional


def test_a_write_through_a_view_reaches_its_base():
    base = torch.zeros(3, 4)
    refs.diagonal(refs.narrow(refs.t(base), 0, 1, 3)).fill_(1)
    assert base.nonzero().tolist() == [[0, 1], [1, 2], [2, 3]]


def test_reshape_copies_only_where_it_must():
    base = randn(3, 4)
    assert refs.reshape(base, -1).data_ptr() == base.data_ptr()
    assert refs.reshape(base.T, -1).data_ptr() != base.data_ptr()


@pytest.mark.parametrize("dim", range(4))
def test_unsqueeze_keeps_the_strides_that_decide_the_memory_format(dim):
    sequence = randn(1, 3, 2).transpose(1, 2)
    ours, eager = refs.unsqueeze(sequence, dim), sequence.unsqueeze(dim)
    assert torch.cat([ours, ours], 2).stride() == torch.cat([eager, eager], 2).stride()


def test_factories_take_dtype_and_device_from_out():
    out = torch.empty(0, dtype=torch.float64)
    assert refs.full((2,), 0.1, out=out) is out
    assert out.tolist() == [0.1, 0.1]


def test_factories_make_leaves_on_the_device_that_torch_would(device):
    made = refs.zeros(2, 3, device=device, requires_grad=True)
    assert (made.device, made.is_leaf, made.requires_grad) == (torch.zeros(1, device=device).device, True, True)


@pytest.mark.parametrize(
    "data", [3, [[1, 2.5]], [], [True], [torch.tensor(0.1, dtype=torch.float64), 2], torch.ones(2, 3).T.short()]
)
def test_tensor_infers_what_torch_infers(data):
    want = data if isinstance(data, torch.Tensor) else torch.tensor(data)
    torch.testing.assert_close(refs.tensor(data), want, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("strides", [(1, 2), (8, 2), (0, 1), (1, 1)])
def test_empty_strided_allows_gaps_and_overlap(strides):
    assert refs.empty_strided((2, 3), strides).stride() == strides


def test_a_half_precision_table_gradient_is_summed_in_float32(device):
    rows, grad = torch.zeros(1024, dtype=torch.int64, device=device), torch.ones(1024, 2, device=device).bfloat16()
    with refs.TorchRefsMode(strict=True):
        summed = torch.ops.aten.embedding_dense_backward(grad, rows, 2, -1, False)
    assert summed.tolist() == [[1024, 1024], [0, 0]]


def test_embedding_shortens_rows_in_place_and_gives_padding_no_gradient():
    rows, results = torch.tensor([[1, 3], [3, 0]]), []
    for embedding in (nn.embedding, F.embedding):
        table = (randn(5, 4) * 3).requires_grad_()
        found = embedding(rows, table, padding_idx=-2, max_norm=1.0)
        results.append((found, table, torch.autograd.grad(found.sum(), table)))
    torch.testing.assert_close(*results)


def test_isin_among_many_candidates_ignores_nans():
    elements, candidates = torch.arange(400.0), torch.arange(0.0, 900, 3)
    candidates[::2] = torch.nan
    assert torch.equal(refs.isin(elements, candidates), torch.isin(elements, candidates))


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@pytest.mark.parametrize("widths", [(2, 1), (-1, 2), (3, -2)])
def test_pad_modes(mode, widths):
    x = randn(2, 3, 6)
    assert torch.equal(nn.pad(x, widths, mode), F.pad(x, widths, mode))


def test_affine_grid_and_fold():
    theta, columns = randn(2, 2, 3), randn(2, 8, 12)
    torch.testing.assert_close(nn.affine_grid(theta, (2, 1, 4, 5), False), F.affine_grid(theta, (2, 1, 4, 5), False))
    torch.testing.assert_close(nn.fold(columns, (4, 5), 2), F.fold(columns, (4, 5), 2))


BAD_CALLS = {
    "two sizes to infer": lambda t, f: t.reshape(randn(4), (-1, -1)),
    "select past the end": lambda t, f: t.select(randn(4), 0, 4),
    "sections that do not add up": lambda t, f: t.split(randn(4), [1, 2]),
    "a fill that overflows": lambda t, f: t.full((2,), 300, dtype=torch.int8),
    "a step of zero": lambda t, f: t.arange(0, 1, 0.0),
    "nothing to join": lambda t, f: t.cat([]),
    "a position out of range": lambda t, f: t.take(randn(4), torch.tensor([-5])),
    "a gather out of range": lambda t, f: t.gather(randn(4), 0, torch.tensor([-1])),
    "a scatter out of range": lambda t, f: t.scatter(randn(4), 0, torch.tensor([4]), 1.0),
    "a source too short for its mask": lambda t, f: t.masked_scatter(randn(4), torch.ones(4).bool(), randn(3)),
    "a class out of range": lambda t, f: f.one_hot(torch.tensor([3]), 3),
    "a reflection wider than the input": lambda t, f: f.pad(randn(1, 3), (3, 0), "reflect"),
    "padding over half the window": lambda t, f: f.max_pool2d(randn(1, 5, 5), 2, padding=2),
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_bad_input_raises_what_eager_raises(name):
    with pytest.raises((RuntimeError, IndexError, ValueError)) as eager:
        BAD_CALLS[name](torch, F)
    with pytest.raises(eager.type):
        BAD_CALLS[name](refs, nn)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x[x > 0], "depends on its data"),
        (lambda x: F.interpolate(x, scale_factor=1.1), "when the size stays"),
        (lambda x: F.interpolate(x, scale_factor=2.1), "when the size doubles"),
    ],
)
def test_what_only_eager_can_decide_is_left_to_it(function, reason):
    x = randn(1, 2, 4, 6)
    with refs.TorchRefsMode():
        got = function(x)
    assert torch.equal(got, function(x))
    with refs.TorchRefsMode(strict=True), pytest.raises(RuntimeError, match=reason):
        function(x)
