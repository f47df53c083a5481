"""Runs the GPU's kernels, unchanged, on CPU tensors. What a GPU would reject or get wrong silently raises here."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from functools import cache

import torch

from executors import torch_hooks
from executors.runtime.emulator import host_compiler
from executors.target import BuildError, Built, Code, Properties, Target

_SCHEDULER = '#include "scheduler.cpp"\n#include "host_math.cpp"\n'
_KERNEL = """#include "host.h"
#line 1 "kernel.cu"
{text}
using NvParams = decltype(nv::host::parameter_of({name}));
extern "C" void nv_entry(const void* parameters) {{ {name}(*(const NvParams*)parameters); }}
extern "C" const unsigned nv_parameter_layout[] = {{sizeof(NvParams), alignof(NvParams)}};
"""
# Compiling costs more than running, hence no optimisation and no libraries: the scheduler brings those.
_KERNEL_OPTIONS = (
    *("-O0", "-nostdlib", "-s", "-fno-asynchronous-unwind-tables", "-fno-threadsafe-statics"),
    *("-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error", "-fstack-clash-protection"),
)
_BAD_INDEX = 2

_launching = threading.Lock()  # the scheduler's state is global
os.register_at_fork(before=_launching.acquire, after_in_parent=_launching.release, after_in_child=_launching.release)


class BadData(IndexError, RuntimeError):
    """A kernel met an index out of range, which is also how it refuses other data. Eager raises either type."""


class KernelFault(RuntimeError):
    """A kernel broke a rule of the GPU's: bounds, alignment, barriers or the limits of a launch."""


class _Launch(ctypes.Structure):
    _fields_ = [
        ("entry", ctypes.c_void_p),
        ("parameters", ctypes.c_char_p),
        ("storages", ctypes.POINTER(ctypes.c_size_t)),
        *((name, ctypes.c_uint) for name in ("storage_count", "blocks", "threads", "cluster", "shared_bytes")),
        ("overlaps", ctypes.c_uint),
        ("message", ctypes.c_char * 256),
    ]


def emulator_target(properties: Properties = Properties()) -> Target:  # noqa: B008 (it is frozen)
    return _emulator(properties)


class _Emulator:
    checks_bounds = True

    def __init__(self, properties: Properties) -> None:
        self.device = torch.device("cpu")
        self.properties = properties
        self._declared = threading.local()

    def stream(self) -> int:
        return 0

    def empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, /) -> torch.Tensor:
        """Poisoned, so that an element that no kernel writes cannot be right by luck."""
        tensor = torch_hooks.allocator("cpu")(shape, strides, dtype)
        storage = tensor.untyped_storage()
        ctypes.memset(storage.data_ptr(), 1 if dtype == torch.bool else 0xFF, storage.nbytes())
        return tensor

    def declare(self, tensors: Iterable[torch.Tensor]) -> None:
        self._declared.storages = [tensor.untyped_storage() for tensor in tensors if tensor.is_cpu]

    def build(self, code: Code) -> Callable[[], Built]:
        _start_scheduler()
        wait_for_binary = host_compiler.start_library(_KERNEL.format(text=code.text, name=code.name), _KERNEL_OPTIONS)
        return cache(lambda: self._load(code, wait_for_binary()))

    def _load(self, code: Code, binary: bytes) -> Built:
        limits = self.properties
        run = _scheduler().nvprims_run
        library = host_compiler.load_library(binary)
        entry = ctypes.addressof(ctypes.c_char.in_dll(library, "nv_entry"))
        size, alignment = (ctypes.c_uint * 2).in_dll(library, "nv_parameter_layout")

        def launch(blocks: int, parameters: bytes, stream: int) -> None:
            storages = vars(self._declared).pop("storages", [])
            if not 0 < blocks < 2**31 or blocks % code.cluster:
                raise KernelFault(f"{code.name}: cannot launch {blocks} blocks in clusters of {code.cluster}")
            if len(parameters) <= size - alignment:
                raise KernelFault(f"{code.name}: got {len(parameters)} bytes of parameters for a struct of {size}")
            bounds = [number for storage in storages for number in (storage.data_ptr(), storage.nbytes())]
            request = _Launch(
                *(entry, parameters.ljust(size, b"\0"), (ctypes.c_size_t * len(bounds))(*bounds), len(storages)),
                *(blocks, code.threads, code.cluster, code.shared_bytes, code.overlaps),
            )
            with _launching:
                status = run(ctypes.byref(request))
            if status == _BAD_INDEX:
                raise BadData(f"index out of range in kernel {code.name}")
            if status:
                raise KernelFault(f"{code.name}, {request.message.decode()}")

        # A process can map only so many libraries.
        weakref.finalize(launch, host_compiler.unload_library, library._handle).atexit = False
        for what, asked, least, most in (
            ("threads", code.threads, 1, 1024),
            ("blocks in a cluster", code.cluster, 1, min(limits.max_cluster, 16)),
            ("bytes of shared memory", code.shared_bytes, 0, min(limits.shared_per_block, 2**19)),
            ("bytes of parameters", size, 0, limits.max_parameter_bytes),
        ):
            if not least <= asked <= most:
                raise BuildError(f"{code.name} asks for {asked} {what}, and the device allows {least} to {most}")
        return Built(launch)


_emulator = cache(_Emulator)
_loading_scheduler = threading.Lock()
_loaded_scheduler: list[ctypes.CDLL] = []


def _free_after_fork() -> None:
    """The thread that held the lock does not exist in the child."""
    global _loading_scheduler
    _loading_scheduler = threading.Lock()


os.register_at_fork(after_in_child=_free_after_fork)


def _start_scheduler() -> Callable[[], bytes]:
    return host_compiler.start_library(_SCHEDULER, ("-O2", "-fno-semantic-interposition", "-pthread", "-lm"))


def _scheduler() -> ctypes.CDLL:
    """Loaded globally, since kernels find their symbols in it, and so exactly once."""
    with _loading_scheduler:
        if not _loaded_scheduler:
            _loaded_scheduler.append(host_compiler.load_library(_start_scheduler()(), ctypes.RTLD_GLOBAL))
        return _loaded_scheduler[0]
