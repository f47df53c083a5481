"""Our own compositions of the operators that some release of torch composes with plain sizes.

They take over in the dispatcher, so they also serve where torch's own code calls these operators. Each is given
torch's composition as `native`. A bad call only has to raise: it is then traced again with plain sizes.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from prims.sizes import is_symbolic
from refs.core.shapes import broadcast_shape
from refs.torch_hooks import overrides
from refs.tracing import attention_kernels
from refs.tracing.proxy import Proxy

aten = torch.ops.aten
_NONE, _MEAN = 0, 1  # ATen's numbers for a loss's reductions
Native = Callable[..., Any]


def _by_rows(product: Callable[[Tensor], Tensor], a: Tensor) -> Tensor:
    *batch, width = a.shape
    rows = product(a.reshape(math.prod(batch), width))
    return aten._unsafe_view(rows, (*batch, *rows.shape[1:]))


def _linear(native: Native, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if input.ndim < 3 or weight.ndim != 2 or (bias is not None and bias.ndim != 1):
        return native(input, weight, bias)
    return _by_rows(lambda rows: functional.linear(rows, weight, bias), input)


def _matmul(native: Native, a: Tensor, b: Tensor) -> Tensor:
    """An operand that all of a batch share takes part in one product, if a batch of its gradients would be made."""
    if min(a.ndim, b.ndim) == 0 or max(a.ndim, b.ndim) <= 2:
        return native(a, b)
    if b.ndim <= 2:
        return _by_rows(lambda rows: rows @ b, a)
    if a.ndim == 1:
        return b.mT @ a
    if a.ndim == 2 and a.requires_grad:
        return (b.mT @ a.mT).mT.contiguous()
    if a.ndim == b.ndim == 3 and a.shape[0] != b.shape[0]:
        return a.squeeze(0) @ b if a.shape[0] == 1 else a @ b.view(b.shape[1:])
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
    stacks = [x.expand(*batch, *x.shape[-2:]).reshape(math.prod(batch), *x.shape[-2:]) for x in (a, b)]
    return aten._unsafe_view(torch.bmm(*stacks), (*batch, a.shape[-2], b.shape[-1]))


def _gates(count: int, input: Tensor, state: Tensor, weights: Sequence[Tensor | None]) -> list[Sequence[Tensor]]:
    """The input's and the state's share of each gate. `weights` has both matrices, then both biases if any."""
    of_input, of_state, input_bias, state_bias = [*weights, None, None][:4]
    shares = aten.linear(input, of_input, input_bias), aten.linear(state, of_state, state_bias)
    if not (input.ndim == 2 and shares[0].shape == shares[1].shape == (state.shape[0], count * state.shape[1])):
        raise RuntimeError(f"a recurrent cell needs {count} gates for each element of its state")
    return [share.unflatten(1, (count, -1)).unbind(1) for share in shares]


def _lstm_cell(native: Native, input: Tensor, states: Sequence[Tensor], *weights: Tensor | None) -> tuple:
    hidden, cell = states
    if hidden.shape != cell.shape:
        return native(input, states, *weights)
    i, f, g, o = map(torch.add, *_gates(4, input, hidden, weights))
    cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    return o.sigmoid() * cell.tanh(), cell


def _gru_cell(native: Native, input: Tensor, hidden: Tensor, *weights: Tensor | None) -> Tensor:
    (xr, xz, xn), (hr, hz, hn) = _gates(3, input, hidden, weights)
    new = (xn + (xr + hr).sigmoid() * hn).tanh()
    return new + (xz + hz).sigmoid() * (hidden - new)


def _upsample(op: Any, native: Native, input: Tensor, size: Sequence[int] | None, *rest: Any) -> Tensor:
    """`rest` is `align_corners`, where the mode has that, and the scale factors."""
    *corners, factors = rest
    if (size is None) == (factors is None):
        return native(input, size, *rest)
    if size is None:
        size = [torch.sym_int(n * factor) for n, factor in zip(input.shape[2:], factors, strict=True)]
    return op(input, size, *corners, *(factors or ()))


def _max_pool1d(native: Native, *args: Any) -> Tensor:
    return aten.max_pool1d_with_indices(*args)[0]


def _take_along_dim(native: Native, input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None or input.ndim != indices.ndim or indices.dtype is not torch.int64:
        return native(input, indices, dim)
    input.size(dim)  # which checks it
    dim %= input.ndim
    others = broadcast_shape(*[(*a.shape[:dim], *a.shape[dim + 1 :]) for a in (input, indices)])
    input, indices = (a.expand(*others[:dim], -1, *others[dim:]) for a in (input, indices))
    return input.gather(dim, indices.where(indices >= 0, indices + input.shape[dim]))


def _cross_entropy(
    native: Native,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    smoothing: float = 0.0,
) -> Tensor:
    """Only torch's composition for a target of probabilities takes plain sizes."""
    is_soft = input.ndim == target.ndim > 1 and target.is_floating_point() and input.shape == target.shape
    if not is_soft or ignore_index >= 0 or smoothing > 1 or (weight is not None and weight.shape != input.shape[1:2]):
        return native(input, target, weight, reduction, ignore_index, smoothing)
    if smoothing > 0:
        target = target * (1 - smoothing) + smoothing / input.shape[1]
    terms = input.log_softmax(1, input.dtype) * target
    if weight is not None:
        terms = terms * weight.view(-1, *[1] * (input.ndim - 2))
    if reduction == _NONE:
        return -terms.sum(1)
    return -terms.sum() / (input.numel() // input.shape[1]) if reduction == _MEAN else -terms.sum()


def _trace(native: Native, input: Tensor) -> Tensor:
    return input.diagonal().sum() if input.ndim == 2 and input.is_floating_point() else native(input)


_UPSAMPLING = """upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
_upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d upsample_trilinear3d
upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa"""
_UPSAMPLERS = [getattr(aten, name) for name in _UPSAMPLING.split()]
_UPSAMPLERS = [getattr(aten, name) for name in _UPSAMPLING.split()]
_COMPOSITES: dict[Any, Callable[..., Any]] = {
    aten.linear.default: _linear,
    aten.matmul.default: _matmul,
    aten.scaled_dot_product_attention.default: attention_kernels.attention,
    aten.lstm_cell.default: _lstm_cell,
    aten.gru_cell.default: _gru_cell,
    aten.max_pool1d.default: _max_pool1d,
    aten.take_along_dim.default: _take_along_dim,
    aten.cross_entropy_loss.default: _cross_entropy,
    aten.trace.default: _trace,
    **{op.vec: functools.partial(_upsample, op.default) for op in _UPSAMPLERS},
}


def _varies(argument: Any) -> bool:
    if isinstance(argument, (list, tuple)):
        return any(map(_varies, argument))
    if type(argument) is Proxy:
        return is_symbolic((argument.value.shape, argument.value.strides))
    return isinstance(argument, torch.SymInt)


def _where_sizes_vary(compose: Callable[..., Any], native: Native, *args: Any, **kwargs: Any) -> Any:
    return compose(native, *args, **kwargs) if _varies(args) else native(*args, **kwargs)


@functools.cache
def _switch() -> Callable[[], Any]:
    return overrides({op: functools.partial(_where_sizes_vary, compose) for op, compose in _COMPOSITES.items()})


@contextmanager
def symbolic_composites(like_eager: bool) -> Iterator[None]:
    """Inside, on this thread, they stand in for torch's. With `like_eager`, attention runs by eager's kernel."""
    token = attention_kernels.like_eager.set(like_eager)
    try:
        with _switch()():
            yield
    finally:
        attention_kernels.like_eager.reset(token)
