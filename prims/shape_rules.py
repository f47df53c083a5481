"""The results of common library calls, by hand. PyTorch's own rules cost a second of imports when first used.

Each rule takes the operator's name and its arguments by name. It answers None for a call that is not plainly
well-formed, which PyTorch then judges.
"""

from collections.abc import Callable
from typing import Any

import torch

from prims.layout import Shape, dense_strides, elementwise_strides, is_dense
from prims.prim import Spec
from prims.sizes import ceil_div

Arguments = dict[str, Any]
_BY_POSITION = (0, 2, 1, 3)  # the memory order of (batch, head, position, feature) in which heads lie side by side


def _product(name: str, arguments: Arguments) -> tuple | None:
    operands = [value for key, value in arguments.items() if key not in ("alpha", "beta")]
    if not all(type(operand) is Spec for operand in operands):
        return None
    *bias, a, b = operands
    rank = 3 if "bmm" in name else 2
    if not (len(a.shape) == len(b.shape) == rank and (a.shape[:-2], a.shape[-1]) == (b.shape[:-2], b.shape[-2])):
        return None
    shape = (*a.shape[:-1], b.shape[-1])
    fits = all(len(c.shape) <= rank and c.shape == shape[rank - len(c.shape) :] for c in bias)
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
        wants_bias = arguments["attn_bias"] is not None and arguments["grad_input_mask"][3]
        return None if wants_bias else (*(_in_order(a, _BY_POSITION) for a in operands), None)
    return tuple(_in_order(a, _BY_POSITION) if "for_cpu" in name else _like(a) for a in operands)


ATTENTION = [
    f"_scaled_dot_product_{kernel}"
    for kernel in ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
]
_RULES: dict[str, Callable[[str, Arguments], tuple | None]] = {
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm"), _product),
    **dict.fromkeys(ATTENTION, _attention),
    **dict.fromkeys((f"{name}_backward" for name in ATTENTION), _attention_backward),
    "view_as_real": _as_real,
    "view_as_complex": _as_complex,
}


def results_by_hand(op: Any, args: tuple, keywords: tuple) -> tuple | None:
    name = op.name().removeprefix("aten::")
    if name not in _RULES:
        return None
    return _RULES[name](name, dict(zip((a.name for a in op._schema.arguments), args)) | dict(keywords))
