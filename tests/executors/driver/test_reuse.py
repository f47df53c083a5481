"""A kernel stores its result over a dead buffer, wherever nobody can tell."""

import sys
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import nvprims
from executors.driver import reuse
from executors.driver.compile import compile_graph
from executors.launching.executable import Allocate
from executors.options import Options
from executors.runtime.emulator.target import emulator_target
from executors.runtime.gpu import gpu_target
from tests.executors.scheduling.test_schedules import CASES, arguments

pytestmark = pytest.mark.gpu
OVERWRITING = ["flat_tail", "transposed", "short_rows", "cluster", "across", "scan", "odd_columns", "narrow_scatter"]


@pytest.fixture(autouse=True)
def small_inputs_count(monkeypatch):
    monkeypatch.setattr(reuse, "LEAST_DONATED_BYTES", 0)


@pytest.fixture
def new(device):
    torch.manual_seed(0)
    return lambda *shape, **keywords: torch.randn(shape, device=device, **keywords)


@pytest.fixture
def donating(executor):
    """Compiles a function, with all its inputs donated."""

    def compile(fn, *args):
        (graph,) = nvprims.explain(fn, *args, executor=executor).graphs
        return compile_graph(replace(graph, donated=tuple(range(len(graph.inputs)))), Options(executor))

    return compile


def reuses(program):
    return [step for step in program.executable.steps if isinstance(step, Allocate) and step.reuses]


def program_of(fast):
    (program,) = fast.report.forward._programs
    return program


@pytest.mark.parametrize("name", OVERWRITING)
def test_each_kind_of_schedule_gives_the_same_bits_in_place(name, donating, device):
    args = arguments(name, device)
    program = donating(CASES[name][0], *args)
    copies = [arg.clone() for arg in args]
    addresses = [copy.data_ptr() for copy in copies]
    (apart,), (in_place,) = program.run(list(args)), program.run(copies)
    assert in_place.data_ptr() in addresses
    assert_close([in_place, *args], [apart, *arguments(name, device)], rtol=0, atol=0)
    assert any("a result may be stored over it" in kernel.source for kernel in program.kernels)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x + x.flip(1),
        lambda x: x + x.t(),
        lambda x: x.roll(1, 0),
        lambda x: x - x[:, :1],
        lambda x: x.gather(1, x.abs().clamp(max=3).long()),
        lambda x: torch.arange(9.0, device=x.device).cumsum(0)[x.abs().clamp(max=3).long()],
        lambda x: (x * 2).half(),
    ],
)
def test_nothing_is_overwritten_that_another_thread_reads_or_that_becomes_an_index(fn, donating, new):
    program = donating(fn, new(24, 24))
    assert program.kernels and not [step for step in reuses(program) if step.reuses.buffer == 0]


def test_only_the_last_phase_of_a_long_row_overwrites_it(donating, new):
    def fn(x):
        return x * 2, x.softmax(-1)

    x = new(2, 40_000)
    program = donating(fn, x)
    assert [step.output for step in reuses(program)] == [1]
    assert_close(program.run([x.clone()]), list(fn(x)))


@pytest.mark.parametrize("holder", [lambda x: x, torch.detach, lambda x: x[1], torch.Tensor.untyped_storage])
@pytest.mark.parametrize("debugger", [None, lambda frame, event, arg: frame.f_locals and sys.gettrace()])
def test_a_donated_input_that_someone_holds_is_left_alone(holder, debugger, donating, new):
    inputs = [new(4, 64)]
    program, held, address = donating(torch.sin, *inputs), holder(inputs[0]), inputs[0].data_ptr()
    program.wait()
    previous = sys.gettrace()
    sys.settrace(debugger)
    try:
        (result,) = program.run(inputs)
    finally:
        sys.settrace(previous)
    assert result.data_ptr() != address and held is not None


def test_memory_that_torch_does_not_own_is_left_alone(donating, new):
    x = new(4, 64)
    expected = x.clone()
    donating(torch.sin, x).run([torch.from_dlpack(x)])
    assert_close(x, expected)


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_of_products_are_overwritten_and_layers_still_share_their_kernel(dynamic, executor, new):
    def fn(x, w):
        first = x @ w
        second = first.tanh() @ w
        return first, (second.tanh() @ w).tanh()

    fast, w = nvprims.jit(fn, executor=executor, dynamic=dynamic), new(32, 32) / 4
    for rows in (20, 27):
        x = new(2, rows, 32)
        assert_close(fast(x, w), fn(x, w))
        assert fast(x, w)[1].stride() == fn(x, w)[1].stride()
    sources = [kernel.source for kernel in fast.report.kernels]
    assert len(sources) == 3 and all("stored over it" in source for source in sources)
    assert dynamic or len(reuses(program_of(fast))) == 2


@torch.library.custom_op("reuse_tests::remember", mutates_args=())
def remember(x: torch.Tensor) -> torch.Tensor:
    REMEMBERED.append(x)
    return x.sum()


REMEMBERED = []
remember.register_fake(lambda x: x.new_empty(()))


@pytest.mark.parametrize("keeper", ["a view of other type", "a custom operator"])
def test_a_buffer_that_a_call_may_have_kept_is_not_dead(keeper, executor, new):
    def fn(x, w):
        y = x @ w
        kept = remember(y) if keeper == "a custom operator" else y.view(torch.int32)
        return kept, y.tanh() * kept.flatten()[0].clamp(1, 1)

    x, w = new(20, 32), new(32, 32)
    fast = nvprims.jit(fn, executor=executor)
    kept, result = fast(x, w)
    assert_close(REMEMBERED.pop() if REMEMBERED else kept.view(torch.float32), x @ w)
    assert_close(result, (x @ w).tanh())
    assert fast.report.kernels


@pytest.mark.parametrize("retains", [False, True])
def test_backward_overwrites_saved_logits_unless_the_graph_is_retained(retains, executor, new, monkeypatch):
    def fn(x, w):
        return (x @ w).logsumexp(-1)

    def recording(shape, strides, dtype):
        allocated.append(shape)
        return empty(shape, strides, dtype)

    target = gpu_target(0) if executor == "nvprims" else emulator_target()
    empty, allocated = target.empty, []
    monkeypatch.setattr(target, "empty", recording)
    x, w = new(20, 32, requires_grad=True), new(32, 48)
    y, expected = nvprims.jit(fn, executor=executor)(x, w), torch.autograd.grad(fn(x, w).sum(), x)
    for _ in range(2 if retains else 1):
        assert_close(torch.autograd.grad(y.sum(), x, retain_graph=retains), expected)
    assert allocated.count((20, 48)) == (2 if retains else 0)


def test_a_result_that_the_user_has_seen_is_never_donated(executor, new):
    fast = nvprims.jit(lambda x, w: (x @ w).tanh(), executor=executor)
    fast(new(20, 32, requires_grad=True), new(32, 32))
    assert [graph.donated for graph in fast.report.backward.graphs] == [()]
