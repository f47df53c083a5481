"""The results of common library calls, by hand. PyTorch's own rules cost a second of imports when first used.

Each rule takes the operator's name and its arguments by name. It answers None for a call that is not plainly
well-formed, which PyTorch then judges.
"""

from collections.abc import Callable
from typing import Any

import torch

from prims.layout import (
    Shape,
    channels_last_strides,
    contiguous_strides,
    dense_strides,
    elementwise_strides,
    is_dense,
    suggests_channels_last,
)
from prims.prim import Spec
from prims.sizes import ceil_div, identical
from prims.torch_hooks import named_arguments

Arguments = dict[str, Any]
_BY_POSITION = (0, 2, 1, 3)  # the memory order of (batch, head, position, feature) in which heads lie side by side
_ORDERED = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64)


def _product(name: str, arguments: Arguments) -> tuple | None:
    operands = [value for key, value in arguments.items() if key not in ("alpha", "beta")]
    if not all(type(operand) is Spec for operand in operands):
        return None
    *bias, a, b = operands
    rank = 3 if "bmm" in name else 2
    if not (len(a.shape) == len(b.shape) == rank and (a.shape[:-2], a.shape[-1]) == (b.shape[:-2], b.shape[-2])):
        return None
    shape = (*a.shape[:-1], b.shape[-1])
    fits = all(len(c.shape) <= rank and all(n in (1, m) for n, m in zip(c.shape[::-1], shape[::-1])) for c in bias)
    if fits and a.dtype.is_floating_point and all((c.dtype, c.device) == (a.dtype, a.device) for c in operands):
        return (Spec.contiguous(shape, a.dtype, a.device),)
    return None


def _as_real(name: str, arguments: Arguments) -> tuple | None:
    a = arguments["self"]
    if not a.dtype.is_complex:
        return None
    return (Spec((*a.shape, 2), a.dtype.to_real(), a.device, (*(2 * stride for stride in a.strides), 1)),)


