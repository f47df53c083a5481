"""`jit` beside the rest of PyTorch."""

import copy
import functools
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from torch import nn
from torch.testing import assert_close

import nvprims

jit = functools.partial(nvprims.jit, executor="aten")
X = torch.linspace(-1, 1, 12).view(3, 4)


@nvprims.jit(executor="aten")
def squash(x):
    return x.tanh() * 2


class Decorated:
    @nvprims.jit(executor="aten")
    def sine(self, x):
        return x.sin()


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Tanh())


def test_a_jitted_module_is_the_same_module(model):
    fast = jit(model)
    assert isinstance(fast, nn.Sequential) and fast[0] is model[0]
    assert list(nn.ModuleDict({"part": fast}).state_dict()) == [f"part.{key}" for key in model.state_dict()]
    fast.load_state_dict({key: value + 1 for key, value in model.state_dict().items()})
    fast.eval().double()
    assert not model.training
    assert_close(fast(X.double()), model(X.double()))
    assert fast.forward.report.graphs


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_are_jitted_and_independent(model, duplicate):
    fast = jit(model)
    expected = fast(X)
    twin = duplicate(fast)
    nn.init.zeros_(model[0].weight)
    assert_close(twin(X), expected)
    assert twin.forward.report.graphs
    assert_close([duplicate(squash)(X), duplicate(jit(torch.sin))(X)], [X.tanh() * 2, X.sin()])


def test_hooks_on_the_jitted_module_run_on_every_call(model):
    fast, seen = jit(model), []
    fast.register_forward_hook(lambda module, args, out: seen.append(out))
    assert_close([fast(X), fast(X)], seen)


def test_torch_func_gives_eager_s_results():
    def per_sample(fn):
        return torch.func.vmap(torch.func.grad(lambda x: fn(x).sum()))

    expected = 2 * (1 - X.tanh() ** 2)
    squash(X), squash(X[0])
    assert_close(per_sample(squash)(X), expected)
    assert "torch.func" in squash.report.fallbacks[0].reason
    assert_close(jit(per_sample(squash))(X), expected)
    assert_close(torch.func.jvp(squash, (X,), (torch.ones_like(X),))[1], expected)
    squash(X)
    with forward_ad.dual_level():
        assert_close(forward_ad.unpack_dual(squash(forward_ad.make_dual(X, torch.ones_like(X)))).tangent, expected)


def test_functional_call_swaps_the_parameters(model):
    fast, values = jit(model), {key: value * 2 for key, value in model.named_parameters()}
    fast(X)
    assert_close(torch.func.functional_call(fast, values, X), torch.func.functional_call(model, values, X))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_other_tracers_see_the_original_operations(model):
    fast = jit(model)
    fast(X)
    assert_close(torch.jit.trace(lambda x: squash(x), X)(X * 3), (X * 3).tanh() * 2)
    assert_close(torch.compile(fast, backend="eager", fullgraph=True)(X), model(X))
    decorated = Decorated()
    assert_close(torch.compile(lambda x: decorated.sine(x), backend="eager", fullgraph=True)(X), X.sin())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_unusual_tensors_run_unfused():
    class Tagged(torch.Tensor):
        pass

    fast = jit(lambda x: x.t().clone())
    unusual = [X.as_subclass(Tagged), X.to_sparse(), torch.quantize_per_tensor(X, 0.1, 0, torch.qint8), (X * 1j).conj()]
    for x in [X, *unusual, X]:
        got = fast(x)
        assert type(got) is type(x) and bool(fast.report.fallbacks) == (x is not X)
        assert_close(got, x.t().clone())


def test_many_threads_share_one_function(device, executor):
    fast = nvprims.jit(lambda x: (x * x).sum(-1), executor=executor, strict=True)

    def work(number):
        x = torch.full((2 + number % 2, 8), float(number), device=device, requires_grad=True)
        for _ in range(10):
            y = fast(x)
            assert_close((y, torch.autograd.grad(y, x, torch.ones_like(y))[0]), ((x * x).sum(-1), 2 * x))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(12)))


def test_recurrent_sparse_and_lazy_modules_give_eager_s_gradients(device):
    torch.manual_seed(0)
    x, ids = X.to(device), torch.tensor([1, 1], device=device)
    for module, given in ((nn.LSTM(4, 4), x), (nn.Embedding(3, 4, sparse=True), ids), (nn.LazyLinear(2), x)):
        fast, results = jit(nn.Sequential(module.to(device))), []
        for function in (fast, fast, module):
            results.append(torch.autograd.grad(function(given)[0].sum(), list(module.parameters())))
        assert_close(results[:2], [results[2]] * 2)
    assert fast.forward.report.graphs  # the lazy module is fused once it has its parameters


@pytest.mark.filterwarnings("ignore")
def test_observers_that_resize_their_buffers_give_eager_s_results(model):
    from torch.ao import quantization

    model.qconfig = quantization.get_default_qat_qconfig("x86")
    plain = quantization.prepare_qat(model)
    fast = jit(copy.deepcopy(plain))
    assert_close([fast(X), fast(X * 2), fast.state_dict()], [plain(X), plain(X * 2), plain.state_dict()])
