"""Gradients, random numbers and errors in which we differ from eager."""

import functools

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function, grad

from tests.nvprims.faults.harness import (
    F16,
    INF,
    NAN,
    agree,
    asserts_on_device,
    case,
    each,
    generator_of,
    leaf,
    param,
    rand,
    sequence,
    table,
    train,
    weights,
)


@case
def view_made_without_grad_is_returned(compile, device):
    """requires-grad: a result is a view, made under no_grad, of a tensor that has a history."""

    def fn(x):
        y = x.tanh()
        with torch.no_grad():
            flat = y.flatten()
        return y.sum(), flat

    agree(compile, device, fn, param(3, 4))


@case
def equal_results_with_and_without_grad(compile, device):
    """requires-grad: under an outer no_grad, one of two equal results turns gradients on again."""

    def fn(x):
        with torch.enable_grad():
            a = x.cos()
        return a, x.cos(), a.detach()

    agree(compile, device, fn, param(5), use=lambda f, x: train(torch.no_grad()(f), x))


@case
def independent_results_go_backward_in_turn(compile, device):
    """retain-graph: results that share no saved tensor each have a backward of their own."""

    def use(f, *args):
        for y in f(*args):
            y.sum().backward()
        return [a.grad for a in args]

    table(
        compile,
        device,
        {
            "unbind": (lambda x: x.unbind(), param(3, 2)),
            "two heads": (lambda a, b: (a.sin(), b.exp()), param(3), param(3, seed=1)),
        },
        use=use,
    )


@case
def gradient_of_one_result_by_another(compile, device):
    """sibling-outputs: the function returns a feature and a score made from it."""

    def fn(x):
        feature = x.tanh()
        return feature, feature.square().sum()

    def use(f, x):
        feature, score = f(x)
        return grad(score, feature)

    agree(compile, device, fn, param(5), use=use)


class Tracking(Function):
    @staticmethod
    def forward(ctx, x, peak):
        ctx.save_for_backward(peak)
        return x * 2

    @staticmethod
    def backward(ctx, g):
        ctx.saved_tensors[0].add_(g.abs())
        return g * 2, None


@case
def backward_updates_a_saved_tensor(compile, device):
    """custom-function: backward writes to a saved buffer, which is an argument or a result."""

    def returned(x):
        peak = x.detach() * 0.5
        return Tracking.apply(x, peak).sin(), peak

    table(
        compile,
        device,
        {
            "argument": (lambda x, peak: Tracking.apply(x, peak).sin(), param(4), torch.ones(4)),
            "result": (returned, param(4)),
        },
    )


@case
def number_that_the_dtype_cannot_hold(compile, device):
    """error-parity: a bound or a fill value overflows the tensor's dtype."""
    x, half, byte = rand(4), rand(4, dtype=F16), torch.arange(4, dtype=torch.uint8)
    table(
        compile,
        device,
        {
            "clamp": (lambda x: x.clamp(max=1e39), x),
            "half fill": (lambda x: x.masked_fill(x > 0, -1e9), half),
            "half where": (lambda x: torch.where(x > 0, x, -1e9), half),
            "half clamp": (lambda x: x.clamp(min=-1e9), half),
            "half pad": (lambda x: F.pad(x, (1, 1), value=1e9), half),
            "byte clamp": (lambda x: x.clamp(max=300), byte),
            "byte full": (lambda x: torch.full_like(x, 300), byte),
            "int fill": (lambda x: x.int().masked_fill(x > 0, -INF), x),
            "alpha": (lambda x: x.add(x, alpha=1e39), x),
        },
        may_raise=True,
    )


@case
@asserts_on_device
def binary_cross_entropy_outside_zero_one(compile, device):
    """error-parity: a probability or a target is not in [0, 1]."""
    good = torch.tensor([0.2, 0.7])
    bad = {"target": (good, good + 1), "input": (good - 1, good), "nan": (good * NAN, good)}
    table(compile, device, {k: (lambda p, t: F.binary_cross_entropy(p, t), *v) for k, v in bad.items()}, may_raise=True)


