"""Checks all that a user can observe of autograd against eager: results that feed results, subsets of them, hooks,
`retain_grad`, `autograd.grad`, backward in turn, higher derivatives, and losses of several.

For a long run: `python -m tests.fuzz.autograd_uses FIRST_SEED COUNT [EXECUTOR]`. By default no kernel is built.
"""

import random
import sys
import traceback
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.nvprims.ways import Way


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x)
        ctx.factor = factor
        return x**3 * factor

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].square() * (2 * ctx.factor), None  # not quite the true derivative


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = x.tanh()
        ctx.save_for_backward(y)
        return y, x * 2

    @staticmethod
    def backward(ctx, first, second):
        return first * ctx.saved_tensors[0] + second


def overwritten(a, b):
    y = a * 1
    y[1].mul_(b[0])
    return y.sin_()


def snapped(a):
    """On a grid, so that a last bit does not decide a tie. The gradient passes through."""
    return (a.detach() * 2**20).round() / 2**20 + (a - a.detach())


def without_grad(a):
    with torch.no_grad():
        return a.cos()


NAMES = {"torch": torch, "F": F, "checkpoint": checkpoint} | {
    each.__name__: each for each in (Cube, Pair, overwritten, snapped, without_grad)
}
FORMULAS = [
    "{a} + {b}", "{a} * {b}", "{a} - 2 * {b}", "{a}.sin()", "{a}.tanh()", "{a}.sigmoid()", "{a}.relu()", "F.silu({a})",
    "F.gelu({a})", "F.elu({a})", "F.softplus({a}, 100)", "{a}.clamp(0, 1)", "{a}.abs()", "torch.maximum({a}, {b})",
    "{a}.softmax(1)", "F.layer_norm({a}, (4,), {b}[0])", "{a} @ {b} / 4", "{a}.t()", "{a}.flip(0)", "{a}.cumsum(1)",
    "{a}.max(1, keepdim=True).values * {b}", "{a}.std(0) + {b}", "{a}[[2, 0, 0, 1]]", "{a}.detach() * {b}",
    "{a}.round() + {b}", "torch.cat({a}.chunk(2)[::-1])", "torch.where({a} > 0, {b}, 0.5)", "Cube.apply({a}, 0.25)",
    "Pair.apply({a})[0]", "overwritten({a}, {b})", "without_grad({a}) * {b}",
    "{a}.logsumexp(0) - {b}", "{a}.norm(dim=1) * {b}", "snapped({a}).sort(1).values", "{a}.sign() * {b}",
    "F.cross_entropy({a}, {b}.detach().round().argmax(1), reduction='none') + {b}",
    "{a}.index_add(0, torch.arange(4, device={a}.device) // 2, {b})",
    "checkpoint(lambda u, v: (u * v).sin(), {a}, {b}, use_reentrant=False)",
    "{a}.clone()", "{a} * 1", "{a}[1].sin() * {b}",
]  # fmt: skip
PAIRS = ["Pair.apply({a})", "torch.stack([{a}, {b}]).sin().unbind()"]
UPDATES = ["{a}.mul_(2)", "{a}.relu_()", "{a}[1].add_({a}[0])"]


@dataclass
class Program:
    source: str = field(repr=False)
    inputs: list[str]  # "leaf", "computed" or "constant"
    watched: list[tuple[str, str, int]]  # (how, "result" or "input", which)
    passes: list[dict]


def random_program(rng):
    inputs = ["leaf" if i == 0 else rng.choice(["leaf", "computed", "constant"]) for i in range(rng.randint(1, 4))]
    rng.shuffle(inputs)
    names, lines = [f"x{i}" for i in range(len(inputs))], []
    for name, kind in zip(names, inputs):
        if kind == "computed" and rng.random() < 0.3:
            lines.append(f"    {rng.choice(UPDATES).format(a=name)}")
    for number in range(rng.randint(1, 7)):
        is_pair = rng.random() < 0.1
        formula = rng.choice(PAIRS if is_pair else FORMULAS).format(a=rng.choice(names), b=rng.choice(names))
        made = [f"v{number}", f"w{number}"][: 1 + is_pair]
        lines.append(f"    {', '.join(made)} = {formula}")
        names += made
    made = names[len(inputs) :]
    results = [
        rng.choice(["{}", "{}", "{}.square().sum()"]).format(name)
        for name in rng.sample(made, rng.randint(1, min(4, len(made))))
    ]
    source = "\n".join([f"def f({', '.join(names[: len(inputs)])}):", *lines, f"    return ({', '.join(results)},)"])

    def place():
        kind = rng.choice(["result", "result", "input"])
        return kind, rng.randrange(len(results if kind == "result" else inputs))

    watched = [(rng.choice(["hook", "scale", "retain"]), *place()) for _ in range(rng.choice([0, 0, 1, 2]))]
    passes = [
        {
            "results": rng.sample(range(len(results)), rng.randint(1, len(results))),
            "targets": list({place() for _ in range(rng.randint(1, 3))}) if rng.random() < 0.5 else None,
            "order": rng.choice([1, 1, 1, 2, 2, 3]),
            "retain": rng.random() < 0.5,
        }
        for _ in range(rng.randint(1, 2))
    ]
    for each in passes:
        each["targets"] = each["targets"] and sorted(each["targets"])
        # Each derivative is of the results or of an earlier one. The loss takes some of them all.
        count = rng.randint(1, 4) if rng.random() < 0.3 else 0
        each["derivatives"] = [(rng.randint(0, n), rng.randint(1, 15), rng.random() < 0.15) for n in range(count)]
        each["in_loss"] = [n for n in range(count + 1) if rng.random() < 0.8]
    return Program(source, inputs, watched, passes)


