# ruff: noqa: E501
"""Random programs that read and write Python state, which also changes between their calls.

    python -m tests.fuzz.python_state FIRST_SEED COUNT

A program is run twice from its source, plainly and under `jit`. Each call must give the same result and leave the
same state. All programs multiply and add one small tensor, so they share a handful of kernels.
"""

import functools
import random
import sys
import traceback
import types
import warnings
from typing import NamedTuple

import torch

import nvprims


class Holder(NamedTuple):
    """A way to keep a number. In the texts, `@` stands for its name and `$` for a new value."""

    setup: str
    read: str
    writes: tuple[str, ...] = ()  # statements that the function may run, and the caller too
    changes: tuple[str, ...] = ()  # those that only the caller runs


def assignable(setup, place, *changes):
    return Holder(setup, place, (f"{place} = $", f"{place} += 1", f"{place} = {place} % 3 + $"), changes)


MODULE = "class C@(nn.Module):\n def __init__(self):\n  super().__init__(); self.k = 1\n def forward(self, x): return x * self.k\n"
HOLDERS = {
    "global": Holder("@ = 1", "@", ("globals()['@'] = $", "set_@($)"), ("@ = $",)),
    "attribute": assignable("@ = Plain(); @.k = 1", "@.k", "@ = Plain(); @.k = $", "@.other = $"),
    "namespace": assignable("@ = types.SimpleNamespace(k=1)", "@.k", "@ = types.SimpleNamespace(k=$)"),
    "nested": assignable("@ = Plain(); @.a = Plain(); @.a.k = 1", "@.a.k", "@.a = Plain(); @.a.k = $"),
    "slot": assignable("class C@: __slots__ = ('k',)\n@ = C@(); @.k = 1", "@.k"),
    "class attribute": assignable("class @: k = 1", "@.k"),
    "inherited": Holder("class B@: k = 1\nclass C@(B@): pass\n@ = C@()", "@.k", ("B@.k = $", "C@.k = $", "@.k = $"), ("vars(@).pop('k', 0)",)),
    "optional": Holder("@ = Plain()", "getattr(@, 'k', 2)", ("@.k = $",), ("vars(@).pop('k', 0)",)),
    "probed": Holder("class C@: pass\n@ = C@()", "(3 if hasattr(@, 'on') else 1)", ("@.on = $",), ("C@.on = 1", "vars(@).pop('on', 0)")),
    "computed name": Holder("@ = Plain(); @.n = 'a'; @.k_a = 1; @.k_b = 2", "getattr(@, 'k_' + @.n)", ("@.k_a = $", "@.n = 'b'"), ("@.k_b = $",)),
    "list": assignable("@ = [1, 2]", "@[-1]", "@.append($)", "@ = [$]", "@.reverse()"),
    "log": Holder("@ = []", "len(@)", ("@.append($)", "@.extend([$])"), ("@.clear()",)),
    "alias": Holder("@ = [1]", "sum(@)", ("t = @; t += [$]", "t = @; t[0] = $", "grow(@)")),
    "dict": assignable("@ = {'k': 1}", "@['k']", "@ = {'k': $}", "@.update(k=$)"),
    "dict default": Holder("@ = {}", "@.get('k', 2)", ("@.setdefault('k', $)", "@.pop('k', 0)", "@['k'] = $")),
    "dict of ints": assignable("@ = {0: 1, 1: 2}", "@[1]", "@[0] = $"),
    "dict order": Holder("@ = {'a': 1, 'b': 2}", "list(@.values())[0]", (), ("@['a'] = @.pop('a')", "@['b'] = $")),
    "set": Holder("@ = {1}", "(3 if 2 in @ else 1)", ("@.add(2)", "@.discard(2)")),
    "tuple": Holder("@ = (1, [2])", "@[1][0]", ("@[1][0] = $",), ("@ = (1, [$])",)),
    "deque": Holder("@ = collections.deque([1], 2)", "@[0]", ("@.append($)",)),
    "defaultdict": assignable("@ = collections.defaultdict(int)", "@['k']", "@.clear()"),
    "dataclass": assignable("@dataclass\nclass C@: k: int = 1\n@ = C@()", "@.k", "@ = C@($)"),
    "named tuple": Holder("C@ = collections.namedtuple('C@', 'k')\n@ = C@(1)", "@.k", (), ("@ = C@($)",)),
    "enum": Holder("class C@(enum.Enum): A = 1; B = 2\n@ = Plain(); @.m = C@.A", "(@.m.value + (@.m is C@.B))", ("@.m = C@.B", "@.m = C@.A")),
    "closure": Holder("@, put_@ = cell(1)", "@()", ("put_@($)",), ("@, put_@ = cell($)",)),
    "counter": Holder("@ = counter()", "@()", (), ("@()", "@ = counter()")),
    "default": Holder("def @(k=1): return k", "@()", (), ("@.__defaults__ = ($,)", "@ = lambda: $")),
    "keyword default": Holder("def @(*, k=1): return k", "@()", (), ("@.__kwdefaults__['k'] = $",)),
    "mutable default": Holder("def @(seen=[]):\n seen.append(1); return len(seen)", "@()", (), ("@()",)),
    "code": Holder("def @(): return 1", "@()", (), ("@.__code__ = (lambda: $).__code__",)),
    "function attribute": assignable("def @(): pass\n@.k = 1", "@.k"),
    "partial": Holder("@ = functools.partial(lambda a, k: a + k, 1, k=1)", "@()", (), ("@.keywords['k'] = $", "@ = functools.partial(lambda a, k=0: a - k, $)")),
    "property": Holder("class C@:\n k = 1\n @property\n def p(self): return self.k + 1\n@ = C@()", "@.p", ("@.k = $",), ("C@.p = property(lambda self: $)",)),
    "method": Holder("class C@:\n def m(self): return 1\n@ = C@()", "@.m()", (), ("C@.m = lambda self: $", "@.m = lambda: $", "vars(@).pop('m', 0)")),
    "static method": Holder("class @:\n @staticmethod\n def m(): return 1", "@.m()", (), ("@.m = staticmethod(lambda: $)",)),
    "class method": Holder("class @:\n k = 1\n @classmethod\n def m(cls): return cls.k", "@.m()", ("@.k = $",)),
    "super": Holder("class B@:\n def m(self): return 1\nclass C@(B@):\n def m(self): return super().m() + 1\n@ = C@()", "@.m()", (), ("B@.m = lambda self: $",)),
    "special method": Holder("class C@:\n k = 1\n def __getitem__(self, i): return self.k + i\n@ = C@()", "@[1]", ("@.k = $",), ("C@.__getitem__ = lambda self, i: $",)),
    "callable": Holder("class C@:\n k = 1\n def __call__(self): return self.k\n@ = C@()", "@()", ("@.k = $",), ("C@.__call__ = lambda self: $",)),
    "fallback attribute": Holder("class C@:\n table = {'k': 1}\n def __getattr__(self, n):\n  if n in self.table: return self.table[n]\n  raise AttributeError(n)\n@ = C@()", "@.k", ("@.table['k'] = $",)),
    "constructor": Holder("s@ = Plain(); s@.k = 1\nclass @:\n def __init__(self): self.v = s@.k", "@().v", ("s@.k = $",), ("@.__init__ = lambda self: setattr(self, 'v', $)",)),
    "changed class": Holder("class A@: k = 1\nclass B@: k = 4\n@ = A@()", "@.k", (), ("@.__class__ = B@", "@.__class__ = A@")),
    "identity": Holder("@ = Plain(); @.a = Plain(); @.b = Plain()", "(3 if @.a is @.b else 1)", ("@.a = @.b",), ("@.a = Plain()",)),
    "cached": Holder("s@ = Plain(); s@.k = 1\n@functools.cache\ndef @(): return s@.k", "@()", ("s@.k = $",), ("@.cache_clear()",)),
    "cached property": Holder("class C@:\n k = 1\n @functools.cached_property\n def p(self): return self.k\n@ = C@()", "@.p", ("@.k = $",), ("vars(@).pop('p', 0)",)),
    "python module": assignable("@ = types.ModuleType('m@'); @.k = 1; sys.modules['m@'] = @", "@.k"),
    "thread local": assignable("@ = threading.local(); @.k = 1", "@.k"),
    "iterator": Holder("@ = itertools.cycle([1, 2, 3])", "next(@)", (), ("next(@)",)),
    "tensor": Holder("@ = Plain(); @.t = torch.ones(4)", "@.t", ("@.t.add_(1)", "@.t = @.t + $", "@.t[0] = $"), ("@.t = torch.full((4,), $ + 0.0)",)),
    "module": Holder(MODULE + "@ = C@()", "@(ONE)", ("@.k = $", "@.k += 1"), ("C@.forward = lambda self, x: x + $", "@.forward = lambda x: -x + $")),
    "submodule": Holder(MODULE + "@ = nn.Sequential(C@(), C@())", "@(ONE)", ("@[0].k = $", "@[1] = @[0]"), ("@.append(C@())", "@[1] = nn.Tanh()", "C@.forward = lambda self, x: x + $")),
    "hook": Holder(MODULE + "@ = nn.Sequential(C@())", "@(ONE)", (), ("@[0].register_forward_hook(lambda m, a, y: y + $)", "@[0].register_forward_pre_hook(lambda m, a: a[0] * $)", "@[0]._forward_hooks.clear()")),
    "training": Holder("@ = nn.Sequential(nn.Dropout(1.0))", "@(ONE)", ("@.eval()", "@.train()"), ("@[0].p = 0.0",)),
    "buffer": Holder("@ = nn.Module(); @.register_buffer('b', torch.ones(4))", "@.b", ("@.b += 1", "@.b = @.b * 2", "@.b.add_($)"), ("@.b = torch.full((4,), $ + 0.0)",)),
    "graph module": Holder("@ = torch.fx.symbolic_trace(lambda x: x * 2)", "@(ONE)", (), ("edit(@, $)",)),
}  # fmt: skip
PRELUDE = """
import collections, enum, functools, itertools, sys, threading, types, torch
from dataclasses import dataclass
from torch import nn
ONE = torch.ones(4)
class Plain: pass
def grow(items): items.append(1)
def cell(k):
    def put(new):
        nonlocal k
        k = new
    return lambda: k, put
def counter():
    count = 0
    def step():
        nonlocal count
        count += 1
        return count
    return step
def edit(module, k):
    module.graph.find_nodes(op="call_function", target=__import__("operator").mul)[0].update_arg(1, k)
    module.recompile()
"""
VALUES = ("2", "3", "5", "7", "2", "0.5", "2.0", "True")
CALLS = 4


