"""Lets a kernel store a result over a buffer that it is the last to read, which saves the memory and an allocation."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace

import prims
from executors.cuda.source import complete
from executors.driver.assemble import ACCUMULATING
from executors.driver.plan import Plan, PlannedLaunch
from prims.graph import PICK, Node, Update
from prims.prim import Kind
from prims.sizes import hint, identical

LEAST_DONATED_BYTES = 2**20  # asking who else holds an input costs the host more than an allocation
_MAKE_OWN_RESULTS = (prims.matmul, prims.convolution, prims.convolution_backward)  # others may return views

_Step = PlannedLaunch | Node | Update


def _buffer(node: Node) -> Hashable:
    """Equal for nodes in the same memory. Two nodes may pick the same result of a call."""
    root = node.root
    return (root.args[0], root.args[1]) if root.prim is PICK else root


def _used_by(step: _Step) -> list[Node]:
    if isinstance(step, PlannedLaunch):
        sources = [p.source[0] if p.kind == "host" else p.source for p in step.source.parameters]
        return [source for source in sources if isinstance(source, Node)]
    return list(step) if isinstance(step, Update) else list(step.operands)


def _may_keep_operands(call: Node) -> bool:
    """Whether their memory may be in use after it: by a view that it returns, or by code that we do not know."""
    return call.prim is not PICK and (call.prim.kind is not Kind.LIBRARY or call.prim is prims.reinterpret)


def _private_buffers(plan: Plan, donated: set[Node]) -> set[Hashable]:
    """Those that nothing refers to after their last use."""
    calls = [step for step in plan.steps if isinstance(step, Node)]
    created = [node for step in plan.steps if isinstance(step, PlannedLaunch) for node in step.creates]
    returned = [call for call in calls if call.prim is PICK and call.args[0].prim in _MAKE_OWN_RESULTS]
    kept = [operand for call in calls if _may_keep_operands(call) for operand in call.operands]
    return set(map(_buffer, (*donated, *created, *returned))) - set(map(_buffer, (*kept, *plan.graph.outputs)))


def _choose(plan: Plan) -> Iterator[tuple[PlannedLaunch, str, Node, Node]]:
    """For each reuse: the launch, the field that points to the dead buffer, the result and that buffer."""
    graph = plan.graph
    last_use = {_buffer(node): step for step in plan.steps for node in _used_by(step)}
    donated = {graph.inputs[i] for i in graph.donated if hint(graph.inputs[i].nbytes) >= LEAST_DONATED_BYTES}
    free = _private_buffers(plan, donated)
    for step in plan.steps:
        if isinstance(step, PlannedLaunch):
            users, unplaced = Counter(map(_buffer, _used_by(step))), set(step.creates)
            # A donated input comes last, as it may turn out to be in use.
            for field, result, dead in sorted(_candidates(step), key=lambda candidate: candidate[2] in donated):
                buffer = _buffer(dead)
                if result in unplaced and buffer in free and last_use[buffer] is step and users[buffer] == 1:
                    unplaced.remove(result)
                    free.remove(buffer)
                    yield step, field, result, dead


def _candidates(launch: PlannedLaunch) -> Iterator[tuple[str, Node, Node]]:
    for job in launch.jobs:
        sources = {field.name: field.source for field in job.template.parameters.fields}
        for result, read in job.template.overwritable:
            yield read, sources[result], sources[read]


def _accumulating(plan: Plan) -> dict[Node, Node]:
    """The products that are added to another which nothing else needs, each with that one."""
    users = Counter(_buffer(node) for step in plan.steps for node in _used_by(step) if not _is_pick(step))
    users.update(map(_buffer, plan.graph.outputs))
    found, recent = {}, set()  # the products since any other call, which may part one CUDA graph from the next
    for step in plan.steps:
        if isinstance(step, Node) and step.prim is prims.matmul:
            op, (total, *_), _ = step.args
            is_dead = total.prim is PICK and total.args[0] in recent and users[_buffer(total)] == 1
            if op in ACCUMULATING and is_dead and identical(total.spec, step.spec[0]):
                found[step] = total
            recent.add(step)
        elif not isinstance(step, PlannedLaunch) and not _is_pick(step):
            recent.clear()
    return found


def _is_pick(step: _Step) -> bool:
    return isinstance(step, Node) and step.prim is PICK


def reuse_buffers(plan: Plan) -> Plan:
    """Launches of one text keep sharing a kernel: in all of them, a field is read coherently if one needs that."""
    reused = _accumulating(plan)
    overwritten: dict[str, set[str]] = defaultdict(set)
    for launch, field, result, dead in _choose(plan):
        reused[result] = dead
        overwritten[launch.source.code.text].add(field)

    def rewritten(step: _Step) -> _Step:
        if not isinstance(step, PlannedLaunch) or not (fields := overwritten.get(step.source.code.text)):
            return step
        source = complete(step.source.code.name, step.jobs[0].schedule, [job.template for job in step.jobs], fields)
        return replace(step, source=source, report=replace(step.report, source=source.code.text))

    return replace(plan, steps=list(map(rewritten, plan.steps)), reused=reused)
