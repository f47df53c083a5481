"""Random programs, written as Python source so that a failure is its own reproducer.

Inputs hold small whole numbers and special values, on which most arithmetic is exact in any order. Only exact
tensors are compared, ranked or used as indices, so a rounding difference can never become a large one.
"""

import itertools
import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

SIZES = [1, 1, 2, 2, 3, 4, 5, 7, 8, 8, 12, 16, 17, 24, 32, 33, 49, 64, 96, 130, 256, 515, 1024, 2050]
LIMITS = [
    31,
    63,
    65,
    127,
    128,
    129,
    257,
    511,
    512,
    513,
    1021,
    2048,
    4096,
    4099,
    8192,
    8193,
    16384,
    32771,
    65536,
    100003,
]
DTYPES = ["float32"] * 5 + ["bfloat16", "bfloat16", "float16", "float64", "int64", "int32", "uint8", "bool"]
MOST = 2**17  # elements


def make(shape, dtype, layout, seed, special, grad, device):
    """An input. Its layout is dense, permuted, strided, misaligned or expanded."""
    generator = torch.Generator().manual_seed(seed)
    order = torch.randperm(len(shape), generator=generator).tolist() if layout == "permuted" else range(len(shape))
    stored = [shape[d] for d in order]
    if layout == "strided" and shape:
        stored[-1] = 2 * stored[-1] + 1
    if layout == "expanded" and shape:
        stored[seed % len(shape)] = 1
    data = torch.randint(0 if dtype == "uint8" else -3, 4, (math.prod(stored) + 1,), generator=generator)
    data = data.to(getattr(torch, dtype))
    if special and data.is_floating_point():
        spots = torch.randint(len(data), (4,), generator=generator)
        data[spots] = torch.tensor([math.inf, -math.inf, math.nan, -0.0], dtype=data.dtype)
    data = data.to(device)
    tensor = (data[1:] if layout == "misaligned" else data[:-1]).view(stored)
    if layout == "strided" and shape:
        tensor = tensor[..., 1::2]
    if layout == "permuted":
        tensor = tensor.permute([order.index(d) for d in range(len(shape))])
    return tensor.expand(shape).detach().requires_grad_(grad and tensor.is_floating_point())


@dataclass
class Program:
    inputs: list[tuple]
    source: str
    scale: float  # the largest magnitude of any intermediate
    epsilon: float  # that of the coarsest dtype in an inexact one
    steps: list[tuple] = field(default_factory=list)  # the kind, text and operands of each line

    def resized(self, sizes):
        """With other sizes, given by the present ones. None if eager refuses them, or a result is no longer exact."""
        inputs = [(tuple(sizes.get(n, n) for n in shape), *rest) for shape, *rest in self.inputs]
        if any(math.prod(filter(None, shape)) > MOST for shape, *_ in inputs):
            return None
        checker = _Lines(grad=self.inputs[0][-1], special=self.inputs[0][-2])
        for each in inputs:
            checker.add_input(each)
        if not all(checker.add_line(*step) for step in self.steps):
            return None
        return Program(inputs, self.source, checker.scale, checker.epsilon, self.steps)

    def function(self, wide=False):
        scope = {"torch": torch, "F": F}
        exec(self.source.replace(".float()", ".double()") if wide else self.source, scope)
        return scope["f"]

    def arguments(self, device, wide=False):
        return [
            make(shape, "float64" if wide and "float" in dtype else dtype, *rest, device)
            for shape, dtype, *rest in self.inputs
        ]

    def __repr__(self):
        return f"Program({self.inputs},\n'''\n{self.source}\n''', {self.scale}, {self.epsilon})"


