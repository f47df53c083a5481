"""Random products of few rows and attention for few queries, against eager and float64.

For a long run: `python -m tests.fuzz.products FIRST_SEED COUNT`.
"""

import random
import sys
import traceback
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from unittest import mock

import torch
import torch.nn.functional as F

import nvprims
from executors.products.planning import generate_library_calls

# Each makes small tensors take the paths that large ones, or other GPUs, get.
DEVICES = {
    "as it is": {},
    "few multiprocessors": {"multiprocessors": 2},
    "no clusters": {"max_cluster": 1, "multiprocessors": 6},
    "a T4": {"capability": (7, 5), "max_cluster": 1, "multiprocessors": 4},
}


@contextmanager
def planned_for(device):
    def generate(graph, destination, *rest):
        limits = {name: min(limit, getattr(destination.properties, name)) for name, limit in DEVICES[device].items()}
        properties = replace(destination.properties, **limits)
        return generate_library_calls(graph, replace(destination, properties=properties), *rest)

    with (
        mock.patch("executors.driver.plan.generate_library_calls", generate),
        mock.patch.multiple("executors.products.matmuls", _LEAST_WEIGHTS=256, _LEAST_SIDE=17),
    ):
        yield


@dataclass
class Case:
    """A function's text, and its arguments by name. Floats are made in float64, and then cast to `dtype`."""

    dtype: torch.dtype
    rng: random.Random
    lines: list = field(default_factory=list)
    tensors: dict = field(default_factory=dict)

    def __str__(self):
        shapes = ", ".join(f"{n}: {t.dtype} {list(t.shape)} {t.stride()}" for n, t in self.tensors.items())
        return f"{self.dtype}, {shapes}\n{self.source}"

    @property
    def source(self):
        return "\n    ".join([f"def f({', '.join(self.tensors)}):", *self.lines])

    def add(self, tensor):
        name = f"a{len(self.tensors)}"
        self.tensors[name] = tensor
        return name

    def floats(self, *shape, scale=1.0):
        return self.add((torch.randn(shape) * scale).to(self.dtype).double())

    def integers(self, dtype, *shape):
        return self.add(torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, shape, dtype=dtype))

    @property
    def function(self):
        scope = {"torch": torch, "F": F}
        exec(self.source, scope)
        return scope["f"]


def _matrix(case, make, batch, height, width):
    """Text for a matrix in either layout, now and then cut from a larger one."""
    extra = case.rng.choice([0, 0, 0, 1, 8])
    if case.rng.random() < 0.3:
        return f"{make(*batch, width, height + extra)}[..., {extra}:].mT"
    return f"{make(*batch, height, width + extra)}[..., {extra}:]"


