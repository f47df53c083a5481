"""A separate project with one custom operator uses the suites, with ours installed from a wheel."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from refs.testing import Call, Operator, conformance_tests

REF = "    return cap * refs.tanh(x / cap)\n"


@pytest.fixture
def project(tmp_path):
    example = Path(__file__).parents[3] / "examples" / "custom_operator"
    return shutil.copytree(example, tmp_path / "project", ignore=shutil.ignore_patterns("__pycache__"))


@pytest.fixture
def run(project, site):
    with open(project / "conftest.py", "a") as conftest:
        conftest.write(f"import refs\nassert refs.__file__.startswith({str(site)!r})\n")

    def run(*options, collect="0"):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        variables = {"PYTHONPATH": str(site), "PYTORCH_COLLECT_EXPECT": collect, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        command = [sys.executable, "-m", "pytest", "-v", *options]
        return subprocess.run(command, cwd=project, env=inherited | variables, capture_output=True, text=True)

    return run


def plant(project, lines):
    source = (project / "mylib.py").read_text()
    assert REF in source
    (project / "mylib.py").write_text(source.replace(REF, lines))


def test_a_right_ref_passes_every_suite_that_applies(run):
    done = run()
    assert done.returncode == 0 and " 10 passed in " in done.stdout, done.stdout
    for suite in ("refs", "gradients", "kernels", "kernel_gradients", "meta", "dispatch_meta"):
        assert f"test_{suite}[softcap-f32]" in done.stdout


def test_a_wrong_ref_fails_and_regenerating_lists_only_the_gap(run, project, device):
    gap = "    if x.dtype is torch.float64:\n        raise refs.core.value.NoRef('not yet')\n"
    plant(project, gap + REF.replace("tanh", "atan"))
    done = run("-k", "test_refs", collect="1")
    assert "1 failed, 1 passed" in done.stdout and "wrong: result 0 has" in done.stdout, done.stdout
    listed = (project / "expectations" / "refs.txt").read_text()
    assert listed == f"softcap | {device} | f64 | xfail | gap: no ref for softcap: not yet\n"
    assert "1 failed, 8 deselected, 1 xfailed" in run("-k", "test_refs").stdout


def test_installing_registers_no_plugin_for_other_projects(site):
    assert "pytest11" not in next(site.glob("*.dist-info/entry_points.txt")).read_text()


def test_mistakes_in_declaring_operators_are_named():
    sine = Operator("sin", torch.sin, lambda *_: [Call.of(torch.ones(2)), torch.ones(2)])
    with pytest.raises(ValueError, match="two operators are named 'sin'"):
        conformance_tests([sine, Operator("sin", torch.cos, sine.samples)])
    with pytest.raises(ValueError, match="unknown suite 'kernel'"):
        conformance_tests([sine], suites=["kernel"])
    with pytest.raises(ValueError, match="cannot name an operator"):
        Operator("a|b", torch.sin, sine.samples)
    with pytest.raises(TypeError, match="a sample of sin is a Tensor"):
        sine.calls("cpu", "f32", 0)
