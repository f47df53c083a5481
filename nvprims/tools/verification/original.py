"""Watches the original function as it runs in eager PyTorch."""

from typing import Any

import torch

from nvprims.tools.verification.distances import SLACK, distance, noise
from nvprims.tools.verification.results import Comparison
from nvprims.tools.verification.sandbox import Sandbox, tensors_in
from refs.core.eager import EAGER
from refs.core.registry import lookup
from refs.core.value import NoRef, convert_leaves
from refs.torch_hooks import OpOverload, TorchDispatchMode, honour_lazy_bits

_UNDECLARED_WRITES = ("running_mean", "running_var")  # batch norm's schemas do not say that it updates them


class Watch(TorchDispatchMode):
    """Tells the sandbox of each write, and tries each ref that a user has registered beside its operator.

    With `jitter`, it instead moves every result by about a rounding. How far the function's results then move shows
    what cancellation and depth make of roundings, which fused kernels place differently.
    """

    supports_higher_order_operators = True

    def __init__(self, sandbox: Sandbox, jitter: bool = False) -> None:
        super().__init__()
        self.sandbox, self.jitter = sandbox, jitter
        self.refs: dict[OpOverload, Comparison] = {}  # the worst call of each
        self.draws = self.uses_gpu = False

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, OpOverload):
            return op(*args, **kwargs)
        honour_lazy_bits()
        written = _written(op, args, kwargs)
        for tensor in written:
            self.sandbox.about_to_write(tensor)
        may_draw = op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags
        by_ref = None if self.jitter else _by_users_ref(op, args, kwargs)
        state = _random_state() if may_draw else None
        result = op(*args, **kwargs)
        results = tensors_in(result)
        self.uses_gpu |= any(tensor.is_cuda for tensor in results)
        if state is not None and not torch.equal(state, _random_state()):
            self.draws = True
        elif by_ref is not None:
            self._compare(op, by_ref, results + written)
        if not any(returned.alias_info for returned in op._schema.returns):
            self._note_new(results, tensors_in((args, kwargs)))
        return result

    def _note_new(self, results: list[torch.Tensor], given: list[torch.Tensor]) -> None:
        for tensor in self.sandbox.note_made(results, given):
            if self.jitter and tensor.is_floating_point() and tensor.element_size() > 1:
                moved = tensor * (1 + torch.finfo(tensor.dtype).eps * _scatter(tensor))
                tensor.copy_(tensor.where(tensor == tensor.round(), moved))  # whole numbers may become indices

    def _compare(self, op: OpOverload, found: list[torch.Tensor], expected: list[torch.Tensor]) -> None:
        subject = f"the ref registered for {op}"
        compared = [Comparison(subject, distance(a, b), SLACK * noise(b.dtype)) for a, b in zip(found, expected)]
        if len(found) != len(expected):
            compared.append(Comparison(subject, torch.inf, 0.0))
        compared += [self.refs[op]] if op in self.refs else []
        if compared:
            self.refs[op] = max(compared, key=lambda each: each.distance - each.allowed)


def _scatter(like: torch.Tensor) -> torch.Tensor:
    """Numbers between -1 and 1 that look random, and take none from the user's generator."""
    generator = torch.Generator(like.device).manual_seed(like.numel())
    return torch.empty(like.shape, dtype=torch.float64, device=like.device).uniform_(-1, 1, generator=generator)


def _written(op: OpOverload, args: tuple, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    declared = op._schema.arguments
    given = dict(zip((argument.name for argument in declared), args)) | kwargs
    names = [a.name for a in declared if (a.alias_info and a.alias_info.is_write) or a.name in _UNDECLARED_WRITES]
    return tensors_in([given.get(name) for name in names])


def _by_users_ref(op: OpOverload, args: tuple, kwargs: dict[str, Any]) -> list[torch.Tensor] | None:
    """Its results and what it wrote, if the operator has a ref that is not ours. Ours have the conformance suites."""
    function = lookup(op)
    if function is None or (function.__module__ or "").partition(".")[0] in ("refs", "nvprims"):
        return None
    if op._schema.is_mutable:
        args, kwargs = convert_leaves((args, kwargs), torch.Tensor, torch.clone)
    try:
        return tensors_in(EAGER.call(function, args, kwargs)) + _written(op, args, kwargs)
    except NoRef:
        return None


def _random_state() -> torch.Tensor:
    return torch.cat([torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ())])
