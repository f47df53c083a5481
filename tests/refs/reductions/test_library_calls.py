"""The refs that prepare a call of PyTorch's own kernels."""

import pytest
import torch
import torch.nn.functional as F

import nvprims
import prims
import refs
from refs.library import convolutions
from tests.refs.reductions.agreement import assert_agrees, randn


@pytest.mark.parametrize(
    "equation, shapes",
    [
        ("bij,bjk->bik", [(2, 3, 4), (2, 4, 5)]),
        ("...ij,j...", [(2, 1, 3, 4), (4, 5)]),
        ("iij,jk,kl->li", [(3, 3, 4), (4, 2), (2, 5)]),
        ("ij,ij->", [(3, 1), (3, 4)]),
    ],
)
def test_einsum(equation, shapes, device):
    operands = [randn(device, *shape) for shape in shapes]
    torch.testing.assert_close(refs.einsum(equation, *operands), torch.einsum(equation, *operands))


def test_einsum_follows_autocast(device):
    a, b = randn(device, 3, 4, dtype=torch.float32), randn(device, 4, 5, dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(refs.einsum("ij,jk", a, b), torch.einsum("ij,jk", a, b))


@pytest.mark.parametrize("transposed, called", [(False, "aten::mm"), (True, "aten::bmm")])
def test_matmul_folds_batch_dims_only_where_that_copies_nothing(transposed, called, device):
    a, b = randn(device, 3, 4, 4, grad=False), randn(device, 4, 5, grad=False)
    a = a.mT if transposed else a
    with torch.autograd.profiler.profile() as profile:
        result = refs.matmul(a, b)
    assert called in {event.name for event in profile.function_events}
    torch.testing.assert_close(result, a @ b)


@pytest.mark.parametrize("last", [(), (0,), (1,), (0, 1)])
@pytest.mark.parametrize("convolve", [F.conv2d, F.conv_transpose2d])
def test_convolution_with_the_steps_around_cudnn_written_out(convolve, last, device, monkeypatch):
    monkeypatch.setattr(convolutions, "_uses_cudnn", lambda input, weight: True)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    operands = [randn(device, *shape, dtype=torch.float32) for shape in ((2, 4, 5, 5), (4, 4, 3, 3), (4,))]
    for i in last:
        operands[i] = operands[i].contiguous(memory_format=torch.channels_last)
    assert_agrees(convolve, *operands, atol=1e-4, rtol=1e-4)


def test_lu_solve_solves(device):
    a, b = randn(device, 2, 4, 4), randn(device, 2, 4, 3)
    torch.testing.assert_close(a @ refs.linalg.lu_solve(*refs.linalg.lu_factor(a), b), b)


def test_a_failed_factorisation_raises_in_a_traced_function_too(device):
    invert = nvprims.jit(torch.linalg.inv, executor="aten")
    torch.testing.assert_close(invert(torch.eye(3, device=device)), torch.eye(3, device=device))
    with pytest.raises(torch.linalg.LinAlgError):
        invert(torch.zeros(3, 3, device=device))


def test_singular_values_have_a_gradient(device):
    assert_agrees(torch.linalg.svdvals, randn(device, 4, 3), ours=refs.linalg.svdvals)


def test_istft_undoes_stft(device):
    signal, window = randn(device, 2, 64), torch.hann_window(16, dtype=torch.float64, device=device)
    spectra = refs.stft(signal, 16, window=window, return_complex=True)
    torch.testing.assert_close(spectra, torch.stft(signal, 16, window=window, return_complex=True))
    torch.testing.assert_close(refs.istft(spectra, 16, window=window), signal)


def test_a_library_prim_stands_only_for_its_own_operators():
    with pytest.raises(ValueError, match="stands for"):
        prims.solve(torch.ops.aten.mm.default, (torch.eye(2), torch.eye(2)), ())
