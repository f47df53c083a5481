import re

import pytest

from refs.testing.expectations import RELEASE
from tests.conformance.operator_table import PAGE, TABLE_RELEASE, render


@pytest.mark.skipif(RELEASE != TABLE_RELEASE, reason="each release has its own operator database")
def test_the_manuals_table_is_current():
    assert PAGE.read_text() == render(), "run `python -m tests.conformance.operator_table`"


def test_the_lists_leave_enough_entries_working():
    refs, kernels = re.findall(r"strict=True\)` \| (\d+) \|", PAGE.read_text())
    assert int(refs) >= 550 and int(kernels) >= 450