class Program(NamedTuple):
    source: str
    changes: list[str]  # one before each call
    reads: str  # an expression for all of the state


def random_program(random):
    def fill(text, name):
        for decorator in ("dataclass", "property", "staticmethod", "classmethod", "functools"):
            text = text.replace(f"@{decorator}", f"\0{decorator}")
        return text.replace("@", name).replace("\0", "@").replace("$", random.choice(VALUES))

    holders = {f"h{i}": HOLDERS[kind] for i, kind in enumerate(random.sample(list(HOLDERS), random.randint(1, 3)))}
    setup = [fill(f"{each.setup}\ndef set_@(k):\n global @\n @ = k", name) for name, each in holders.items()]
    body = [f"x = x {random.choice('*+')} {fill(each.read, name)}" for name, each in holders.items()]
    if random.random() < 0.5:
        for name, each in holders.items():
            if each.writes and random.random() < 0.7:
                write = fill(random.choice(each.writes), name)
                body.insert(random.randint(0, len(body)), write)
    if random.random() < 0.15:
        body.insert(random.randint(0, len(body)), "x = x if x.sum() > 0 else -x")
    options = [(name, text) for name, each in holders.items() for text in (*each.writes, *each.changes)]
    changes = ["pass", *(fill(text, name) for name, text in random.choices([*options, ("", "pass")], k=CALLS - 1))]
    function = "def f(x):\n" + "".join(f"    {line}\n" for line in body) + "    return x\n"
    reads = ", ".join(fill(each.read, name) for name, each in holders.items())
    return Program("\n".join([*setup, function]), changes, f"[{reads}]")