class _Lines:
    """Runs each line as it is added, to learn which values are exact and how large the errors of the rest can be."""

    def __init__(self, grad, special):
        self.inputs, self.lines, self.steps = [], [], []
        self.values, self.exact = {"torch": torch, "F": F}, {}
        self.grad, self.special = grad, special
        self.scale, self.epsilon = 1.0, 0.0

    def add_input(self, description):
        name = f"x{len(self.inputs)}"
        self.inputs.append(description)
        self.values[name], self.exact[name] = make(*description, "cpu"), True
        return name

    def add_line(self, kind, text, a, b):
        """Returns whether it could be added."""
        exact = self.exact[a] and self.exact[b]
        shared = b != a and self.values[a].untyped_storage()._cdata == self.values[b].untyped_storage()._cdata
        if (kind != "s" and not exact) or (kind == "m" and (shared or _overlaps(self.values[a]))):
            return False
        infinite = any(self.values[name].isinf().any() for name in ([b] if exact else [a, b]))
        if infinite and " * " in text and (not exact or (kind == "i" and "{b}" in text)):  # it may be times nearly zero
            return False
        if self.grad and "bfloat16" in text:
            return False
        if kind == "i":
            dtype = (self.values[a].detach() * 1.0).dtype
            # Eager takes a float64 variance or scan one element after another, so its own error grows with their count.
            serial = dtype is torch.float64 and (".var(" in text or "cumsum" in text)
            self.epsilon = max(self.epsilon, torch.finfo(dtype).eps * (1 + serial * self.values[a].numel() / 64))
        if not exact and "sum(" in text and self.values[a].element_size() > 2 and self.values[a].numel():
            # Partial sums round too, and may be far larger than a total in which they cancel.
            largest = self.values[a].detach().double().nan_to_num(0, 0, 0).abs().max().item()
            self.scale = max(self.scale, largest * self.values[a].numel() ** 0.5)
        if added := self.record(text.format(a=a, b=b), exact and kind != "i", kind == "m"):
            self.steps.append((kind, text, a, b))
        return added

    def record(self, text, exact, mutates):
        try:
            value = eval(text, self.values)
        except (RuntimeError, IndexError, TypeError, ValueError, ZeroDivisionError):
            return False
        if value.numel() > 2 * MOST and not mutates:
            return False
        name = f"t{len(self.lines)}"
        finite = value.detach().double().nan_to_num(0, 0, 0).abs()
        largest = finite.max().item() if value.numel() else 0
        if value.is_floating_point():
            epsilon = torch.finfo(value.dtype).eps
            if largest * epsilon > 0.5 or not exact:
                exact, self.epsilon = False, max(self.epsilon, epsilon)
            overflows = largest > 1e4 or (value.isinf().any() and not self.special)  # kernels may stay in float32
            if overflows and value.dtype is torch.float16 and not mutates:
                return False
        if mutates and not exact:
            self.exact = dict.fromkeys(self.exact, False)
        self.scale = max(self.scale, largest)
        self.values[name], self.exact[name] = value, exact
        self.lines.append(f"{name} = {text}")
        return True


