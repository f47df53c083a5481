"""One captured graph of a part, with all that a call does around it.

Every result is copied out of the graph's memory into a new tensor, so no later call can overwrite it. Only tensors that
are saved for backward stay where they are. Those are *lent*: each call gets the same objects, and the graph does not
run again while anything else refers to one of them, or to its memory.
"""

import sys
from collections.abc import Sequence
from dataclasses import replace
from itertools import starmap
from typing import Any

import torch

from executors.launching.executable import Call, Executable, HostElement, Launch, Seed
from executors.launching.launcher import Launcher, build_launcher
from executors.replay.copies import Copies
from executors.replay.device import CaptureError, GraphDevice
from executors.replay.host_launches import HostLaunch
from executors.replay.memory import Pool
from executors.replay.placement import Places
from executors.replay.tensors import LENT, extent_of, forms_of, picker, stand_in
from executors.torch_hooks import address_of, plain_calls, reinterpret, user_counter


class Recording:
    """`lent` has positions of outputs."""

    def __init__(
        self,
        executable: Executable,
        kernels: Sequence[Launcher],
        device: GraphDevice,
        pool: Pool,
        inputs: Sequence[torch.Tensor],
        places: Places,
        lent: Sequence[int],
    ) -> None:
        self.pool, self.last_used, self._target = pool, 0, device.target
        self._staged, self._pinned, self._updated, self._checked = map(picker, places)
        self._addresses, self._forms = self._pinned(list(map(address_of, inputs))), forms_of(self._checked(inputs))
        given, results = self._capture(executable, kernels, device, inputs, places.staged)

        copied = [k for k in range(len(results)) if k not in lent]
        self._copied = picker(copied)
        self._layouts = [(tuple(results[k].shape), results[k].stride(), results[k].dtype) for k in copied]
        self._copy_in = self._copies(self._staged(given), inward=True)
        self._copy_out = self._copies([*self._copied(results), *self._updated(given)], inward=False)
        order = {k: place for place, k in enumerate([*copied, *lent])}
        self._in_order = picker([order[k] for k in range(len(results))])

        self._lent = [reinterpret(results[k], tuple(results[k].shape), results[k].stride(), 0) for k in lent]
        self._storages = list({tensor.untyped_storage() for tensor in self._lent})
        self._users = user_counter(self._storages)
        LENT.update(self._storages)
        results.clear()
        if self._users() != len(lent):
            raise CaptureError("something else holds a tensor that is saved for backward")
        self._when_returned = self._holders()

    def _capture(
        self,
        executable: Executable,
        kernels: Sequence[Launcher],
        device: GraphDevice,
        inputs: Sequence[torch.Tensor],
        staged: Sequence[int],
    ) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Makes the graph. Returns the tensors that it reads, and those that it leaves its results in."""
        self._host_launches: list[HostLaunch] = []
        kernels, steps = list(kernels), list(executable.steps)
        for position, step in enumerate(steps):
            if isinstance(step, Launch) and any(isinstance(a, (Seed, HostElement)) for a in step.arguments):
                self._host_launches.append(HostLaunch(step, kernels[step.kernel], device))
                steps[position] = step._replace(kernel=len(kernels))
                kernels.append(self._host_launches[-1].capture)
        run = build_launcher(replace(executable, steps=tuple(steps)), self._target, kernels)
        given, results = list(inputs), []

        def work() -> None:
            for i in staged:
                given[i] = stand_in(inputs[i], self._target)
            results.extend(run(list(given)))

        # A convolution that cuDNN does not take becomes products.
        uses_blas = any(isinstance(s, Call) and s.prim.startswith(("matmul", "convolution")) for s in steps)
        with plain_calls():
            self._graph = device.capture(work, self.pool.memory, uses_blas)
        if any(result is None or result.device != self._target.device for result in results):
            raise CaptureError(f"a library call has a result that is not on {self._target.device}")
        return given, results

    def _copies(self, tensors: Sequence[torch.Tensor], inward: bool) -> Copies:
        return Copies(self._target, [(address_of(tensor), extent_of(tensor)) for tensor in tensors], inward)

    def _holders(self) -> int:
        return sum(map(sys.getrefcount, self._lent)) + self._users()

    def replay(self, inputs: list[torch.Tensor], addresses: list[int], out: Any, stream: int) -> list | None:
        """The part's results. None if the graph does not hold for these inputs, or if it has lent its memory."""
        if self._pinned(addresses) != self._addresses or forms_of(self._checked(inputs)) != self._forms:
            return None
        with self.pool.lock:
            if self._lent and self._holders() != self._when_returned:
                return None
            empty = self._target.empty
            # Allocating may fail, so it comes before anything is updated.
            if out is None:
                results = list(starmap(empty, self._layouts))
            else:
                results = [empty(*each) if to is None else to for each, to in zip(self._layouts, self._copied(out))]
            for launch in self._host_launches:
                launch.update(self._graph, inputs)
            self._copy_in.run(self._staged(addresses), stream)
            self._graph.launch(stream)
            self._copy_out.run([*map(address_of, results), *self._updated(addresses)], stream)
            return list(self._in_order(results + self._lent)) if self._lent else results
