"""When a result agrees with eager's: the same structure, dtype, shape, strides, aliasing and mutation, and values
that are close to eager's or as near to float64's as eager's are."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from refs.testing.calls import Call, is_dense
from refs.torch_hooks import TorchDispatchMode, tree_leaves

# Those of torch.testing.assert_close, as (relative, absolute).
_TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
}
_METADATA: dict[str, Callable[[torch.Tensor, "Run"], Any]] = {
    "dtype": lambda tensor, _: tensor.dtype,
    "shape": lambda tensor, _: tensor.shape,
    "layout": lambda tensor, _: tensor.layout,
    "device": lambda tensor, _: tensor.device,
}
_LAYOUT: dict[str, Callable[[torch.Tensor, "Run"], Any]] = {
    "strides": lambda tensor, _: [stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1],
    "the memory of arguments": lambda tensor, run: run.aliases(tensor),
}


class Run:
    """A function's results on a private copy of a call, and the arguments as it left them."""

    def __init__(self, function: Callable[..., Any], call: Call) -> None:
        self.function, self.call, self.given = function, call, call.copy()
        torch.manual_seed(0)
        returned = function(*self.given.args, **self.given.kwargs)
        self.results, self.is_bare = tree_leaves(returned), isinstance(returned, torch.Tensor)
        self.leaves = self.results + self.given.tensors()

    def aliases(self, tensor: torch.Tensor) -> list[int]:
        """The arguments whose memory the tensor shares."""
        memory = tensor.untyped_storage()
        return [
            i for i, given in enumerate(self.given.tensors()) if is_dense(given) and given.untyped_storage() is memory
        ]

    @functools.cached_property
    def exact(self) -> list[Any] | None:
        try:
            leaves = Run(self.function, self.call.in_float64()).leaves
        except (RuntimeError, TypeError):
            return None
        return leaves if len(leaves) == len(self.leaves) else None

    @functools.cached_property
    def is_random(self) -> bool:
        with _RandomWatch() as watch:
            Run(self.function, self.call)
        return watch.drew


class _RandomWatch(TorchDispatchMode):
    drew = False

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        def state() -> torch.Tensor:
            return torch.cat([torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if cuda else ())])

        if torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **(kwargs or {}))
        cuda = torch.cuda.is_initialized()
        before, result = state(), op(*args, **(kwargs or {}))
        self.drew |= not torch.equal(before, state())
        return result


def disagreement(
    ours: Run, eager: Run, values: bool = True, layouts: bool = True, mean: int | None = None
) -> str | None:
    """The first way in which one `Run` differs from eager's, or None. Random numbers are not compared.

    The result numbered `mean` may be infinite where eager's is NaN, if the input has that infinity.
    """
    if len(ours.results) != len(eager.results):
        return f"{len(ours.results)} results, not {len(eager.results)}"
    for i, (found, expected) in enumerate(zip(ours.leaves, eager.leaves)):
        name = f"result {i}" if i < len(eager.results) else f"argument {i - len(eager.results)}, afterwards,"
        if type(found) is not type(expected):
            return f"{name} is a {type(found).__name__}, not a {type(expected).__name__}"
        if not isinstance(expected, torch.Tensor):
            if found != expected and (found == found or expected == expected):
                return f"{name} is {found}, not {expected}"
            continue
        checks = _METADATA | _LAYOUT if layouts and is_dense(expected) and expected.numel() else _METADATA
        for what, read in checks.items():
            if read(found, ours) != read(expected, eager):
                return f"{name} has {what} {read(found, ours)}, not {read(expected, eager)}"
        if i == mean and expected.is_floating_point():
            given = eager.call.tensors()[0]
            found = found.masked_fill(expected.isnan() & torch.isin(found, given[given.isinf()]), torch.nan)
        problem = values and _wrong_value(found, expected, eager, i)
        if problem and not eager.is_random:
            return f"{name} has {problem}"
    return None


def _wrong_value(found: torch.Tensor, expected: torch.Tensor, eager: Run, leaf: int) -> str | None:
    inexact = expected.is_floating_point() or expected.is_complex()
    relative, absolute = _TOLERANCES.get(expected.dtype.to_real(), (0, 0)) if inexact else (0, 0)
    found, expected = _flat(found), _flat(expected)
    differs = ~torch.isclose(found, expected, relative, absolute, equal_nan=True) if inexact else found != expected
    if not differs.any():
        return None
    exact: Any = eager.exact and eager.exact[leaf]
    if isinstance(exact, torch.Tensor) and exact.numel() == found.numel():
        exact = _flat(exact).to(found.dtype)
        differs &= ~((found == exact) | (found.isnan() & exact.isnan()))
        if inexact:
            # In units of the tolerance. Which element gets the largest rounding error is luck, so eager's worst counts.
            ours, eagers = ((x - exact).abs() / (absolute + relative * exact.abs()) for x in (found, expected))
            differs &= ~(ours <= 1 + eagers.nan_to_num(0, 0).max())
    else:
        exact = None
    if not differs.any():
        return None
    i = int(differs.nonzero()[0])
    in_float64 = "" if exact is None else f" (float64 gives {exact[i].item()})"
    return (
        f"{found[i].item()} at {i}, not {expected[i].item()}{in_float64}; {int(differs.sum())} of {len(found)} differ"
    )


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    wide = torch.complex128 if tensor.is_complex() else torch.float64 if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to_dense().resolve_conj().resolve_neg().cpu().to(wide).flatten()
