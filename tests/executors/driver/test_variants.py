"""Which program serves a shape of a symbolic graph."""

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
    for shape in [(2, 250), (127, 249), (700, 64), (5, 33), (2, 9000)]:
        assert sources(fast, torch.randn(shape, device=device)) == first


def test_sizes_that_keep_being_far_larger_get_a_program_of_their_own(device, executor):
    fast = nvprims.jit(lambda x: x.softmax(1), executor=executor, dynamic=True)
    small = sources(fast, torch.randn(2, 8, device=device))
    with nvprims.record() as report:
        large = [sources(fast, torch.randn(2, 900 + n, device=device)) for n in range(RECURRENCES + 1)]
    assert large[0] == small != large[-1] and report.traces == 0
    assert sources(fast, torch.randn(3, 9, device=device)) == small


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