def _as_complex(name: str, arguments: Arguments) -> tuple | None:
    a = arguments["self"]
    if a.dtype not in (torch.float32, torch.float64):
        return None
    if a.offset % 2:
        raise RuntimeError(f"view_as_complex needs an even storage offset, but got {a.offset}")
    if (a.shape[-1:], a.strides[-1:]) == ((2,), (1,)) and not any(stride % 2 for stride in a.strides[:-1]):
        return (Spec(a.shape[:-1], a.dtype.to_complex(), a.device, tuple(stride // 2 for stride in a.strides[:-1])),)
    return None


def _in_order(a: Spec, order: Shape) -> Spec:
    return Spec(a.shape, a.dtype, a.device, dense_strides(a.shape, order))


def _like(a: Spec) -> Spec:
    strides = a.strides if is_dense(a.shape, a.strides) else elementwise_strides(a.shape, (a.strides,))
    return Spec(a.shape, a.dtype, a.device, strides)


def _attention_operands(arguments: Arguments) -> tuple[Spec, Spec, Spec] | None:
    q, k, v = operands = arguments["query"], arguments["key"], arguments["value"]
    plain = all(len(a.shape) == 4 and 0 not in a.shape and (a.dtype, a.device) == (q.dtype, q.device) for a in operands)
    if not plain or arguments.get("return_debug_mask") or not q.dtype.is_floating_point:
        return None
    return operands if k.shape == v.shape and (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3]) else None


def _attention(name: str, arguments: Arguments) -> tuple | None:
    if (operands := _attention_operands(arguments)) is None:
        return None
    q, k, _ = operands
    batch, heads, length, _ = q.shape

    def new(shape: Shape, dtype: torch.dtype = torch.float32) -> Spec:
        return Spec.contiguous(shape, dtype, q.device)

    if name.endswith("for_cpu"):
        return _like(q), _in_order(new(q.shape[:3], torch.promote_types(q.dtype, torch.float32)), (0, 2, 1))
    word, lengths = new((), torch.int64), (None, None, length, k.shape[2])
    if "flash" in name:
        return _like(q), new(q.shape[:3]), *lengths, new((2,), torch.uint64), new((), torch.uint64), new((0,), q.dtype)
    if "cudnn" in name:
        return _like(q), new((*q.shape[:3], 1)), *lengths, word, word, None
    padded = ceil_div(length, 32) * 32 if arguments["compute_log_sumexp"] else 0
    return _in_order(q, _BY_POSITION), new((batch, heads, padded)), word, word


def _attention_backward(name: str, arguments: Arguments) -> tuple | None:
    if (operands := _attention_operands(arguments)) is None:
        return None
    if "efficient" in name:
        bias, of_bias = arguments["attn_bias"], None
        if bias is not None and arguments["grad_input_mask"][3]:  # its rows are padded
            padded = (*bias.shape[:-1], ceil_div(bias.shape[-1], 16) * 16)
            of_bias = Spec.contiguous(padded, bias.dtype, bias.device)._replace(shape=bias.shape)
        return *(_in_order(a, _BY_POSITION) for a in operands), of_bias
    return tuple(_in_order(a, _BY_POSITION) if "for_cpu" in name else _like(a) for a in operands)


def _convolution_layout(arguments: Arguments) -> Callable[[Shape], Spec] | None:
    """Makes the spec of a result from its shape. Channels-last spreads to it, for the kernels that have that layout."""
    input, weight = operands = arguments["input"], arguments["weight"]
    rank, device = len(input.shape), input.device
    alike = (len(weight.shape), weight.dtype, weight.device) == (rank, input.dtype, device)
    if not (alike and 3 <= rank <= 5 and input.dtype.is_floating_point and 0 not in (*input.shape, *weight.shape)):
        return None
    if rank == 3 and not identical(weight.strides, contiguous_strides(weight.shape)):
        return None
    if not any(suggests_channels_last(a.shape, a.strides) for a in operands):
        return lambda shape: Spec.contiguous(shape, input.dtype, device)
    by_cudnn = device.type == "cuda" and torch.backends.cudnn.enabled and input.dtype is not torch.float64
    by_mkldnn = device.type == "cpu" and torch.backends.mkldnn.enabled and (input.dtype, rank) == (torch.float32, 4)
    if by_cudnn or by_mkldnn:
        return lambda shape: Spec(shape, input.dtype, device, channels_last_strides(shape))
    return None


def _convolved_shape(arguments: Arguments) -> Shape | None:
    (batch, channels, *lengths), (first, second, *sizes) = arguments["input"].shape, arguments["weight"].shape
    groups, transposed = arguments["groups"], arguments["transposed"]
    if groups < 1 or first % groups or channels != (first if transposed else second * groups):
        return None
    settings = [tuple(arguments[name]) for name in ("stride", "padding", "dilation", "output_padding")]
    settings = [values * len(lengths) if len(values) == 1 else values for values in settings]
    if any(len(values) != len(lengths) for values in settings):
        return None
    shape = [batch, second * groups if transposed else first]
    for length, size, stride, padding, dilation, extra in zip(lengths, sizes, *settings):
        if stride < 1 or dilation < 1 or padding < 0 or not 0 <= extra < (stride if transposed else 1):
            return None
        loss = (size - 1) * dilation - 2 * padding
        shape.append((length - 1) * stride + loss + extra + 1 if transposed else (length - loss - 1) // stride + 1)
    return tuple(shape) if all(n > 0 for n in shape) else None


def _convolution(name: str, arguments: Arguments) -> tuple | None:
    if (laid_out := _convolution_layout(arguments)) is None or (shape := _convolved_shape(arguments)) is None:
        return None
    result, bias = laid_out(shape), arguments["bias"]
    return (result,) if bias is None or bias[:3] == (shape[1:2], result.dtype, result.device) else None


def _convolution_backward(name: str, arguments: Arguments) -> tuple | None:
    if (laid_out := _convolution_layout(arguments)) is None or (shape := _convolved_shape(arguments)) is None:
        return None
    input, weight = arguments["input"], arguments["weight"]
    if arguments["grad_output"][:3] != (shape, input.dtype, input.device):
        return None
    results = laid_out(input.shape), laid_out(weight.shape), Spec.contiguous(shape[1:2], input.dtype, input.device)
    return tuple([result if wanted else None for result, wanted in zip(results, arguments["output_mask"])])


def _sorting(name: str, arguments: Arguments) -> tuple | None:
    a, dim = arguments["self"], arguments.get("dim", -1)
    if not (-len(a.shape) <= dim < len(a.shape) and 0 not in a.shape and a.dtype in _ORDERED):
        return None
    if name == "topk":
        if not 0 <= arguments["k"] <= a.shape[dim]:
            return None
        shape = list(a.shape)
        shape[dim] = arguments["k"]
        values = Spec.contiguous(tuple(shape), a.dtype, a.device)
    else:
        values = _like(a)
    return values, values._replace(dtype=torch.int64)


def _transfer(name: str, arguments: Arguments) -> tuple | None:
    a, device = arguments["self"], arguments.get("device")
    if set(arguments) != {"self", "device"} or device is None or (device.type == "cuda" and device.index is None):
        return None
    return (_like(a)._replace(device=device),) if device.type == "cuda" or device == torch.device("cpu") else None


def _multinomial(name: str, arguments: Arguments) -> tuple | None:
    a, count = arguments["self"], arguments["num_samples"]
    if len(a.shape) not in (1, 2) or not a.dtype.is_floating_point or not 0 < count <= a.shape[-1] <= 2**24:
        return None
    return (Spec.contiguous((*a.shape[:-1], count), torch.int64, a.device),)


ATTENTION = [
    f"_scaled_dot_product_{kernel}"
    for kernel in ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
]
_RULES: dict[str, Callable[[str, Arguments], tuple | None]] = {
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm"), _product),
    **dict.fromkeys(ATTENTION, _attention),
    **dict.fromkeys((f"{name}_backward" for name in ATTENTION), _attention_backward),
    **dict.fromkeys(("sort", "sort.stable", "topk"), _sorting),
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "_to_copy": _transfer,
    "multinomial": _multinomial,
    "view_as_real": _as_real,
    "view_as_complex": _as_complex,
}


def results_by_hand(op: Any, args: tuple, keywords: tuple) -> tuple | None:
    name = op.name().removeprefix("aten::")
    if name not in _RULES:
        return None
    return _RULES[name](name, named_arguments(op, args, keywords))
