"""The private parts of torch that deferring needs."""

from collections.abc import Callable
from typing import Any

import torch
import torch.utils.dlpack
from torch.utils import _python_dispatch

from executors.calls.torch_hooks import hidden_from_dynamo as hidden_from_dynamo
from executors.torch_hooks import address_of as address_of
from prims.prim import Spec

_C: Any = torch._C
_MODE_KEYS = _C._TorchDispatchModeKey

storage_of = _C.TensorBase.untyped_storage  # torch's own, whatever is patched onto Tensor
alias_of = _C.TensorBase.detach
is_zero_tensor = _C.TensorBase._is_zerotensor
bump_versions = _C._increment_version
count_modes = _C._len_torch_dispatch_stack
mode_at = _C._get_dispatch_stack_at
push_mode = _C._push_on_torch_dispatch_stack
pop_mode = _C._pop_torch_dispatch_stack
below_autograd = _C._AutoDispatchBelowAutograd
backward_task = _C._current_graph_task_id  # -1 outside backward
current_stream: Any = getattr(_C, "_cuda_getCurrentStream", None)  # (stream id, device index, device type)
_current_device: Any = getattr(_C, "_cuda_getDevice", None)

# The Python dispatch key and all before it: autograd, autocast, functorch and the like.
_ABOVE_MODES = _C._dispatch_keyset_full() - _C._dispatch_keyset_full_after(_C.DispatchKey.Python)

# Ways to a tensor's memory that no dispatch mode sees, as (owner, names).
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
without_modes = _C._DisableTorchDispatch


# Half of a model's calls are these views, and a method parses its arguments in a third of the time.
_METHODS = {
    f"aten.{name}": getattr(_C.TensorBase, name.partition(".")[0])
    for name in ("detach.default", "view.default", "t.default", "transpose.int", "unsqueeze.default", "permute.default")
}
_METHODS |= {f"aten.{name}.default": getattr(torch, name) for name in ("mm", "addmm", "bmm")}


def quickest_call(op: Any) -> Callable[..., Any]:
    return _METHODS.get(str(op), op._op)


def is_tracing_graph() -> bool:
    """Whether `make_fx` is recording."""
    return _C._get_dispatch_mode(_MODE_KEYS.PROXY) is not None


def is_functionalising() -> bool:
    return _C._get_dispatch_mode(_MODE_KEYS.FUNCTIONAL) is not None


def has_no_data() -> bool:
    """Whether tensors are fake or functional ones for now."""
    return _C._get_dispatch_mode(_MODE_KEYS.FAKE) is not None or is_functionalising()


def unobserved(function: Callable[..., Any], *args: Any) -> Any:
    """Calls a function out of sight of autograd, autocast and all modes."""
    with _C.DisableTorchFunction(), _C._ExcludeDispatchKeyGuard(_ABOVE_MODES):
        return function(*args)


def allocator(spec: Spec) -> Callable[[], torch.Tensor]:
    """The quickest way to make empty tensors of this spec."""
    shape, dtype, device, strides, _ = spec

    def anywhere() -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    if device.type == "cpu":
        return lambda: _C._dynamo.guards._empty_strided_cpu(shape, strides, dtype)
    if device.type != "cuda":
        return anywhere
    quick, index = _C._dynamo.guards._empty_strided_cuda, device.index
    return lambda: quick(shape, strides, dtype) if _current_device() == index else anywhere()
