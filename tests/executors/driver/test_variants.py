"""Which program serves a shape of a symbolic graph."""

import pytest
import torch
from torch.testing import assert_close

import nvprims
from executors.driver.variants import RECURRENCES


def sources(fast, x):
    with nvprims.record() as report:
        assert_close(fast(x), x.softmax(1))
    assert report.kernels
    return [kernel.source for kernel in report.kernels]


def test_sizes_that_only_cross_thresholds_keep_the_program(device, executor):
    fast = nvprims.jit(lambda x: x.softmax(1), executor=executor, dynamic=True)
    first = sources(fast, torch.randn(3, 250, device=device))
    for shape in [(2, 250), (127, 249), (700, 64), (5, 33)]:
        assert sources(fast, torch.randn(shape, device=device)) == first


def test_sizes_that_keep_being_far_larger_get_a_program_of_their_own(device, executor):
    fast = nvprims.jit(lambda x: x.softmax(1), executor=executor, dynamic=True)
    small = sources(fast, torch.randn(2, 64, device=device))
    with nvprims.record() as report:
        large = [sources(fast, torch.randn(900 + n, 64, device=device)) for n in range(RECURRENCES + 1)]
    assert large[0] == small != large[-1] and report.traces == 0
    assert sources(fast, torch.randn(3, 60, device=device)) == small


@pytest.mark.parametrize("dim", [0, 1])
def test_a_sum_that_outgrows_its_threads_stays_accurate(dim, device, executor):
    fast = nvprims.jit(lambda x: x.sum(dim), executor=executor, dynamic=True, strict=True)
    for length in (4, 300_000):
        x = torch.full((length, 3) if dim == 0 else (3, length), 0.1, device=device)
        assert_close(fast(x), x.double().sum(dim).float())


def test_a_shape_that_recurs_gets_the_kernels_of_a_fixed_one(device, executor):
    fast, x = nvprims.jit(lambda x: x.softmax(1), executor=executor, dynamic=True), torch.randn(4, 64, device=device)
    seen = [sources(fast, x) for _ in range(RECURRENCES + 1)]
    assert seen[0] != seen[-1] == sources(nvprims.jit(lambda x: x.softmax(1), executor=executor), x)


def test_under_deterministic_algorithms_a_shape_keeps_its_program(device, executor):
    fast, x = nvprims.jit(lambda x: x.softmax(1), executor=executor, dynamic=True), torch.randn(4, 64, device=device)
    torch.use_deterministic_algorithms(True)
    try:
        seen = [sources(fast, x) for _ in range(RECURRENCES + 1)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert seen[0] == seen[-1]
