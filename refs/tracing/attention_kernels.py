"""Steers attention of symbolic sizes to a GPU kernel that takes any size without planning."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

like_eager = ContextVar("like_eager", default=False)


def _without_planning() -> AbstractContextManager:
    """cuDNN makes a plan for each new size, which takes longer than many steps. A user's choice of kernels stands."""
    switches = [getattr(torch.backends.cuda, f"{name}_sdp_enabled") for name in ("flash", "mem_efficient", "math")]
    if all(enabled() for enabled in switches):
        return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
    return nullcontext()


def attention(
    native: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *rest: Any,
    **options: Any,
) -> Tensor:
    if not query.is_cuda or like_eager.get():
        return native(query, key, value, mask, *rest, **options)
    shares_heads = options.get("enable_gqa") and query.ndim == key.ndim == value.ndim == 4
    if mask is not None and shares_heads and all(query.shape[1] % a.shape[1] == 0 for a in (key, value)):
        # Of the fused kernels, only cuDNN's takes both a mask and shared heads.
        key, value = (a.repeat_interleave(query.shape[1] // a.shape[1], 1) for a in (key, value))
        options["enable_gqa"] = False
    with _without_planning():
        return native(query, key, value, mask, *rest, **options)
