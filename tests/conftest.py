"""Fixtures that run the same tests on a GPU where there is one, and on the emulator elsewhere."""

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest
import torch

pytest_plugins = ["refs.testing.plugin"]


def pytest_configure(config):
    # Workers and subprocesses inherit the variable, so a whole run shares one cache, and it is not the user's.
    if not os.environ.get("NVPRIMS_CACHE_DIR"):
        folder = os.environ["NVPRIMS_CACHE_DIR"] = tempfile.mkdtemp(prefix="nvprims-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    if hasattr(config, "workerinput"):  # the workers already fill the cores
        torch.set_num_threads(1)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """Each worker holds a copy of torch, and on a GPU a CUDA context."""
    return min(len(os.sched_getaffinity(0)), 16)


@pytest.fixture(scope="session")
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="session")
def executor(device):
    return "nvprims" if device == "cuda" else "emulator"


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A folder in which the project is installed from a wheel."""
    pytest.importorskip("setuptools", "70.1")  # which builds wheels by itself
    root, source, site = Path(__file__).parents[1], tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for package in ("prims", "refs", "executors", "nvprims"):
        shutil.copytree(root / package, source / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(root / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('.')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    return site


@pytest.fixture
def exact_convolutions():
    """Turns off TF32. Importing torch's own test helpers forbids setting the flag, but not this context."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