class _Builder(_Lines):
    def __init__(self, random):
        grad = random.random() < 0.35
        super().__init__(grad, special=not grad and random.random() < 0.25)
        self.random = random

    def new_input(self, shape=None, dtype=None):
        r = self.random
        while shape is None or math.prod(shape) > MOST:
            shape = [
                r.choice(SIZES) if r.random() > 0.01 else 0 for _ in range(r.choice([0, 1, 2, 2, 2, 3, 3, 3, 4, 4]))
            ]
        layout = r.choice(["dense"] * 6 + ["permuted", "permuted", "strided", "misaligned", "expanded"])
        dtype = dtype or r.choice(["float32", "float32", "float64"] if self.grad else DTYPES)
        return self.add_input((tuple(shape), dtype, layout, r.randrange(1000), self.special, self.grad))

    def pick(self):
        names = list(self.exact)
        return names[-1] if self.random.random() < 0.55 else self.random.choice(names)

    def partner(self, name):
        """A tensor that broadcasts to this one."""
        shape, r = self.values[name].shape, self.random
        fits = [other for other in self.exact if _broadcasts(self.values[other].shape, shape) and other != name]
        if fits and r.random() < 0.65:
            return r.choice(fits)
        dtype = str(self.values[name].dtype)[6:] if r.random() < 0.7 else None
        return self.new_input([n if r.random() < 0.7 else 1 for n in shape[r.choice([0, 0, 1]) :]], dtype)

    def step(self):
        r, a = self.random, self.pick()
        shape = list(self.values[a].shape)
        d, e = (r.randrange(max(len(shape), 1)) for _ in range(2))
        n = shape[d] if shape else 1
        dims = sorted(r.sample(range(len(shape)), r.randint(1, len(shape)))) if shape else [0]
        factor = r.choice([k for k in range(1, n + 1) if n % k == 0] or [1])
        start, keep = r.randrange(n + 1) // 2, r.random() < 0.6
        window = f"[{':, ' * d}{start}:{r.randint(start, n)}:{r.choice([1, 1, 2, 3])}]"
        index = f"(torch.arange({r.choice([1, 5, 16])}, device={a}.device) * 7 % {max(n, 1)})"
        turned = f"{a}.transpose({d}, {e}).contiguous().transpose({d}, {e})"
        choices = {  # by what they need: s, smooth; x, exact operands; i, an inexact result; m, a mutation
            "s": ["{a} + {b}", "{a} - {b}", "{a} * {b}", "-{a}", "{a} * 2", "{a} + 1.0", "{a}.clone()", "{a}.contiguous()",
                  f"{a}.sum({dims}, {keep})", f"{a}.sum({d}, True)", f"{a} - {a}.sum({dims}, True)", f"{a}.sum()",
                  f"{a}.transpose({d}, {e})", f"{a}{window}", f"{a}.unflatten({d}, ({factor}, -1))", f"{a}.flip({d})",
                  f"{a}.flatten({min(d, e)}, {max(d, e)})", f"{a}.unsqueeze({d}).expand(*{a}.shape[:{d}], 3, *{a}.shape[{d}:])",
                  f"{a}.select({d}, {start})", f"{a}.roll({start}, {d})", f"torch.cat([{a}, {a} * {{b}}], {d})",
                  f"torch.cat({a}.chunk(2, {d})[::-1], {d})", f"torch.stack([{a}, -{a}], {d})", f"{a}.cumsum({d})",
                  f"F.pad({a}, ({r.randint(0, 9)}, {r.randint(-1, 8)}), value=1)", f"{a}.index_select({d}, {index})",
                  f"{a}.unfold({d}, {min(n, 3)}, 2)", f"{a}.diagonal(0, {d}, {e})", f"{a}.float()", f"{a}.tril()",
                  f"{a}.index_add({d}, {index}, {a}.index_select({d}, {index}))", f"{a}.repeat({[1] * (len(shape) - 1) + [2]})",
                  f"{a}.repeat_interleave(2, {d})", f"{a}[..., {r.randrange(2)}::2]", f"{a}.transpose({d}, {e}).contiguous()",
                  f"({a} - {a}.sum(-1, True)) * {a}[..., :1] + {a}[..., -1:]", f"({a} * {{b}} + {a}).sum(0)",
                  f"({a} * {turned}).sum({dims}, {keep})", f"{a} - ({a} * {turned}.float()).sum({d}, True) * {turned}",
                  f"{a} + {a}.narrow({e}, 0, 1).transpose({d}, -1).contiguous().transpose({d}, -1)",
                  f"(({a} - {a}.sum({d}, True)) * {a}).sum({[k for k in range(start % 2, len(shape)) if k != d]})",
                  f"F.pad({a}, (1, -1)) + F.pad({a}, (-2, 2)) * {a}", "F.avg_pool2d({a}, 3, 1, 1, divisor_override=1)",
                  f"{a} + {a}.size({d})", f"{a} - torch.arange({a}.size(-1), device={a}.device) % 3", f"{a}.reshape(-1, {a}.size(-1))",
                  f"{a}.narrow({d}, {a}.size({d}) // 3, {a}.size({d}) // 2)", f"{a}[{':, ' * d}1:] - {a}[{':, ' * d}:-1]",
                  f"torch.cat([{a}, {a}.narrow({d}, 0, 1)], {d})", f"F.pad({a}, (0, -{a}.size(-1) % 8))", f"{a}.roll({a}.size({d}) // 2, {d})"],
            "x": ["torch.maximum({a}, {b})", "{a} > {b}", "torch.where({a} > 0, {a}, {b})", "{a}.relu()", "{a}.abs()",
                  f"{a}.amax({dims}, {keep})", f"{a} - {a}.amin({d}, True)", f"{a}.argmax({d})", f"{a}.argmin()", f"({a} > 1).any({d})",
                  f"{a}.max({d})[0]", f"{a}.gather({d}, {a}.argmax({d}, True))", "{a}.bfloat16()", "{a} // 2", "{a} % 3",
                  f"{a}.cummax({d})[0]", "F.max_pool2d({a}, 3, 2, 1)", "F.max_pool2d({a}, 2)",
                  f"torch.full_like({a}, {start % 3}).{r.choice(['scatter', 'scatter_add'])}({d}, {a}.argmax({d}, True), {a}.narrow({d}, 0, 1))"],
            "i": [f"{a}.mean({dims}, {keep})", f"{a}.var({dims}, correction=0, keepdim={keep})", f"{a}.softmax({d})",
                  f"{a}.log_softmax({d})", f"{a}.logsumexp({d})", "{a}.sigmoid()", "{a}.tanh() * {b}", "F.silu({a})", "{a} / 3",
                  f"({a} - {a}.mean({dims}, True)) * ({a}.var({dims}, correction=0, keepdim=True) + 1).rsqrt() * {{b}}",
                  "F.layer_norm({a}, {a}.shape[-1:], eps=1) * {b}", f"{a}.logcumsumexp({d})", f"{a} * {a}.size({d}) ** -0.5"],
            "m": ["{a}.add_({b})", "{a}.mul_(2)", f"{a}{window}.fill_(3)", f"{a}{window}.neg_()", f"{a}.copy_({a}.flip({d}) + 0)",
                  f"{a}.transpose({d}, {e}).sub_(1)", f"{a}.index_fill_({d}, {index}, 2)"],
        }  # fmt: skip
        kind = r.choice("ssssssxxiim")
        text = r.choice(choices[kind])
        b = self.partner(a) if "{b}" in text else a
        self.add_line(kind, text, a, b)


