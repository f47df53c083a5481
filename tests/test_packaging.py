"""The packages import one way, import nothing that they replace, and work from a wheel outside the checkout."""

import ast
import functools
import os
import re
import shutil
import subprocess
import sys
import zipfile
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = ["prims", "refs", "executors", "nvprims"]
REPLACED = re.compile(r"triton|torch\._(refs|prims|decomp|inductor)")

# The parts of each package, in an order in which none imports a later one.
STAGES = {
    "executors": [
        "torch_hooks", "cache", "namespace", "options", "program", "target", "events", "passes", "partition",
        "lowering", "fusion", "scheduling", "cuda", "products", "runtime", "launching", "replay", "driver", "calls",
        "forwarding", "__init__",
    ],
    "nvprims": [
        "torch_hooks", "shadowing", "reporting", "autograd", "capture", "calls", "backend", "function", "jit_module",
        "primtorch", "deferred", "tools", "__main__", "__init__",
    ],
}  # fmt: skip
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in LAYERS
    for path in (ROOT / package).rglob("*.py")
}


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


@functools.cache
def imported_modules(module):
    """Ours that it imports anywhere, also inside a function or only for annotations."""
    names = {name if name in MODULES else name.rpartition(".")[0] for name in imports(MODULES[module])}
    return names & MODULES.keys() - {module}


def test_no_modules_import_each_other_in_a_circle():
    TopologicalSorter({module: imported_modules(module) for module in MODULES}).prepare()  # or it raises, and names one


@pytest.mark.parametrize("package", STAGES)
def test_no_stage_imports_a_later_one(package):
    def stage(module):
        return STAGES[package].index([*module.split("."), "__init__"][1])

    own = {module for module in MODULES if module.partition(".")[0] == package}
    assert [(a, b) for a in own for b in imported_modules(a) & own if stage(b) > stage(a)] == []


@pytest.mark.parametrize("package", STAGES)
def test_a_package_has_only_a_handful_of_loose_files(package):
    assert len([path for path in (ROOT / package).glob("*.py") if not path.name.startswith("__")]) <= 7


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


def test_importing_leaves_torch_s_operators_the_same_objects():
    """Export and the compilers keep tables by those objects."""
    script = (
        "import torch; before = dict(vars(torch.ops.aten)); import nvprims\n"
        "print([name for name, op in before.items() if vars(torch.ops.aten)[name] is not op])"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"
