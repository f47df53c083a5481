"""torch's operators for control flow, as Python. Their bodies are compiled by themselves, and autograd follows."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

Body = Callable[..., Sequence[Any]]


class _Reached(torch.autograd.Function):
    """Passes results on, and gives a gradient of zero to the tensors after them."""

    @staticmethod
    def forward(ctx: Any, count: int, *tensors: torch.Tensor) -> tuple:
        ctx.unused = [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors[count:]]
        return tuple([tensor.detach() for tensor in tensors[:count]])

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor) -> tuple:
        zeros = [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in ctx.unused]
        return None, *cotangents, *zeros


def _has_gradient(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def _is_continuous(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def _reaching_all(results: Sequence[Any], operands: Sequence[Any], unused: Sequence[int]) -> tuple:
    """To autograd each of these operators is one node, so every result leads to every operand, used or not."""
    if not torch.is_grad_enabled():
        return tuple(results)
    places = [k for k, result in enumerate(results) if _is_continuous(result)]
    candidates = [operands[i] for i in unused] if all(results[k].requires_grad for k in places) else operands
    if not places or not (missed := list(filter(_has_gradient, candidates))):
        return tuple(results)
    linked = dict(zip(places, _Reached.apply(len(places), *[results[k] for k in places], *missed)))
    return tuple([linked.get(k, result) for k, result in enumerate(results)])


def cond(predicate: Any, if_true: Any, if_false: Any, operands: Sequence[Any]) -> tuple:
    branch = if_true if predicate else if_false
    return _reaching_all(branch(*operands), operands, branch.unused)


def while_loop(test: Body, body: Body, carried: Sequence[Any], others: Sequence[Any]) -> tuple:
    state = carried
    while _only(test(*state, *others)):
        state = body(*state, *others)
    if state is not carried:
        return tuple(state)
    copies = [value.clone() if isinstance(value, torch.Tensor) else value for value in carried]
    return _reaching_all(copies, others, range(len(others)))


def _only(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) else result


def scan(body: Body, initial: Sequence[Any], sequences: Sequence[torch.Tensor], others: Sequence[Any]) -> tuple:
    state, rows = initial, []
    for items in zip(*[sequence.unbind() for sequence in sequences]):
        results = body(*state, *items, *others)
        state = results[: len(initial)]
        rows.append(results[len(initial) :])
    return *state, *map(torch.stack, zip(*rows))


def map_rows(body: Body, sequences: Sequence[torch.Tensor], others: Sequence[Any]) -> tuple:
    return scan(body, (), sequences, others)


def associative_scan(combine: Body, sequences: Sequence[torch.Tensor], others: Sequence[Any]) -> tuple:
    """Scans the sums of pairs, and fills in the places between. `combine` is elementwise, so all of it is traced."""
    length = len(sequences[0])
    if length < 2:
        return tuple([sequence.clone() for sequence in sequences])
    pairs = combine(*[x[:-1:2] for x in sequences], *[x[1::2] for x in sequences], *others)
    odd = associative_scan(combine, pairs, others)
    later = combine(*[x[: (length - 1) // 2] for x in odd], *[x[2::2] for x in sequences], *others)
    return tuple([_interleaved(torch.cat([x[:1], a]), b) for x, a, b in zip(sequences, later, odd)])


def _interleaved(even: torch.Tensor, odd: torch.Tensor) -> torch.Tensor:
    pairs = torch.stack([even[: len(odd)], odd], 1).flatten(0, 1)
    return torch.cat([pairs, even[len(odd) :]])


# By the operator's name.
LOOPS_AND_BRANCHES: dict[str, Callable[..., tuple]] = {
    "cond": cond,
    "while_loop": while_loop,
    "scan": scan,
    "map_impl": map_rows,
}
