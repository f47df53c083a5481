"""One test for each suite, op and dtype. By default a seeded slice of them runs; see docs/testing.md."""

import re
from pathlib import Path

from refs.testing import conformance_tests
from tests.conformance.opinfo import LISTS, OPS, SUITES

TABLE = Path(__file__).parents[2] / "docs" / "operators.md"
# An older release may lack some of the ops in the manual's table.
DOCUMENTED = re.findall(r"^\| `(.+?)`", TABLE.read_text() if TABLE.exists() else "", re.MULTILINE)

TestOpInfo = conformance_tests(OPS.values(), lists=LISTS, suites=SUITES.values(), sliced=True, other_names=DOCUMENTED)
