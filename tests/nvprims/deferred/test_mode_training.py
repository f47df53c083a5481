import copy

import pytest
import torch
from torch.testing import assert_close

import nvprims
from nvprims.deferred import interceptor, queue

pytestmark = pytest.mark.filterwarnings("error:nvprims")
OPTIMIZERS = {
    "AdamW": lambda parameters, foreach: torch.optim.AdamW(parameters, lr=0.1, foreach=foreach),
    "SGD": lambda parameters, foreach: torch.optim.SGD(parameters, 0.1, 0.9, weight_decay=0.1, foreach=foreach),
}


@pytest.mark.parametrize("foreach", [True, False])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_changing_learning_rate_and_step_trace_nothing(name, foreach, device, executor, monkeypatch):
    torch.manual_seed(0)
    eager = [torch.randn(shape, device=device, requires_grad=True) for shape in [(5, 8), (5, 8), (8,)]]
    fused = copy.deepcopy(eager)
    optimizers = [OPTIMIZERS[name](parameters, foreach) for parameters in (eager, fused)]

    def step(optimizer, parameters, rate):
        optimizer.param_groups[0]["lr"] = rate
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=foreach)
        optimizer.step()

    for number in range(5):
        if number == 2:  # the first step also makes the optimizer's state
            monkeypatch.setattr(interceptor, "probe", None)
            monkeypatch.setattr(queue, "fuse", None)
        for a, b in zip(eager, fused):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        step(optimizers[0], eager, 0.1 / (number + 1))
        with nvprims.TorchRefsNvfuserMode(executor=executor, min_bytes=0) as mode:
            step(optimizers[1], fused, 0.1 / (number + 1))
        assert_close(fused, eager)
    assert not mode.report.fallbacks
    assert mode.report.kernels
