"""Loads and launches kernels through the CUDA driver, in the context and on the streams that torch uses."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from ctypes import addressof, c_char_p
from functools import cache, lru_cache
from types import ModuleType
from typing import Any

import torch

from executors import torch_hooks
from executors.runtime import builds, nvrtc, toolchain
from executors.target import BuildError, Built, Code, Properties, Target

_PORTABLE_CLUSTER = 8
_LARGE_PARAMETERS_SINCE = (12, 1)  # the driver's CUDA version
_SMALL_PARAMETER_BYTES = 4096


class DriverError(RuntimeError):
    """A call to the CUDA driver failed."""


@cache
def gpu_target(index: int) -> Target:
    return _Gpu(index)


class _Gpu:
    checks_bounds = False

    def __init__(self, index: int) -> None:
        driver()  # first, as it has advice where there is none
        torch.cuda.init()
        self.device = torch.device("cuda", index)
        self.stream = torch_hooks.raw_stream_getter(index)
        self.empty = _allocator(index)
        handle = call_driver("cuDeviceGet", index)
        capability = _query(handle, "COMPUTE_CAPABILITY_MAJOR"), _query(handle, "COMPUTE_CAPABILITY_MINOR")
        self._route = toolchain.choose_route(capability, _driver_version(), nvrtc.version(), nvrtc.architectures())
        self.properties = _properties(handle, self._route.capability)
        self._context = call_driver("cuDevicePrimaryCtxRetain", handle)
        # Modules are never unloaded: a captured CUDA graph may replay a kernel long after its last use here.
        self._loaded: dict[tuple[str, str, int, int, int, bool], Built] = {}

    def declare(self, tensors: Iterable[torch.Tensor]) -> None:
        """Only the emulator checks bounds."""

    def build(self, code: Code) -> Callable[[], Built]:
        capability, as_ptx = self._route
        source_key = nvrtc.cubin_key(code.text, capability, as_ptx)
        key = (source_key, code.name, code.threads, code.cluster, code.shared_bytes, code.overlaps)
        if key in self._loaded:
            return lambda: self._loaded[key]
        compile_image = nvrtc.compile_ptx if as_ptx else nvrtc.compile_cubin
        wait_for_image = builds.start(source_key, lambda: compile_image(code.text, capability)[0])

        def wait() -> Built:
            """Threads that race may both load the kernel. That is harmless, and a lock could outlive a fork."""
            if key not in self._loaded:
                image = wait_for_image()
                try:
                    with self._in_context(), self._outside_capture():
                        self._loaded.setdefault(key, self._load(code, image))
                except DriverError as failure:
                    needs = f"{code.threads} threads, {code.shared_bytes} shared bytes, clusters of {code.cluster}"
                    raise BuildError(f"{self.device} could not load {code.name} ({needs}): {failure}") from failure
            return self._loaded[key]

        return wait

    def _load(self, code: Code, image: bytes) -> Built:
        def attribute(name: str) -> Any:
            return getattr(driver().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")

        function = call_driver("cuModuleGetFunction", call_driver("cuModuleLoadData", image), code.name.encode())
        if code.shared_bytes > 48 * 1024:
            call_driver("cuFuncSetAttribute", function, attribute("MAX_DYNAMIC_SHARED_SIZE_BYTES"), code.shared_bytes)
        if code.cluster > _PORTABLE_CLUSTER:
            call_driver("cuFuncSetAttribute", function, attribute("NON_PORTABLE_CLUSTER_SIZE_ALLOWED"), 1)
        return Built(
            self._launcher(function, code),
            registers=call_driver("cuFuncGetAttribute", attribute("NUM_REGS"), function),
            local_bytes=call_driver("cuFuncGetAttribute", attribute("LOCAL_SIZE_BYTES"), function),
        )

    def _launcher(self, function: Any, code: Code) -> Callable[[int, bytes, int], None]:
        name, threads, shared = code.name, code.threads, code.shared_bytes
        launch_kernel = _launch_overlapping if code.overlaps else driver().cuLaunchKernel
        codes = driver().CUresult
        wrong_context = (codes.CUDA_ERROR_INVALID_CONTEXT, codes.CUDA_ERROR_INVALID_HANDLE)

        def launch(blocks: int, parameters: bytes, stream: int) -> None:
            # The driver wants an array of one pointer to the struct, which is what a c_char_p holds. Nothing is
            # copied, and nothing is shared between threads.
            pointer = c_char_p(parameters)
            (status,) = launch_kernel(
                function, blocks, 1, 1, threads, 1, 1, shared, _stream(stream), addressof(pointer), 0
            )
            if not status:
                return
            # A new thread has no context. Finding that out by failing keeps the check off every other launch.
            if status in wrong_context:
                with self._in_context():
                    (status,) = launch_kernel(
                        function, blocks, 1, 1, threads, 1, 1, shared, _stream(stream), addressof(pointer), 0
                    )
            if status:
                raise _error(f"Launching {name} ({blocks} blocks of {threads} threads, {shared} shared bytes)", status)

        return launch

    @contextmanager
    def _in_context(self) -> Iterator[None]:
        """A thread without a context keeps this one, unless that would change its current device."""
        if torch.cuda.current_device() == self.device.index and int(call_driver("cuCtxGetCurrent")) == 0:
            call_driver("cuCtxSetCurrent", self._context)
        call_driver("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            call_driver("cuCtxPopCurrent")

    @contextmanager
    def _outside_capture(self) -> Iterator[None]:
        """Loading may allocate, which would otherwise spoil a CUDA graph that any thread is capturing."""
        relaxed = driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        previous = call_driver("cuThreadExchangeStreamCaptureMode", relaxed)
        try:
            yield
        finally:
            call_driver("cuThreadExchangeStreamCaptureMode", previous)


def _allocator(index: int) -> torch_hooks.Allocator:
    on_current_device = torch_hooks.allocator("cuda")
    if torch.cuda.device_count() == 1:
        return on_current_device

    def empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if torch.cuda.current_device() == index:
            return on_current_device(shape, strides, dtype)
        with torch.cuda.device(index):
            return on_current_device(shape, strides, dtype)

    return empty


def _query(device: Any, name: str) -> int:
    attribute = getattr(driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return call_driver("cuDeviceGetAttribute", attribute, device)


def _properties(device: Any, capability: tuple[int, int]) -> Properties:
    """The device's limits, for kernels that are compiled for `capability`."""
    has_clusters = capability >= (9, 0) and _query(device, "CLUSTER_LAUNCH")
    has_large_parameters = _driver_version() >= _LARGE_PARAMETERS_SINCE
    return Properties(
        capability=capability,
        multiprocessors=_query(device, "MULTIPROCESSOR_COUNT"),
        threads_per_multiprocessor=_query(device, "MAX_THREADS_PER_MULTIPROCESSOR"),
        registers_per_multiprocessor=_query(device, "MAX_REGISTERS_PER_MULTIPROCESSOR"),
        shared_per_multiprocessor=_query(device, "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
        shared_per_block=_query(device, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        l2_bytes=_query(device, "L2_CACHE_SIZE"),
        max_cluster=_PORTABLE_CLUSTER if has_clusters else 1,
        max_parameter_bytes=Properties.max_parameter_bytes if has_large_parameters else _SMALL_PARAMETER_BYTES,
    )


def _driver_version() -> tuple[int, int]:
    """The latest CUDA release that the driver knows."""
    major, rest = divmod(call_driver("cuDriverGetVersion"), 1000)
    return major, rest // 10


def _launch_overlapping(function: Any, *arguments: Any) -> tuple:
    """`cuLaunchKernel` with programmatic dependent launch, which CUDA graphs capture as well."""
    return driver().cuLaunchKernelEx(_overlapping_config(*arguments[:-2]), function, *arguments[-2:])


@lru_cache(maxsize=1024)
def _overlapping_config(*arguments: Any) -> Any:
    attribute, config = driver().CUlaunchAttribute(), driver().CUlaunchConfig()
    attribute.id = driver().CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    config.gridDimX, config.gridDimY, config.gridDimZ = arguments[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ, config.sharedMemBytes, config.hStream = arguments[3:]
    config.attrs, config.numAttrs = [attribute], 1
    return config


@lru_cache(maxsize=256)
def _stream(handle: int) -> Any:
    """Given an integer, the bindings would make this object at every launch."""
    return driver().CUstream(handle)


@cache
def driver() -> ModuleType:
    try:
        from cuda.bindings import driver as bindings
    except ImportError as error:
        raise DriverError(f"nvprims needs the CUDA bindings: {toolchain.install_command()}") from error
    advice = (
        f"nvprims needs an NVIDIA GPU and {toolchain.describe_driver(toolchain.wanted_major())}. Install one, or use "
        "executor='emulator' or 'aten' on CPU tensors"
    )
    try:
        (status,) = bindings.cuInit(0)
    except (OSError, RuntimeError) as error:
        raise DriverError(advice) from error
    if status:
        raise DriverError(f"{advice}. cuInit gave {status.name}")
    return bindings


def call_driver(name: str, *args: Any) -> Any:
    status, *results = getattr(driver(), name)(*args)
    if status:
        raise _error(name, status)
    return results[0] if results else None


def _error(action: str, status: Any) -> DriverError:
    _, text = driver().cuGetErrorString(status)
    return DriverError(f"{action} failed with {status.name}: {(text or b'unknown error').decode()}")
