"""The private parts of torch that this package needs."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch

_C: Any = torch._C

address_of = torch._C.TensorBase.data_ptr  # torch's own, whatever is patched onto Tensor
profiler_span = torch._C._profiler._RecordFunctionFast  # unlike `record_function`, it calls no operator


class plain_calls:  # as a generator, it would cost each run twice as much
    """Inside, torch calls are neither recorded by autograd nor cast by autocast."""

    __slots__ = ("_tracked", "_autocast")

    def __enter__(self) -> None:
        self._tracked, self._autocast = torch.is_grad_enabled(), _C._DisableAutocast()
        self._autocast.__enter__()
        _C._set_grad_enabled(False)

    def __exit__(self, *error: Any) -> None:
        _C._set_grad_enabled(self._tracked)
        self._autocast.__exit__(None, None, None)


@contextmanager
def outside_modes() -> Iterator[None]:
    """Inside, torch calls are real, though a function is being traced or deferred."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]


def allocator(device_type: str) -> Allocator:
    """`torch.empty_strided` on the current device, without the dispatcher. It takes tuples only."""
    return getattr(torch._C._dynamo.guards, f"_empty_strided_{device_type}")


_empty_on_cpu = allocator("cpu")


def raw_stream_getter(index: int) -> Callable[[], int]:
    return partial(torch._C._cuda_getCurrentRawStream, index)


# A tensor over another's storage, given a shape, strides and a shift. Autograd does not know it as a view.
reinterpret = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]

_FUNCTIONS = {
    f"aten.{name}.default": getattr(torch, name)
    for name in (
        *("mm", "addmm", "bmm", "baddbmm", "convolution"),
        *(f"_scaled_dot_product_{kernel}_attention" for kernel in ("flash", "efficient", "cudnn")),
    )
}


def quickest_call(op: Any) -> Callable[..., Any]:
    """Torch's own functions parse their arguments in a third of the time that an overload takes."""
    return _FUNCTIONS.get(str(op), op._op)


def owns_its_memory_alone(tensor: torch.Tensor) -> bool:
    """Whether the memory is torch's own, and neither another tensor nor any variable refers to its storage.

    What the counts come to depends on Python, torch and any debugger. So they are compared with a new tensor's.
    """
    fresh = _empty_on_cpu((0,), (1,), torch.uint8)
    storage, lone = tensor.untyped_storage(), fresh.untyped_storage()
    is_shared = _C._storage_Use_Count(storage._cdata) != _C._storage_Use_Count(lone._cdata)
    return not is_shared and sys.getrefcount(storage) == sys.getrefcount(lone) and storage.resizable()


def matmul_is_ordinary() -> bool:
    """Whether the user leaves it to cuBLAS how products in half precision are summed, and on how much of the GPU."""
    return (
        _C._get_cublas_allow_bf16_reduced_precision_reduction()[1]  # whether a sum may be split among blocks
        and _C._get_cublas_allow_fp16_reduced_precision_reduction()[1]
        and not (_C._get_cublas_allow_fp16_accumulation() or _C._get_sm_carveout_experimental())
    )


# For replay.

PoolId = tuple[int, int]

_SETTINGS = [
    getattr(_C, name)
    for name in (
        "_get_blas_preferred_backend",
        "_get_cublas_allow_bf16_reduced_precision_reduction",
        "_get_cublas_allow_fp16_accumulation",
        "_get_cublas_allow_fp16_reduced_precision_reduction",
        "_get_cudnn_benchmark",
        "_get_cudnn_deterministic",
        "_get_cudnn_enabled",
        "_get_deterministic_algorithms",
        "_get_deterministic_algorithms_warn_only",
        "_get_sm_carveout_experimental",
    )
]


def library_settings() -> tuple:
    """All that cuBLAS, cuDNN and attention choose their kernels by, apart from their arguments."""
    precision = _C._get_fp32_precision_getter
    return precision("cuda", "matmul"), precision("cuda", "conv"), *[read() for read in _SETTINGS]


def saving_is_hooked() -> bool:
    """Whether checkpointing or the like decides what happens to tensors saved for backward."""
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def user_counter(storages: list[torch.UntypedStorage]) -> Callable[[], int]:
    """A function that counts the tensors over these storages, which must outlive it."""
    handles, count = [storage._cdata for storage in storages], _C._storage_Use_Count
    return lambda: sum(map(count, handles)) - len(handles)


def open_pool(index: int) -> PoolId:
    """A pool of torch's allocator. Until `close_pool`, what is freed in it stays mapped and goes to no one else."""
    pool = torch.cuda.graph_pool_handle()
    _C._cuda_beginAllocateCurrentThreadToPool(index, pool)
    _C._cuda_endAllocateToPool(index, pool)
    return pool


def close_pool(index: int, pool: PoolId) -> None:
    _C._cuda_releasePool(index, pool)


@contextmanager
def allocating_in(index: int, pool: PoolId) -> Iterator[None]:
    """For this thread only."""
    _C._cuda_beginAllocateCurrentThreadToPool(index, pool)
    try:
        yield
    finally:
        _C._cuda_endAllocateToPool(index, pool)
        _C._cuda_releasePool(index, pool)


@contextmanager
def device_waits_behind(lock: AbstractContextManager) -> Iterator[None]:
    """Inside, `torch.cuda.synchronize` and `empty_cache` take the lock first.

    CUDA makes waiting for the whole device an error, in any thread, while one of its streams is capturing.
    """

    def behind_lock(function: Callable[[], None]) -> Callable[[], None]:
        def wait() -> None:
            with lock:
                function()

        return wait

    originals = {name: getattr(_C, name) for name in ("_cuda_synchronize", "_cuda_emptyCache")}
    try:
        for name, function in originals.items():
            setattr(_C, name, behind_lock(function))
        yield
    finally:
        for name, function in originals.items():
            setattr(_C, name, function)
