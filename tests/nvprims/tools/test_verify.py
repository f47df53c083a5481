"""`verify` passes sound kernels, names a planted fault, and changes nothing."""

import inspect

import pytest
import torch
import torch.nn.functional as F

import nvprims
import refs
from executors.driver import jobs
from refs.core import registry


@pytest.mark.gpu
def test_sound_kernels_pass_and_nothing_changes(device, executor):
    def fn(x, mean, var, table, ids):
        y = F.batch_norm(x + F.embedding(ids, table), mean, var, training=True)
        return F.dropout(y, 0.5).softmax(-1), y.argmax(1)

    torch.manual_seed(0)
    x, table = (torch.randn(n, 8, device=device, requires_grad=True) for n in (3000, 5))
    arguments = x, torch.zeros(8, device=device), torch.ones(8, device=device), table, x[:, 0].gt(0).long()
    before, state = [a.clone() for a in arguments], torch.get_rng_state()
    result = nvprims.verify(fn, *arguments, executor=executor)
    assert result and "no kernel diverges" in str(result), result
    assert {check.backward for check in result.checks} == {False, True}
    assert len(result.checks) == len(nvprims.explain(fn, *arguments, executor=executor).kernels)
    assert 0 < max(check.from_float64 for check in result.checks) < 1e-5
    assert all(map(torch.equal, before, arguments)) and torch.equal(state, torch.get_rng_state())
    assert x.grad is None


def test_a_planted_fault_is_traced_to_its_kernel_and_line(device, executor, monkeypatch):
    def fn(x):
        y = x.exp() @ x
        y = y.sinh() @ x
        return y.abs()

    def faulty(*args):
        template = write(*args)
        object.__setattr__(template, "text", template.text.replace("sinh", "cosh"))
        return template

    write = jobs.write_kernel
    monkeypatch.setattr(jobs, "write_kernel", faulty)
    torch.manual_seed(0)
    result = nvprims.verify(fn, torch.randn(8, 8, device=device) / 8, executor=executor)
    assert [check.diverges for check in result.checks] == [False, True, False] and not result
    assert f"{__file__}:{inspect.getsourcelines(fn)[1] + 2}" in str(result)


def test_a_call_that_cannot_be_traced_is_refused():
    with pytest.raises(nvprims.Unsupported, match="data is read"):
        nvprims.verify(lambda x: x.item(), torch.ones(()))


@torch.library.custom_op("verify_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_fake(torch.empty_like)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("power", [2, 3])
def test_a_registered_ref_is_held_to_its_operator(device, executor, power, dropout):
    refs.register(cube)(lambda x: x**power)
    result = nvprims.verify(lambda x: F.dropout(cube(x), dropout), torch.randn(64, device=device), executor=executor)
    assert len(result.checks) == 1 and result.first_divergence is None
    assert bool(result) == (power == 3) == ("verify_tests.cube.default DIVERGES" not in str(result))
    assert ("result 0 DIVERGES" in str(result)) == (power == 2 and not dropout)
    assert ("draws random numbers" in str(result)) == bool(dropout)


@pytest.mark.parametrize("power", [2, 3])
@pytest.mark.parametrize("way", ["quick", "dynamo", "backend", "symbolic"])
def test_every_way_in_is_held_to_the_original(device, executor, way, power):
    class Model(torch.nn.Module):
        calls = 0

        def forward(self, x):
            if way == "dynamo":  # a write to Python state, and control flow that splits the graph
                self.calls += 1
                x = x + 1 if x.sum() > 0 else x - 1
            return cube(x).sin()

    refs.register(cube)(lambda x: x**power)
    model = Model()
    if way == "backend":
        fused = torch.compile(model, backend="nvprims", options={"executor": executor})
    else:
        fused = nvprims.jit(model, executor=executor, dynamic=way == "symbolic")
    result = nvprims.verify(fused, torch.randn(64, device=device))
    assert result.checks and result.first_divergence is None and model.calls == 0
    assert bool(result) == (power == 3) == ("result 0 DIVERGES" not in str(result))


def test_a_compiled_function_is_checked_as_dynamo_sees_it(device, executor):
    def fn(x):
        return x + (2 if torch.compiler.is_dynamo_compiling() else 1)

    compiled = torch.compile(fn, backend="nvprims", options={"executor": executor})
    assert "result 0 DIVERGES" in str(nvprims.verify(compiled, torch.ones(8, device=device)))


def test_a_fault_before_the_kernels_shows_against_the_original(device, executor, monkeypatch):
    def doubled(gradient, output):
        return 2 * gradient * (1 - output * output)

    doubled.__module__ = "refs"
    monkeypatch.setitem(registry._BY_OPERATOR, "aten.tanh_backward.default", doubled)
    registry.lookup.cache_clear()
    result = nvprims.verify(torch.tanh, torch.randn(64, device=device, requires_grad=True), executor=executor)
    monkeypatch.undo()
    registry.lookup.cache_clear()
    assert [each.subject for each in result.comparisons if each.diverges] == ["the gradient"] and not result


def test_a_result_that_is_all_rounding_passes(device, executor):
    def fn(x):
        return F.layer_norm(x, x.shape[1:]).sum(1)

    torch.manual_seed(0)
    result = nvprims.verify(fn, torch.randn(32, 100, device=device), executor=executor)
    assert result and result.comparisons[0].distance > 0.01, result


def test_modules_arguments_and_captured_tensors_stay_as_they_were(device, executor):
    total = torch.ones(4, device=device)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.BatchNorm1d(4)

        def forward(self, x):
            total.add_(x.detach()[0])
            return self.norm(x.mul_(2)) + total

    torch.manual_seed(0)
    model, leaf = Model().to(device), torch.randn(8, 4, device=device, requires_grad=True)
    x = leaf.exp()
    pending = (x * total).sum()
    before = [tensor.clone() for tensor in (x, total, *model.buffers())]
    result = nvprims.verify(model, x, executor=executor)
    assert result and {check.backward for check in result.checks} == {False, True}, result
    assert sum("updated" in each.subject for each in result.comparisons) == 5
    assert all(map(torch.equal, before, (x, total, *model.buffers()))) and model.norm.weight.grad is None
    pending.backward()
    assert torch.equal(leaf.grad, x)


def test_a_library_call_is_not_taken_for_a_users_ref(device, executor):
    def fn(q):
        return F.scaled_dot_product_attention(q, q, q).relu()

    result = nvprims.verify(fn, torch.randn(1, 2, 8, 16, device=device, dtype=torch.bfloat16), executor=executor)
    assert result and result.checks and not any("ref registered" in each.subject for each in result.comparisons)
