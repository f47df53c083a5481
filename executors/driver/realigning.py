"""Runs a program on tensors that may start at any byte, as those mapped from a file do.

PyTorch's CPU kernels can read an element there, but no generated kernel can. So the program works on an aligned
copy of each such storage. Its updates, and its results that are views, still reach the original.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch

from executors.program import Program
from executors.torch_hooks import plain_calls
from prims.graph import Graph


def _in_storage(tensor: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def realigning(program: Program, graph: Graph, suspects: Collection[int]) -> Program:
    """`suspects` lists the inputs whose addresses may not be multiples of the size of their elements."""
    positions = {node: i for i, node in enumerate(graph.inputs)}
    updated = {positions[update.target.root] for update in graph.updates}
    viewed = [positions.get(node.root) for node in graph.outputs]

    def run(
        inputs: list[torch.Tensor], out: Sequence[torch.Tensor | None] | None = None, sizes: tuple[int, ...] = ()
    ) -> list:
        stray = {i: inputs[i].untyped_storage() for i in suspects if inputs[i].data_ptr() % inputs[i].element_size()}
        if not stray:
            return program.run(inputs, out, sizes)
        with plain_calls():
            copies = {storage: storage.clone() for storage in set(stray.values())}
            for i, storage in stray.items():
                inputs[i] = _in_storage(inputs[i], copies[storage])
            results = program.run(inputs, out, sizes)
            for storage in {stray[i] for i in updated.intersection(stray)}:
                storage.copy_(copies[storage])
            return [_in_storage(a, stray[i]) if i in stray else a for a, i in zip(results, viewed)]

    return replace(program, run=run)
