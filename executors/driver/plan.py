"""From a graph to the launches and PyTorch calls that compute it, in order. Nothing here needs a GPU."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch

import prims
from executors.cuda.expressions import STORAGE, cannot_generate
from executors.cuda.source import KernelSource, complete, struct_bytes
from executors.driver.jobs import Chooser, Job, JobWriter
from executors.fusion.groups import Fuser, Group, in_order
from executors.fusion.materialize import Materialization, choose_materialized, read_elsewhere
from executors.fusion.second_pass import not_worth_storing, worth_transposing
from executors.fusion.stage import Role, Stage, stages_of
from executors.lowering.index import TooInvolved, gives_up
from executors.options import Options
from executors.passes.legalize import Destination
from executors.passes.pipeline import legalize
from executors.passes.split_reductions import FINISH
from executors.products.planning import GENERATED, bind, generate_library_calls
from executors.program import Kernel
from executors.scheduling.heuristics import floor_power
from executors.scheduling.problem import Problem, make_problem
from executors.target import Properties
from prims.graph import INPUT, PICK, Graph, Node, Update
from prims.sizes import hint

_MAX_JOBS = 128  # in one launch


@dataclass(frozen=True)
class PlannedLaunch:
    source: KernelSource
    creates: list[Node]  # the buffers to allocate for it
    report: Kernel
    blocks_per_sm: int = 1  # that its heading promises
    jobs: Sequence[Job] = ()  # none for a generated product


@dataclass(frozen=True)
class Plan:
    graph: Graph
    steps: list[PlannedLaunch | Node | Update]
    extern_calls: dict[Node, str]
    aliases: dict[Node, Node]
    reused: dict[Node, Node] = field(default_factory=dict)  # results, each with the dead buffer that it is stored over


class _Planner:
    def __init__(
        self,
        graph: Graph,
        device: torch.device,
        properties: Properties,
        misaligned: Collection[int],
        chooser: Chooser | None,
        options: Options,
    ) -> None:
        self.device, self.properties = device, properties
        destination = Destination(device, properties, cannot_generate)
        graph = generate_library_calls(graph, destination, options, misaligned)
        self.legalized = legalized = legalize(graph, destination, options)
        self.misaligned = {graph.inputs[i] for i in misaligned}
        self.misaligned |= {node for node, memory in legalized.aliases.items() if memory in self.misaligned}
        self.jobs: dict[Group, Job] = {}
        self.writer = JobWriter(device, properties, self.misaligned, chooser)

    def group(self, materialized: Materialization, alone: Collection[Node] = ()) -> list[Group]:
        """Merges all but the stages that finish split reductions, and returns those."""
        graph, finishes = self.legalized.graph, []
        self.required = materialized.required
        self.memory = {*materialized.nodes, *self.legalized.extern_calls, *graph.inputs}
        self.fuser = Fuser(self.memory.__contains__, self.device)
        for node in graph.nodes:
            if node in self.legalized.extern_calls or (
                node in self.memory and node.prim is not INPUT and not node.numel
            ):
                self.fuser.add(node, is_fence=node in graph.fences)
            elif node in self.memory and node.prim is not INPUT:
                for stage in stages_of(node, self.legalized):
                    group = self.fuser.add(stage)
                    group.closed |= node in alone
                    if node.prim is FINISH:
                        finishes.append(group)
        for update in graph.updates:
            generated = update.target.spec.device == self.device and update.target.dtype in STORAGE
            self.fuser.add(Stage(Role.UPDATE, update.value, update.target) if generated else update)
        for group in finishes:
            group.closed = True
        self.fuser.merge_all()
        return finishes

    def fuse(self) -> None:
        materialized = choose_materialized(self.legalized)
        finishes = self.group(materialized)
        unshared, transposed = not_worth_storing(self.fuser, materialized.guessed), worth_transposing(self.fuser)
        if unshared or transposed:
            finishes = self.group(choose_materialized(self.legalized, unshared, transposed), transposed)
        if finishes:  # their sizes follow from the schedules of the kernels that they finish
            self.find_stored()
            for group in self.fuser.live():
                if any(stage.role is Role.PARTIAL for stage in group.stages):
                    group.closed, self.jobs[group] = True, self.job(group)
                    for partial, rows in self.jobs[group].workspace_rows.items():
                        partial.set_workspace_rows(rows)
            for group in finishes:
                self.fuser.reanalyse(group)
                group.closed = False
            self.fuser.merge_all()
        self.find_stored()

    def find_stored(self) -> None:
        self.stored = set(self.required)
        for group in self.fuser.live():
            own = {stage.node for stage in group.stages if stage.role is not Role.UPDATE}
            self.stored.update(read.buffer for stage in group.stages for read in stage.reads if read.buffer not in own)
            self.stored.update(node for node in own if node.prim is prims.scatter)
            if isinstance(group.call, Update):
                self.stored.add(group.call.value)

    def job(self, group: Group) -> Job:
        stored = [stage.node for stage in group.stages if stage.role is not Role.UPDATE and stage.node in self.stored]
        problem = make_problem(group.stages, stored, self.misaligned)
        return self.writer.job(problem, self.memory.__contains__, self.follows_a_sweep(group, problem))

    def follows_a_sweep(self, group: Group, problem: Problem) -> bool:
        """Whether it reads again a large tensor whose end a split reduction has left in the L2 cache."""
        if problem.reductions or problem.coverages or problem.domain.transposed:
            return False
        large = {r.buffer for s in group.stages for r in s.reads if 2 * r.nbytes > self.properties.l2_bytes}
        sweeps = (job for other, job in self.jobs.items() if job.workspace_rows and other.bit & group.ancestry)
        return any(read.buffer in large for job in sweeps for stage in job.problem.stages for read in stage.reads)

    def steps(self) -> list[PlannedLaunch | Node | Update]:
        """Independent jobs with the same code become one launch, placed where the first of them is due."""
        order = in_order(self.fuser.live())
        order = [g for g in order if g.call or any(s.role is Role.UPDATE or s.node in self.stored for s in g.stages)]
        awaited = {earlier for group in order for earlier in group.after}
        order.sort(key=lambda group: group not in awaited and self.only_updates_inputs(group))
        alike: dict[tuple, list[Group]] = defaultdict(list)
        picks: dict[Node, list[Group]] = defaultdict(list)
        for group in order:
            if isinstance(group.call, Node) and group.call.prim is PICK:
                picks[group.call.args[0]].append(group)
            if group.stages:
                job = self.jobs[group] = self.jobs.get(group) or self.job(group)
                alike[job.likeness].append(group)
        steps: list[PlannedLaunch | Node | Update] = []
        numbers: dict[Group, int] = {}  # of the kernel that does each group
        done, count = set(self.fuser.live()) - set(order), 0
        for group in order:
            call = group.call
            if isinstance(call, Node) and call.prim is GENERATED:
                steps.append(self.launch_generated(group, [pick.call for pick in picks[call]], numbers))
                numbers |= dict.fromkeys([group, *picks[call]], count)
                done.update([group, *picks[call]])
                count += 1
            elif call and group not in done:
                steps.append(call)
                done.add(group)
            elif group not in done:
                job = self.jobs[group]
                most = min(_MAX_JOBS, floor_power(self.properties.max_parameter_bytes // struct_bytes(job.template)))
                ready = [g for g in alike[job.likeness] if g not in done and g.after <= done]
                batch = [group, *(g for g in ready if g is not group and self.may_run_early(g))][:most]
                steps.append(self.launch(batch, numbers))
                numbers |= dict.fromkeys(batch, count)
                done.update(batch)
                count += 1
        return steps

    def only_updates_inputs(self, group: Group) -> bool:
        """Such work holds no memory by waiting. Done last, the counters of all layers share one launch."""
        own = {stage.node for stage in group.stages if stage.role is not Role.UPDATE}
        reads = {read.buffer for stage in group.stages for read in stage.reads} - own
        return not group.call and own.isdisjoint(self.stored) and all(buffer.prim is INPUT for buffer in reads)

    def launch_generated(self, group: Group, picks: list, numbers: dict[Group, int]) -> PlannedLaunch:
        """A product or attention, whose kernel is already written."""
        assert isinstance(group.call, Node)
        return PlannedLaunch(*bind(group.call, picks, {numbers[g] for g in group.after if g in numbers}))

    def may_run_early(self, group: Group) -> bool:
        """A job that makes large results from little would only hold their memory for longer."""
        problem = self.jobs[group].problem
        made = sum(hint(node.nbytes) for node in problem.stored)
        return made <= 2**24 or all(stage.role is Role.UPDATE for stage in group.stages)

    def launch(self, batch: list[Group], numbers: dict[Group, int]) -> PlannedLaunch:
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
            schedule=jobs[0].schedule.at_present_sizes(),
            bytes_moved=sum(job.problem.bytes_moved for job in jobs),
            operations=tuple(dict.fromkeys(origin.name for origin in origins)),
            locations=tuple(dict.fromkeys(origin.location for origin in origins if origin.location)),
            cuts=tuple(sorted(set(cuts))),
            after=tuple(sorted({numbers[group] for group in earlier})),
        )
        creates = [
            s.node
            for job in jobs
            for s in job.problem.stages
            if s.role is not Role.SCATTER and s.node in job.problem.stored
        ]
        return PlannedLaunch(source, list(dict.fromkeys(creates)), report, jobs[0].schedule.blocks_per_sm, jobs)


def make_plan(
    graph: Graph,
    options: Options,
    device: torch.device,
    properties: Properties,
    misaligned: Collection[int] = (),
    chooser: Chooser | None = None,
) -> Plan:
    """If indices grow too long to work with, it starts over, and stores all that is read through a view."""

    def attempt(is_cautious: bool) -> tuple[_Planner, list[PlannedLaunch | Node | Update]]:
        planner = _Planner(graph, device, properties, misaligned, chooser, options)
        if is_cautious:
            nodes = read_elsewhere(planner.legalized.graph.nodes)
            planner.legalized.forced.update(node for node in nodes if node.spec.device == device)
        token = gives_up.set(not is_cautious)
        try:
            planner.fuse()
            return planner, planner.steps()
        finally:
            gives_up.reset(token)

    try:
        planner, steps = attempt(is_cautious=False)
    except TooInvolved:
        planner, steps = attempt(is_cautious=True)
    called = {step for step in steps if isinstance(step, Node)}
    extern_calls = {node: reason for node, reason in planner.legalized.extern_calls.items() if node in called}
    return Plan(planner.legalized.graph, steps, extern_calls, planner.legalized.aliases)
