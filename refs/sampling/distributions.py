"""Random tensors like a given one. They follow `torch.manual_seed`, but are not the numbers that eager draws."""

import math
from typing import Any

import torch

import prims
from prims.elementwise import category
from refs.core.eager import Concrete
from refs.core.mutation import store_out
from refs.core.promotion import opmath, to_dtype
from refs.core.registry import implements, in_place, library_call, lookup, ref
from refs.core.shapes import broadcast, broadcast_shape, format_strides, with_format, with_strides
from refs.core.value import NoRef, Operand, Value
from refs.pointwise.complex_numbers import complex
from refs.pointwise.operands import require
from refs.sampling.draws import (
    centred_like,
    check_generator,
    exponential_like,
    integers_like,
    normal_like,
    uniform_like,
)

aten = torch.ops.aten


def _check(holds: bool, message: str) -> None:
    if not holds:
        raise RuntimeError(message)


def _checked(parameter: Value, valid: Value, message: str) -> Value:
    """A distribution's parameter, which must be valid everywhere. A kernel fails as for an index out of range."""
    if isinstance(valid, Concrete):
        _check(valid.device.type == "meta" or bool(valid.all().item()), message)
        return parameter
    return parameter.unsqueeze(0).gather(0, to_dtype(~valid, torch.int64).unsqueeze(0)).squeeze(0)


def _stored(result: Value, like: Value) -> Value:
    return with_strides(to_dtype(result, like.dtype), format_strides(like, None))


def _real_like(like: Value) -> Value:
    return prims.full(like.shape, 0, like.dtype.to_real(), like.device)


@implements("uniform")
def uniform(input: Value, low: float = 0, high: float = 1, *, generator: Any = None) -> Value:
    """Numbers in [low, high)."""
    check_generator(generator)
    require("uniform", "fc", input)
    _check(low <= high, f"uniform_ expects to return a [from, to) range, but found from={low} > to={high}")
    _check(max(-low, high, high - low) <= torch.finfo(input.dtype).max, f"[{low}, {high}) overflows {input.dtype}")
    if input.dtype.is_complex:
        return _stored(complex(*[uniform(_real_like(input), low, high) for _ in range(2)]), input)
    result = to_dtype(prims.fma(uniform_like(input), high - low, low), input.dtype)
    return _stored(prims.where(prims.eq(result, high), low, result), input)  # rounding can reach the open end


@implements("normal_functional")
def gaussian(input: Value, mean: float = 0, std: float = 1, *, generator: Any = None) -> Value:
    """Normal numbers. The variance of a complex one is shared between its parts."""
    check_generator(generator)
    require("normal", "fc", input)
    _check(std >= 0, f"normal expects std >= 0.0, but found std {std}")
    if input.dtype.is_complex:
        return _stored(complex(*[gaussian(_real_like(input), mean, std / math.sqrt(2)) for _ in range(2)]), input)
    return _stored(prims.fma(normal_like(input), std, mean), input)


@ref("normal_")
def normal_(input: Value, mean: float = 0, std: float = 1, *, generator: Any = None) -> Value:
    """Overwrites the input with normal numbers."""
    return input.copy_(gaussian(input, mean, std, generator=generator))


def normal_of_tensors(mean: Operand, std: Operand, generator: Any) -> Value:
    """Normal numbers whose mean or standard deviation is a tensor."""
    tensors = [a for a in (mean, std) if isinstance(a, Value)]
    require("normal", "f", std if isinstance(std, Value) else 0.0)
    if isinstance(std, Value):
        std = _checked(std, std >= 0, "normal expects all elements of std >= 0.0")
    else:
        _check(std.real >= 0, f"normal expects std >= 0.0, but found std {std}")
    first = tensors[0]
    like = prims.full(broadcast_shape(*[a.shape for a in tensors]), 0, first.dtype, first.device)
    return _stored(gaussian(like, generator=generator) * std + mean, like)


@ref("cauchy", method=False)
def cauchy(input: Value, median: float = 0, sigma: float = 1, *, generator: Any = None) -> Value:
    """Cauchy numbers, in a tensor like the input."""
    check_generator(generator)
    _check(sigma > 0, f"cauchy_ expects sigma > 0.0, but found sigma={sigma}")
    require("cauchy", "f", input)
    return _stored(prims.tan(centred_like(input) * (math.pi / 2)) * sigma + median, input)


@ref("exponential", method=False)
def exponential(input: Value, lambd: float = 1, *, generator: Any = None) -> Value:
    """Exponential numbers of rate `lambd`, in a tensor like the input."""
    check_generator(generator)
    _check(lambd > 0, f"exponential_ expects lambda > 0.0, but found lambda={lambd}")
    require("exponential", "f", input)
    drawn = exponential_like(input) / lambd
    if input.dtype is torch.float16 and lambd < math.inf:
        drawn = prims.maximum(drawn, 2.0**-24)  # its least positive number, below which the result would be zero
    return _stored(drawn, input)


