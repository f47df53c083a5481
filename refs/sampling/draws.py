"""The random numbers that all distributions are made from. Each call takes one seed from the device's generator."""

import math
from typing import Any

import torch

import prims
from prims.layout import is_dense, memory_order
from prims.sizes import ceil_div, divides, larger, smaller
from refs.core.promotion import opmath
from refs.core.shapes import format_strides
from refs.core.value import NoRef, Value, context


def check_generator(generator: Any) -> None:
    if generator is not None:
        raise NoRef("the call has a generator of its own")


def uniform_like(like: Value, dtype: torch.dtype | None = None) -> Value:
    """Numbers in [0, 1), by default in the dtype that `like` is computed in.

    They are drawn in the order in which `like` lies in memory, so one call of the generator serves neighbours.
    """
    return _drawn(like, memory_order(format_strides(like, None)), 1, dtype or opmath(like.dtype), ())


def _eager_run(like: Value) -> int:
    """How many neighbours take their numbers from one call of the generator. Only eager's masks are worth a guard."""
    count, run = like.numel(), math.gcd(16 // like.dtype.itemsize, 8)
    while not all(n % run == 0 if context().keeps_eager_masks else divides(run, n) for n in (count, like.spec.offset)):
        run //= 2
    return run


def dropout_numbers(like: Value, coarse: bool) -> Value:
    """The float32 numbers that eager's dropout draws on a GPU. With `coarse`, an executor may draw 16 bits instead."""
    count, resident = like.numel(), 2**18
    if like.device.type == "cuda" and torch.cuda.is_available():
        device = torch.cuda.get_device_properties(like.device)
        resident = device.multi_processor_count * device.max_threads_per_multi_processor
    threads = smaller(larger(1, ceil_div(count, 256)), resident // 256) * 256
    run = _eager_run(like) if is_dense(like.shape, like.strides) else 1
    order = memory_order(like.strides) if run > 1 else list(range(like.ndim))
    return _drawn(like, order, -(-count // (4 * threads)), torch.float32, ("dropout", threads, run, coarse))


def _drawn(like: Value, order: list[int], steps: int, dtype: torch.dtype, rng_layout: tuple) -> Value:
    seed = prims.seed(like.device, steps)
    drawn = prims.uniform(seed, tuple([like.shape[dim] for dim in order]), dtype, like.device, rng_layout)
    return drawn if order == sorted(order) else prims.transpose(drawn, tuple(map(order.index, range(like.ndim))))


def centred_like(like: Value) -> Value:
    """Numbers in (-1, 1), symmetric about zero, which they never are."""
    drawn = uniform_like(like)
    return prims.add(prims.fma(drawn, 2, -1), torch.finfo(drawn.dtype).eps / 2)


def normal_like(like: Value) -> Value:
    """Standard normal numbers, by the inverse of their distribution function."""
    return prims.mul(prims.erfinv(centred_like(like)), math.sqrt(2))


def exponential_like(like: Value) -> Value:
    """Exponential numbers of rate 1. None is zero, so that callers can divide by them."""
    drawn = uniform_like(like)
    return prims.neg(prims.log1p(prims.neg(prims.maximum(drawn, torch.finfo(drawn.dtype).eps / 4))))


def integers_like(like: Value, low: int, count: int) -> Value:
    """Int64 numbers from `low` on, `count` of them equally likely."""

    def below(limit: int) -> Value:
        return prims.convert_element_type(prims.mul(uniform_like(like, torch.float64), float(limit)), torch.int64)

    if count <= 2**32:
        return prims.add(below(count), low)
    bits = prims.bitwise_or(prims.shift_left(below(2**32), 32), below(2**32))
    if count == 2**64:
        return bits
    if count & (count - 1) == 0:
        return prims.add(prims.bitwise_and(bits, count - 1), low)
    if count > 2**54:
        raise NoRef("a remainder of 63 random bits would be visibly biased over so wide a range")
    return prims.add(prims.fmod(prims.bitwise_and(bits, 2**63 - 1), count), low)
