"""`verify` passes sound kernels, names a planted fault, and changes nothing."""

import inspect

import pytest
import torch
import torch.nn.functional as F

import nvprims
from executors.driver import plan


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

    write = plan.write_kernel
    monkeypatch.setattr(plan, "write_kernel", faulty)
    torch.manual_seed(0)
    result = nvprims.verify(fn, torch.randn(8, 8, device=device) / 8, executor=executor)
    assert [check.diverges for check in result.checks] == [False, True, False] and not result
    assert f"{__file__}:{inspect.getsourcelines(fn)[1] + 2}" in str(result)


def test_a_call_that_cannot_be_traced_is_refused():
    with pytest.raises(nvprims.Unsupported, match="data is read"):
        nvprims.verify(lambda x: x.item(), torch.ones(()))
