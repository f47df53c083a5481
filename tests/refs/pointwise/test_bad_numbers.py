"""A scalar that the dtype cannot hold, and an integer divided by zero, raise wherever they do in eager."""

import itertools
import threading

import pytest
import torch
import torch.nn.functional as F

import nvprims
import refs
from prims import philox

CALLS = {
    "add": lambda x, s: x.add(x, alpha=s),
    "sub": lambda x, s: x.sub(x, alpha=s),
    "mul": lambda x, s: x * s,
    "compare": lambda x, s: x < s,
    "addcmul": lambda x, s: x.addcmul(x, x, value=s),
    "addcdiv": lambda x, s: x.addcdiv(x, x, value=s),
    "lerp": lambda x, s: x.lerp(x, s),
    "clamp": lambda x, s: x.clamp(max=s),
    "hardtanh": lambda x, s: F.hardtanh(x, 0, s),
    "elu": lambda x, s: F.elu(x, s),
    "leaky_relu": lambda x, s: F.leaky_relu(x, s),
    "softplus": lambda x, s: F.softplus(x, s),
    "hardshrink": lambda x, s: F.hardshrink(x, s),
    "softshrink": lambda x, s: F.softshrink(x, s),
    "masked_fill": lambda x, s: x.masked_fill(x > 0, s),
    "index_add": lambda x, s: x.index_add(0, torch.arange(4), x, alpha=s),
    "linspace": lambda x, s: torch.linspace(0, s, 4, dtype=x.dtype),
    "foreach": lambda x, s: torch._foreach_add([x], [x], alpha=s),
}
NUMBERS = {torch.float32: [1e39], torch.float16: [1e6, 1e39], torch.uint8: [300], torch.int32: [2**40]}


def raises(call, *args):
    try:
        call(*args)
    except RuntimeError:
        return True
    return False


@pytest.mark.parametrize("name", CALLS)
def test_a_scalar_that_overflows(name):
    for dtype, numbers in NUMBERS.items():
        for number in numbers:
            x = torch.ones(4, dtype=dtype)
            expected = raises(CALLS[name], x, number)
            for mode in (refs.TorchRefsMode(), nvprims.TorchRefsNvfuserMode(executor="aten", min_bytes=0)):
                with mode:
                    assert raises(CALLS[name], x, number) == expected, (dtype, number, mode)


@pytest.mark.parametrize("divide", [torch.floor_divide, torch.fmod, torch.remainder, refs.trunc_divide])
def test_integer_division_by_zero_raises_on_the_cpu(divide):
    fast, x = nvprims.jit(lambda a, b: divide(a, b), executor="emulator"), torch.tensor([7, -3])
    for zero in (torch.tensor([2, 0]), 0):
        with pytest.raises(RuntimeError):
            fast(x, zero)
    assert torch.equal(fast(x, x), divide(x, x))


def test_a_float16_exponential_number_is_never_zero():
    assert refs.exponential(torch.empty(4096, dtype=torch.float16), 1e6).min() > 0


def test_threads_never_reserve_the_same_offset():
    class Yielding:
        offset = 0

        def initial_seed(self):
            return 7

        def get_offset(self):
            return self.offset

        def set_offset(self, offset):
            threading.Event().wait(1e-4)
            self.offset = offset

    generator, pairs = Yielding(), []

    def draw():
        pairs.extend([philox.reserve(generator, 4) for _ in range(20)])

    threads = [threading.Thread(target=draw) for _ in range(4)]
    for step, thread in itertools.product(("start", "join"), threads):
        getattr(thread, step)()
    assert sorted(pairs) == [(7, offset) for offset in range(0, 320, 4)]
