"""The elementwise part of LSTM and GRU cells, which on CUDA is an operator of its own.

Each returns a workspace for its gradient, laid out as eager's is, so either half may run in PyTorch.
"""

from collections.abc import Sequence

import prims
from refs.core.promotion import demote, widen
from refs.core.registry import implements
from refs.core.shapes import with_format
from refs.core.value import Value

Maybe = Value | None


def _parts(a: Value, count: int) -> list[Value]:
    width = a.shape[1] // count
    return [widen(prims.slice_in_dim(a, 1, i * width, (i + 1) * width, 1)) for i in range(count)]


def _gates(gates: Value, bias: Maybe, state: Value, count: int) -> list[Value]:
    if state.ndim != 2 or gates.shape != (state.shape[0], count * state.shape[1]) or gates.dtype is not state.dtype:
        raise RuntimeError(f"a recurrent cell needs {count} gates for each element of {state}, but got {gates}")
    if bias is not None and bias.shape != gates.shape[1:]:
        raise RuntimeError(f"a recurrent cell needs a bias of {gates.shape[1]} elements, but got {bias}")
    return _parts(gates if bias is None else widen(gates) + bias, count)


def _joined(parts: Sequence[Value], like: Value) -> Value:
    narrow = tuple([demote(part, like.dtype) for part in parts])
    return prims.cat(narrow, 1) if len(narrow) > 1 else with_format(narrow[0])


def _slope(sigmoid: Value) -> Value:
    return sigmoid * (1 - sigmoid)


@implements("_thnn_fused_lstm_cell")
def _lstm(of_input: Value, of_hidden: Value, cx: Value, input_bias: Maybe = None, hidden_bias: Maybe = None) -> tuple:
    i, f, g, o = (a + b for a, b in zip(_gates(of_input, input_bias, cx, 4), _gates(of_hidden, hidden_bias, cx, 4)))
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cy = f * cx + i * g
    return _joined([o * cy.tanh()], cx), _joined([cy], cx), _joined([i, f, g, o], cx)


@implements("_thnn_fused_lstm_cell_backward_impl")
def _lstm_backward(grad_hy: Maybe, grad_cy: Maybe, cx: Value, cy: Value, workspace: Value, has_bias: bool) -> tuple:
    if grad_hy is None and grad_cy is None:
        return None, None, None
    (i, f, g, o), squashed = _parts(workspace, 4), widen(cy).tanh()
    of_h, of_c = (0 if grad is None else widen(grad) for grad in (grad_hy, grad_cy))
    of_c = of_h * o * (1 - squashed * squashed) + of_c
    parts = [of_c * g * _slope(i), of_c * cx * _slope(f), of_c * i * (1 - g * g), of_h * squashed * _slope(o)]
    of_gates = _joined(parts, cx)
    return of_gates, _joined([of_c * f], cx), of_gates.sum(0) if has_bias else None


@implements("_thnn_fused_gru_cell")
def _gru(of_input: Value, of_hidden: Value, hx: Value, input_bias: Maybe = None, hidden_bias: Maybe = None) -> tuple:
    (xr, xz, xn), (hr, hz, hn) = _gates(of_input, input_bias, hx, 3), _gates(of_hidden, hidden_bias, hx, 3)
    r, z = (xr + hr).sigmoid(), (xz + hz).sigmoid()
    n = (xn + r * hn).tanh()
    return _joined([n + z * (hx - n)], hx), _joined([r, z, n, widen(hx), hn], hx)


@implements("_thnn_fused_gru_cell_backward")
def _gru_backward(grad_hy: Value, workspace: Value, has_bias: bool) -> tuple:
    (r, z, n, hx, hn), grad = _parts(workspace, 5), widen(grad_hy)
    of_n = grad * (1 - z) * (1 - n * n)
    shared = [of_n * hn * _slope(r), grad * (hx - n) * _slope(z)]
    of_gates = [_joined([*shared, last], grad_hy) for last in (of_n, of_n * r)]
    return *of_gates, _joined([grad * z], grad_hy), *[gates.sum(0) if has_bias else None for gates in of_gates]
