"""Makes pytest tests of operators and suites: one for each suite, operator and dtype."""

import os
import random
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import torch

from refs.testing.expectations import read_once
from refs.testing.operators import Operator
from refs.testing.suites import SUITES, Suite

_PLUGIN = "refs.testing.plugin"


def conformance_tests(
    operators: Iterable[Any],
    *,
    lists: str | os.PathLike | None = None,
    suites: Iterable[str | Suite] = SUITES,
    sliced: bool = False,
    other_names: Collection[str] = (),
) -> type:
    """A test class for `Operator`s or OpInfo entries. Assign it to a name that starts with `Test`.

    `lists` is the folder of expected failures, by default `expectations` beside the test file. A line there must name
    one of the operators or of `other_names`. Every sample and dtype is tried, unless `sliced`: then each suite takes
    its own default dtypes and number of samples, and a seeded share of the tests.
    """
    given = [each if isinstance(each, Operator) else Operator.from_opinfo(each) for each in operators]
    by_name = {operator.name: operator for operator in given}
    if len(by_name) < len(given):
        raise ValueError(f"two operators are named {next(op.name for op in given if by_name[op.name] is not op)!r}")
    chosen = {f"test_{suite.name}": suite for suite in map(_suite, suites)}
    device = "cuda" if torch.cuda.is_available() else "cpu"

    def list_of(suite: Suite, node: Any) -> Path:
        folder = node.config.getoption("expectations") or node.path.parent / (lists or "expectations")
        return folder / f"{suite.name}.txt"

    def pytest_generate_tests(self: Any, metafunc: Any) -> None:
        config, suite = metafunc.config, chosen[metafunc.definition.name]
        if not config.pluginmanager.has_plugin(_PLUGIN):
            raise RuntimeError(f"conformance tests need pytest_plugins = [{_PLUGIN!r}] in the top conftest.py")
        read_once(list_of(suite, metafunc.definition)).check_ops({*by_name, *other_names})
        metafunc.parametrize(("op", "dtype"), _selected(suite, given, device, config, sliced))

    def test_of(suite: Suite) -> Callable[..., None]:
        def test(self: Any, request: Any, judge: Callable[..., None], op: str, dtype: str) -> None:
            limit = request.config.getoption("samples")
            try:
                outcomes = suite.outcomes(by_name[op], device, dtype, limit if sliced else limit or 0)
            finally:
                if device == "cuda" and hasattr(request.config, "workerinput"):
                    _exit_if_the_device_is_lost()
            judge(list_of(suite, request.node), op, device, dtype, outcomes)

        return test

    tests = {
        name: test_of(suite)
        for name, suite in chosen.items()
        if any(suite.dtypes_for(op, device, op.dtypes_on(device)) for op in given)
    }
    return type("TestConformance", (), {"pytest_generate_tests": pytest_generate_tests, **tests})


def _suite(suite: str | Suite) -> Suite:
    if isinstance(suite, str) and suite not in SUITES:
        raise ValueError(f"unknown suite {suite!r}; choose among {', '.join(SUITES)}")
    return SUITES[suite] if isinstance(suite, str) else suite


def _selected(suite: Suite, operators: list[Operator], device: str, config: Any, sliced: bool) -> list[tuple[str, str]]:
    option = config.getoption
    # Whoever names tests wants them, whether or not they are in the slice.
    by_keyword = option("keyword") and not option("keyword").startswith("not ")
    by_id = any(re.search(r"::test_\w+\[", argument) for argument in config.args)
    everything = not sliced or option("all_ops") or option("ops") or by_keyword or by_id
    return [
        (op.name, dtype)
        for op in operators
        if re.fullmatch(option("ops") or ".*", op.name)
        for dtype in suite.dtypes_for(op, device, option("dtypes") or (None if sliced else op.dtypes_on(device)))
        if everything or random.Random(f"{option('slice_seed')} {suite.name} {op.name} {dtype}").random() < suite.share
    ]


def _exit_if_the_device_is_lost() -> None:
    """After an assertion on the GPU every later call fails. xdist reports this test, and starts another worker."""
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        os._exit(1)