@ref("geometric", method=False)
def geometric(input: Value, p: float, *, generator: Any = None) -> Value:
    """The number of trials up to the first success, in a tensor like the input."""
    check_generator(generator)
    _check(0 < p < 1, f"geometric_ expects p to be in (0, 1), but got p={p}")
    require("geometric", "if", input)
    return _stored(prims.ceil(exponential_like(to_dtype(input, torch.float64)) / -math.log1p(-p)), input)


@ref("log_normal", method=False)
def log_normal(input: Value, mean: float = 1, std: float = 2, *, generator: Any = None) -> Value:
    """Numbers whose logarithms are normal, in a tensor like the input."""
    check_generator(generator)
    _check(std > 0, f"log_normal_ expects std > 0.0, but found std={std}")
    require("log_normal", "f", input)
    return _stored(prims.exp(prims.fma(normal_like(input), std, mean)), input)


def _trials(input: Value, p: Operand, generator: Any) -> Value:
    check_generator(generator)
    require("bernoulli", "bif", input)
    if isinstance(p, Value):
        require("bernoulli", "f", p)
        p = _checked(p, (p >= 0) & (p <= 1), "bernoulli expects all elements of p to be in [0, 1]")
        chance = broadcast(to_dtype(p, opmath(p.dtype)).to(input.device), input.shape)
        return _stored(prims.lt(uniform_like(input, chance.dtype), chance), input)
    _check(0 <= p.real <= 1, f"bernoulli_ expects p to be in [0, 1], but got p={p}")
    return _stored(prims.lt(uniform_like(input, torch.float32), p), input)


@ref("bernoulli", out=True)
def bernoulli(input: Value, p: Operand | None = None, *, generator: Any = None) -> Value:
    """1 with probability `p`, which by default is the input, and else 0."""
    return with_format(_trials(input, input if p is None else p, generator))


@implements("bernoulli.out")
def _bernoulli_into(input: Value, *, generator: Any = None, out: Value) -> Any:
    """Every dtype holds 0 and 1, so `out` may have any."""
    return store_out(out, bernoulli(input, generator=generator).to(out.dtype))


@ref("bernoulli_")
def bernoulli_(input: Value, p: Operand = 0.5, *, generator: Any = None) -> Value:
    """Overwrites the input with 1 with probability `p`, and else with 0."""
    return input.copy_(_trials(input, p, generator))


@implements("random")
def integers(input: Value, *bounds: int | None, generator: Any = None) -> Value:
    """Whole numbers: given `high`, `low, high` or neither. By default they reach as far as the dtype is exact."""
    check_generator(generator)
    require("random", "bif", input)
    kind = category(input.dtype)
    if kind == "f":
        most = round(2 / torch.finfo(input.dtype).eps)
        least = -most
    else:
        least, most = (0, 1) if kind == "b" else (torch.iinfo(input.dtype).min, torch.iinfo(input.dtype).max)
    low, high = (0, None, *bounds)[-2:] if len(bounds) != 1 else (0, bounds[0])
    low, high = low or 0, most + 1 if high is None else high
    _check(low < high, f"random_ expects 'from' to be less than 'to', but got from={low} >= to={high}")
    if low < least or high - 1 > most:
        _check(kind == "f", f"the range [{low}, {high}) is out of bounds for {input.dtype}")
        raise NoRef(f"{input.dtype} does not hold every integer of the range")
    return _stored(integers_like(input, low, high - low), input)


def _by_library(name: str, positional: int) -> None:
    """Registers a distribution that PyTorch draws, since it loops for as long as the data says or checks the data."""

    def draw(*args: Any, generator: Any = None) -> Value:
        check_generator(args[positional] if len(args) > positional else generator)
        return library_call(prims.sample, getattr(aten, name).default, *args[:positional])

    implements(name)(draw)


_by_library("multinomial", 3)
_by_library("poisson", 1)
_by_library("binomial", 2)
_by_library("_standard_gamma", 1)
_by_library("_sample_dirichlet", 1)


@implements("multinomial.out")
def _multinomial_into(*args: Any, out: Value, **kwargs: Any) -> Any:
    """`out` is checked first, as eager does: on a GPU, bad probabilities end the process's use of the device."""
    if out.dtype is not torch.int64:
        raise RuntimeError(f"multinomial expects Long tensor out, got: {out.dtype}")
    draw = lookup(torch.ops.aten.multinomial.default)
    assert draw is not None
    return store_out(out, draw(*args, **kwargs))


cauchy_ = in_place(cauchy)
exponential_ = in_place(exponential)
geometric_ = in_place(geometric)
log_normal_ = in_place(log_normal)
