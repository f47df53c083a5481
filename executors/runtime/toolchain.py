"""Which NVRTC to use, how its code gets onto a GPU, and what to install where it cannot. It loads no library."""

from collections.abc import Collection
from importlib import metadata
from typing import NamedTuple

import torch

Version = tuple[int, int]

OLDEST_GPU = (7, 0)  # kernels need `__grid_constant__` and 16-bit compare-and-swap
_NVRTC_WHEELS = {12: "nvidia-cuda-nvrtc-cu12", 13: "nvidia-cuda-nvrtc"}
_FIRST_DRIVERS = {12: 525, 13: 580}


class ToolchainError(RuntimeError):
    """This GPU, driver and NVRTC do not work together. The message says what to install."""


class Route(NamedTuple):
    capability: Version  # to compile for
    as_ptx: bool = False  # whether the driver finishes the compile


def choose_route(gpu: Version, driver: Version, nvrtc: Version, architectures: Collection[Version]) -> Route:
    """`driver` and `nvrtc` are CUDA releases. `gpu` and NVRTC's `architectures` are compute capabilities.

    Machine code runs on later GPUs of its major capability, under any driver of its major release. PTX runs on every
    later GPU, but only under a driver that is as new as the NVRTC.
    """
    has_gpu, has_nvrtc = f"This GPU has compute capability {_dotted(gpu)}", f"NVRTC {_dotted(nvrtc)}"
    if gpu < OLDEST_GPU:
        raise ToolchainError(f"{has_gpu}, and nvprims needs {_dotted(OLDEST_GPU)} or later. Use executor='aten'")
    if driver[0] < nvrtc[0]:
        older = f", or NVRTC for this driver: {install_command(driver[0])}" if driver[0] in _NVRTC_WHEELS else ""
        raise ToolchainError(
            f"The NVIDIA driver is for CUDA {_dotted(driver)}, and cannot load code from {has_nvrtc}. "
            f"Install {describe_driver(nvrtc[0])}{older}"
        )
    nearest = max((known for known in architectures if known <= gpu), default=None)
    if nearest is None:
        raise ToolchainError(
            f"{has_gpu}, which is too old for {has_nvrtc}. Install a CUDA 12 build of torch, or only its NVRTC: "
            f"{install_command(12)}"
        )
    if nearest[0] == gpu[0]:
        return Route(nearest)
    if driver < nvrtc:
        raise ToolchainError(
            f"{has_gpu}, which {has_nvrtc} reaches only through PTX, and the driver, which is for CUDA "
            f"{_dotted(driver)}, cannot read that PTX. Install a driver for CUDA {_dotted(nvrtc)} or later"
        )
    return Route(nearest, as_ptx=True)


def wanted_major() -> int:
    """The CUDA release of the bindings, or without them of torch."""
    try:
        release = metadata.version("cuda-bindings")
    except metadata.PackageNotFoundError:
        release = torch.version.cuda or str(max(_NVRTC_WHEELS))
    return int(release.partition(".")[0])


def nvrtc_library() -> str | None:
    """The file of the NVRTC that matches the bindings, if pip has installed it."""
    major = wanted_major()
    try:
        files = metadata.files(_NVRTC_WHEELS[major]) or []
    except (KeyError, metadata.PackageNotFoundError):
        return None
    return next((str(file.locate()) for file in files if file.name == f"libnvrtc.so.{major}"), None)


def install_command(major: int | None = None) -> str:
    major = major or wanted_major()
    return f"pip install 'cuda-bindings=={major}.*' '{_NVRTC_WHEELS.get(major, 'nvidia-cuda-nvrtc')}=={major}.*'"


def describe_driver(major: int) -> str:
    first = f" (release {_FIRST_DRIVERS[major]} or later)" if major in _FIRST_DRIVERS else ""
    return f"a driver for CUDA {major}{first}"


def _dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"
