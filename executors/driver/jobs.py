"""Schedules a fusion group and writes its kernel. Groups with one fingerprint, as repeated layers have, share both."""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch

from executors.cuda.kernel import Template, write_kernel
from executors.cuda.parameters import Parameter
from executors.fusion.fingerprint import group_fingerprint
from executors.passes.split_reductions import Partial
from executors.scheduling.body import lower_group
from executors.scheduling.fitting import leaner_schedules
from executors.scheduling.heuristics import choose
from executors.scheduling.problem import Problem
from executors.scheduling.schedule import Schedule
from executors.target import Properties
from prims.graph import Node
from prims.prim import substitute


@dataclass(frozen=True)
class Job:
    """A group with its schedule and its code."""

    problem: Problem
    schedule: Schedule
    template: Template
    workspace_rows: dict[Partial, int]

    @property
    def name(self) -> str:
        """After the operators that it fuses. Nothing but letters and digits of their names gets through."""
        words = [
            re.sub("[^a-z0-9]+", "_", origin.name.lower().removeprefix("aten.").split(".")[0]).strip("_")
            for origin in self.problem.origins
        ]
        return "_".join(["fused", *list(dict.fromkeys(filter(None, words)))[:6]])[:96]

    @property
    def likeness(self) -> tuple:
        """Equal for jobs that can share a launch."""
        template, parameters = self.template, self.template.parameters
        types = tuple(field.type for field in parameters.fields)
        block = (self.schedule.threads, self.schedule.cluster)
        return template.text, types, tuple(template.custom), parameters.index_type, block

    def moved(self, problem: Problem, twins: dict[Node, Any]) -> "Job":
        """The same kernel for a problem whose nodes are the `twins` of this one's."""

        def moved_field(field: Parameter) -> Parameter:
            return field._replace(source=substitute(field.source, Node, twins.__getitem__))

        parameters = replace(self.template.parameters, fields=list(map(moved_field, self.template.parameters.fields)))
        workspace_rows = {twins[partial]: rows for partial, rows in self.workspace_rows.items()}
        return Job(problem, self.schedule, replace(self.template, parameters=parameters), workspace_rows)


Chooser = Callable[[Problem, Callable[[Schedule], Job]], Schedule]  # picks a schedule, given the means to try some


class JobWriter:
    def __init__(
        self, device: torch.device, properties: Properties, misaligned: Collection[Node], chooser: Chooser | None
    ) -> None:
        self.device, self.properties, self.misaligned, self.chooser = device, properties, misaligned, chooser
        self._written: dict[Hashable, tuple[Job, list[Node]]] = {}

    def job(self, problem: Problem, in_memory: Callable[[Node], bool], backwards: bool) -> Job:
        """With `backwards`, the kernel starts at the end of its tensors."""
        fingerprint, nodes = group_fingerprint(problem.stages, in_memory, (problem.stored, self.misaligned))
        if (fingerprint, backwards) in self._written:
            job, its_nodes = self._written[fingerprint, backwards]
            return job.moved(problem, dict(zip(its_nodes, nodes)))
        with_schedule = functools.partial(self._write_to_fit, problem, in_memory)
        schedule = self.chooser(problem, with_schedule) if self.chooser else choose(problem, self.properties)
        job = with_schedule(replace(schedule, backwards=backwards))
        self._written[fingerprint, backwards] = job, nodes
        return job

    def _write_to_fit(self, problem: Problem, in_memory: Callable[[Node], bool], schedule: Schedule) -> Job:
        """The job with this schedule, or with a leaner one if the device lacks the shared memory."""
        for candidate in itertools.chain([schedule], leaner_schedules(schedule, problem, self.properties)):
            packed = problem.packed(candidate.pack)
            body = lower_group(packed, candidate, in_memory, self.device)
            template = write_kernel(packed, candidate, body, self.misaligned)
            if template.shared_bytes <= self.properties.shared_per_block:
                break
        return Job(problem, candidate, template, body.workspace_rows)
