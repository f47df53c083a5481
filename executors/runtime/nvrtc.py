"""CUDA C++ to machine code. Nothing here needs a GPU or a driver."""

from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from executors.runtime import builds
from executors.target import BuildError

_OPTIONS = (
    "--std=c++17",
    "--fmad=false",  # a multiply-add is fused only where the source says `fma`
    "-default-device",
    "-Xptxas=-v",  # puts registers and spills in the log
    "--no-cache",  # NVRTC's own cache would hide the log
)


def compile_cubin(text: str, capability: tuple[int, int]) -> tuple[bytes, str]:
    """Compiles `device.cuh` followed by `text`. Returns the cubin and the compiler's log."""
    nvrtc = _library()
    source = f'{_prelude()}\n#line 1 "kernel.cu"\n{text}'
    options = [option.encode() for option in _options(capability)]
    (program,) = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"device.cuh", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program)
        message = log.rstrip(b"\0").decode(errors="replace")
        if status != 0:
            raise BuildError(f"NVRTC could not compile a kernel for compute capability {capability}:\n{message}")
        return _read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN, program), message
    finally:
        _checked(nvrtc.nvrtcDestroyProgram(program))


def cubin_key(text: str, capability: tuple[int, int]) -> str:
    return builds.digest(_toolchain(capability), text)


def _options(capability: tuple[int, int]) -> tuple[str, ...]:
    return (f"--gpu-architecture=sm_{capability[0]}{capability[1]}", *_OPTIONS)


@cache
def _toolchain(capability: tuple[int, int]) -> str:
    return builds.digest(f"nvrtc {_checked(_library().nvrtcVersion())}", *_options(capability), _prelude())


@cache
def _prelude() -> str:
    return (Path(__file__).parents[1] / "cuda" / "include" / "device.cuh").read_text()


@cache
def _library() -> ModuleType:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # the first call loads the shared library
    except (ImportError, OSError, RuntimeError) as error:
        raise RuntimeError(
            "nvprims needs NVRTC to compile kernels: pip install 'cuda-python>=13,<14' 'nvidia-cuda-nvrtc>=13,<14'"
        ) from error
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
