"""A jitted function never serves a result that captured state has made stale."""

import functools
import types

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


def test_a_function_that_keeps_a_tensor_runs_eagerly_once_a_call():
    history = []

    def fn(x):
        history.append(x * 2)
        return x + 1

    fast = jit(fn)
    for _ in range(5):
        assert_close(fast(X), X + 1)
    assert_close(history, [X * 2] * 5)
    assert "keeps a tensor" in fast.report.fallbacks[0].reason


def test_a_counter_that_feeds_the_result_keeps_counting():
    step = 0

    def fn(x):
        nonlocal step
        step += 1
        return x * step

    fast = jit(fn)
    assert_close([fast(X) for _ in range(5)], [X * n for n in range(1, 6)])
    with pytest.raises(nvprims.Unsupported, match="changes 'step'"):
        jit(fn, strict=True)(X)
    assert step == 5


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
    assert type(ramp(4)) is torch.Tensor and "cannot be reached" in fast.report.fallbacks[0].reason


def test_seeding_inside_the_function_is_honoured():
    def fn(x):
        torch.manual_seed(3)
        return torch.rand_like(x)

    fast = jit(fn)
    assert_close([fast(X), fast(X)], [fn(X)] * 2)
