"""A call and its derivatives go backward in one program, and nothing but the speed shows it."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd import grad
from torch.autograd.graph import save_on_cpu
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import nvprims
from tests.nvprims.ways import WAYS, Way

pytestmark = pytest.mark.gpu


def network(device, *extra):
    torch.manual_seed(0)
    layers = nn.Linear(2, 8), nn.Tanh(), *extra, nn.Linear(8, 8), nn.SiLU(), nn.Linear(8, 1)
    return nn.Sequential(*layers).to(device, torch.float64)


def points(device, rows=20):
    return torch.linspace(-1, 1, 2 * rows, dtype=torch.float64, device=device).view(rows, 2).clone().requires_grad_()


def slope(y, x):
    return grad(y, x, torch.ones_like(y), create_graph=True)[0]


def burgers(f, x):
    u = f(x)
    first = slope(u, x)
    return (first[:, :1] + u * first[:, 1:] - 0.1 * slope(first[:, 1:], x)[:, 1:]).square().mean()


def laplace(f, x):
    first = slope(f(x), x)
    return (slope(first[:, 0], x)[:, 0] + slope(first[:, 1], x)[:, 1]).square().mean()


def joined_outside(f, x):
    a, b = x[:, :1], x[:, 1:]
    u = f(torch.cat([2 * a - 1, b], 1))
    return (u + slope(u, a) * slope(slope(u, b), b)).square().mean()


def derived_on_a_new_thread(f, x):
    """Autograd numbers nodes by thread, and on a GPU it makes those of a derivative on its own."""
    u = f(x * 2)
    with ThreadPoolExecutor(1) as thread:
        return (u * thread.submit(slope, u, x).result()).square().mean()


class Products(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op is torch.ops.aten.mm.default
        return op(*args, **(kwargs or {}))


def gradients(model, loss, x):
    model.zero_grad()
    loss.backward()
    return [x.grad, *(p.grad for p in model.parameters())]


@pytest.mark.parametrize("loss_of", [burgers, laplace, joined_outside, derived_on_a_new_thread])
@pytest.mark.parametrize("name", WAYS)
def test_it_takes_no_more_products_than_eager(name, loss_of, device, executor):
    model, way = network(device), Way(name, executor)
    loss = loss_of(model, x := points(device))
    with Products() as eager:
        expected = gradients(model, loss, x)
    fast = way.wrap(model)
    for _ in range(3):
        with way.block():
            loss = loss_of(fast, x := points(device))
        with way.block():
            assert_close(gradients(model, loss, x), expected)
    assert way.reports[-1].kernels and 0 < len(way.reports[-1].fallbacks) <= eager.count


def twice(f, model, x):
    loss = burgers(f, x)
    return grad(loss, x, retain_graph=True), gradients(model, loss, x)


def a_result_is_asked_for_and_not_reached(f, model, x):
    u = f(x)
    return grad(slope(u, x).square().sum(), [u, model[0].weight], allow_unused=True)


def a_result_is_asked_for_and_reached(f, model, x):
    u = f(x)
    return grad((u * slope(u, x)).sum(), [u, model[0].weight])


def hooks_see_whole_gradients(f, model, x):
    seen, inner = [], x * 2
    loss = burgers(f, inner)
    inner.register_hook(seen.append)
    return gradients(model, loss, x), seen


def after_a_backward_that_raised(f, model, x):
    u = f(x)
    loss = (u * slope(u, x)).sum()
    hook = u.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loss.backward(retain_graph=True)
    hook.remove()
    x.grad = None
    return gradients(model, loss, x)


def offloaded(f, model, x):
    with save_on_cpu():
        loss = burgers(f, x)
    return gradients(model, loss, x)


def batched(f, model, x):
    u = f(x)
    return grad((u * slope(u, x)).sum(0), model[0].weight, torch.eye(2).to(x), is_grads_batched=True)


def more_derivatives_than_a_family_takes(f, model, x):
    u = f(x)
    return gradients(model, u.sum() + sum(slope(row, x).square().sum() for row in u), x)


def a_weight_is_frozen_for_the_derivative(f, model, x):
    u = f(x)
    model[0].weight.requires_grad_(False)
    first = slope(u, x)
    model[0].weight.requires_grad_(True)
    return grad((u * first).sum(), [x, model[-1].weight])


USES = [
    twice, a_result_is_asked_for_and_not_reached, a_result_is_asked_for_and_reached, hooks_see_whole_gradients,
    after_a_backward_that_raised, offloaded, batched, more_derivatives_than_a_family_takes,
    a_weight_is_frozen_for_the_derivative,
]  # fmt: skip


@pytest.mark.parametrize("use", USES)
def test_users_see_what_they_see_in_eager(use, device):
    model = network(device)
    expected = use(model, model, points(device))
    assert_close(use(nvprims.jit(model, executor="aten"), model, points(device)), expected)


def test_all_orders_see_the_same_dropout(device, executor):
    x = points(device)
    y = nvprims.jit(lambda x: torch.dropout(x**3, 0.5, True), executor=executor)(x)
    (y + slope(y, x)).sum().backward()
    assert_close(x.grad, (6 * x**2 + 12 * x) * (y != 0))


def test_statistics_are_updated_once(device, executor):
    def step(f, model, x):
        u = f(x)
        return gradients(model, (u * slope(u.square(), x) + slope(u, x)).sum(), x)

    eager, ours = (network(device, nn.BatchNorm1d(8)) for _ in range(2))
    assert_close(step(nvprims.jit(ours, executor=executor), ours, points(device)), step(eager, eager, points(device)))
    assert_close(ours.state_dict(), eager.state_dict())


def test_one_trace_serves_any_size(device, executor):
    model = network(device)
    fast = nvprims.jit(model, executor=executor, dynamic=True)
    for rows in (20, 33, 21):
        expected = gradients(model, burgers(model, x := points(device, rows)), x)
        with nvprims.record() as report:
            assert_close(gradients(model, burgers(fast, x := points(device, rows)), x), expected)
    assert report.kernels and not report.traces


def test_what_was_freed_or_updated_raises(device):
    model = network(device)
    fast = nvprims.jit(model, executor="aten")
    first, second = (burgers(fast, points(device)) for _ in range(2))
    first.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        first.backward()
    with torch.no_grad():
        model[0].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        second.backward()


def test_a_family_is_freed_without_the_garbage_collector(device):
    fast, x = nvprims.jit(network(device), executor="aten"), points(device)
    for _ in range(2):
        gc.collect()
        gc.disable()
        try:
            results = [u := fast(x), slope(u, x)]
            (results[0] * results[1]).sum().backward(retain_graph=True)
            nodes = [weakref.ref(result.grad_fn) for result in results]
            del results, u
            is_freed = not any(node() for node in nodes)
        finally:
            gc.enable()
    assert is_freed


def test_a_hook_may_update_a_cotangent_that_a_derivative_has_had():
    def use(f, x):
        u = f(x)
        u.register_hook(lambda gradient: gradient.clamp_(-0.1, 0.1))
        return grad((u + slope(u, x)).square().sum(), x)

    fast = nvprims.jit(torch.sin, executor="aten")
    assert_close(use(fast, points("cpu")), use(torch.sin, points("cpu")))  # on one thread, the order is certain


def test_checkpointed_chunks_go_backward_in_turn():
    fast, events = nvprims.jit(network("cpu"), executor="aten"), []

    def chunk(x):
        events.append("computed")
        u = fast(x)
        return (u * slope(u, x)).square().mean()

    chunks = [points("cpu") for _ in range(3)]
    loss = sum(checkpoint(chunk, x, use_reentrant=False) for x in chunks)
    for x in chunks:
        x.register_post_accumulate_grad_hook(lambda x: events.append("done"))
    events.clear()
    loss.backward()
    assert events == ["computed", "done"] * 3


def test_a_derivative_may_have_no_history(device):
    model, x = nn.Linear(2, 1).to(device, torch.float64), points(device)
    u = nvprims.jit(model, executor="aten")(x)
    model.requires_grad_(False)
    assert_close(slope(u, x), model.weight.expand_as(x))


def test_further_derivatives_of_a_retained_graph_trace_nothing(device):
    x = points(device)
    u = nvprims.jit(network(device), executor="aten")(x)
    for _ in range(3):
        with nvprims.record() as report:
            (u * slope(u, x)).sum().backward(retain_graph=True)
    assert not report.traces
