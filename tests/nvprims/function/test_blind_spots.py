"""Python state that Dynamo's guards miss, or that is out of plain sight, is followed by `jit`."""

import abc
import collections
import functools
import os
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import nvprims
from tests.nvprims.faults.harness import Config, set_attribute, set_item

pytestmark = pytest.mark.filterwarnings("ignore")


def environment(patch):
    patch.setenv("NVPRIMS_TEST_SCALE", "1")
    return lambda x: x * float(os.getenv("NVPRIMS_TEST_SCALE")), [lambda: patch.setenv("NVPRIMS_TEST_SCALE", "3")]


def environment_as_a_mapping(patch):
    return lambda x: x * float(os.environ.get("NVPRIMS_TEST_K", 1)), [lambda: patch.setenv("NVPRIMS_TEST_K", "3")]


def name_that_a_module_lacks(patch):
    flags = types.ModuleType("flags")
    return lambda x: x * getattr(flags, "k", 1), [set_attribute(flags, "k", 3)]


def name_that_a_function_lacks(patch):
    def fn(x):
        fn.called = True
        return x * getattr(fn, "k", 1)

    return fn, [set_attribute(fn, "k", 3)]


def attribute_that_hides_a_computed_one(patch):
    config = type("Defaults", (), {"__getattr__": lambda self, name: 1})()
    return lambda x: x * config.k, [set_attribute(config, "k", 3)]


def parameter_that_is_converted(patch, read=lambda layer: layer.weight.element_size(), change=nn.Module.double):
    class Reader(nn.PReLU):
        def forward(self, x):
            return x * read(self)

    model, config = nn.Sequential(Reader()), Config()

    def fn(x):
        config.called = True
        return model(x)

    return fn, [lambda: None, lambda: change(model[0])]


def first_child_of_a_module(patch):
    return parameter_that_is_converted(
        patch, lambda layer: len([*layer.children()]), lambda layer: layer.add_module("child", nn.Tanh())
    )


def method_of_another_class(patch):
    base = type("Base", (), {"k": 1, "get": classmethod(lambda kind: kind.k)})
    config = Config(get=base.get)

    def fn(x):
        config.called = True
        return x * config.get()

    return fn, [set_attribute(config, "get", type("Heir", (base,), {"k": 3}).get)]


def other_bases(patch):
    first, second = (type("Base", (), {"k": k}) for k in (1, 3))
    instance = type("Heir", (first,), {})()
    return lambda x: x * instance.k, [set_attribute(type(instance), "__bases__", (second,))]


def dtype_of_autocast_while_it_is_off(patch):
    def fn(x):
        return x * (3 if torch.get_autocast_dtype("cpu") is torch.float16 else 1)

    return fn, [lambda dtype=dtype: torch.set_autocast_dtype("cpu", dtype) for dtype in (torch.float16, torch.bfloat16)]


def missing_key(patch):
    table = collections.ChainMap({}, {"k": 1.0})
    return lambda x: x * table["k"], [set_item(table, "k", 4.0)]


def missing_attribute(patch):
    config = Config()

    def fn(x):
        try:
            return x * config.k
        except AttributeError:
            return x + 1

    return fn, [set_attribute(config, "k", 2.0), lambda: delattr(config, "k")]


def function_under_a_layer(patch):
    return nn.Sequential(nn.GELU()), [lambda: patch.setattr(F, "gelu", lambda x, approximate: x.tanh())]


def method_of_tensors(patch):
    def change():
        patch.setattr(torch.Tensor, "tanh", lambda self: self.sin())

    return lambda x: x.tanh(), [change]


def text(patch):
    class Name:
        k = 1

        def __str__(self):
            return "a" * self.k

    name = Name()
    return lambda x: x * len("%s" % name), [set_attribute(name, "k", 3)]  # noqa: UP031


def virtual_subclass(patch):
    base, config = abc.ABCMeta("Base", (), {}), Config()
    return lambda x: x * (3 if isinstance(config, base) else 1), [lambda: base.register(Config)]


