"""`python -m nvprims demo | info | cache`. A missing tool gets a message and a failing status, not a traceback."""

import argparse
import platform
import sys
from collections.abc import Sequence
from importlib import metadata

import torch

from executors.runtime import nvrtc
from executors.runtime.disk_cache import cache_info, clear_cache
from executors.runtime.toolchain import OLDEST_GPU
from nvprims.tools.demo import run_demo


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"


def _describe_nvrtc() -> str:
    try:
        (major, minor), known = nvrtc.version(), nvrtc.architectures()
    except RuntimeError as failure:
        return str(failure)
    oldest, newest = (f"sm_{a}{b}" for a, b in (max(min(known), OLDEST_GPU), max(known)))
    return f"{major}.{minor}, for {oldest} to {newest}"


def _describe_device(index: int) -> str:
    gpu = torch.cuda.get_device_properties(index)
    return f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs, {gpu.total_memory >> 30} GiB"


def _print_info() -> None:
    devices = [(f"device {i}", _describe_device(i)) for i in range(torch.cuda.device_count())]
    rows = [
        ("nvprims", _version("nvprims").replace("not installed", "from a checkout")),
        ("python", platform.python_version()),
        ("torch", torch.__version__),
        ("cuda-bindings", _version("cuda-bindings")),
        ("NVRTC", _describe_nvrtc()),
        *(devices or [("device", "no GPU; kernels run on the emulator")]),
        ("cache", str(cache_info())),
    ]
    for name, value in rows:
        print(f"{name:19}{value}")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m nvprims", description="Fuses PyTorch code into CUDA kernels.")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="fuse two real blocks, and check them against eager PyTorch")
    demo.add_argument("--source", action="store_true", help="also print the prims and the kernels' source")
    demo.add_argument("--brief", action="store_false", dest="source", default=False, help="leave them out")
    commands.add_parser("info", help="show versions, devices and the cache")
    cache = commands.add_parser("cache", help="show or clear the cache of compiled kernels")
    cache.add_argument("action", nargs="?", choices=["show", "clear"], default="show")
    cache.add_argument("--clear", action="store_true", help="the same as the action clear")
    options = parser.parse_args(arguments)
    if options.command == "demo":
        try:
            return 0 if run_demo(show_source=options.source) else 1
        except RuntimeError as failure:
            print(f"The demo cannot run: {failure}", file=sys.stderr)
            return 1
    if options.command == "info":
        _print_info()
    else:
        if options.clear or options.action == "clear":
            print(f"Removed {clear_cache()} kernels.")
        print(cache_info())
    return 0


if __name__ == "__main__":
    sys.exit(main())
