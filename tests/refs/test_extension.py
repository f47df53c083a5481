"""A user's operator with a registered ref."""

import re
import runpy
from pathlib import Path

import pytest
import torch

import nvprims
import refs


@torch.library.custom_op("test_extension::shift", mutates_args=())
def shift(x: torch.Tensor, by: float = 2.0, *, enabled: bool = True) -> torch.Tensor:
    return x + by if enabled else x.clone()


shift.register_fake(lambda x, by=2.0, *, enabled=True: torch.empty_like(x))


@pytest.mark.parametrize("operator", [shift, "test_extension::shift", torch.ops.test_extension.shift])
def test_the_ref_runs_and_gets_every_default(operator):
    calls = []

    @refs.register(operator)
    def _(x, by, *, enabled):
        calls.append((by, enabled))
        return x + by if enabled else x

    x = torch.ones(3)
    with refs.TorchRefsMode(strict=True):
        shifted, same = shift(x), shift(x, 5.0, enabled=False)
    assert calls == [(2.0, True), (5.0, False)]
    assert shifted.tolist() == [3, 3, 3] and same.tolist() == [1, 1, 1] and same.data_ptr() != x.data_ptr()


def test_the_operator_fuses_with_its_neighbours(device, executor):
    refs.register(shift)(lambda x, by, enabled: x + by)
    report = nvprims.explain(lambda x: shift(x.sin()).cos(), torch.ones(64, device=device), executor=executor)
    assert len(report.kernels) == 1 and not report.fallbacks


@pytest.mark.parametrize(
    ("operator", "error", "message"),
    [
        ("test_extension::missing", ValueError, "there is no operator"),
        (torch.ops.aten.add, ValueError, "one at a time"),
        (torch.add, TypeError, "takes an operator"),
    ],
)
def test_what_is_not_one_operator_is_refused(operator, error, message):
    with pytest.raises(error, match=message):
        refs.register(operator)


def test_the_manuals_example_runs(tmp_path):
    manual = (Path(__file__).parents[2] / "docs" / "extending.md").read_text()
    (tmp_path / "example.py").write_text(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1])
    example = runpy.run_path(str(tmp_path / "example.py"))
    assert len(example["report"].kernels) == 1
