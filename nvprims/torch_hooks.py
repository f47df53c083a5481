"""The private parts of torch that the backend needs."""

from typing import Any

import torch


def is_higher_order(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def attention_kernels() -> list[Any]:
    """Those that `scaled_dot_product_attention` may choose from now."""
    return torch.nn.attention._cur_sdpa_kernel_backends()
