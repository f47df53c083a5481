"""The tensor that traced code is given. It has real metadata, a real place in autograd's graph, and no data."""

from collections.abc import Iterable
from typing import Any

import torch

from refs.torch_hooks import hollow_tensor, no_function_handler, without_dispatch
from refs.tracing.tracer import Traced


class Proxy(torch.Tensor):
    value: Traced

    __torch_function__ = no_function_handler  # type: ignore[assignment]

    @staticmethod
    def of(value: Traced, inference: bool | None = None) -> "Proxy":
        """`inference` says whether it is an inference tensor. By default that follows the mode."""
        if inference is None or inference == torch.is_inference_mode_enabled():
            proxy = hollow_tensor(Proxy, value.spec)
        else:
            with torch.inference_mode(inference):
                proxy = hollow_tensor(Proxy, value.spec)
        proxy.value = value
        return proxy

    def rebind(self, value: Traced) -> None:
        """Takes on another value and its layout, as `t_()` or a resizing `out=` makes a tensor do."""
        self.value = value
        with without_dispatch():
            self.data = Proxy.of(value, self.is_inference())

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"{op} got a tensor that has no data: it belongs to a trace, and was used outside it")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Proxy({list(self.value.shape)}, {self.value.dtype}, {self.value.device})"


def _attributes(tensor: torch.Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if name not in ("value", "_is_param")}


class _Computed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: Proxy) -> Proxy:
        return Proxy.of(leaf.value)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return gradient


def stand_in(tensor: torch.Tensor, value: Traced) -> tuple[Proxy, Proxy]:
    """A proxy that autograd treats as it does `tensor`, and the leaf at which its gradient arrives."""
    proxy = leaf = Proxy.of(value, tensor.is_inference())
    if tensor.requires_grad:
        with torch.inference_mode(tensor.is_inference()), torch.enable_grad():
            leaf.requires_grad = True
            if not tensor.is_leaf:  # only then may it be updated in place
                proxy = _Computed.apply(leaf)
    vars(proxy).update(_attributes(tensor))
    if isinstance(tensor, torch.nn.Parameter):
        proxy._is_param = True  # type: ignore[attr-defined]
    return proxy, leaf


def has_outside_history(outputs: Iterable[torch.Tensor]) -> bool:
    """Whether autograd's graph of these proxies goes on beyond the trace, in an input that is not a leaf."""
    stack: list[Any] = [output.grad_fn for output in outputs]
    seen = {None}
    while stack:
        if (node := stack.pop()) not in seen:
            if type(node).__name__ == "_ComputedBackward":
                return True
            seen.add(node)
            stack += [earlier for earlier, _ in node.next_functions]
    return False
