"""Arguments, results, caching and failure, for calls that need no gradient."""

import collections
import dataclasses
import functools
import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import nvprims

jit = functools.partial(nvprims.jit, executor="aten")
Pair = collections.namedtuple("Pair", "a b")


@dataclasses.dataclass
class Box:
    tensor: torch.Tensor
    scale: float


@pytest.fixture
def x(device):
    torch.manual_seed(0)
    return torch.randn(4, 6, device=device)


def reasons(fn):
    return " ".join(fallback.reason for fallback in fn.report.fallbacks)


def test_a_chain_is_one_kernel(x, executor):
    def fn(x):
        return (x.sin() + 1).softmax(-1)

    fast = nvprims.jit(fn, executor=executor, strict=True)
    assert_close(fast(x), fn(x))
    assert len(fast.report.kernels) == 1 and not fast.report.fallbacks


def test_containers_and_keywords_go_in_and_out(x):
    def fn(pair, *, table, box):
        total = pair.a + table["w"][0] * box.tensor * box.scale
        return {"sum": [total, None, 3], "pair": Pair(total * 2, pair.b), "max": total.max(0), "box": Box(total, 1.0)}

    fast = jit(fn, strict=True)
    for scale in (2.0, 3.0, 2.0):
        arguments = {"pair": Pair(x + scale, "text"), "table": {"w": [x * scale]}, "box": Box(x - scale, scale)}
        got, expected = fast(**arguments), fn(**arguments)
        assert_close(got["sum"], expected["sum"])
        assert_close(got["pair"].a, expected["pair"].a)
        assert_close(got["max"].indices, expected["max"].indices)
        assert got["pair"].b == "text" and got["box"].tensor is got["sum"][0]


def test_it_decorates_functions_and_methods(x):
    class Scaler:
        def __init__(self, factor):
            self.factor = factor

        @nvprims.jit(executor="aten", strict=True)
        def scale(self, x):
            """Scales."""
            return x * self.factor

    assert_close([Scaler(2).scale(x), Scaler(3).scale(x)], [x * 2, x * 3])
    assert (Scaler.scale.__name__, Scaler.scale.__doc__) == ("scale", "Scales.")


def test_each_signature_is_traced_once(x):
    fn = jit(lambda x, n: x * n)
    with nvprims.record() as report:
        for arguments in [(x.clone(), 2), (x[:2].clone(), 2), (x.clone(), 3), (x.double(), 2)] * 3:
            assert_close(fn(*arguments), arguments[0] * arguments[1])
    assert report.traces == 4


def test_results_alias_as_eager_s_do(x):
    def fn(x):
        y = x + 1
        return x, x[1:].t(), y, y[0], x + 1

    same, view, y, row, other = jit(fn, strict=True)(x)
    assert same is x and view.data_ptr() == x[1:].data_ptr() and view.stride() == (1, 6)
    assert row.data_ptr() == y.data_ptr() != other.data_ptr()


def test_an_update_moves_the_version_counter(x, executor):
    fast = nvprims.jit(lambda x: x.mul_(2), executor=executor, strict=True)
    product = torch.ones_like(x, requires_grad=True) * x
    assert fast(x) is x
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_constants_and_layout_changes_in_place(x):
    def fn(x):
        y = x * torch.tensor([1.0, 2, 3, 4, 5, 6], device=x.device) + torch.tensor(2.5).item()
        y[0] = 7.0
        y.data.add_(1)
        y.t_().unsqueeze_(0).transpose_(0, 2).squeeze_(-1)
        return y[[0, 2]], torch.add(y, 1, out=x.new_empty(0)), y.shape

    assert_close(jit(fn, strict=True)(x), fn(x))


