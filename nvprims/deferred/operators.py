"""What the mode knows of an operator from its schema alone."""

import functools
from enum import Enum, auto

import torch

from executors.program import Fallback
from nvprims.torch_hooks import quickest_call
from prims.library import LIBRARY_PRIMS
from refs.torch_hooks import OpOverload, is_composite
from refs.tracing.scaling import takes_float_inputs


class Role(Enum):
    METADATA = auto()  # neither reads nor writes elements, so it runs at once whatever is queued
    READ = auto()  # hands data to Python, and computes nothing
    LIBRARY = auto()  # stays with PyTorch's own kernel
    COMPUTE = auto()  # may join the queue, if it has a ref


_METADATA = {
    "_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "empty", "empty_like", "empty_strided",
    "empty_permuted", "new_empty", "new_empty_strided", "is_same_size", "is_pinned", "is_set_to",
    "_has_same_storage_numel", "sym_size", "sym_stride", "sym_numel", "sym_storage_offset", "detach_", "t_",
    "transpose_", "squeeze_", "unsqueeze_", "as_strided_", "_assert_tensor_metadata",
}  # fmt: skip
_READS = frozenset(["_local_scalar_dense", "equal", "record_stream", "set_", "resize_", "resize_as_", "_pin_memory"])


class Operator:
    """It `writes` if it may change an argument, and is `opaque` if it may reach tensors that it is not given."""

    __slots__ = ("op", "run", "role", "writes", "opaque", "joins", "scaled", "foreach", "unversioned", "left")

    def __init__(self, op: OpOverload) -> None:
        name, schema, aten = op.overloadpacket.__name__, op._schema, op.namespace == "aten"
        self.op, self.run, composite = op, quickest_call(op), is_composite(op)
        is_view = op.is_view and not composite and op.namespace in ("aten", "nvprims")
        if is_view or op.namespace in ("prim", "profiler") or (aten and name in _METADATA):
            self.role = Role.METADATA
        elif aten and name in _READS:
            self.role = Role.READ
        elif aten and name in LIBRARY_PRIMS and name not in ("_to_copy", "view") and not composite:
            self.role = Role.LIBRARY
        else:
            self.role = Role.COMPUTE
        self.writes = schema.is_mutable or "batch_norm" in name  # whose schemas hide the running statistics' update
        self.opaque = op.namespace not in ("aten", "nvprims") or name == "set_"
        # Who runs these must not depend on what happens to be queued. A checkpoint has to draw the same numbers
        # twice, and cuDNN's backward needs the workspace that its own forward made.
        self.joins = torch.Tag.nondeterministic_seeded not in op.tags and not name.startswith("cudnn_")
        self.scaled = takes_float_inputs(op)
        self.foreach = name.startswith("_foreach_")
        self.unversioned = self.foreach and name.endswith("_")  # their kernels bump the versions
        library = self.role is Role.LIBRARY
        self.left = Fallback(str(op), "a library call" if library else "it has no ref", library=library)

    def because(self, reason: str) -> Fallback:
        return _fallback(self.left.operation, reason)


_fallback = functools.lru_cache(maxsize=1024)(Fallback)  # a lookup is quicker than making one


OPERATORS: dict[int, Operator] = {}  # by id, as an overload's hash is computed in Python. Each keeps its overload alive


def describe_operator(op: OpOverload) -> Operator:
    return OPERATORS.get(id(op)) or OPERATORS.setdefault(id(op), Operator(op))
