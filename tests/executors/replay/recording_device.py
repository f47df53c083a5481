"""A device that records the emulator's launches and PyTorch's calls, and repeats them as a CUDA graph would.

Like a graph it knows tensors only by their addresses, and runs nothing while it records.
"""

import ctypes
import threading
from dataclasses import replace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from executors.runtime.emulator.target import emulator_target
from prims.layout import span


def _at(address, shape, strides, dtype):
    nbytes = span(shape, strides) * dtype.itemsize
    if not nbytes:
        return torch.empty_strided(shape, strides, dtype=dtype)
    return torch.frombuffer((ctypes.c_char * nbytes).from_address(address), dtype=dtype).as_strided(shape, strides)


def _by_address(tensor):
    return _at(tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)


class _AllMemory:
    """Stands for a tensor that every address lies in, for the emulator's check of bounds."""

    is_cpu = True

    def untyped_storage(self):
        return self

    def data_ptr(self):
        return 16

    def nbytes(self):
        return 2**62


class _Pool:
    def __init__(self):
        self.blocks, self.nbytes = [], 0

    def empty(self, shape, strides, dtype):
        self.blocks.append(emulator_target().empty(shape, strides, dtype))
        self.nbytes += self.blocks[-1].untyped_storage().nbytes()
        return _by_address(self.blocks[-1])


class _Graph(TorchDispatchMode):
    def __init__(self, pool):
        super().__init__()
        self.pool, self.nodes = pool, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.is_view or op is torch.ops.aten._local_scalar_dense.default:
            return op(*args, **kwargs)
        args, kwargs = tree_map_only(torch.Tensor, _by_address, (args, kwargs))
        if op is torch.ops.aten.copy_.default:
            self.nodes.append([op, *args])
            return args[0]
        results = tree_map_only(
            torch.Tensor, lambda t: self.pool.empty(tuple(t.shape), t.stride(), t.dtype), op(*args, **kwargs)
        )
        places = tree_leaves(tree_map_only(torch.Tensor, _by_address, results))

        def call():
            for place, value in zip(places, tree_leaves(op(*args, **kwargs))):
                if isinstance(place, torch.Tensor):
                    place.copy_(value)

        self.nodes.append([call])
        return results

    def launch(self, stream):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for function, *args in self.nodes:
                function(*args)

    def patch(self, node, parameters):
        node[2] = parameters


class RecordingDevice:
    """It is its own target."""

    device, properties, checks_bounds = torch.device("cpu"), emulator_target().properties, False
    total_bytes = 2**36

    def __init__(self):
        self.target, self._local = self, threading.local()

    @property
    def _graph(self):
        return getattr(self._local, "graph", None)

    def declare(self, tensors):
        pass

    def stream(self):
        return 0

    def empty(self, shape, strides, dtype):
        return (self._graph.pool if self._graph else emulator_target()).empty(shape, strides, dtype)

    def build(self, code):
        pending = emulator_target().build(code)

        def launch(blocks, parameters, stream):
            if self._graph:
                self._graph.nodes.append([launch, blocks, parameters, stream])
            else:
                emulator_target().declare([_AllMemory()])
                pending().launch(blocks, parameters, stream)

        return lambda: replace(pending(), launch=launch)

    def free_bytes(self):
        return self.total_bytes

    def is_capturing(self):
        return False

    def new_pool(self):
        return _Pool()

    def capture(self, work, pool, uses_blas):
        graph = self._local.graph = _Graph(pool)
        try:
            with graph:
                work()
        finally:
            self._local.graph = None
        return graph

    def last_node(self):
        return self._graph.nodes[-1]
