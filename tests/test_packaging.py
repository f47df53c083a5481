"""The packages import one way, import nothing that they replace, and work from a wheel outside the checkout."""

import ast
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = ["prims", "refs", "executors", "nvprims"]
REPLACED = re.compile(r"triton|torch\._(refs|prims|decomp|inductor)")


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


@pytest.mark.parametrize("package", LAYERS)
def test_a_package_imports_only_those_below_it(package):
    above = {*LAYERS[LAYERS.index(package) + 1 :], "tests"}
    found = [(path.name, name) for path in (ROOT / package).rglob("*.py") for name in imports(path)]
    assert [(file, name) for file, name in found if name.partition(".")[0] in above or REPLACED.match(name)] == []


def test_the_demo_runs_from_a_wheel(tmp_path):
    pytest.importorskip("setuptools", "70.1")  # which builds wheels by itself
    source, site = tmp_path / "source", tmp_path / "site"
    for package in LAYERS:
        shutil.copytree(ROOT / package, source / package, ignore=shutil.ignore_patterns("__pycache__"))
    shipped = {str(path.relative_to(source)) for path in source.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == shipped
        wheel.extractall(site)
    demo = [sys.executable, "-m", "nvprims", "demo", "--brief"]
    done = subprocess.run(
        demo, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, capture_output=True, text=True
    )
    assert done.returncode == 0 and done.stdout.count("match eager") == 2, done.stderr
