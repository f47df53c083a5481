"""C++ to a loaded shared library, with the system's compiler."""

import ctypes
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

from executors.runtime import builds
from executors.target import BuildError

FOLDER = Path(__file__).parent
_OPTIONS = (
    *("-std=c++17", "-shared", "-fPIC", "-pipe", "-w", "-fno-exceptions", "-fno-rtti", "-fno-strict-aliasing"),
    *("-fwrapv", "-ffp-contract=off"),  # arithmetic as NVRTC is asked to do it
    *("-fno-stack-protector", "-U_FORTIFY_SOURCE", "-fcf-protection=none"),  # these take a fiber for a broken stack
)


def start_library(source: str, options: tuple[str, ...]) -> Callable[[], bytes]:
    """Starts compiling `source`, which may include the files of this folder."""
    return builds.start(builds.digest(_toolchain(), *options, source), lambda: _compile(source, options))


def load_library(binary: bytes, mode: int = ctypes.RTLD_LOCAL) -> ctypes.CDLL:
    # From a copy, so that what happens to the cache's file cannot change running code.
    with tempfile.NamedTemporaryFile(prefix="nvprims-", suffix=".so") as file:
        file.write(binary)
        file.flush()
        try:
            return ctypes.CDLL(file.name, mode)
        except OSError as error:
            raise BuildError(f"The emulator could not load its code (TMPDIR must allow execution): {error}") from error


def unload_library(handle: int) -> None:
    ctypes.CDLL(None).dlclose(ctypes.c_void_p(handle))


def _compile(source: str, options: tuple[str, ...]) -> bytes:
    # Through files: a process that is forked meanwhile would keep a pipe open, and the compiler would wait for it.
    with tempfile.TemporaryDirectory(prefix="nvprims-") as folder:
        text, log, output = (Path(folder, name) for name in ("source.cpp", "log", "library.so"))
        text.write_text(source)
        command = [_compiler(), *_OPTIONS, f"-I{FOLDER}", str(text), *options, "-o", str(output)]
        with log.open("wb") as messages:
            status = subprocess.call(command, stdin=subprocess.DEVNULL, stdout=messages, stderr=messages)
        if status:
            reason = log.read_text(errors="replace")
            raise BuildError(f"{command[0]} could not compile a kernel for the emulator:\n{reason}")
        return output.read_bytes()


@cache
def _compiler() -> str:
    for name in ("g++", "clang++", "c++"):
        if path := shutil.which(name):
            return path
    raise RuntimeError("The emulator needs a C++17 compiler on PATH: install g++ (apt install g++), or clang++")


@cache
def _toolchain() -> str:
    """The compiler is known by its file, which is quicker than asking for its version."""
    status = os.stat(_compiler())
    included = [path.read_text() for pattern in ("*.h", "*.cpp") for path in sorted(FOLDER.glob(pattern))]
    machine = (platform.machine(), *platform.libc_ver())
    return builds.digest(_compiler(), f"{status.st_size} {status.st_mtime_ns}", *machine, *_OPTIONS, *included)
