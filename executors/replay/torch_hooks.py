"""The private parts of torch that replay needs."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

_C: Any = torch._C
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


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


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