def sign_of_zero(patch):
    config = Config(k=0.0)

    def fn(x):
        config.called = True
        return x + (1 / (x.abs() * config.k)).sign()

    return fn, [set_attribute(config, "k", -0.0)]


def cached_method(patch):
    class Scale(nn.Module):
        k = 1.0

        @functools.cache  # noqa: B019
        def table(self, n):
            return torch.arange(n) * self.k

        def forward(self, x):
            return x * self.table(4)

    module = Scale()
    return module, [set_attribute(module, "k", 3.0), Scale.table.cache_clear]


def cached_tensor_that_is_updated(patch):
    table = functools.cache(lambda n: torch.ones(n))
    return lambda x: x * table(4), [lambda: table(4).mul_(3)]


def rotating_dict(patch):
    table = collections.OrderedDict(a=1.0, b=3.0)

    def fn(x):
        table.move_to_end(key := next(iter(table)))
        return x * table[key]

    return fn, [lambda: None] * 2


def two_lists_become_one(patch):
    config = Config(a=[1], b=[1])

    def fn(x):
        config.a.append(1)
        return x * len(config.b)

    return fn, [lambda: vars(config).update(dict.fromkeys("ab", [1])), lambda: vars(config).update(a=[1], b=[1])]


def two_objects_become_one(patch):
    config = Config(a=Config(), b=Config())

    def fn(x):
        x = x * (3 if config.a is config.b else 1)
        config.a = config.b
        return x

    return fn, [lambda: None]


def write_to_a_class(patch, owner=0):
    """Read through an instance of that class, or with `owner=1` of a subclass."""
    base = type("Base", (), {"k": 1.0})
    instance = (type("Heir", (base,), {}) if owner else base)()

    def fn(x):
        base.k = base.k + 1
        return x * instance.k

    return fn, [lambda: None]


def write_to_a_base_class(patch):
    return write_to_a_class(patch, owner=1)


def default_that_grows(patch):
    def count(seen=[]):  # noqa: B006
        seen.append(1)
        return len(seen)

    return lambda x: x * count(), [lambda: None]


def default_that_is_replaced(patch):
    config = Config()

    def factor(k=1):
        return k

    def fn(x):
        config.called = True
        return x * factor()

    return fn, [lambda: patch.setattr(factor, "__defaults__", (5,))]


def global_hook(patch):
    layer, config = nn.Tanh(), Config()

    def fn(x):
        config.called = True
        return layer(x)

    return fn, [lambda: patch.setitem(nn.modules.module._global_forward_hooks, -1, lambda module, given, y: y * 2)]


@pytest.mark.parametrize(
    "build",
    [
        *(environment, missing_key, missing_attribute, function_under_a_layer, method_of_tensors, text),
        *(virtual_subclass, sign_of_zero, cached_method, cached_tensor_that_is_updated, rotating_dict),
        *(two_lists_become_one, two_objects_become_one, write_to_a_class, write_to_a_base_class, global_hook),
        *(default_that_grows, default_that_is_replaced, environment_as_a_mapping, name_that_a_module_lacks),
        *(name_that_a_function_lacks, attribute_that_hides_a_computed_one, dtype_of_autocast_while_it_is_off),
        *(parameter_that_is_converted, first_child_of_a_module, method_of_another_class, other_bases),
    ],
)
def test_a_change_between_calls_is_seen(build):
    def play(wrap):
        with pytest.MonkeyPatch.context() as patch:
            fn, changes = build(patch)
            fn, x = wrap(fn), torch.arange(4.0) + 1
            return [fn(x), *((change(), fn(x))[1] for change in changes)]

    expected = play(lambda fn: fn)
    assert not torch.equal(expected[0], expected[1]) or not torch.equal(expected[1], expected[2])
    assert_close(play(functools.partial(nvprims.jit, executor="aten")), expected)
