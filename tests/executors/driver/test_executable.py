"""The executable is plain data, and a graph's fingerprint finds it again."""

from unittest.mock import Mock

import pytest
import torch

import nvprims
import refs
from executors.driver import generated, plain_data
from executors.driver.compile import compile_graph, target_for
from executors.launching.executable import Allocate, Call, Free, Launch
from executors.options import Options
from prims.fingerprint import fingerprint
from refs.tracing.tracer import Tracer


def traced(*tensors, scale=2.0):
    tracer = Tracer()
    x, w = map(tracer.input, tensors)
    return tracer.graph([tracer.run(lambda: refs.softmax(refs.mm(x.tanh(), w.t()) * scale, -1))])


@pytest.fixture
def tensors(device):
    return torch.randn(20, 8, device=device), torch.randn(6, 8, device=device)


def test_it_survives_being_stored(tensors, executor):
    executable = compile_graph(traced(*tensors), Options(executor)).executable
    assert repr(plain_data.loads(plain_data.dumps(executable))) == repr(executable)
    assert [type(step) for step in executable.steps] == [Allocate, Launch, Free, Call, Free, Allocate, Launch, Free]


def test_only_records_are_stored():
    with pytest.raises(TypeError, match="not plain data"):
        plain_data.dumps((1, print))


def test_fingerprints_tell_numbers_and_layouts_apart(tensors):
    x, w = tensors
    assert fingerprint(traced(x, w)) == fingerprint(traced(x.clone(), w.clone()))
    graphs = [traced(x, w), traced(x, w, scale=2), traced(x[:5], w), traced(x, w.t().contiguous().t())]
    assert len(set(map(fingerprint, graphs))) == len(graphs)


def test_a_stored_plan_is_not_made_again(tensors, executor, monkeypatch):
    options, (x, w) = Options(executor, persistent=True), tensors
    compile_graph(traced(x, w), options)
    monkeypatch.setattr(generated, "make_plan", None)
    with nvprims.record() as report:
        (result,) = compile_graph(traced(x, w), options).run([x, w])
    assert len(report.kernels) == 2
    torch.testing.assert_close(result, (x.tanh() @ w.t() * 2).softmax(-1))


def test_a_plan_that_could_not_be_tuned_is_not_stored_as_the_tuned_one(tensors, executor):
    options, graph = Options(executor, autotune=2, persistent=True), traced(*tensors, scale=3.0)
    target = target_for(graph, executor)
    generated.plan_graph(graph, options, target, ())
    with pytest.raises(TimeoutError):
        generated.plan_graph(graph, options, target, (), chooser=Mock(side_effect=TimeoutError))
