"""Python that Dynamo interprets wrongly gives eager's results under `jit`, call after call."""

import contextlib
import gc

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import nvprims

pytestmark = pytest.mark.filterwarnings("ignore")


def class_of_a_size(seen):
    return lambda x: x * (x.shape[0].__class__ is int)


def identity_of_sizes(seen):
    return lambda x: x * (x.shape[0] is (x + 1).numel())


def identity_of_a_comparison(seen):
    return lambda x: seen.append(0) or x * ((x.shape[0] > 4) is True)


def autocast_left_on(seen):
    def fn(x):
        torch.set_autocast_enabled("cpu", True)
        return x * 2

    return fn


def finalizer(seen):
    class Lease:
        def __del__(self):
            seen.append(1)

    def fn(x):
        Lease()
        return x * 2

    return fn


def hook_that_is_a_setattr(seen):
    layer = nn.Tanh()
    layer.register_forward_hook(lambda module, given, y: setattr(module, "doubled", y * 2))
    return lambda x: layer(x)


def hook_that_reads_later_state(seen):
    def fn(x):
        y = x.sin()
        y.register_hook(lambda gradient: gradient * len(seen))
        seen.append(0)
        return y.cos()

    return fn


def cotangent_that_is_none(seen):
    class Pair(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(False)
            return x * 2, x * 3

        @staticmethod
        def backward(ctx, first, second):
            return first * (5 if second is None else 7)

    return lambda x: seen.append(0) or Pair.apply(x.sin())[0]


def data_assigned_between_uses(seen):
    layer = nn.PReLU()

    def fn(x):
        y = layer(-x)
        layer.weight.data = layer.weight.data.clamp(max=1)
        return layer(y)

    return fn


def generator_that_is_rewound(seen):
    generator, state = torch.default_generator, torch.get_rng_state()
    return lambda x: generator.set_state(state) and x * torch.rand_like(x)


def numpy_s_random_numbers(seen):
    return lambda x: x * torch.from_numpy(np.random.randn(1)).float()


def numpy_s_scalars(seen):
    weight = np.sqrt(2)
    return lambda x: x.sum() * weight / np.sqrt(x.shape[0])


def numpy_array_that_is_updated(seen):
    counts = np.zeros(1)

    def fn(x):
        nonlocal counts
        counts += 1
        return x * 2 * float(counts[0])

    return fn


def failed_assertion(seen):
    namespace = {}  # as pytest would rewrite the statement
    exec("def fn(x):\n    assert (x > 0).all() == (len(x) < 6), 'long'\n    return x * 2", namespace)
    return namespace["fn"]


def failed_factorisation(seen):
    def fn(x):
        try:
            return torch.linalg.cholesky(-x.diag())
        except RuntimeError:
            return nn.functional.softplus(x)

    return fn


def index_out_of_range(seen):
    def fn(x):
        with contextlib.suppress(IndexError):
            return x[(x * 9).long()]
        return nn.functional.softplus(x)

    return fn


@pytest.mark.parametrize(
    "build",
    [
        *(class_of_a_size, identity_of_sizes, identity_of_a_comparison, autocast_left_on, finalizer),
        *(hook_that_is_a_setattr, hook_that_reads_later_state, cotangent_that_is_none, data_assigned_between_uses),
        *(generator_that_is_rewound, numpy_s_random_numbers, numpy_s_scalars, numpy_array_that_is_updated),
        *(failed_assertion, failed_factorisation, index_out_of_range),
    ],
)
def test_it_is_as_in_eager(build):
    def play(wrap):
        np.random.seed(0)
        torch.manual_seed(0)
        seen, rows = [], []
        fn = wrap(build(seen))
        for length in (4, 5, 6):
            x = torch.arange(1.0, length + 1, requires_grad=True)
            try:
                y = fn(x)
                rows.append((y, torch.autograd.grad(y.sum(), x), torch.is_autocast_enabled("cpu")))
            except AssertionError:
                rows.append(None)
            finally:
                torch.set_autocast_enabled("cpu", False)
        del fn
        gc.collect(1)
        return rows, seen, np.random.rand()

    assert_close(play(lambda fn: nvprims.jit(fn, executor="aten")), play(lambda fn: fn))


def test_neither_numpy_s_scalars_nor_a_test_for_none_cuts_a_graph_or_fixes_a_size(device, executor):
    weight = np.sqrt(2)
    fast = nvprims.jit(lambda x: x * weight / np.log(3) + (x.shape[0] is None), executor=executor, dynamic=True)
    for length, traces in ((4, 1), (6, 0)):
        x = torch.ones(length, device=device)
        with nvprims.record() as report:
            assert_close(fast(x), x * weight / np.log(3))
        assert len(report.kernels) == 1 and report.traces == traces and not fast.report.fallbacks


def test_the_user_s_own_torch_compile_is_not_corrected():
    nvprims.jit(class_of_a_size([]), executor="aten")(torch.ones(2))
    compiled = torch.compile(lambda x: x * np.random.randn(2).sum(), backend="eager", fullgraph=True)
    assert compiled(torch.ones(2)).shape == (2,)


def test_distributions_go_on_checking_their_arguments(monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    torch._dynamo.eval_frame.TorchPatcher.patch.cache_clear()  # as in a new process
    fast = nvprims.jit(lambda x: torch.distributions.Normal(0, x).entropy(), executor="aten")
    assert_close(fast(torch.ones(2)), fast.__wrapped__(torch.ones(2)))
    for fn in (fast, fast.__wrapped__):
        with pytest.raises(ValueError, match="scale"):
            fn(-torch.ones(2))
