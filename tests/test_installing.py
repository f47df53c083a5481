"""Installing leaves the user's torch in place, and a file of theirs that hides one of our packages is named."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def stub_wheel(folder, name, version, requires=()):
    stem = f"{name.replace('-', '_')}-{version}"
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    fields += ["Provides-Extra: cublas", "Provides-Extra: nvrtc"]
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(fields + [f"Requires-Dist: {r}" for r in requires]))
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{stem}.dist-info/RECORD", "")


@pytest.fixture
def index(tmp_path):
    """Empty wheels with the pins of the real ones."""
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    for wheel in [
        ("nvprims", project["version"], project["dependencies"]),
        ("torch", "2.11.0+cu128", ["cuda-toolkit[nvrtc]==12.8.1", "cuda-bindings>=12.9.4,<13"]),
        ("torch", "2.13.0+cpu"),
        ("torch", "2.14.1", ["cuda-toolkit[cublas,nvrtc]==13.0.3", "cuda-bindings>=13.0.3,<14"]),
        ("cuda-toolkit", "12.8.1", ["nvidia-cuda-nvrtc-cu12==12.8.93; extra == 'nvrtc'"]),
        ("cuda-toolkit", "13.0.3", ["nvidia-cuda-nvrtc==13.0.88; extra == 'nvrtc'"]),
        ("cuda-toolkit", "13.5.1", ["nvidia-cuda-nvrtc==13.5.79; extra == 'nvrtc'"]),
        *[("cuda-bindings", "12.9.4"), ("cuda-bindings", "13.0.3"), ("mpmath", "1.3.0")],
        *[("nvidia-cuda-nvrtc-cu12", "12.8.93"), ("nvidia-cuda-nvrtc", "13.0.88")],
        ("nvidia-cuda-nvrtc", "13.5.79"),
    ]:
        stub_wheel(tmp_path, *wheel)
    return tmp_path


@pytest.fixture
def install(index):
    """Returns the version of each package that pip has added to an environment, which is empty at first."""

    def install(requirement):
        pip = [sys.executable, "-m", "pip", "--isolated", "--python", index / "venv/bin/python", "install", "-q"]
        command = [*pip, "--no-index", "--find-links", index, "--report", "-", requirement]
        report = subprocess.run(command, env=environment, cwd=index, check=True, capture_output=True).stdout
        return {item["metadata"]["name"]: item["metadata"]["version"] for item in json.loads(report)["install"]}

    pytest.importorskip("pip", "23")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["PIP_CONFIG_FILE"] = os.devnull
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", index / "venv"], check=True)
    return install


@pytest.mark.parametrize(
    ("torch_version", "added"),
    [("2.11.0+cu128", set()), ("2.13.0+cpu", {"cuda-bindings", "cuda-toolkit", "nvidia-cuda-nvrtc"})],
)
def test_installing_adds_only_what_torch_has_not_brought(install, torch_version, added):
    assert "torch" in install(f"torch=={torch_version}")
    assert install("nvprims").keys() == {"nvprims", "mpmath", *added}


def test_the_newest_torch_is_taken_though_there_is_a_newer_toolkit(install):
    assert install("nvprims")["torch"] == "2.14.1"


@pytest.mark.parametrize("file", ["executors.py", "refs.py", "prims.py", "executors/__init__.py"])
def test_a_file_that_shadows_a_package_is_named(tmp_path, file):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("")
    (tmp_path / "train.py").write_text("import nvprims")
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, tmp_path / "train.py"], env=environment, capture_output=True, text=True)
    assert f"because {tmp_path / file} shadows it" in done.stderr.splitlines()[-1]
