"""CUDA C++ to machine code. Nothing here needs a GPU or a driver."""

import ctypes
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from executors.runtime import builds, toolchain
from executors.runtime.toolchain import Version
from executors.target import BuildError

_OPTIONS = (
    "--std=c++17",
    "--fmad=false",  # a multiply-add is fused only where the source says `fma`
    "-default-device",
    "-Xptxas=-v",  # puts registers and spills in the log
)
_OWN_CACHE_SINCE = (12, 9)  # NVRTC's own cache would hide the log, and earlier releases reject the option against it


def compile_cubin(text: str, capability: Version) -> tuple[bytes, str]:
    """Compiles `device.cuh` followed by `text`. Returns the cubin and the compiler's log."""
    return _compile(text, capability, as_ptx=False)


def compile_ptx(text: str, capability: Version) -> tuple[bytes, str]:
    """The same as PTX, which the driver compiles for this or any later GPU."""
    return _compile(text, capability, as_ptx=True)


def cubin_key(text: str, capability: Version, as_ptx: bool = False) -> str:
    return builds.digest(_compiler_digest(capability, as_ptx), text)


def version() -> Version:
    major, minor = _checked(_library().nvrtcVersion())
    return major, minor


def architectures() -> list[Version]:
    """The compute capabilities that this NVRTC compiles for."""
    (numbers,) = _checked(_library().nvrtcGetSupportedArchs())
    return [divmod(number, 10) for number in numbers]


def _compile(text: str, capability: Version, as_ptx: bool) -> tuple[bytes, str]:
    nvrtc = _library()
    source = f'{_prelude()}\n#line 1 "kernel.cu"\n{text}'
    options = [option.encode() for option in _options(capability, as_ptx)]
    (program,) = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"device.cuh", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program)
        message = log.rstrip(b"\0").decode(errors="replace")
        if status != 0:
            raise BuildError(f"NVRTC could not compile a kernel for compute capability {capability}:\n{message}")
        if as_ptx:
            return _read(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX, program), message
        return _read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN, program), message
    finally:
        _checked(nvrtc.nvrtcDestroyProgram(program))


def _options(capability: Version, as_ptx: bool) -> list[str]:
    options = [f"--gpu-architecture={'compute' if as_ptx else 'sm'}_{capability[0]}{capability[1]}", *_OPTIONS]
    if version() >= _OWN_CACHE_SINCE:
        options.append("--no-cache")
    return options


@cache
def _compiler_digest(capability: Version, as_ptx: bool) -> str:
    return builds.digest(f"nvrtc {version()}", *_options(capability, as_ptx), _prelude())


@cache
def _prelude() -> str:
    return (Path(__file__).parents[1] / "cuda" / "include" / "device.cuh").read_text()


@cache
def _library() -> ModuleType:
    try:
        from cuda.bindings import nvrtc

        # Where the wheels of both major versions are installed, the bindings take a loaded one, and else the later.
        if path := toolchain.nvrtc_library():
            ctypes.CDLL(path)
        nvrtc.nvrtcVersion()  # the first call loads the shared library
    except (ImportError, OSError, RuntimeError) as error:
        raise RuntimeError(f"nvprims needs NVRTC to compile kernels: {toolchain.install_command()}") from error
    return nvrtc


def _read(get_size: Any, get: Any, program: Any) -> bytes:
    (size,) = _checked(get_size(program))
    buffer = bytearray(size)
    _checked(get(program, buffer))
    return bytes(buffer)


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0] != 0:
        raise BuildError(f"NVRTC failed with {result[0].name}")
    return result[1:]
