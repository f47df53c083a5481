"""New random tensors. An empty tensor settles the shape, dtype, device and layout, and a distribution fills it."""

from collections.abc import Sequence
from typing import Any

import torch

import prims
from refs.core.registry import implements, library_call, ref
from refs.core.value import NoRef, Value
from refs.movement.factories import empty, empty_like
from refs.movement.options import canonical_device, factory
from refs.sampling.distributions import gaussian, integers, normal_of_tensors, uniform
from refs.sampling.draws import check_generator

Device = torch.device | str | int | None


@ref("rand", method=False)
@factory
def rand(*size: Any, generator: Any = None, dtype: torch.dtype | None = None, device: Device = None) -> Value:
    """Uniform numbers in [0, 1)."""
    return uniform(empty(*size, dtype=dtype, device=device), generator=generator)


@ref("randn", method=False)
@factory
def randn(*size: Any, generator: Any = None, dtype: torch.dtype | None = None, device: Device = None) -> Value:
    """Standard normal numbers."""
    return gaussian(empty(*size, dtype=dtype, device=device), generator=generator)


@ref("randint", method=False)
@factory
def randint(
    *args: Any,
    low: int = 0,
    high: int | None = None,
    size: Sequence[int] | None = None,
    generator: Any = None,
    dtype: torch.dtype | None = None,
    device: Device = None,
) -> Value:
    """`randint(low=0, high, size)`: whole numbers in [low, high)."""
    given: list[Any] = [*args, *[a for a in (high, size) if a is not None]]
    if len(given) not in (2, 3):
        raise TypeError(f"randint() takes an optional low, a high and a size, but got {given}")
    low, stop, shape = (low, *given)[-3:]
    return integers(empty(shape, dtype=dtype or torch.int64, device=device), low, stop, generator=generator)


@ref("normal", method=False)
@factory
def normal(
    mean: Any = 0,
    std: Any = 1,
    size: Sequence[int] | None = None,
    *,
    generator: Any = None,
    dtype: torch.dtype | None = None,
    device: Device = None,
) -> Value:
    """Normal numbers: in the shape of `mean` and `std` if either is a tensor, else of the given size."""
    if isinstance(mean, Value) or isinstance(std, Value):
        return normal_of_tensors(mean, std, generator)
    if size is None:
        raise TypeError("normal() needs a size when neither mean nor std is a tensor")
    return gaussian(empty(size, dtype=dtype, device=device), mean, std, generator=generator)


@ref("rand_like")
def rand_like(input: Value, *, generator: Any = None, **options: Any) -> Value:
    """As `rand`, with the keywords and defaults of `empty_like`."""
    return uniform(empty_like(input, **options), generator=generator)


@ref("randn_like")
def randn_like(input: Value, *, generator: Any = None, **options: Any) -> Value:
    """As `randn`, with the keywords and defaults of `empty_like`."""
    return gaussian(empty_like(input, **options), generator=generator)


@ref("randint_like")
def randint_like(input: Value, *bounds: Any, generator: Any = None, **options: Any) -> Value:
    """`randint_like(input, low=0, high)`, with the keywords and defaults of `empty_like`."""
    bounds = (*bounds, *[options.pop(name) for name in ("low", "high") if name in options])
    if any(isinstance(bound, Value) for bound in bounds):
        raise NoRef("the range depends on a tensor's data")
    return integers(empty_like(input, **options), *bounds, generator=generator)


@implements("randperm")
@factory
def _randperm(n: int, *, generator: Any = None, dtype: torch.dtype | None = None, device: Device = None) -> Value:
    check_generator(generator)
    op = torch.ops.aten.randperm.default
    return library_call(prims.sample, op, n, dtype=dtype or torch.int64, device=canonical_device(device))
