"""One test for each suite, op and dtype. By default a seeded slice of them runs; see docs/testing.md."""

import os
import random
import re
from pathlib import Path

import pytest
import torch

from tests.conformance.plugin import chosen_dtypes, expectations
from tests.conformance.samples import OPS
from tests.conformance.suites import SUITES

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def known_ops():
    """This release's, and those in the manual's table, which an older release may lack."""
    table = Path(__file__).parents[2] / "docs" / "operators.md"
    return {*OPS, *re.findall(r"^\| `(.+?)`", table.read_text() if table.exists() else "", re.MULTILINE)}


def pytest_generate_tests(metafunc):
    option = metafunc.config.getoption
    suite = SUITES[metafunc.function.__name__.removeprefix("test_")]
    expectations(option("expectations"), suite.name).check_ops(known_ops())
    # Whoever names tests wants them, whether or not they are in the slice.
    by_keyword = option("keyword") and not option("keyword").startswith("not ")
    by_id = any(re.search(r"test_opinfo\.py::\w+\[", argument) for argument in metafunc.config.args)
    share = 1 if option("all_ops") or option("ops") or by_keyword or by_id else suite.share
    metafunc.parametrize(
        ("op", "dtype"),
        [
            (name, dtype)
            for name, op in OPS.items()
            if re.fullmatch(option("ops") or ".*", name)
            for dtype in suite.dtypes_for(op, DEVICE, chosen_dtypes(metafunc.config))
            if random.Random(f"{option('slice_seed')} {suite.name} {name} {dtype}").random() < share
        ],
    )


def exit_if_the_device_is_lost():
    """After an assertion on the GPU every later call fails. xdist reports this test, and starts another worker."""
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        os._exit(1)


@pytest.fixture
def conforms(request, judge, op, dtype):
    def conforms(suite):
        try:
            outcomes = SUITES[suite].outcomes(OPS[op], DEVICE, dtype, request.config.getoption("samples"))
        finally:
            if DEVICE == "cuda" and hasattr(request.config, "workerinput"):
                exit_if_the_device_is_lost()
        judge(suite, op, DEVICE, dtype, outcomes)

    return conforms


def test_refs(conforms):
    conforms("refs")


def test_destinations(conforms):
    conforms("destinations")


def test_direct(conforms):
    conforms("direct")


def test_errors(conforms):
    conforms("errors")


def test_gradients(conforms):
    conforms("gradients")


def test_kernels(conforms):
    conforms("kernels")


def test_meta(conforms):
    conforms("meta")


def test_dispatch_meta(conforms):
    conforms("dispatch_meta")
