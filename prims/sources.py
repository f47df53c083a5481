"""Prims that make a tensor from no other, or from a seed alone."""

from math import prod
from typing import Any

import torch

from prims import philox
from prims.elementwise import number
from prims.layout import Shape, any_negative
from prims.prim import Kind, Spec, declare

CPU = torch.device("cpu")


@declare(Kind.SOURCE, lambda shape, value, dtype, device: number(value, dtype, device).expand(shape).contiguous())
def full(shape: Shape, value: Any, dtype: torch.dtype, device: torch.device) -> Spec:
    """One number everywhere."""
    if any_negative(shape):
        raise RuntimeError(f"Trying to create tensor with negative dimension: {list(shape)}")
    return Spec.contiguous(tuple(shape), dtype, device)


@declare(Kind.SOURCE, lambda length, device: torch.arange(length, device=device))
def iota(length: int, device: torch.device) -> Spec:
    """0, 1, ..., length - 1, as int64."""
    return full.meta((length,), 0, torch.int64, device)


@declare(Kind.SOURCE, philox.draw_seed)
def seed(device: torch.device, blocks: int) -> Spec:
    """A Philox key and counter from the device's default generator, which moves on by `blocks`.

    It is the only prim with an effect: all other randomness is a function of its result.
    """
    return Spec.contiguous((2,), torch.int64, CPU)


def _uniform(
    seed: torch.Tensor, shape: Shape, dtype: torch.dtype, device: torch.device, rng_layout: tuple = ()
) -> torch.Tensor:
    return philox.uniform(seed, prod(shape), dtype, device, rng_layout).view(shape)


@declare(Kind.SOURCE, _uniform)
def uniform(seed: Spec, shape: Shape, dtype: torch.dtype, device: torch.device, rng_layout: tuple = ()) -> Spec:
    """Random float32 or float64 numbers in [0, 1), the same on every executor for one seed.

    `prims/philox.py` lists the RNG layouts.
    """
    if dtype is not torch.float32 and (rng_layout or dtype is not torch.float64):
        raise NotImplementedError(f"prims.uniform makes float32, or float64 in its plain RNG layout, not {dtype}")
    return full.meta(shape, 0, dtype, device)