def test_settings_are_part_of_the_key(x, device):
    def fn(x):
        return x @ x.t(), torch.ones(2)

    fast = jit(fn)
    contexts = [torch.no_grad, torch.inference_mode, functools.partial(torch.device, "meta")]
    contexts += [functools.partial(torch.autocast, device, dtype) for dtype in (torch.bfloat16, torch.float16)]
    for context in contexts * 2:
        with context():
            got, expected = fast(x), fn(x)
            assert not any(not fallback.library for fallback in fast.report.fallbacks)
        assert_close(got, expected)
        assert got[0].is_inference() == expected[0].is_inference()
    torch.set_default_dtype(torch.float64)
    try:
        assert fast(x)[1].dtype is torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_numpy_argument_is_never_stale(x):
    fast, array = jit(lambda x, a: x * torch.tensor(a, device=x.device)), np.ones(6, np.float32)
    assert_close(fast(x, array), x)
    array *= 2
    assert_close(fast(x, array), x * 2)


def test_control_flow_on_data_splits_the_function_and_says_why(x):
    def fn(x):
        x.add_(1)
        return x * 2 if x.sum() > 0 else -x

    fast = jit(fn)
    for shift in (5, -5):
        ours, theirs = x + shift, x + shift
        assert_close((fast(ours), ours), (fn(theirs), theirs))
    assert "data is read" in reasons(fast) and __file__ in fast.report.fallbacks[-1].location
    with pytest.raises(nvprims.Unsupported, match="data is read"):
        jit(fn, strict=True)(x)


@pytest.mark.parametrize("read", [torch.Tensor.tolist, torch.Tensor.data_ptr, repr, torch.nonzero, lambda t: t[t > 0]])
def test_a_read_is_seen_even_if_its_exception_is_caught(x, read):
    def fn(x):
        try:
            read(x)
        except RuntimeError:
            return x * 0
        return x + 1

    assert_close(jit(fn)(x), x + 1)


@pytest.mark.parametrize("strict", [False, True])
def test_a_bad_call_raises_eager_s_error_and_the_next_works(x, strict):
    fast = jit(lambda a, b: (a + b).sum(1), strict=strict)
    with pytest.raises(RuntimeError, match="must match the size"):
        fast(x, x.t())
    with pytest.raises(IndexError):
        fast(x[0], x[0])
    assert_close(fast(x, x), (x + x).sum(1))


def test_bad_settings_are_named():
    with pytest.raises(ValueError, match="unknown executor 'gpu'"):
        nvprims.jit(abs, executor="gpu")
    with pytest.raises(ValueError, match="unknown numerics"):
        nvprims.jit(abs, numerics="fast")
    with pytest.raises(TypeError, match="function or a module"):
        nvprims.jit(3)


def test_the_cache_is_bounded_and_holds_no_argument(x, monkeypatch):
    monkeypatch.setattr("nvprims.calls.cache.MOST_SIGNATURES", 4)
    fast, box = jit(lambda box, n: box.tensor * n), Box(x.clone(), 1.0)
    for n in range(9):
        assert_close(fast(box, n), x * n)
    references = weakref.ref(box), weakref.ref(box.tensor)
    del box
    gc.collect()
    assert len(fast._entries) <= 4 and [reference() for reference in references] == [None, None]


def test_the_caller_can_supply_the_outputs(x, executor):
    fast = nvprims.jit(lambda x: (x.flip(0) * 2, x.sum(0)), executor=executor, strict=True)
    for first in (torch.empty_like(x), torch.empty_like(x.t().contiguous()).t(), x):
        expected, out = (x.flip(0) * 2, x.sum(0)), (first, x.new_empty(6))
        assert fast.into(out, x) is out
        assert_close(out, expected)
    with pytest.raises(ValueError, match="was given"):
        fast.into((x.clone(),), x)


def test_a_jitted_function_inside_another_is_inlined(x):
    inner = jit(lambda x: x.sin())
    assert_close(jit(lambda x: inner(x) + 1, strict=True)(x), x.sin() + 1)


