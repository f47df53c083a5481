"""The private parts of torch that the mode replaces while a block runs, each as (owner, names)."""

import sys
from typing import Any

import torch
import torch.utils.dlpack
from torch._higher_order_ops import utils as _higher_order
from torch.utils import _python_dispatch

_C: Any = torch._C

# Ways to a tensor's memory that no dispatch mode sees.
TENSOR_READERS = (
    torch.Tensor,
    "tolist numpy data_ptr const_data_ptr untyped_storage apply_ __repr__ __dlpack__ "
    "__float__ __int__ __index__ __bool__ __complex__",  # `torch.tensor([a, b])` calls these with modes turned off
)
SYNCHRONISERS = [
    (torch.Tensor, "map_ map2_ tensor_split"),
    (torch, "tensor_split ctc_loss to_dlpack"),
    (torch.utils.dlpack, "to_dlpack"),
    (torch.UntypedStorage, "resize_ data_ptr"),
    (_python_dispatch, "_pop_mode"),
    (_C, "_set_default_dtype _cuda_synchronize _cuda_setStream _accelerator_synchronizeDevice _accelerator_setStream"),
    (torch.cuda.Stream, "synchronize query wait_event wait_stream record_event"),
    (torch.cuda.Event, "record wait"),
]
# These call operators and then use the results' memory directly, as a graph does with the generator's offset.
UNDEFERRABLE = [
    (torch.cuda.CUDAGraph, "capture_begin capture_end replay"),
    (_C, "_broadcast _broadcast_coalesced _broadcast_out _cuda_jiterator_compile_and_launch_kernel"),
    (_C, "_nccl_all_gather _nccl_all_reduce _nccl_broadcast _nccl_reduce _nccl_reduce_scatter"),
    (torch.linalg, "matrix_rank"),  # under any dispatch mode it leaves `out` unwritten
]
# The context in which `torch.cond`, FlexAttention and their like are compiled by Dynamo and then run.
HIGHER_ORDER_CONTEXT = (_higher_order, "_set_compilation_env")
MODULE_CALL = (torch.nn.Module, "_compiled_call_impl")  # `__call__` runs it, unless it is None
BACKWARD_CALL = (torch.autograd, "_engine_run_backward")  # under `backward` and `grad`


def dynamo_stance() -> tuple[Any, str] | None:
    """What `torch.compiler.set_stance` sets, if Dynamo has been imported."""
    module = sys.modules.get("torch._dynamo.eval_frame")
    return (module, "_stance") if hasattr(module, "_stance") else None


def dynamo_is_active() -> bool:
    """Whether this thread is inside a function that `torch.compile` compiles."""
    return _C._dynamo.eval_frame.get_eval_frame_callback() is not None


def call_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Runs its hooks and its `forward`."""
    return module._call_impl(*args, **kwargs)


without_modes = _C._DisableTorchDispatch
