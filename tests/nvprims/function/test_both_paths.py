"""All of `jit`'s interface works when Dynamo has captured the function."""

import copy
import os
import threading
import time

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import nvprims
from nvprims.calls.lock import compiling

pytestmark = pytest.mark.filterwarnings("error:nvprims")


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.calls = nn.LayerNorm(8), 0

    def forward(self, x):
        self.calls += 1
        return self.norm(x).tanh() * min(self.calls, 1)


@pytest.fixture
def x(device):
    return torch.randn(4, 8, device=device)


def test_explain_and_verify_write_nothing(x, executor):
    module = Counting().to(x.device)
    assert nvprims.explain(module, x, executor=executor).backward.kernels
    assert module.calls == 0
    assert nvprims.verify(module, x, executor=executor)


def test_into_strict_and_report(x, executor):
    module, out = Counting().to(x.device), torch.empty_like(x)
    fast = nvprims.jit(module.forward, executor=executor, strict=True)
    with torch.no_grad():
        assert fast.into(out, x) is out and module.calls == 1
        assert_close(out, module(x))
    assert len(fast.report.kernels) == 1 and not fast.report.fallbacks


def test_explain_leaves_a_compiled_model_fused(x, executor):
    fast = torch.compile(Counting().to(x.device), backend="nvprims", options={"executor": executor})
    assert nvprims.explain(fast, x).kernels
    with nvprims.record() as report:
        fast(x)
    assert report.kernels and not report.fallbacks


@pytest.mark.parametrize("kind", ["parametrised", "exported", "replica"])
def test_an_unusual_module_is_fused(kind, x, executor):
    module = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).to(x.device)
    expected, ours = module(x), copy.deepcopy(module)
    if kind == "parametrised":
        nn.utils.parametrizations.weight_norm(ours[0])
    fast = nvprims.jit(torch.export.export(ours, (x,)).module() if kind == "exported" else ours, executor=executor)
    if kind == "replica":  # as DataParallel makes one for another GPU
        fast = fast._replicate_for_data_parallel()
        fast._modules["0"] = ours[0]._replicate_for_data_parallel()
        fast[0].weight, fast[0].bias, expected = ours[0].weight * 0, ours[0].bias * 0, expected * 0
    with nvprims.record() as report:
        assert_close(fast(x), expected)
    assert report.kernels


def test_a_model_that_is_given_an_attention_mask_is_fused(device, executor):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaModel(transformers.LlamaConfig(vocab_size=9, **sizes)).to(device)
    ids = torch.randint(9, (2, 4), device=device)
    fast, mask = nvprims.jit(model, executor=executor), (torch.arange(4, device=device) < 3).expand(2, 4).long()
    with torch.no_grad():
        assert_close(fast(ids, attention_mask=mask).last_hidden_state, model(ids, attention_mask=mask)[0])
    assert len(fast.forward.report.forward.graphs) == 1
    assert fast.forward.report.kernels and all(fallback.library for fallback in fast.forward.report.fallbacks)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_fork_during_another_thread_s_compile_does_not_hang_the_child():
    began = threading.Event()

    def compile_slowly():
        with compiling():
            began.set()
            time.sleep(0.2)

    thread = threading.Thread(target=compile_slowly)
    thread.start()
    began.wait()
    if (child := os.fork()) == 0:
        threading.Timer(20, os._exit, [1]).start()
        try:
            os._exit(int(nvprims.jit(lambda x: x + 1, executor="aten")(torch.ones(1)).item()))
        finally:
            os._exit(3)
    thread.join()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
