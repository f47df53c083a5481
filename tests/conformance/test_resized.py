"""A slice of `resized.py`: operators that models use, and a seeded sample of all the rest."""

import random

import pytest

from tests.conformance.opinfo import OPS
from tests.conformance.resized import check

COMMON = """matmul einsum cat gather index_add cumsum topk softmax var_mean tril logsumexp
nn.functional.cross_entropy nn.functional.embedding nn.functional.max_pool2d nn.functional.pad.reflect""".split()  # noqa: SIM905


@pytest.mark.parametrize("name", COMMON)
def test_one_trace_serves_multiples_of_its_sizes(name):
    findings = check(OPS[name], "cpu", "aten", gradients=True, samples=1)
    assert not findings.wrong + findings.wrong_anyway
    assert findings.reused
    assert not findings.traced_again


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", random.Random(0).sample(sorted(OPS), 20))
def test_symbolic_sizes_change_no_result(name):
    assert not check(OPS[name], "cpu", "aten", gradients=False, samples=1).wrong
