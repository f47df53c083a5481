"""A jitted function never serves a result that captured state has made stale."""

import collections
import contextvars
import functools
import itertools
import queue
import random
import sys
import threading
import types
import weakref

import numpy
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import nvprims

jit = functools.partial(nvprims.jit, executor="aten")
X = torch.linspace(-1, 1, 12).view(3, 4)
OFFSET = torch.zeros(4)


def shifted(x):
    return x + OFFSET


def fused(fn):
    return all(fallback.library for fallback in fn.report.fallbacks)


def test_a_closure_is_followed_through_updates_and_rebinding():
    weight, power = torch.ones(4), 2

    def fn(x):
        return (x * weight) ** power

    fast = jit(fn, strict=True)
    assert_close(fast(X), fn(X))
    weight.mul_(2)
    assert_close(fast(X), fn(X))
    weight = torch.full((4,), 5.0)
    assert_close(fast(X), fn(X))
    weight.data = torch.full((3, 1), 7.0, dtype=torch.float64)
    assert_close(fast(X), fn(X))
    power = 3
    assert_close(fast(X), fn(X))


def test_the_globals_of_a_helper_are_followed(monkeypatch):
    fast = jit(lambda x: shifted(x) * 2, strict=True)
    assert_close(fast(X), X * 2)
    monkeypatch.setitem(globals(), "OFFSET", torch.ones(4))
    assert_close(fast(X), (X + 1) * 2)
    monkeypatch.setitem(globals(), "shifted", torch.neg)
    assert_close(fast(X), X * -2)


def test_attributes_and_containers_are_followed():
    class Settings:
        gain = torch.tensor(2.0)

    state = types.SimpleNamespace(layers=[{"bias": torch.ones(4)}], settings=Settings(), bias_0=torch.ones(4))

    def fn(x, which=0):
        for layer in state.layers:
            x = x * state.settings.gain + layer["bias"]
        return x + getattr(state, f"bias_{which}")

    fast = jit(fn, strict=True)
    changes = [
        lambda: None,
        lambda: state.layers.append({"bias": state.layers[0]["bias"]}),
        lambda: state.layers[1].update(bias=torch.zeros(4)),
        lambda: setattr(Settings, "gain", torch.tensor(3.0)),
        lambda: setattr(state.settings, "gain", 4),
        lambda: setattr(state, "bias_0", torch.full((4,), 9.0)),
    ]
    for change in changes:
        change()
        assert_close(fast(X), fn(X))


@pytest.mark.parametrize("wrap", [jit, lambda model: jit(lambda x: model(x))])
def test_a_module_is_followed_through_its_changes(wrap):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.LeakyReLU(0.1))
    fast = wrap(model)
    changes = [
        lambda: None,
        model.eval,
        lambda: model[0].weight.detach().mul_(2),
        lambda: setattr(model[0], "weight", nn.Parameter(torch.randn(4, 4))),
        lambda: setattr(model[0], "bias", None),
        lambda: setattr(model[2], "negative_slope", 0.5),
        lambda: model.__setitem__(2, nn.Tanh()),
        lambda: model.append(nn.Softmax(-1)),
        lambda: model[0].register_forward_hook(lambda module, args, out: -out),
        lambda: model.load_state_dict({k: v + 1 for k, v in model.state_dict().items()}, assign=True),
        model[1].train,
        lambda: model.requires_grad_(False),
    ]
    for change in changes:
        change()
        got, expected = fast(X), model(X)
        assert_close(got, expected)
        assert got.requires_grad == expected.requires_grad
        assert fused(getattr(fast, "forward", fast))
    assert model[1].num_batches_tracked == 7


def test_a_buffer_updated_by_augmented_assignment_stays_itself():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(()))

        def forward(self, x):
            self.count += 1
            return x * self.count

    fast = jit(Counter(), strict=True)
    buffer = fast.count
    assert_close([fast(X) for _ in range(3)], [X, X * 2, X * 3])
    assert fast.count is buffer


def test_a_function_that_keeps_a_tensor_keeps_one_a_call():
    history = []

    def fn(x):
        history.append(x * 2)
        return x + 1

    fast = jit(fn)
    for _ in range(5):
        assert_close(fast(X), X + 1)
    assert_close(history, [X * 2] * 5)
    assert fast.report.graphs and fused(fast)


