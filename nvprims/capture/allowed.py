"""The library code that the quick path trusts without reading it. Any other Python has to be read and proved.

All of it depends only on its arguments and on settings that every entry guards, and writes only to tensors.
"""

import builtins
import functools
import itertools
import math
import operator
import os
import sys
import types
from typing import Any

import torch
import torch.nn.attention
import torch.utils.checkpoint
from torch import nn

from nvprims import torch_hooks

ATOMS = {
    type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range, torch.Size,
    torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo,
}  # fmt: skip


class Transparent:
    """One of our own wrappers. A trace goes straight through it, to what it holds under the attribute `_inner`."""

    __slots__ = ()
    _inner: str


def _members(owner: Any, names: str) -> list[Any]:
    return [getattr(owner, name) for name in names.split() if hasattr(owner, name)]


CONTEXTS = (torch.no_grad, torch.enable_grad, torch.set_grad_enabled, torch.inference_mode, torch.autocast)
FORMATTERS = (str, repr, format)
_LISTED = {
    id(member): member
    for member in [
        *CONTEXTS,
        *FORMATTERS,
        *ATOMS,
        *_members(builtins, "abs all any callable dict divmod enumerate filter frozenset getattr hasattr isinstance"),
        *_members(builtins, "iter len list map max min next pow reversed round set slice sorted sum super tuple zip"),
        *_members(functools, "partial reduce"),
        *_members(itertools, "accumulate chain combinations islice pairwise permutations product repeat zip_longest"),
        *_members(
            operator, "abs add and_ floordiv ge getitem gt invert itemgetter le lshift lt matmul mod mul neg or_"
        ),
        *_members(operator, "pos pow rshift sub truediv xor"),
        *_members(torch, "Tensor is_tensor is_grad_enabled is_inference_mode_enabled get_default_dtype"),
        *_members(
            torch, "is_autocast_enabled get_autocast_dtype sym_int sym_float sym_max sym_min sym_not _assert _check"
        ),
        *_members(torch.compiler, "is_compiling is_dynamo_compiling is_exporting"),
        *_members(torch.jit, "is_scripting is_tracing"),
        *_members(nn.attention, "sdpa_kernel"),
        *_members(nn, "Parameter Module"),
        torch.autograd.grad,
        torch.utils.checkpoint.checkpoint,
        torch.cuda.is_available,
    ]
}
_TORCH = os.path.join(os.path.dirname(torch.__file__), "")
_OURS = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_TORCH_FILES = "functional.py _tensor.py nn/functional.py masked/_ops.py signal/windows/windows.py"
_FILES = (
    *(_TORCH + os.path.join(*name.split("/")) for name in _TORCH_FILES.split()),
    *(os.path.join(_OURS, *name.split("/")) for name in ("refs/", "nvprims/primtorch/", "nvprims/tools/user_cuda.py")),
)
_OPERATOR_MODULES = ("torch._C._nn", "torch._C._fft", "torch._C._linalg", "torch._C._special", "torch._C._sparse")
_LAYER_FILES = (
    "activation adaptive batchnorm channelshuffle container conv distance dropout flatten fold instancenorm linear "
    "loss normalization padding pixelshuffle pooling sparse transformer upsampling"
)
_RECURRENT = "torch.nn.modules.rnn"
_LAYERS = {f"torch.nn.modules.{name}" for name in _LAYER_FILES.split()}

# What a function may use of `nn.Module` itself. The conversions share their names with a tensor's, so they are
# stopped as they run, by the recorder.
MODULE_READERS = {"parameters", "named_parameters", "buffers", "named_buffers", "children", "named_children"}
MODULE_READERS |= {"modules", "named_modules", "keys", "values", "items"}
MODULE_CONVERSIONS = {"to", "type", "float", "double", "half", "bfloat16", "cpu", "cuda", "requires_grad_"}
REGISTRIES = ("_parameters", "_buffers", "_modules")
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def is_trusted(value: Any) -> bool:
    """Whether a function or a class may be called in a trace."""
    kind = type(value)
    if id(value) in _LISTED or torch_hooks.is_operator(value):
        return True
    if kind is types.FunctionType:
        exported = _is_in_torch(value) and any(
            vars(m).get(value.__name__) is value for m in (nn.functional, torch.functional)
        )
        return exported or value.__code__.co_filename.startswith(_FILES)
    if kind is types.BuiltinFunctionType:
        return value.__self__ is math or value.__module__ in _OPERATOR_MODULES or torch_hooks.is_torch_function(value)
    if kind in (types.MethodDescriptorType, types.WrapperDescriptorType):
        return issubclass(torch.Tensor, value.__objclass__) and value.__objclass__ is not object
    if isinstance(value, type):
        return value.__module__.startswith("refs.") or (issubclass(value, Exception) and value.__module__ == "builtins")
    return kind.__module__.startswith(("prims.", "refs."))


def _is_in_torch(function: types.FunctionType) -> bool:
    return function.__code__.co_filename.startswith(_TORCH)


def is_context_decorator(function: types.FunctionType) -> bool:
    """Whether `@torch.no_grad()` or the like made it. It then calls only what its closure holds."""
    return function.__code__.co_name in ("decorate_context", "decorate_autocast") and _is_in_torch(function)


def is_layer(kind: type) -> bool:
    """Whether it is one of torch's own modules, whose methods read only the module's attributes."""
    if kind.__module__ == _RECURRENT:  # the layers that run whole sequences keep a list of their weights up to date
        return issubclass(kind, nn.RNNCellBase)
    return kind.__module__ in _LAYERS and getattr(sys.modules[kind.__module__], kind.__name__, None) is kind


def is_layer_method(function: Any) -> bool:
    if type(function) is not types.FunctionType:
        return False
    module = function.__globals__.get("__name__")
    return module in _LAYERS or (module == _RECURRENT and "Cell" in function.__qualname__)


def is_generated(function: Any) -> bool:
    """Whether `dataclasses` or `namedtuple` wrote this method. It then uses only the fields."""
    code = getattr(function, "__code__", None)
    library = getattr(function, "__globals__", {}).get("__name__") in ("dataclasses", "reprlib", "collections")
    return code is not None and (code.co_filename == "<string>" or library)