def test_a_first_call_imports_neither_dynamo_nor_sympy():
    script = (
        "import sys, torch, nvprims\n"
        "x = torch.ones(3, 3, requires_grad=True)\n"
        "nvprims.jit(lambda x: (x @ x).softmax(0).sum(), executor='aten')(x).backward()\n"
        "assert not {'torch._dynamo', 'sympy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_test_of_numbers_that_depend_on_no_input_is_traced(x):
    def fn(x):
        return x + 1 if (torch.arange(x.shape[1], device=x.device).diff() == 1).all() else x

    assert_close(jit(fn, strict=True)(x), x + 1)


def test_an_oversized_graph_is_refused(x, monkeypatch):
    monkeypatch.setattr("refs.tracing.recorder.LARGEST_GRAPH", 10)
    fast = jit(lambda x: functools.reduce(torch.add, [x] * 20))
    assert_close(fast(x), x * 20)
    assert "more than 10 prims" in reasons(fast)


def test_a_tensor_may_start_at_any_byte():
    x = torch.frombuffer(bytearray(41), dtype=torch.float32, offset=1).copy_(torch.arange(10))
    assert_close(nvprims.jit(torch.sin, executor="emulator", strict=True)(x), x.sin())


def test_an_update_is_seen_through_another_tensor_on_the_same_array():
    array = np.ones(4, np.float32)
    assert jit(lambda a, b: a.add_(1) * b)(torch.from_numpy(array), torch.from_numpy(array)).tolist() == [4] * 4


def test_an_intermediate_is_freed_after_its_last_use(x, executor):
    references, alive = [], []

    @torch.library.custom_op("nvprims_tests::watched", mutates_args=())
    def watched(a: torch.Tensor) -> torch.Tensor:
        alive.append(sum(reference() is not None for reference in references))
        references.append(weakref.ref(a.untyped_storage()))
        return a.clone()

    watched.register_fake(torch.empty_like)
    fast = nvprims.jit(lambda x: functools.reduce(lambda a, _: watched(a.sin()), range(4), x), executor=executor)
    assert_close(fast(x), x.sin().sin().sin().sin())
    assert alive == [0] * 4 and len(fast.report.kernels) == 4


@pytest.mark.parametrize(
    "wrap", [nvprims.jit, functools.partial(torch.compile, backend="nvprims")], ids=["jit", "backend"]
)
def test_on_the_cpu_the_default_executor_calls_pytorch_s_own_operators(wrap):
    def fn(x):
        return torch.nn.functional.layer_norm(x, x.shape[1:]).softmax(0)

    fast, x = wrap(fn), torch.randn(4, 6, requires_grad=True)
    with pytest.warns(UserWarning, match="not on a GPU"):
        fast(x)
    with nvprims.record() as report:
        y = fast(x)
    assert torch.equal(y, fn(x)) and y.grad_fn.name() == "SoftmaxBackward0"
    assert report.traces == 0 and "not on a GPU" in report.fallbacks[0].reason


def test_a_bad_call_after_a_graph_break_raises_eager_s_error_and_repeats_no_write(x):
    calls = []

    def fn(a, b):
        calls.append(len(calls))
        a = a * 2 if a.sum() > 0 else -a
        calls.append(None)
        return (a + b).tanh()

    fast = jit(fn)
    with pytest.raises(RuntimeError, match="must match the size") as caught:
        fast(x, x.t())
    assert caught.type is RuntimeError and calls == [0, None]
    assert_close(fast(x, x), fn(x, x))
    assert any("tanh" in str(graph) for graph in fast.report.graphs)


def test_a_frame_on_which_dynamo_fails_runs_eagerly_and_warns(x, monkeypatch):
    def fn(a):
        a = a * 2 if a.sum() > 0 else -a
        return a.erf()

    def failing(self, tx, name, *args):
        assert name != "erf", "a bug of Dynamo's"
        return original(self, tx, name, *args)

    from torch._dynamo.variables import TensorVariable

    original = TensorVariable.call_method
    monkeypatch.setattr(TensorVariable, "call_method", failing)
    with pytest.warns(UserWarning, match="a part of .* Dynamo failed: a bug"):
        assert_close(jit(fn)(x), fn(x))


def test_a_captured_tuple_of_ints_is_guarded_by_value_and_type():
    box = {"steps": (1, 2)}

    def fn(x):
        return x * box["steps"][0] + box["steps"][-1]

    fast, x = jit(fn), torch.arange(3)
    for box["steps"] in [(1, 2), tuple(range(1, 3)), (1, 3), (1.0, 3), (1, 3, 4), [1, 5], (torch.tensor(2), 3)]:
        assert_close(fast(x), fn(x))