def test_a_counter_that_feeds_the_result_keeps_counting():
    step = 0

    def fn(x):
        nonlocal step
        step += 1
        return x * step

    fast = jit(fn)
    assert_close([fast(X) for _ in range(5)], [X * n for n in range(1, 6)])
    assert_close(jit(fn, strict=True)(X), X * 6)
    assert step == 6


def test_changes_to_an_argument_container_reach_the_caller():
    def fn(table):
        table["x"] = table["x"] + 1

    fast, table = jit(fn), {"x": X}
    for _ in range(5):
        fast(table)
    assert_close(table["x"], X + 5)


def test_a_cache_filled_by_the_first_call_is_then_fused():
    class Lazy(nn.Module):
        table = None

        def forward(self, x):
            if self.table is None:
                self.table = torch.arange(4.0)
            return x + self.table

    fast = jit(Lazy())
    assert_close([fast(X), fast(X)], [X + torch.arange(4.0)] * 2)
    assert fused(fast.forward) and type(fast.table) is torch.Tensor


def test_a_tensor_kept_out_of_reach_gets_its_value():
    ramp = functools.cache(lambda n: torch.arange(n) * 2.0)
    fast = jit(lambda x: x + ramp(4))
    assert_close([fast(X) for _ in range(4)], [X + torch.arange(4) * 2] * 4)
    assert type(ramp(4)) is torch.Tensor


def test_seeding_inside_the_function_is_honoured():
    def fn(x):
        torch.manual_seed(3)
        return torch.rand_like(x)

    fast = jit(fn)
    assert_close([fast(X), fast(X)], [fn(X)] * 2)


class Gain:
    def __len__(self):
        return self.gain


def readers(holder):
    """Ways to read the attribute `gain`."""
    reference, proxy, name = weakref.ref(holder), weakref.proxy(holder), "GAIN".lower()
    return [lambda: holder.gain, lambda: reference().gain, lambda: proxy.gain, lambda: getattr(holder, name)]


@pytest.mark.parametrize("make", [Gain, threading.local, lambda: lambda: 0, lambda: nn.Parameter(X.clone())])
def test_an_attribute_is_followed_on_any_object(make):
    holder = make()
    for read in readers(holder)[: 4 if make is Gain else 1]:
        fast = jit(lambda x, read=read: x * read(), strict=True)
        for holder.gain in (2, 3):
            assert_close(fast(X), X * holder.gain)


def test_state_is_followed_through_the_standard_library(monkeypatch):
    flags, table, variable, sized = set(), collections.UserDict(a=1), contextvars.ContextVar("v", default=1), Gain()
    limits, module = types.SimpleNamespace(min=-9.0, max=9.0), types.ModuleType("local_settings")
    monkeypatch.setitem(sys.modules, "local_settings", module)
    sized.gain = module.SHIFT = 1

    def fn(x):
        from local_settings import SHIFT

        return (x * table["a"] * variable.get() * len(sized) + SHIFT + ("on" in flags)).clamp(**vars(limits))

    fast = jit(fn, strict=True)
    changes = [
        lambda: None,
        lambda: flags.add("on"),
        lambda: table.update(a=2),
        lambda: variable.set(3),
        lambda: setattr(sized, "gain", 2),
        lambda: setattr(module, "SHIFT", 0),
        lambda: vars(limits).update({"MAX".lower(): 1.0}),
    ]
    for change in changes:
        change()
        assert_close(fast(X), fn(X))


def draws(source):
    return lambda: source.random()


@pytest.mark.parametrize(
    "make",
    [
        lambda: random.seed(0) or (lambda: random.random()),
        lambda: numpy.random.seed(0) or (lambda: numpy.random.rand()),
        lambda: draws(random.Random(0)),
        lambda: draws(numpy.random.default_rng(0)),
        lambda: functools.partial(next, itertools.count()),
        lambda: functools.partial(next, iter(X.view(-1))),
    ],
)
def test_python_s_random_numbers_and_iterators_are_not_frozen(make):
    results = []
    for wrap in (jit, lambda fn: fn):
        number = make()
        function = wrap(lambda x, number=number: x * number())
        results.append([function(X) for _ in range(5)])
    assert_close(*results)