def _counting(t):
    return torch.arange(t.numel(), device=t.device).view(t.shape)


def _loss(tensors):
    """Not linear, so that a cotangent has a history too."""
    return sum((t * 0.5 + _counting(t)).sin().sum() for t in tensors)


def _with_derivatives(ends, leaves, derivatives, in_loss):
    """As a physics-informed network's loss has them. Most are taken with constant cotangents."""
    orders = [ends]
    for number, (of, mask, has_history) in enumerate(derivatives):
        by = [x for i, x in enumerate(leaves) if mask >> i & 1] or leaves
        total = _loss(orders[of]) if has_history else sum((t * (_counting(t) + number).cos()).sum() for t in orders[of])
        found = torch.autograd.grad(total, by, create_graph=True, allow_unused=True) if orders[of] else ()
        orders.append([g for g in found if g is not None and g.requires_grad])
    return [t for number in in_loss for t in orders[number]]


def observe(program, fn, device, passes):
    """Yields what can be seen after each pass."""
    generator = torch.Generator().manual_seed(len(program.source))
    leaves = [(torch.randn(4, 4, generator=generator, dtype=torch.float64) * 2).round() / 2 for _ in program.inputs]
    leaves = [x.to(device).requires_grad_(kind != "constant") for x, kind in zip(leaves, program.inputs)]
    inputs = [x * 1 if kind == "computed" else x for x, kind in zip(leaves, program.inputs)]
    tensors = {"input": inputs, "result": fn(*inputs)}
    calls, retained = [[] for _ in program.watched], []
    for (how, kind, which), seen in zip(program.watched, calls):
        if (tensor := tensors[kind][which]).requires_grad:
            if how == "retain":
                tensor.retain_grad()
                retained.append(tensor)
            else:
                tensor.register_hook(lambda g, seen=seen, how=how: _hook(g, seen, how))
    yield [y.detach() for y in tensors["result"]], [y.requires_grad for y in tensors["result"]]
    for each in program.passes[:passes]:
        ends = [y for k in each["results"] if (y := tensors["result"][k]).requires_grad]
        targets = [t for kind, which in each["targets"] or () if (t := tensors[kind][which]).requires_grad]
        found = []
        if each["derivatives"]:
            ends = _with_derivatives(ends, [x for x in leaves if x.requires_grad], each["derivatives"], each["in_loss"])
        for _ in range(0 if each["derivatives"] else each["order"] - 1):
            if ends:
                found = torch.autograd.grad(
                    _loss(ends), targets or [x for x in leaves if x.requires_grad], create_graph=True, allow_unused=True
                )
                ends = [g for g in found if g is not None and g.requires_grad]
        if ends and targets:
            found = [*found, *torch.autograd.grad(_loss(ends), targets, retain_graph=each["retain"], allow_unused=True)]
        elif ends:
            _loss(ends).backward(retain_graph=each["retain"])
        grads = [x.grad if x.grad is None else x.grad.detach().clone() for x in (*leaves, *retained)]
        yield list(found), grads, [list(seen) for seen in calls]


def _hook(gradient, seen, how):
    seen.append(None if gradient is None else gradient.detach().clone())
    return gradient * 3 if how == "scale" and gradient is not None else None


def _compare(got, expected, is_exact):
    """Past the first order, eager's own graph has edges along which nothing or only zeros flow."""
    if isinstance(expected, (list, tuple)):
        for a, b in zip(got, expected, strict=True):
            _compare(a, b, is_exact)
    elif not is_exact and (got is None or expected is None):
        assert all(x is None or not x.any() for x in (got, expected)), f"{got} for {expected}"
    else:
        torch.testing.assert_close(got, expected, rtol=1e-7, atol=1e-7, equal_nan=True)


def check(program, way, device):
    """Passes that eager refuses are left out."""
    scope = dict(NAMES)
    exec(program.source, scope)
    expected = []
    try:
        for seen in observe(program, scope["f"], device, len(program.passes)):
            expected.append(seen)
    except RuntimeError as failure:
        if "a second time" not in str(failure) and "ZeroTensors are immutable" not in str(failure):
            raise
    with way.block():
        got = list(observe(program, way.wrap(scope["f"]), device, len(expected) - 1))
    _compare(got[0], expected[0], True)
    for number, (ours, theirs) in enumerate(zip(got[1:], expected[1:], strict=True)):
        is_exact = all(each["order"] == 1 and not each["derivatives"] for each in program.passes[: number + 1])
        if not is_exact:
            ours, theirs = ((*seen[:2], [_significant(calls) for calls in seen[2]]) for seen in (ours, theirs))
        _compare(ours, theirs, is_exact)


def _significant(calls):
    return [gradient for gradient in calls if gradient is not None and gradient.abs().max() > 1e-9]


def check_seed(seed, device, executor):
    """Returns the way in that it took. Dynamo keeps no second derivative of a custom Function."""
    program = random_program(random.Random(seed))
    name = {0: "jit" if ".apply" in program.source else "backend", 5: "mode"}.get(seed % 10, "jit")
    way = Way(name, executor, **({"dynamic": True} if seed % 10 == 7 else {}))
    try:
        check(program, way, device)
    except Exception as failure:
        raise AssertionError(f"seed {seed}, {name}: {program}\n{program.source}") from failure
    return way


def main(first, count, executor="aten"):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    failures = unfused = 0
    for seed in range(int(first), int(first) + int(count)):
        try:
            unfused += bool(check_seed(seed, device, executor).unfused)
        except AssertionError:
            failures += 1
            print(traceback.format_exc(limit=-3), flush=True)
    print(f"autograd uses: {int(count) - failures} passed ({unfused} with a fallback), {failures} failed")
    return failures


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) > 0)