def play(program, wrap, name):
    module = sys.modules[name] = types.ModuleType(name)  # Dynamo finds a function's globals by its module
    scope, rows = vars(module), []
    try:
        exec(compile(PRELUDE + program.source, f"{name}.py", "exec"), scope)
        fn = wrap(scope["f"])
        for change in program.changes:
            exec(change, scope)
            rows.append(fn(torch.arange(4.0) - 1))
            rows += [value.clone() if torch.is_tensor(value) else value for value in eval(program.reads, scope)]
    finally:
        del sys.modules[name]
    return rows


def check(seed, executor):
    """Returns how many kernels ran."""
    program = random_program(random.Random(seed))
    expected = play(program, lambda fn: fn, f"plain_{seed}")
    with nvprims.record() as report, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        got = play(program, functools.partial(nvprims.jit, executor=executor), f"jitted_{seed}")
    assert [type(value) for value in got] == [type(value) for value in expected], program
    torch.testing.assert_close(got, expected, msg=lambda text: f"{text}\n{program.source}\n{program.changes}")
    return len(report.kernels)


def main(first, count):
    failures = fused = 0
    for seed in range(first, first + count):
        try:
            fused += check(seed, "emulator") > 0
        except Exception:
            failures += 1
            print(f"seed {seed}: {traceback.format_exc(limit=-1)[-1500:]}", flush=True)
        if seed % 50 == 0:
            torch.compiler.reset()
    print(f"python state: {count - failures} passed, {fused} of them with kernels; {failures} failed")
    return failures


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])) > 0)