def test_a_generator_argument_and_a_queue_lose_nothing():
    results = queue.Queue()
    fast = jit(lambda parts: results.put(sum(parts)))
    fast(X * n for n in (1, 2))
    assert_close(results.get_nowait(), X * 3)
    assert results.empty()


def test_patches_and_global_hooks_of_modules_are_followed(monkeypatch):
    model = nn.Sequential(nn.Tanh())
    fast = jit(model)
    assert_close(fast(X), X.tanh())
    with nn.modules.module.register_module_forward_hook(lambda module, args, out: out * 2):
        assert_close(fast(X), X.tanh() * 4)
    monkeypatch.setattr(nn.Tanh, "forward", lambda self, x: x.sin())
    assert_close(fast(X), X.sin())
    model.forward = torch.cos
    assert_close(fast(X), X.cos())
    inner = fast.forward
    fast.forward = lambda x: -inner(x)
    assert_close([fast(X), model(X)], [-X.cos(), X.cos()])


def test_an_attribute_that_the_function_sets_is_set_by_every_call():
    model = nn.Sequential(nn.Dropout(1.0))

    def fn(x):
        model.rows = len(x)
        return model.eval()(x)

    fast = jit(fn, strict=True)
    for rows in (2, 3, 2, 2, 3):
        model.train()
        assert_close(fast(X[:rows]), X[:rows])
        assert (model.rows, model.training, model[0].training) == (rows, False, False)


def test_a_backward_hook_on_a_submodule_runs_once_a_backward():
    model, calls = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), []
    model[1].register_full_backward_hook(lambda *_: calls.append(None))
    fast = jit(model)
    for _ in range(3):
        fast(X).sum().backward()
    assert len(calls) == 3


def test_attributes_of_argument_tensors_are_read_and_written():
    read = jit(lambda x: x * getattr(x, "scale", 1), strict=True)
    write = jit(lambda x: setattr(x, "scale", 3))
    for _ in range(2):
        x = X.clone()
        assert_close(read(x), X)
        write(x)
        assert_close(read(x), X * 3)
        x.scale = 2
        assert_close(read(x), X * 2)


def test_an_argument_is_found_in_a_dict_keyed_by_tensors():
    first, second = X.clone(), X.clone()
    rates = {first: 2.0, second: 3.0}
    fast = jit(lambda x: x * rates.get(x, 1.0), strict=True)
    assert_close([fast(x) for x in (X, first, second, X)], [X, X * 2, X * 3, X])


def test_a_test_of_a_tensor_s_exact_type_is_eager_s():
    fast = jit(lambda x: x * 2 if type(x) is torch.Tensor else x)
    assert_close(fast(X), X * 2)
    assert fast.report.graphs


def test_autograd_grad_inside_follows_an_argument_s_history():
    fast, x = jit(lambda u, x: torch.autograd.grad((u * x).sum(), x)[0]), X.clone().requires_grad_()
    assert_close(fast(X.clone().requires_grad_(), x), X)
    assert fused(fast)
    assert_close(fast(x.sin(), x), X.sin() + X * X.cos())


def test_a_number_that_keeps_changing_is_named_unless_nothing_reads_it():
    class Scaled(nn.Module):
        def forward(self, x):
            return x * self.temperature

    fast = jit(Scaled())
    fast.temperature, fast.epoch = 2.0, 0
    fast(X)
    report = fast.forward.report
    for fast.epoch in range(3):
        fast(X)
    assert fast.forward.report is report
    with pytest.warns(UserWarning, match="each time that 'temperature' changes"):
        for fast.temperature in range(10):
            assert_close(fast(X), X * fast.temperature)


def test_a_dict_that_computes_its_items_is_followed():
    class Makers(collections.OrderedDict):
        def __getitem__(self, key):
            return super().__getitem__(key)()

    makers = Makers(act=nn.Tanh)
    fast = jit(lambda x: makers["act"](x), strict=True)
    assert_close(fast(X), X.tanh())
    makers["act"] = nn.ReLU
    assert_close(fast(X), X.relu())
