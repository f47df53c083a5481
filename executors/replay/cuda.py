"""Captures and launches graphs through the CUDA driver.

`torch.cuda.CUDAGraph` would take over the random generator for all threads while it captures, and leave it broken
after a failure. Nothing that we capture draws from the generator.
"""

import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import addressof, c_char_p
from typing import Any

import torch

from executors import torch_hooks
from executors.replay.device import CaptureError
from executors.runtime.gpu import DriverError, call_driver, driver
from executors.target import Target

_MOST_STREAMS = 8  # that graphs are made for; each keeps cuBLAS's workspaces for good

_capturing = threading.RLock()


def _destroy(graph: Any, executable: Any = None) -> None:
    """The collector may call this during the user's capture, or in a forked process. So errors are ignored."""
    cuda = driver()
    status, mode = cuda.cuThreadExchangeStreamCaptureMode(cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    if not status:
        if executable is not None:
            cuda.cuGraphExecDestroy(executable)
        cuda.cuGraphDestroy(graph)
        cuda.cuThreadExchangeStreamCaptureMode(mode)


class _Graph:
    def __init__(self, graph: Any) -> None:
        try:
            self._executable = call_driver("cuGraphInstantiate", graph, 0)
        except DriverError:
            _destroy(graph)
            raise
        weakref.finalize(self, _destroy, graph, self._executable).atexit = False
        self._context = call_driver("cuCtxGetCurrent")

    def launch(self, stream: int) -> None:
        self._call("cuGraphLaunch", stream)

    def patch(self, node: Any, parameters: bytes) -> None:
        handle, settings = node
        pointer = c_char_p(parameters)  # an array of one pointer to the struct
        settings.kernelParams = addressof(pointer)
        self._call("cuGraphExecKernelNodeSetParams", handle, settings)

    def _call(self, name: str, *args: Any) -> None:
        if not int(call_driver("cuCtxGetCurrent")):  # a new thread
            call_driver("cuCtxSetCurrent", self._context)
        call_driver(name, self._executable, *args)


class _Pool:
    def __init__(self, index: int) -> None:
        self.id, self.nbytes = torch_hooks.open_pool(index), 0
        weakref.finalize(self, torch_hooks.close_pool, index, self.id).atexit = False

    def measure(self, address: int) -> None:
        """`address` was allocated during a capture. An allocator that put it elsewhere would give it out again."""
        segments = [(s["address"], s["total_size"]) for s in torch.cuda.memory_snapshot(self.id)]
        self.nbytes = sum(size for _, size in segments)
        if not any(start <= address < start + size for start, size in segments):
            raise CaptureError("torch's allocator does not keep a graph's memory apart")


class CudaGraphs:
    def __init__(self, target: Target) -> None:
        self.target, self._index = target, target.device.index
        self.total_bytes = torch.cuda.get_device_properties(self._index).total_memory
        self.is_capturing = torch.cuda.is_current_stream_capturing
        self._streams: dict[int, torch.cuda.ExternalStream] = {}  # to capture on, by the stream to replay on
        self._workspaces: _Pool | None = None

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self._index)[0]

    def new_pool(self) -> _Pool:
        if (backend := torch.cuda.get_allocator_backend()) != "native":
            raise CaptureError(f"torch's allocator is {backend}, which has no pools")
        with _alone():
            return _Pool(self._index)

    def capture(self, work: Callable[[], None], pool: _Pool, uses_blas: bool) -> _Graph:
        with _alone(), torch.cuda.stream(self._capture_stream()):
            if uses_blas:
                self._make_workspaces()
            with torch_hooks.allocating_in(self._index, pool.id):
                probe = self.target.empty((1,), (1,), torch.uint8).data_ptr()
                graph = _Graph(_record(work, self.target.stream()))
        pool.measure(probe)
        return graph

    def last_node(self) -> Any:
        status, _, _, _, nodes, *_ = driver().cuStreamGetCaptureInfo(self.target.stream())
        if status or len(nodes) != 1:
            raise CaptureError("the driver does not say which node a kernel became")
        node = driver().CUgraphNode(int(nodes[0]))  # the bindings' own object lies in memory that the driver reuses
        return node, call_driver("cuGraphKernelNodeGetParams", node)

    def _capture_stream(self) -> torch.cuda.ExternalStream:
        """cuBLAS has a workspace for each stream, so graphs that may run at once are captured on different ones.

        It is none of torch's own streams, which another thread might be using.
        """
        current = self.target.stream()
        if current not in self._streams:
            if len(self._streams) >= _MOST_STREAMS:
                raise CaptureError(f"{_MOST_STREAMS} other streams have graphs already")
            handle = call_driver("cuStreamCreate", int(driver().CUstream_flags.CU_STREAM_NON_BLOCKING))
            self._streams[current] = torch.cuda.ExternalStream(int(handle), self.target.device)
        return self._streams[current]

    def _make_workspaces(self) -> None:
        """Torch keeps them, so in a graph's pool they would keep that alive.

        They get a pool that is never closed, which also keeps them mapped if someone has torch drop them.
        """
        self._workspaces = self._workspaces or _Pool(self._index)
        with torch_hooks.allocating_in(self._index, self._workspaces.id):
            torch.cuda.current_blas_handle()
            matrix = self.target.empty((16, 16), (16, 1), torch.float16)
            torch.addmm(matrix[0], matrix, matrix)  # with a bias, it goes to cuBLASLt


@contextmanager
def _alone() -> Iterator[None]:
    """Keeps away other captures, waits for the device, and the destructors that the collector would run."""
    with _capturing, torch_hooks.device_waits_behind(_capturing):
        collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collecting:
                gc.enable()


def _record(work: Callable[[], None], stream: int) -> Any:
    """The relaxed mode forbids nothing to other threads."""
    cuda = driver()
    call_driver("cuStreamBeginCapture", stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        work()
    except BaseException:
        status, graph = cuda.cuStreamEndCapture(stream)
        if not status:
            _destroy(graph)
        raise
    return call_driver("cuStreamEndCapture", stream)