def _broadcasts(shape, target):
    return len(shape) <= len(target) and all(n in (1, m) for n, m in zip(shape[::-1], target[::-1]))


def _overlaps(tensor):
    places = torch.arange(tensor.untyped_storage().nbytes()).as_strided(tensor.shape, tensor.stride())
    return places.unique().numel() < tensor.numel()


def random_program(random):
    builder = _Builder(random)
    builder.new_input()
    for _ in range(random.randint(2, 12)):
        builder.step()
    names = list(builder.exact)
    results = dict.fromkeys([names[-1], *(random.choice(names) for _ in range(random.randint(0, 3)))])
    body = "".join(f"    {line}\n" for line in builder.lines)
    source = f"def f({', '.join(f'x{k}' for k in range(len(builder.inputs)))}):\n{body}    return {', '.join(results)},"
    return Program(builder.inputs, source, builder.scale, builder.epsilon, builder.steps)


def random_resizings(program, random, count):
    """The program at up to `count` further shapes. Sizes that are equal stay so, or it would seldom broadcast."""
    present = sorted({n for shape, *_ in program.inputs for n in shape if n != 1})
    varying = [n for n in present if random.random() < 0.7] or present[-1:]
    draws = ({n: _another_size(n, random) for n in varying} for _ in range(4 * count * bool(varying)))
    return list(itertools.islice(filter(None, map(program.resized, draws)), count))


def _another_size(n, random):
    nearby = [n, n + 1, max(n - 1, 0), n + 8, 2 * n, 3 * n, n // 2, 2 * n + 1, 16 * n]
    return random.choice(random.choice([nearby, nearby, [0, 1, 2, 3], SIZES, LIMITS]))
