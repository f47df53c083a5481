"""Operators that have a ref, and no entry in PyTorch's database on the CPU."""

import pytest
import torch

import nvprims
import refs
from tests.refs.reductions.agreement import randn

aten = torch.ops.aten


@pytest.mark.parametrize(
    ("name", "shape"),
    [("hann", ()), ("hamming", ()), ("hamming", (0.6, 0.3)), ("blackman", ()), ("bartlett", ()), ("kaiser", (5.0,))],
)
def test_windows(name, shape, device):
    def make():
        window = getattr(torch, f"{name}_window")
        return [window(n, periodic, *shape, device=device) for n in (0, 1, 2, 9, 400) for periodic in (True, False)]

    with refs.TorchRefsMode(strict=True):
        found = make()
        with pytest.raises(RuntimeError, match="floating point"):
            getattr(torch, f"{name}_window")(4, dtype=torch.int64)
    torch.testing.assert_close(found, make())


def _lstm(x, h, c, w_ih, w_hh, *biases):
    return aten._thnn_fused_lstm_cell(x @ w_ih.T, h @ w_hh.T, c, *biases)[:2]


def _gru(x, h, c, w_ih, w_hh, *biases):
    return aten._thnn_fused_gru_cell(x @ w_ih.T, h @ w_hh.T, h, *biases)[:1]


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(("kind", "fused"), [(torch.nn.LSTMCell, _lstm), (torch.nn.GRUCell, _gru)])
def test_the_recurrent_cells_that_cuda_calls(kind, fused, bias, device):
    cell = kind(3, 4, bias, device=device, dtype=torch.float64)
    x, h, c = randn(device, 2, 3), randn(device, 2, 4), randn(device, 2, 4).cos()
    leaves = (x, h, *cell.parameters())

    def with_gradients(outputs):
        return outputs, torch.autograd.grad(sum(a.sin().sum() for a in outputs), leaves, retain_graph=True)

    expected = with_gradients(cell(x, (h, c)) if fused is _lstm else (cell(x, h),))
    with refs.TorchRefsMode(strict=True):
        found = with_gradients(fused(x, h, c, *cell.parameters()))
    torch.testing.assert_close(found, expected)


def test_an_lstm_cells_gates_are_one_kernel(device, executor):
    gates, state = randn(device, 8, 64, grad=False), randn(device, 8, 16, grad=False)
    report = nvprims.explain(lambda a, c: aten._thnn_fused_lstm_cell(a, a, c)[:2], gates, state, executor=executor)
    assert len(report.kernels) == 1 and not report.fallbacks


def test_an_exported_program_checks_its_metadata_while_it_is_traced(device, executor):
    def program(x):
        aten._assert_tensor_metadata(x, [3], dtype=torch.float32, device=torch.device(device), layout=torch.strided)
        aten._assert_scalar(True, "never")
        return x + 1

    fused = nvprims.jit(program, executor=executor, strict=True)
    assert fused(torch.zeros(3, device=device)).tolist() == [1, 1, 1]
    with pytest.raises(RuntimeError, match="dtype mismatch"):
        fused(torch.zeros(3, device=device).double())
