import subprocess
import sys
from pathlib import Path

import pytest
import torch

from executors.runtime import disk_cache
from nvprims.__main__ import main
from nvprims.tools import demo


@pytest.mark.gpu
def test_the_demo_fits_two_screens_and_agrees_with_eager(capsys, device):
    assert main(["demo"]) == 0
    printed = capsys.readouterr().out
    assert printed.count("match eager") == 2 and len(printed.splitlines()) <= 80
    assert "--- kernel" not in printed and f"from      {demo.__file__}:" in printed
    assert ("times eager's speed" if device == "cuda" else "NVRTC compiled") in printed


def test_the_demo_shows_prims_and_kernels_on_request(capsys):
    assert main(["demo", "--source"]) == 0
    printed = capsys.readouterr().out
    assert "prims.rsqrt" in printed and "--- kernel" in printed and "NV_KERNEL" in printed


def test_the_demo_fails_if_a_result_differs(capsys, monkeypatch, device):
    def noise(x):
        return torch.rand_like(x)

    monkeypatch.setattr(demo, "_blocks", lambda _: [("noise", noise, [torch.ones(64, device=device)])])
    assert main(["demo", "--brief"]) == 1
    assert "DIFFER" in capsys.readouterr().out


def test_info_shows_versions_device_and_cache():
    command = [sys.executable, "-m", "nvprims", "info"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True, cwd=Path(__file__).parents[3]).stdout
    assert torch.__version__ in printed
    assert "device" in printed
    assert str(disk_cache.cache_directory()) in printed


def test_cache_shows_and_clears(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("NVPRIMS_CACHE_DIR", str(tmp_path))
    disk_cache.write("key", b"code")
    assert main(["cache"]) == 0
    assert "1 kernels" in capsys.readouterr().out
    assert main(["cache", "clear"]) == 0
    assert disk_cache.read("key") is None