def _weight(case, batch, width, depth):
    """Text for a weight of (*batch, width, depth), in one of the formats that people store."""
    rng, unit = case.rng, depth**-0.5
    formats = ["plain", "plain", "int8", "float8", "uint8", "chosen"]
    formats += ["nibbles", "signed nibbles", "halves", "table"] * (depth % 2 == 0) + ["words"] * (depth % 8 == 0)
    kind = rng.choice(formats + ["columns"] * (width % 2 == 0))

    def stored(dtype, height, length):
        return _matrix(case, lambda *shape: case.integers(dtype, *shape), batch, height, length)

    if kind == "plain":
        return _matrix(case, lambda *shape: case.floats(*shape, scale=unit), batch, width, depth)
    if kind == "chosen":  # experts, or some rows of a vocabulary
        shape, count = rng.choice([((width, depth), (*batch, 1)), ((1, depth), (*batch, width))])
        chosen = case.add(torch.randint(-3, 3, count))
        return f"{case.floats(3, *shape, scale=unit)}[{chosen}].flatten(-3, -2)"
    if kind == "float8":
        dtype = rng.choice([torch.float8_e4m3fn, torch.float8_e5m2])
        text = _matrix(case, lambda *shape: case.add(torch.randn(shape).to(dtype)), batch, width, depth)
    elif kind in ("int8", "uint8"):
        text = (
            stored(torch.int8, width, depth)
            if kind == "int8"
            else f"({stored(torch.uint8, width, depth)}.short() - 128)"
        )
        unit /= 64
    elif kind == "words":
        shifts = "torch.arange(0, 32, 4, device=x.device, dtype=torch.int32)"
        text = f"(({stored(torch.int32, width, depth // 8)}[..., None] >> {shifts} & 15) - 8).flatten(-2)"
    elif kind == "columns":
        q = stored(torch.uint8, width // 2, depth)
        text = f"(torch.stack([{q} & 15, {q} >> 4], -2).flatten(-3, -2).to(dtype) - 8)"
    elif kind == "signed nibbles":
        q = stored(torch.int8, width, depth // 2)
        text = f"torch.stack([{q} << 4 >> 4, {q} >> 4], -1).flatten(-2)"
    else:
        q = stored(torch.uint8, width, depth // 2)
        text = f"torch.stack([{q} & 15, {q} >> 4], -1).flatten(-2)"
        if kind == "halves":
            period = rng.choice([n for n in (4, 16, depth // 2) if depth % (2 * n) == 0])
            text = f"torch.cat([t.unflatten(-1, (-1, {period})) for t in ({q} & 15, {q} >> 4)], -1).flatten(-2)"
        text = f"{case.floats(16)}[{text}.long()]" if kind == "table" else f"({text}.to(torch.int8) - 8)"
    group = rng.choice([n for n in (depth, 2, 12, 32, 64) if depth % n == 0])
    scales = case.floats(*batch, width, depth // group, 1, scale=unit)
    return f"({text}.to(dtype).unflatten(-1, (-1, {group})) * {scales}).flatten(-2)"


def _size(rng):
    return rng.choice([rng.randrange(17, 140), 2 * rng.randrange(9, 70), 8 * rng.randrange(3, 30), 64, 256, 384])


def random_product(rng):
    case = Case(rng.choice([torch.bfloat16, torch.bfloat16, torch.float16, torch.float32]), rng)
    count, depth, width = rng.choice([1, 1, 2, 3, 5, 8, 9, 16]), _size(rng), _size(rng)
    if rng.random() < 0.15:
        depth, width = depth * 8, min(width, 40)
    batch = (rng.randrange(1, 4),) if rng.random() < 0.2 else ()
    case.lines += [f"x = {_matrix(case, case.floats, batch, count, depth)}", "dtype = x.dtype"]
    prologues = [
        lambda: "x",
        lambda: "x",
        lambda: f"F.rms_norm(x, ({depth},), {case.floats(depth)}, 1e-5)",
        lambda: f"F.layer_norm(x, ({depth},), {case.floats(depth)}, {case.floats(depth)})",
        lambda: f"F.silu(x) * {case.floats(*batch, count, depth)}",
        lambda: "x / x.abs().float().amax(-1, keepdim=True).to(dtype)",
        lambda: "x - x.float().mean(-2, keepdim=True).to(dtype) / 2",
        lambda: "x.softmax(-1)",
    ]
    case.lines.append(f"h = {rng.choice(prologues)()}")

    def product(width):
        weight = _weight(case, batch, width, depth)
        if batch:
            bias = case.floats(*batch, 1, width)
            return rng.choice([f"(h @ {weight}.mT)", f"torch.baddbmm({bias}, h, {weight}.mT, beta=0.5, alpha=2)"])
        bias = case.floats(width)
        return rng.choice([f"F.linear(h, {weight})", f"F.linear(h, {weight}, {bias})", f"({weight} @ h.T).T"])

    case.lines.append(f"y = {product(width)}")
    endings = [
        lambda: "y,",
        lambda: f"y * {case.floats(width)} + {case.floats(*batch, count, width)},",
        lambda: f"F.silu(y) * {product(width)},",
        lambda: f"y, {product(_size(rng))}, {product(width)}.float()",
        lambda: "F.gelu(y), y.view_as(y), h",
        lambda: "y.square().sum(-1), y.flip(-1) + y",
        lambda: f"y + y.roll(1, -1) * {product(width)},",
        lambda: f"y.tanh() @ {_weight(case, batch, depth, width)}.mT + x,",
    ]
    case.lines.append(f"return {rng.choice(endings)()}")
    return case


def _mask(case, batch, heads, queries, length):
    rng = case.rng
    kind = rng.choice(["none", "causal", "causal", "window", "random", "lowest", "bias"])
    keys = f"torch.arange({length}, device=q.device)"
    if kind == "none":
        return "None"
    if kind == "random":
        shape = [rng.choice([1, n]) for n in (batch, heads, queries)]
        return case.add(torch.rand(*shape, length) < rng.choice([0.01, 0.5]))
    if kind == "bias":
        return case.floats(1, heads, queries, length)
    seen = f"({keys} <= at[:, None])" + (f" & ({keys} > at[:, None] - 40)" if kind == "window" else "")
    if kind == "lowest":
        return f"torch.zeros((), dtype=q.dtype, device=q.device).where({seen}, torch.finfo(q.dtype).min)[None, None]"
    return f"({seen})[None, None]"


def random_attention(rng):
    case = Case(rng.choice([torch.bfloat16, torch.float16, torch.float32]), rng)
    batch, groups, members = rng.choice([1, 1, 2]), rng.choice([1, 2, 3]), rng.choice([1, 2, 4, 7, 20])
    queries, width = rng.choice([1, 1, 1, 2, 5, 16]), rng.choice([16, 64, 64, 80, 128])
    length, heads = max(queries, rng.choice([rng.randrange(1, 100), 128, rng.randrange(100, 700)])), groups * members
    start = rng.randrange(length - queries + 1)
    case.lines.append(f"at = {case.add(torch.arange(start, start + queries))}")
    case.lines.append(f"q = {case.floats(batch, queries, heads, width)}.transpose(1, 2)")
    by_position = rng.random() < 0.3
    shape = (batch, length, groups, width) if by_position else (batch, groups, length, width)
    case.lines.append(f"keys, values = {case.floats(*shape)}, {case.floats(*shape)}")
    if rng.random() < 0.7:
        new = (batch, groups, queries, width)
        case.lines.append(f"k, v = {case.floats(*new)}, {case.floats(*new)}")
        if rng.random() < 0.6:
            cos, sin = case.floats(length, width, scale=0.7), case.floats(length, width, scale=0.7)
            turned = "torch.cat([-t.chunk(2, -1)[1], t.chunk(2, -1)[0]], -1)"
            case.lines.append(f"q, k = (t * {cos}[at] + {turned} * {sin}[at] for t in (q, k))")
        if by_position:
            case.lines.append("keys[:, at], values[:, at] = k.transpose(1, 2), v.transpose(1, 2)")
        else:
            appends = [
                "keys[:, :, at], values[:, :, at] = k, v",
                "keys.index_copy_(2, at, k), values.index_copy_(2, at, v)",
            ]
            case.lines.append(rng.choice(appends))
    if by_position:
        case.lines.append("keys, values = keys.transpose(1, 2), values.transpose(1, 2)")
    if rng.random() < 0.15:  # as in a paged cache
        order = case.add(torch.randperm(length))
        case.lines.append(f"keys, values = keys[:, :, {order}], values[:, :, {order}]")
    if rng.random() < 0.5:
        repeated = f"t[:, :, None].expand(-1, -1, {members}, -1, -1).flatten(1, 2)"
        case.lines.append(f"keys, values = ({repeated} for t in (keys, values))")
    mask, scale = _mask(case, batch, heads, queries, length), rng.choice([None, 0.2])
    case.lines.append(f"y = F.scaled_dot_product_attention(q, keys, values, {mask}, scale={scale}, enable_gqa=True)")
    case.lines.append(rng.choice(["return y,", "return y,", "return y.transpose(1, 2).flatten(2), keys.sum(2)"]))
    return case


def random_case(seed):
    torch.manual_seed(seed)
    return (random_attention if seed % 3 == 0 else random_product)(random.Random(seed))


def device_for(seed):
    return list(DEVICES)[seed % len(DEVICES)]


def agree(function, tensors, dtype, device, executor):
    """Returns the report. Each result, and each argument afterwards, is as close to float64's as eager's is.

    The float64 tensors among the arguments are first cast to `dtype`.
    """

    def run(function, working):
        args = [t.to(dtype).to(working) if t.dtype is torch.float64 else t for t in tensors]
        args = [t.to(device, copy=True) for t in args]
        with torch.no_grad():
            results = function(*args)
        return [*(results if isinstance(results, tuple) else [results]), *args]

    with nvprims.record() as report:
        got = run(nvprims.jit(function, executor=executor, strict="fusible"), dtype)
    eager, exact = run(function, dtype), run(function, torch.float64)
    for number, (ours, theirs, right) in enumerate(zip(got, eager, exact, strict=True)):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        ours, theirs, right = ours.double(), theirs.double(), right.double()
        slack = torch.finfo(dtype).eps * (4 if dtype is torch.float32 else 1)
        for measure in (torch.linalg.vector_norm, lambda t: t.abs().max()):
            error, allowed = measure(ours - right), 2 * measure(theirs - right) + slack * measure(right)
            assert error <= allowed, f"result {number} is off by {error}, and {allowed} is allowed"
    return report


def check(case, planned, device, executor):
    """Returns the kernels that ran."""
    with planned_for(planned):
        return agree(case.function, case.tensors.values(), case.dtype, device, executor).kernels


def is_generated(kernel):
    return "nv::wait_for_previous_kernel();" in kernel.source


def main(first, count):
    device, executor = ("cuda", "nvprims") if torch.cuda.is_available() else ("cpu", "emulator")
    failures = generated = 0
    for seed in range(first, first + count):
        case, planned = random_case(seed), device_for(seed)
        try:
            generated += any(map(is_generated, check(case, planned, device, executor)))
        except Exception:
            failures += 1
            print(f"seed {seed}, {planned}: {case}\n{traceback.format_exc(limit=-2)[-900:]}", flush=True)
    print(f"fuzz: {count - failures} passed, {generated} of them by generated kernels; {failures} failed")
    return failures


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])) > 0)
