"""Watches the original function as it runs in eager PyTorch."""

from typing import Any

import torch

from nvprims.tools.sandbox import Sandbox, Writes, tensors_in, written_by
from nvprims.tools.verification.distances import SLACK, distance, noise
from nvprims.tools.verification.results import Comparison
from refs.core.eager import EAGER
from refs.core.registry import is_foreign, lookup
from refs.core.value import NoRef, convert_leaves
from refs.torch_hooks import OpOverload


class Watch(Writes):
    """Tries each ref that a user has registered beside its operator, and notes whether random numbers are drawn."""

    def __init__(self, sandbox: Sandbox) -> None:
        super().__init__(sandbox)
        self.refs: dict[OpOverload, Comparison] = {}  # the worst call of each
        self.draws = False

    def run(self, op: OpOverload, args: tuple, kwargs: dict[str, Any]) -> Any:
        by_ref = _by_users_ref(op, args, kwargs)
        may_draw = op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags
        state = _random_state() if may_draw else None
        result = op(*args, **kwargs)
        if state is not None and not torch.equal(state, _random_state()):
            self.draws = True
        elif by_ref is not None:
            self._compare(op, by_ref, tensors_in(result) + written_by(op, args, kwargs))
        return result

    def _compare(self, op: OpOverload, found: list[torch.Tensor], expected: list[torch.Tensor]) -> None:
        subject = f"the ref registered for {op}"
        compared = [Comparison(subject, distance(a, b), SLACK * noise(b.dtype)) for a, b in zip(found, expected)]
        if len(found) != len(expected):
            compared.append(Comparison(subject, torch.inf, 0.0))
        compared += [self.refs[op]] if op in self.refs else []
        if compared:
            self.refs[op] = max(compared, key=lambda each: each.distance - each.allowed)


class Jitter(Writes):
    """Moves every result by about a rounding.

    How far the function's results then move shows what cancellation and depth make of roundings, which fused kernels
    place differently.
    """

    def __init__(self, sandbox: Sandbox) -> None:
        super().__init__(sandbox)
        self._generator = torch.Generator().manual_seed(0)

    def made(self, tensor: torch.Tensor) -> None:
        if tensor.is_floating_point() and tensor.element_size() > 1:
            scatter = torch.empty(tensor.shape, dtype=torch.float64).uniform_(-1, 1, generator=self._generator)
            moved = tensor * (1 + torch.finfo(tensor.dtype).eps * scatter.to(tensor.device))
            tensor.copy_(tensor.where(tensor == tensor.round(), moved))  # whole numbers may become indices


def _by_users_ref(op: OpOverload, args: tuple, kwargs: dict[str, Any]) -> list[torch.Tensor] | None:
    """Its results and what it wrote, if the operator has a ref that is not ours. Ours have the conformance suites."""
    function = lookup(op)
    if function is None or not is_foreign(function):
        return None
    if op._schema.is_mutable:
        args, kwargs = convert_leaves((args, kwargs), torch.Tensor, torch.clone)
    try:
        return tensors_in(EAGER.call(function, args, kwargs)) + written_by(op, args, kwargs)
    except NoRef:
        return None


def _random_state() -> torch.Tensor:
    return torch.cat([torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ())])
