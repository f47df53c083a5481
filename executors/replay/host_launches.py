"""Keeps seeds and the host's scalars up to date in a graph, whose kernels have them built in."""

import struct
from collections.abc import Sequence

import torch

from executors.launching.executable import HostElement, Launch, Seed
from executors.launching.launcher import Launcher, seed_fields
from executors.replay.device import DeviceGraph, GraphDevice
from executors.torch_hooks import reinterpret


def _host_values(argument: Seed | HostElement, inputs: Sequence[torch.Tensor]) -> list:
    tensor = inputs[argument.buffer]
    if isinstance(argument, Seed):
        return seed_fields(tensor)
    return [(tensor if argument.shift is None else reinterpret(tensor, (), (), argument.shift)).item()]


class HostLaunch:
    """A launch that takes seeds or scalars of the host's by value. Each replay writes the present ones into it."""

    def __init__(self, step: Launch, launch: Launcher, device: GraphDevice) -> None:
        self._struct, self._launch, self._device = struct.Struct(step.format), launch, device
        self._arguments: list[tuple[slice, Seed | HostElement]] = []
        field = 0
        for argument in step.arguments:
            width = 3 if isinstance(argument, Seed) else 1
            if isinstance(argument, (Seed, HostElement)):
                self._arguments.append((slice(field, field + width), argument))
            field += width

    def capture(self, blocks: int, parameters: bytes, stream: int) -> None:
        self._launch(blocks, parameters, stream)
        self._node, self._parameters = self._device.last_node(), parameters
        self._fields = list(self._struct.unpack(parameters))

    def update(self, graph: DeviceGraph, inputs: Sequence[torch.Tensor]) -> None:
        for fields, argument in self._arguments:
            self._fields[fields] = _host_values(argument, inputs)
        if (parameters := self._struct.pack(*self._fields)) != self._parameters:
            graph.patch(self._node, parameters)
            self._parameters = parameters
