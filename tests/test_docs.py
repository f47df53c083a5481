"""The manual's examples run, each page in one namespace."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.M | re.S)
PAGES = [
    page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))] if EXAMPLE.search(page.read_text())
]


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_examples_run(page):
    done = subprocess.run(
        [sys.executable, "-c", "\n".join(EXAMPLE.findall(page.read_text()))], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
