"""The comparison that the suites rest on must itself catch faults."""

import pytest
import torch

from refs.testing.agreement import Run, disagreement
from refs.testing.calls import Call

CALL = Call((torch.arange(1.0, 7).view(2, 3),), {})


def compare(ours, eager):
    return disagreement(Run(ours, CALL), Run(eager, CALL))


@pytest.mark.parametrize(
    ("ours", "problem"),
    [
        (lambda x: x * 1.0001, "6 differ"),
        (lambda x: x.where(x < 6, torch.nan), "nan at 5"),
        (lambda x: x.double(), "dtype"),
        (lambda x: x[None].clone(), "shape"),
        (lambda x: x.t().contiguous().t(), "strides"),
        (lambda x: x, "memory of arguments"),
        (lambda x: (x.clone(), x.zero_())[0], "argument 0, afterwards"),
        (lambda x: (x.clone(), x.clone()), "2 results"),
    ],
)
def test_a_fault_is_named(ours, problem):
    assert problem in compare(ours, torch.clone)


def test_a_different_result_passes_only_if_it_is_as_near_to_float64():
    def lossy(offset):
        return lambda x: x / 7 + offset - offset

    assert compare(lossy(0), lossy(1e4)) is None
    assert "float64 gives" in compare(lossy(1e6), lossy(1e4))


def test_random_results_are_compared_by_metadata():
    assert compare(torch.randn_like, torch.rand_like) is None
    assert "dtype" in compare(lambda x: torch.rand_like(x).double(), torch.rand_like)


def test_a_mean_may_keep_an_infinity_of_its_input_and_nothing_else():
    def mean(value):
        return Run(lambda x: x.new_tensor(value), Call((torch.tensor([1, torch.inf]),), {}))

    assert disagreement(mean(torch.inf), mean(torch.nan), mean=0) is None
    assert disagreement(mean(-torch.inf), mean(torch.nan), mean=0) and disagreement(mean(1), mean(torch.nan), mean=0)
    assert disagreement(mean(torch.inf), mean(torch.nan))
