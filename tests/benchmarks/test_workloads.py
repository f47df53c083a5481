"""The benchmarks time generated kernels alone."""

import pytest

import nvprims
from tests.benchmarks.workloads import WORKLOADS, Tensors


@pytest.mark.gpu
@pytest.mark.parametrize("name", WORKLOADS)
def test_nothing_is_left_to_pytorch(name, device, executor):
    fn, args = WORKLOADS[name](Tensors(device, shrink=4096))
    report = nvprims.explain(fn, *args, executor=executor)
    assert report.kernels and not report.fallbacks
