"""The Philox-4x32-10 generator in ATen operations. Kernels compute the same bits (`random.cuh`).

A seed is `(key, step)`. Stream `s` gives four 32-bit words for the 128-bit counter whose halves are `step` and `s`.
This is how PyTorch's CUDA generator divides its counter, so our draws never repeat one of its own.

An *RNG layout* says which bits each element takes:

    ()                                 a whole word, or two for a float64; neighbours share a stream
    ("short",)                         half a word
    ("dropout", threads, run, coarse)  the word that eager's dropout kernel gives it. That gives runs of elements to
                                       its threads in turn. `coarse` says that half a word would have done
"""

import itertools
import threading
from typing import Any

import torch

SHORT = ("short",)
_WORD = 0xFFFFFFFF
_reserving = threading.Lock()


def draw_seed(device: torch.device, blocks: int) -> torch.Tensor:
    """Takes a seed from the device's generator.

    It lies on the CPU, so that kernels get it as an argument. In a CUDA graph, where every replay needs a new
    one, it lies on the GPU.
    """
    if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
        return torch.randint(2**62, (2,), device=device)
    key, offset = reserve(torch.cuda.default_generators[device.index], 4 * blocks)
    return torch.tensor([key - (key >> 63 << 64), offset // 4], device="cpu")


def reserve(generator: torch.Generator, count: int) -> tuple[int, int]:
    """The generator's seed and offset. The offset moves on by `count`, so no other thread gets the same pair.

    Torch has no call that reads and moves the offset at once, and eager's own draws do not take our lock. So the calls
    are chained by iterators: with no bytecode between them, no other thread can start a draw there.
    """
    offsets, to_advance = itertools.tee(iter(generator.get_offset, None))
    advances = map(generator.set_offset, map(count.__add__, to_advance))
    with _reserving:
        key, offset, _ = next(zip(iter(generator.initial_seed, None), offsets, advances))
    return key, offset


def words(key: torch.Tensor, step: torch.Tensor, streams: torch.Tensor) -> torch.Tensor:
    """Four words for each stream, in a last dim, as int64."""
    k0, k1 = key & _WORD, (key >> 32) & _WORD
    a, b, c, d = step & _WORD, (step >> 32) & _WORD, streams & _WORD, (streams >> 32) & _WORD
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57  # these wrap, which keeps all 64 bits
        a, b, c, d = ((second >> 32) & _WORD) ^ b ^ k0, second & _WORD, ((first >> 32) & _WORD) ^ d ^ k1, first & _WORD
        k0, k1 = (k0 + 0x9E3779B9) & _WORD, (k1 + 0xBB67AE85) & _WORD
    return torch.stack([a, b, c, d], -1)


def dropout_place(position: Any, threads: int, run: int) -> tuple[Any, Any]:
    """An element's stream, and its word counted from the seed's step. Runs of two waste half of each step."""
    turn = position // (run * threads)
    return position // run % threads, turn * (4 if run == 2 else run) + position % run


def uniform(seed: torch.Tensor, count: int, dtype: torch.dtype, device: torch.device, layout: tuple) -> torch.Tensor:
    """A float32 takes the top 24 bits of its word, and a float64 takes 53 bits of two."""
    key, step = seed.to(device)
    if layout not in ((), SHORT):
        streams, word = dropout_place(torch.arange(count, device=device), *layout[1:3])
        return words(key, step + word // 4, streams).gather(1, word[:, None] % 4)[:, 0].float() * 2.0**-32 + 2.0**-33
    per_stream = 8 if layout else 16 // dtype.itemsize
    bits = words(key, step, torch.arange(-(-count // per_stream), device=device))
    if layout:
        return (torch.stack([bits & 0xFFFF, bits >> 16], -1).view(-1)[:count].float() + 0.5) * 2.0**-16
    if dtype is torch.float32:
        return (bits.view(-1)[:count] >> 8).float() * 2.0**-24
    high, low = bits.view(-1, 2)[:count].unbind(1)
    return (high << 21 | low >> 11).double() * 2.0**-53
