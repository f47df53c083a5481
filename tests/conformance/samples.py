"""Calls from PyTorch's operator database. An op, device and dtype always give the same ones."""

import random
from typing import NamedTuple

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, ReductionOpInfo, UnaryUfuncInfo
from torch.utils._pytree import tree_leaves, tree_map

from refs.meta.mismatch import describe
from tests.conformance.expectations import DTYPES

# Importing the database forbids setting torch.backends flags, for every other test in the process.
torch.backends.flags_frozen.__globals__["__allow_nonbracketed_mutation_flag"] = True

# The jiterator's entries compile CUDA source that they bring along, and are no operators.
OPS = {op.full_name: op for op in op_db if not op.name.startswith("jiterator_")}
_SPECIAL = (float("nan"), float("inf"), -float("inf"), -0.0, 0.0, 1.0, -2.5)
# Elsewhere eager may hang, or assert on the device, when given NaN.
_ALSO_EXTREMAL = {
    *("softmax", "log_softmax", "logsumexp", "logcumsumexp", "cumsum", "cumprod", "cummax", "cummin", "aminmax"),
    *("max", "min", "var_mean", "std_mean", "clamp", "lerp", "addcmul", "addcdiv", "nn.functional.layer_norm"),
    *("native_batch_norm", "nn.functional.group_norm", "nn.functional.gelu", "nn.functional.leaky_relu"),
}


class Call(NamedTuple):
    args: tuple
    kwargs: dict

    def __str__(self):
        return describe(*self) if all(map(is_dense, self.tensors())) else "a call with sparse tensors"

    def tensors(self):
        return tensors_in(tuple(self))

    def map(self, change, kind=torch.Tensor):
        def visit(leaf):
            return change(leaf) if isinstance(leaf, kind) else leaf

        return Call(*tree_map(visit, tuple(self), is_leaf=lambda node: isinstance(node, torch.Size)))

    def copy(self):
        """On new memory, with the same layouts and aliasing, and the same data around each view."""
        storages = {}

        def copy(tensor):
            if not is_dense(tensor):
                return tensor.detach().clone().requires_grad_(tensor.requires_grad)
            storage = tensor.untyped_storage()
            if storage not in storages:
                storages[storage] = storage.clone()
            twin = tensor.new_empty(0).set_(storages[storage], tensor.storage_offset(), tensor.shape, tensor.stride())
            return (twin.conj() if tensor.is_conj() else twin).requires_grad_(tensor.requires_grad)

        return self.map(copy)

    def in_float64(self):
        def wide(dtype):
            return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype

        widened = self.copy().map(lambda t: t.detach().to(wide(t.dtype)).requires_grad_(t.requires_grad))
        return widened.map(wide, torch.dtype)


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def is_dense(tensor):
    return tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized


def dtypes_of(op, device):
    supported = op.supported_dtypes(device)
    return [short for short, name in DTYPES.items() if getattr(torch, name) in supported]


def main_dtype(op, device):
    """float32, or int64 for an op that has none, or None."""
    return next((dtype for dtype in ("f32", "i64") if dtype in dtypes_of(op, device)), None)


def samples(op, device, dtype, limit, requires_grad=False):
    """The first three, and a seeded choice of the rest. A limit of 0 is none."""
    _seed()
    found = list(op.sample_inputs_func(op, device, getattr(torch, DTYPES[dtype]), requires_grad))
    later = random.Random(0).sample(found[3:], len(found[3:]))
    return [_call(sample) for sample in (found[:3] + later)[: limit or None]]


def error_samples(op, device):
    _seed()
    return [_call(error.sample_input) for error in op.error_inputs_func(op, device)]


def awkward(op, calls, count):
    """Up to `count` of the largest calls with gaps between the elements, and as many with NaN and infinities."""
    dense = [call for call in calls if call.tensors() and all(map(is_dense, call.tensors()))]
    largest = sorted(dense, key=lambda call: -call.tensors()[0].numel())[:count]
    variants = [call.map(_spread) for call in largest]
    if isinstance(op, (UnaryUfuncInfo, BinaryUfuncInfo, ReductionOpInfo)) or op.name in _ALSO_EXTREMAL:
        variants += [_extremal(op, call) for call in largest if call.tensors()[0].is_floating_point()]
    return variants


def destinations(op, runs):
    """For each of eager's runs, functions and calls that write its result: in place, and to full and empty `out=`."""
    for run in runs:
        call, results = run.call, run.results
        if op.inplace_variant is not None and [t.shape for t in results] == [t.shape for t in call.tensors()[:1]]:
            yield op.inplace_variant, call
        if op.supports_out and results and all(isinstance(t, torch.Tensor) and is_dense(t) for t in results):
            for outs in ([torch.ones_like(t) for t in results], [t.new_empty(0) for t in results]):
                yield op.op, Call(call.args, call.kwargs | {"out": outs[0] if run.is_bare else tuple(outs)})


def _spread(tensor):
    wider = torch.stack([torch.ones_like(tensor), tensor], -1)
    return wider[..., 1]


def _extremal(op, call):
    call, chance = call.map(torch.clone), random.Random(0)
    # Eager's polynomials return an unset variable at NaN, and on CUDA would count up to an infinite degree.
    polynomial = "polynomial" in op.name
    for tensor in call.tensors()[: 2 if isinstance(op, BinaryUfuncInfo) and not polynomial else 1]:
        if tensor.is_floating_point():
            # A reduction would give NaN everywhere if most of its elements were special.
            elementwise = isinstance(op, (UnaryUfuncInfo, BinaryUfuncInfo))
            count = min(tensor.numel(), 256 if elementwise else len(_SPECIAL))
            values = chance.choices(_SPECIAL[polynomial:], k=count) if elementwise else _SPECIAL[:count]
            flat = tensor.flatten().clone()
            flat[chance.sample(range(len(flat)), count)] = flat.new_tensor(values)
            tensor.copy_(flat.view(tensor.shape))
    return call


def _call(sample):
    return Call((sample.input, *sample.args), dict(sample.kwargs))


def _seed():
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
