"""Python state that a function reads or writes, and that changes between its calls."""

import dataclasses
import fractions
import functools

import torch
from torch import nn
from torch.nn.utils import parametrizations

from tests.nvprims.faults.harness import Config, nothing, scenario, set_attribute

G = 1.0


def set_global(v):
    return lambda: globals().__setitem__("G", v)


@scenario
def first_call_flag():
    class ActNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.bias = nn.Parameter(torch.zeros(4))
            self.initialized = False

        def forward(self, x):
            if not self.initialized:
                with torch.no_grad():
                    self.bias.copy_(-x.mean(0))
                self.initialized = True
            return x + self.bias

    return ActNorm(), [nothing, nothing]


@scenario
def position_counter():
    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.pe = nn.Parameter(torch.randn(64, 4))
            self.pos = 0

        def forward(self, x):
            start = self.pos
            self.pos = start + len(x)
            return x + self.pe[start : start + len(x)]

    return M(), [nothing, nothing]


@scenario
def class_counter():
    class M(nn.Module):
        step = 0

        def forward(self, x):
            M.step += 1
            return x * M.step

    return M(), [nothing, nothing, nothing, nothing]


@scenario
def init_reads_config():
    cfg = Config(temp=1.0)

    class Dist:
        def __init__(self, logits, cfg):
            self.p = (logits / cfg.temp).softmax(-1)

    return lambda x: Dist(x, cfg).p, [set_attribute(cfg, "temp", 3.0)]


class Cos(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4))
        self.cfg = cfg

    def forward(self, x):
        return x @ self.weight * self.cfg.temp


@scenario
def parametrized_custom_layer():
    cfg = Config(temp=1.0)
    return nn.Sequential(parametrizations.weight_norm(Cos(cfg))), [set_attribute(cfg, "temp", 3.0)]


@scenario
def dispatch_by_name():
    class L(nn.Module):
        def __init__(self):
            super().__init__()
            self.kind = "soft"
            self.cfg = Config(temp=1.0)

        def loss_soft(self, x):
            return x / self.cfg.temp

        def forward(self, x):
            return getattr(self, f"loss_{self.kind}")(x)

    m = L()
    return m, [set_attribute(m.cfg, "temp", 3.0)]


@scenario
def dataclass_tuple_kwargs():
    @dataclasses.dataclass
    class P:
        shifts: tuple = (1, 1)
        dims: tuple = (0, 1)

    p = P()
    return lambda x: torch.roll(x, **dataclasses.asdict(p)), [set_attribute(p, "shifts", (2, 1))]


@scenario
def frozen_dataclass_key():
    @dataclasses.dataclass(frozen=True)
    class K:
        bits: int

    T = {K(4): 7.0, K(8): 127.0}
    c = Config(k=K(4))
    return lambda x: x * T[c.k], [set_attribute(c, "k", K(8))]


@scenario
def cached_property():
    class C:
        base = 1.0

        @functools.cached_property
        def t(self):
            return self.base * 2

    c = C()
    return lambda x: x * c.t, [nothing, set_attribute(c, "base", 3.0), lambda: c.__dict__.pop("t"), nothing]


@scenario
def fraction():
    c = Config(r=fractions.Fraction(1, 2))
    return lambda x: x * float(c.r), [set_attribute(c, "r", fractions.Fraction(3, 2))]


@scenario
def patch_class_forward_top():
    class M(nn.Module):
        def forward(self, x):
            return x + 1

    return M(), [set_attribute(M, "forward", lambda self, x: x * 3)]


@scenario
def property_setter():
    set_global(1.0)()

    class M(nn.Module):
        k = 1.0
        base = 1.0

        def _set(self, v):
            self.k = v * G

        scale = property(None, _set)

        def forward(self, x):
            self.scale = 2.0
            return x * self.k

    return M(), [nothing, set_global(3.0)]


# These two work today, and Dynamo alone gets them wrong.


def net():
    return nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.GELU(), nn.Linear(4, 4))


@scenario
def lru_tensor():
    set_global(1.0)()

    @functools.lru_cache
    def t(n):
        return torch.arange(n) * G

    return lambda x: x * t(4), [nothing, set_global(3.0), t.cache_clear, nothing]


@scenario
def fx_module():
    m = torch.fx.symbolic_trace(net())

    def edit():
        n = [n for n in m.graph.nodes if n.op == "output"][0]
        with m.graph.inserting_before(n):
            n.args = (m.graph.call_function(torch.neg, n.args),)
        m.recompile()

    return nn.Sequential(m), [edit]