@case
def integer_division_by_zero(compile, device):
    """error-parity: eager raises on the CPU, and gives some number on a GPU."""
    a, b = torch.tensor([7, -3]), torch.tensor([2, 0])
    ops = {"floor": lambda a, b: a // b, "remainder": lambda a, b: a % b, "fmod": lambda a, b: a.fmod(b)}
    table(compile, device, {k: (op, a, b) for k, op in ops.items()}, use=lambda f, a, b: f(a, b)[0], may_raise=True)


def feature_and_score(x):
    feature = x.tanh()
    return feature, feature.square().sum()


@case
def returned_feature_has_its_whole_gradient(compile, device):
    """sibling-outputs: silently partial or missing gradients of a result that another result is made from."""

    def also_used_outside(f, x):
        feature, score = f(x)
        return grad(score + feature.sum(), feature)

    def retained(f, x):
        feature, score = f(x)
        feature.retain_grad()
        score.backward()
        return feature.grad

    def hooked(f, x):
        feature, score = f(x)
        feature.register_hook(lambda g: None if g is None else -g)
        score.backward()
        return x.grad

    each(
        lambda use: agree(compile, device, feature_and_score, param(5), use=use),
        {u.__name__: u for u in (also_used_outside, retained, hooked)},
    )


@case
def activation_kept_by_a_forward_hook(compile, device):
    """sibling-outputs: a class activation map, from an activation that a forward hook keeps."""

    def use(f, x):
        model, kept = nn.Sequential(nn.Tanh(), nn.Softplus()), []
        model[0].register_forward_hook(lambda _, inputs, output: kept.append(output))
        return grad(f(model, x), kept[0])

    agree(compile, device, lambda model, x: model(x).sum(), param(5), use=use)


@case
def backward_of_one_head_after_the_other_is_stepped(compile, device):
    """retain-graph: two losses from one call, and the first one's weights are stepped before the second's backward."""

    def use(f, a, b):
        first, second = f(a, b)
        first.backward(retain_graph=True)
        with torch.no_grad():
            a -= a.grad
        second.backward()
        return a, b.grad

    agree(compile, device, lambda a, b: (a.sin().sum(), b.cos().sum()), param(3), param(3, seed=1), use=use)


class AddsLoss(Function):
    """Passes `x` on, and makes `loss` count in any backward through it, as mixtures of experts do."""

    @staticmethod
    def forward(ctx, x, loss):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return g, torch.ones((), device=g.device)


class Optional(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return x * 2, x * 3

    @staticmethod
    def backward(ctx, g, h):
        return g if h is None else g * h


class Shifted(Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2, x * 3

    @staticmethod
    def backward(ctx, g, h):
        return g + h.exp()


def first_only(f, *args):
    f(*args)[0].sum().backward()
    return [a.grad for a in args]


@case
def unused_result_of_a_custom_function(compile, device):
    """unused-outputs: a custom backward that is not linear in its gradients, behind a result that is not used."""
    table(
        compile,
        device,
        {
            "auxiliary loss": (
                lambda a, b: (a.sin(), AddsLoss.apply(b.cos(), a.square().sum())),
                param(3),
                param(3, seed=1),
            ),
            "tests for None": (lambda a: Optional.apply(a), param(3)),
            "zeros matter": (lambda a: Shifted.apply(a), param(3)),
        },
        use=first_only,
    )


@case
def unused_result_with_an_infinite_slope(compile, device):
    """unused-outputs: the unused result's 0 * inf meets the used gradient somewhere other than in a sum."""
    x = leaf([[0.0, 0, 0], [1, 2, 4]])

    def overwritten(x):
        y = x * 2
        z = y.sqrt()
        y = y.clone()
        y[0] = 1
        return y, z

    def sliced(x):
        y = x * 1
        y[1].mul_(2)
        return y[1] * 2, y.sqrt()

    def rounded(x):
        return x * 2, x.sqrt().round()

    def by_index(x):
        return x[[1, 0]], x.sqrt()[[0]]

    def pieces(x):
        a, b = x.unbind()
        return b * 2, a.sqrt()

    def stats(x):
        return torch.std_mean(x, 1)[::-1]

    def products(x):
        return x @ x.t(), (x @ x.t()).sqrt()

    def in_half(x):
        h = x.bfloat16()
        return h * 2, h.sqrt()

    table(
        compile,
        device,
        {f.__name__: (f, x) for f in (overwritten, sliced, rounded, by_index, pieces, stats, products, in_half)},
        use=first_only,
    )


@case
def gradients_turned_on_inside(compile, device):
    """requires-grad: the caller is under no_grad, and the function under enable_grad."""

    def inner_step(x):
        with torch.enable_grad():
            z = x.detach().requires_grad_()
            return grad(z.sin().sum(), z)[0]

    def fn(x):
        with torch.enable_grad():
            return x.cos()

    table(
        compile,
        device,
        {"result": (fn, param(5)), "inner step": (inner_step, param(5))},
        use=lambda f, x: train(torch.no_grad()(f), x),
    )


def curvature(compile, device, variants):
    """Each operator feeds a smooth function, so backward reads its result and a second derivative goes through it."""

    def use(f, x):
        (slope,) = grad(f(x).sum(), x, create_graph=True)
        return grad((slope * weights(slope)).sum(), x)

    cases = {k: (lambda x, op=op: (op(x) * 0.3 + 1).sin(), leaf(x)) for k, (op, x) in variants.items()}
    table(compile, device, cases, use=use, slack=20)


@case
def second_derivative_is_finite(compile, device):
    """double-backward: NaN from the branch that a decomposition does not take."""
    curvature(
        compile,
        device,
        {
            "softplus, beta 100": (lambda x: F.softplus(x, 100), [0.1, 0.5, 0.9, 2]),
            "softplus": (F.softplus, [1.0, 89]),
            "elu": (F.elu, [-1.0, 89]),
            "std of a constant row": (lambda x: x.std(1), [[1.0, 1, 1], [1, 2, 4]]),
            "cumprod": (lambda x: x.cumprod(0), [1.0, 0, 3]),
            "lgamma": (torch.lgamma, [0.5, 2]),
            "digamma": (torch.digamma, [0.5, 2]),
            "i0e": (torch.special.i0e, [0.0, 2]),
            "log_ndtr": (torch.special.log_ndtr, [0.0, 20]),
        },
    )


@case
def second_derivative_at_ties_and_kinks(compile, device):
    """double-backward: a decomposition shares the gradient at a tie where the operator does not."""
    curvature(
        compile,
        device,
        {
            "clamp": (lambda x: x.clamp(0, 1), [0.0, 0.5, 1]),
            "max over a dim": (lambda x: x.max(1).values, [[1.0, 1, 0]]),
            "elu at zero": (F.elu, [0.0, -1]),
            "relu": (F.relu, [0.0, 1]),
            "max pool": (lambda x: F.max_pool1d(x, 2), [[1.0, 1]]),
        },
    )


@case
def hooks_behind_an_unused_result_stay_quiet(compile, device):
    """hooks: a parameter that only feeds an unused result has a hook, which expects a tensor."""

    def scaled(f, a, b):
        b.register_hook(lambda g: g * 2)
        return first_only(f, a, b)

    def stepped(f, a, b):
        calls = []
        b.register_post_accumulate_grad_hook(lambda p: calls.append(p.grad))
        return first_only(f, a, b), len(calls)

    each(
        lambda use: agree(compile, device, lambda a, b: (a.sin(), b.sin()), param(3), param(3, seed=1), use=use),
        {"tensor hook": scaled, "after accumulating": stepped},
    )


@case
def fixed_noise_is_the_same_at_every_call(compile, device):
    """random-state: the function seeds through an alias, a partial or a Generator's method, and then draws."""
    source = generator_of(device)
    state, alias, bound = source.get_state(), torch.manual_seed, functools.partial(torch.manual_seed, 3)
    variants = {
        "alias": lambda x: (alias(3), x + torch.rand_like(x))[1],
        "partial": lambda x: (bound(), x + torch.rand_like(x))[1],
        "set_state": lambda x: (source.set_state(state), x + torch.rand_like(x))[1],
    }
    if device != "cpu":
        variants["manual_seed_all"] = lambda x: (torch.cuda.manual_seed_all(3), x + torch.rand_like(x))[1]
    table(
        compile, device, {k: (fn, rand(4)) for k, fn in variants.items()}, use=lambda f, x: [f(x) - f(x), f(x) - f(x)]
    )


@case
def function_seeds_but_does_not_draw(compile, device):
    """random-state: the seed that a function sets governs a draw after it."""

    def fn(x):
        torch.manual_seed(7)
        return x + 1

    def use(f, x):
        draws = []
        for _ in range(3):
            f(x)
            draws.append(torch.rand_like(x))
        return draws[0] - draws[1], draws[0] - draws[2]

    agree(compile, device, fn, rand(4), use=use)


@case
def float16_exponential_is_never_zero(compile, device):
    """random-range: on a GPU, eager's least exponential number is float16's least. On the CPU eager gives zeros too."""
    if device != "cpu":
        x = torch.empty(2**27, dtype=F16, device=device)
        assert compile(lambda x: x.exponential_())(x).min() > 0


@case
def float_argument_reaches_an_edge(compile, device):
    """dynamic-shapes: a float that has been changing becomes zero, infinite or too large for half precision."""

    def calls(x, *values):
        return [(x, v) for v in (2.0, 3.0, 0.7, *values)]

    each(
        lambda v: sequence(compile, device, *v, may_raise=True),
        {
            "python division by zero": (lambda x, s: x * (1 / s), calls(param(4), 0.0)),
            "half times large": (lambda x, s: x * s, calls(leaf([1e-3, 0], F16), 1e6, INF)),
            "int tensor": (lambda x, s: x * s + s, calls(torch.arange(4), 1.0)),
            "dropout p": (lambda x, s: F.dropout(x, s / 3, False), calls(param(4), 4.0)),
        },
    )
