"""From a graph to the launches and PyTorch calls that compute it, in order. Nothing here needs a GPU."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import torch

import prims
from executors.cuda.expressions import STORAGE
from executors.cuda.kernel import Template, write_kernel
from executors.cuda.source import Source, complete, struct_bytes
from executors.fusion.groups import Fuser, Group, in_order
from executors.fusion.materialize import Boundaries, choose_boundaries
from executors.fusion.second_pass import not_worth_storing, worth_turning
from executors.fusion.stage import Stage, stages_of
from executors.passes.legalize import FINISH, Partial, prepare
from executors.program import Kernel
from executors.scheduling.body import lower
from executors.scheduling.heuristics import choose, floor_power
from executors.scheduling.problem import Problem, describe
from executors.scheduling.schedule import Schedule
from executors.target import Properties
from prims.graph import INPUT, Graph, Node, Update

Chooser = Callable[[Problem, Callable[[Schedule], "Job"]], Schedule]
_MAX_JOBS = 128  # in one launch


@dataclass(frozen=True)
class Job:
    """A group with its schedule and its code."""

    problem: Problem
    schedule: Schedule
    template: Template
    slots: dict[Partial, int]

    @property
    def name(self) -> str:
        """After the operators that it fuses. Nothing but letters and digits of their names gets through."""
        words = [
            re.sub("[^a-z0-9]+", "_", origin.name.lower().removeprefix("aten.").split(".")[0]).strip("_")
            for origin in self.problem.origins
        ]
        return "_".join(["fused", *list(dict.fromkeys(filter(None, words)))[:6]])[:96]


@dataclass(frozen=True)
class Launch:
    source: Source
    creates: list[Node]  # the buffers to allocate for it
    report: Kernel


@dataclass(frozen=True)
class Plan:
    graph: Graph
    steps: list[Launch | Node | Update]
    external: dict[Node, str]
    aliases: dict[Node, Node]


class _Planner:
    def __init__(
        self,
        graph: Graph,
        device: torch.device,
        properties: Properties,
        misaligned: Collection[int],
        chooser: Chooser | None,
    ) -> None:
        self.device, self.properties, self.chooser = device, properties, chooser
        self.prepared = prepared = prepare(graph, device, properties)
        self.misaligned = {graph.inputs[i] for i in misaligned}
        self.misaligned |= {node for node, memory in prepared.aliases.items() if memory in self.misaligned}
        self.jobs: dict[Group, Job] = {}

    def group(self, boundaries: Boundaries, alone: Collection[Node] = ()) -> list[Group]:
        """Merges all but the stages that finish split reductions, and returns those."""
        graph, finishes = self.prepared.graph, []
        self.required = boundaries.required
        self.memory = {*boundaries.stored, *self.prepared.external, *graph.inputs}
        self.fuser = Fuser(self.memory.__contains__, self.device)
        for node in graph.nodes:
            if node in self.prepared.external or (node in self.memory and node.prim is not INPUT and not node.numel):
                self.fuser.add(node)
            elif node in self.memory and node.prim is not INPUT:
                for stage in stages_of(node, self.prepared.unrolled)[node in self.prepared.aliases :]:
                    group = self.fuser.add(stage)
                    group.closed |= node in alone
                    finishes += [group] * (node.prim is FINISH)
        for update in graph.updates:
            generated = update.target.spec.device == self.device and update.target.dtype in STORAGE
            self.fuser.add(Stage("update", update.value, update.target) if generated else update)
        for group in finishes:
            group.closed = True
        self.fuser.merge_all()
        return finishes

    def fuse(self) -> None:
        boundaries = choose_boundaries(self.prepared)
        finishes = self.group(boundaries)
        unshared, turned = not_worth_storing(self.fuser, boundaries.guessed), worth_turning(self.fuser)
        if unshared or turned:
            finishes = self.group(choose_boundaries(self.prepared, unshared, turned), turned)
        if finishes:  # their sizes follow from the schedules of the kernels that they finish
            self.find_stored()
            for group in self.fuser.live():
                if any(stage.kind == "partial" for stage in group.stages):
                    group.closed, self.jobs[group] = True, self.job(group)
                    for partial, slots in self.jobs[group].slots.items():
                        partial.set_slots(slots)
            for group in finishes:
                self.fuser.reanalyse(group)
                group.closed = False
            self.fuser.merge_all()
        self.find_stored()

    def find_stored(self) -> None:
        self.stored = set(self.required)
        for group in self.fuser.live():
            own = {stage.node for stage in group.stages if stage.kind != "update"}
            self.stored.update(read.buffer for stage in group.stages for read in stage.reads if read.buffer not in own)
            self.stored.update(node for node in own if node.prim is prims.scatter)
            if isinstance(group.call, Update):
                self.stored.add(group.call.value)

    def job(self, group: Group) -> Job:
        stored = [stage.node for stage in group.stages if stage.kind != "update" and stage.node in self.stored]
        problem = describe(group.stages, stored, self.misaligned)

        def with_schedule(schedule: Schedule) -> Job:
            packed = problem.packed(schedule.pack)
            body = lower(packed, schedule, self.memory.__contains__, self.device)
            return Job(problem, schedule, write_kernel(packed, schedule, body, self.misaligned), body.slots)

        schedule = self.chooser(problem, with_schedule) if self.chooser else choose(problem, self.properties)
        return with_schedule(replace(schedule, backwards=self.follows_a_sweep(group, problem)))

    def follows_a_sweep(self, group: Group, problem: Problem) -> bool:
        """Whether it reads again a large tensor whose end a split reduction has left in the L2 cache."""
        if problem.reductions or problem.forms or problem.spaces.transposed:
            return False
        large = {r.buffer for s in group.stages for r in s.reads if 2 * r.nbytes > self.properties.l2_bytes}
        sweeps = (job for other, job in self.jobs.items() if job.slots and other.bit & group.ancestry)
        return any(read.buffer in large for job in sweeps for stage in job.problem.stages for read in stage.reads)

    def steps(self) -> list[Launch | Node | Update]:
        """Independent jobs with the same code become one launch, placed where the first of them is due."""
        order = in_order(self.fuser.live())
        order = [g for g in order if g.call or any(s.kind == "update" or s.node in self.stored for s in g.stages)]
        alike: dict[tuple, list[Group]] = defaultdict(list)
        for group in order:
            if group.stages:
                job = self.jobs[group] = self.jobs.get(group) or self.job(group)
                alike[_likeness(job)].append(group)
        steps: list[Launch | Node | Update] = []
        numbers: dict[Group, int] = {}  # of the kernel that does each group
        done, count = set(self.fuser.live()) - set(order), 0
        for group in order:
            if group.call:
                steps.append(group.call)
                done.add(group)
            elif group not in done:
                job = self.jobs[group]
                most = min(_MAX_JOBS, floor_power(self.properties.max_parameter_bytes // struct_bytes(job.template)))
                ready = [g for g in alike[_likeness(job)] if g not in done and g.after <= done]
                batch = [group, *(g for g in ready if g is not group and self.may_run_early(g))][:most]
                steps.append(self.launch(batch, numbers))
                numbers |= dict.fromkeys(batch, count)
                done.update(batch)
                count += 1
        return steps

    def may_run_early(self, group: Group) -> bool:
        """A job that makes large results from little would only hold their memory for longer."""
        problem = self.jobs[group].problem
        made = sum(node.nbytes for node in problem.stored)
        return made <= 2**24 or all(stage.kind == "update" for stage in group.stages)

    def launch(self, batch: list[Group], numbers: dict[Group, int]) -> Launch:
        jobs = [self.jobs[group] for group in batch]
        source = complete(jobs[0].name, jobs[0].schedule, [job.template for job in jobs])
        origins = [origin for job in jobs for origin in job.problem.origins]
        earlier = {other for group in batch for other in group.after if other in numbers}
        refusals = {other.current: why for group in batch for other, why in group.refusals.items()}
        refusals |= {other: why for other in earlier for g, why in other.refusals.items() if g.current in batch}
        cuts = [
            f"after kernel {numbers[g]}: {refusals.get(g, 'it needs the finished result of all blocks')}"
            for g in earlier
        ]
        report = Kernel(
            name=source.code.name,
            source=source.code.text,
            schedule=jobs[0].schedule,
            bytes_moved=sum(job.problem.bytes_moved for job in jobs),
            operations=tuple(dict.fromkeys(origin.name for origin in origins)),
            locations=tuple(dict.fromkeys(origin.location for origin in origins if origin.location)),
            cuts=tuple(sorted(set(cuts))),
            after=tuple(sorted({numbers[group] for group in earlier})),
        )
        creates = [
            s.node for job in jobs for s in job.problem.stages if s.kind != "scatter" and s.node in job.problem.stored
        ]
        return Launch(source, list(dict.fromkeys(creates)), report)


def _likeness(job: Job) -> tuple:
    template, schedule = job.template, job.schedule
    types = tuple(field.type for field in template.parameters.fields)
    return (
        template.text,
        types,
        tuple(template.custom),
        template.parameters.index_type,
        schedule.threads,
        schedule.cluster,
    )


def make_plan(
    graph: Graph,
    device: torch.device,
    properties: Properties,
    misaligned: Collection[int] = (),
    chooser: Chooser | None = None,
) -> Plan:
    planner = _Planner(graph, device, properties, misaligned, chooser)
    planner.fuse()
    steps = planner.steps()
    called = {step for step in steps if isinstance(step, Node)}
    external = {node: reason for node, reason in planner.prepared.external.items() if node in called}
    return Plan(planner.prepared.graph, steps, external, planner.prepared.aliases)
