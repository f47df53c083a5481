"""Products whose sides change share cuBLAS's choice of a kernel, and keep eager's accuracy and settings."""

import random
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import ANY, Mock

import pytest
import torch
import torch.nn.functional as F

import nvprims
from executors.launching.executable import Varying
from executors.launching.varying_products import rounded, varying_product
from executors.runtime import cublas
from executors.runtime.cublas import Matrix, Product
from executors.runtime.gpu import gpu_target

ROWS = Varying((True, False, False), uses=1, dtype=torch.bfloat16, has_bias=False)


def linear_layer(rows, inputs, outputs):
    left, right = Matrix(rows, inputs, inputs, False), Matrix(outputs, inputs, inputs, True)
    return Product(left, right, torch.bfloat16, has_bias=False)


def test_only_the_sides_that_vary_grow_and_by_half_at_most():
    for rows in range(32, 5000, 7):
        product = rounded(linear_layer(rows, 100, 36), ROWS, 132)
        assert rows <= product.left.lines <= 1.5 * rows
        assert product == linear_layer(product.left.lines, 100, 36)


def test_rounding_is_finer_the_more_work_it_would_add():
    def count(width, uses):
        return len({rounded(linear_layer(n, width, width), ROWS._replace(uses=uses), 132) for n in range(4097, 8193)})

    assert 2 == count(512, 1) < count(8192, 1) < count(8192, 8)


def test_the_launcher_gives_layouts_and_addresses_and_falls_back(device, executor, monkeypatch):
    x, weight, bias = (torch.randn(shape, device=device).half() for shape in [(40, 32), (24, 16), (32,)])
    torch._dynamo.mark_dynamic(x, 0)
    multiply = Mock(return_value=None)
    monkeypatch.setattr("executors.driver.generated.shares_kernels", lambda target: True)
    monkeypatch.setattr("executors.launching.launcher.varying_product", lambda varying, target: multiply)

    def fn(x):
        return F.linear(x[:, 16:], weight, bias[8:])

    torch.testing.assert_close(nvprims.jit(fn, executor=executor)(x), fn(x))
    addresses = x[:, 16:].data_ptr(), weight.data_ptr(), bias[8:].data_ptr()
    multiply.assert_called_once_with((40, 16, 32, 1, 16, 24, 1, 16), *addresses, ANY)


@pytest.fixture
def launched(device, monkeypatch):
    """Whether each product that was given to a chosen kernel was launched."""
    if device != "cuda" or torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("it needs cuBLAS on a recent GPU")
    launched, run = [], cublas.Multiplier.run
    monkeypatch.setattr(cublas.Multiplier, "run", lambda *args: (launched.append(done := run(*args)), done)[1])
    cublas.choose_kernel.cache_clear()
    varying_product.cache_clear()
    torch.manual_seed(0)
    return launched


def random_matrix(rng, rows, columns, dtype):
    extra, transposed = rng.choice([0, 0, 0, 0, 8, 8, 3]), rng.random() < 0.5
    lines, length = (columns, rows) if transposed else (rows, columns)
    start = rng.choice([0, 0, 0, extra, min(extra, 1)])
    matrix = torch.randn(lines, length + extra, device="cuda").to(dtype)[:, start : start + length]
    return matrix.T if transposed else matrix


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_any_layout_is_as_accurate_as_eager(dtype, launched):
    rng, target = random.Random(0), gpu_target(0)
    for _ in range(600):
        m, k, n = (
            rng.choice([rng.randrange(1, 300), *(8 * rng.randrange(1, n) for n in (9, 400, 999))]) for _ in "mkn"
        )
        bias = [torch.randn(n, device="cuda").to(dtype)] * rng.randrange(2)
        left, right = random_matrix(rng, m, k, dtype), random_matrix(rng, k, n, dtype)
        varying = Varying(tuple(rng.random() < 0.6 for _ in "mkn"), 1, dtype, bool(bias))
        layouts = (m, k, *left.stride(), k, n, *right.stride())
        addresses = left.data_ptr(), right.data_ptr(), bias[0].data_ptr() if bias else 0
        if (got := varying_product(varying, target)(layouts, *addresses, target.stream())) is not None:
            plain = torch.addmm if bias else torch.mm
            eager, exact = plain(*bias, left, right), plain(*(t.double() for t in (*bias, left, right)))
            assert got.is_contiguous() and got.dtype is dtype
            assert (got - exact).norm() <= 1.1 * (eager - exact).norm(), layouts
    assert len(launched) > 150 and all(launched)


def halves(*shape):
    return (torch.randn(shape, device="cuda", dtype=torch.float16) / 8).requires_grad_()


def layer(**options):
    weight, bias = halves(96, 64), halves(96)
    return nvprims.jit(lambda x: F.linear(x, weight, bias).tanh(), **options), weight, bias


def rows(count):
    torch._dynamo.mark_dynamic(x := halves(count, 64), 0)
    return x


@pytest.mark.gpu
def test_many_shapes_share_a_few_choices_forward_and_backward(launched):
    fast, weight, bias = layer()
    for count in range(520, 1000, 24):
        given = (x := rows(count), weight, bias)
        got, want = ((y, *torch.autograd.grad(y.sum(), given)) for y in (fast(x), F.linear(*given).tanh()))
        torch.testing.assert_close(got, want, rtol=4e-3, atol=1e-2)
    assert (sum(launched), cublas.choose_kernel.cache_info().misses) == (3 * 20, 3 * 2)


@pytest.mark.gpu
def test_replay_and_other_threads_give_the_same_bits(launched):
    fast, x = torch.no_grad()(layer(cuda_graphs=True)[0]), rows(700)
    first = fast(x)
    with nvprims.record() as report, ThreadPoolExecutor(4) as threads:
        later = [fast(x) for _ in range(8)] + list(threads.map(fast, [x] * 8))
    assert all(torch.equal(first, each) for each in later) and any(launched) and report.forward.cuda_graphs[0].replays


@pytest.mark.gpu
def test_a_setting_of_the_user_s_leaves_it_to_pytorch(launched, monkeypatch):
    (fast, *_), x = layer(), rows(700)
    fast(x)
    layer(numerics="eager")[0](x)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    fast(x)
    assert launched == [True]
