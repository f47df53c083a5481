import pytest
import torch
from torch.testing import assert_close

import nvprims

CODE = "template <typename T> T f(T x, T y, T alpha) { return x * y + alpha; }"


@pytest.fixture
def x(device):
    torch.manual_seed(0)
    return torch.randn(5, 8, device=device)


def test_it_broadcasts_promotes_and_takes_keywords(x):
    f, counts = nvprims.elementwise(CODE, alpha=0), torch.arange(8, device=x.device)
    assert_close(f(x, counts), x * counts)
    assert_close(f(x.half(), torch.tensor(2.0), alpha=0.5), x.half() * 2 + 0.5)
    assert_close(f(counts, counts, alpha=3), counts * counts + 3)


def test_it_fuses_with_its_neighbours(x, executor):
    f = nvprims.elementwise(CODE, alpha=0)

    def block(a):
        return f(a.sin(), f(a, a), alpha=1.5).sum(1)

    fused = nvprims.jit(block, executor=executor, strict=True)
    with nvprims.TorchRefsNvfuserMode(executor=executor, strict=True) as mode:
        deferred = block(x)
    assert_close([fused(x), deferred], [(x.sin() * x * x + 1.5).sum(1)] * 2)
    assert [len(report.kernels) for report in (fused.report, mode.report)] == [1, 1]


def test_it_takes_many_inputs_and_helper_functions(x):
    names = [f"x{i}" for i in range(12)]
    f = nvprims.elementwise(f"""
        template <typename T> T twice(T a) {{ return a + a; }}
        // template <typename T> T not_this(T a) {{
        template <typename T> T total(T {", T ".join(names)}) {{ return twice({" + ".join(names)}); }}
    """)
    assert_close(f(*[x + i for i in range(12)]), 2 * (12 * x + 66))


def test_two_functions_of_one_name_fuse_side_by_side(x, executor):
    f, g = (nvprims.elementwise(f"template <typename T> T f(T x) {{ return x * {n}; }}") for n in (2, 3))
    assert_close(nvprims.jit(lambda a: f(a) + g(a), executor=executor, strict=True)(x), x * 5)


def test_a_mistake_shows_the_compilers_message(x):
    with pytest.raises(RuntimeError, match="misspelt"):
        nvprims.elementwise("template <typename T> T f(T x) { return misspelt; }")(x)


def test_backward_raises_as_there_is_no_derivative(x):
    y = nvprims.elementwise(CODE, alpha=0)(x.requires_grad_(), x)
    with pytest.raises(RuntimeError, match="no derivative"):
        y.sum().backward()


def test_bad_input_is_named(x):
    with pytest.raises(ValueError, match="no function template"):
        nvprims.elementwise("float f(float x) { return x; }")
    with pytest.raises(TypeError, match="beta"):
        nvprims.elementwise(CODE, beta=1)
    f = nvprims.elementwise(CODE, alpha=0)
    with pytest.raises(TypeError, match="2 tensors"):
        f(x)
    with pytest.raises(TypeError, match="alpha"):
        f(x, x, alpha="1")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="jiterator runs only on a GPU")
def test_a_jiterator_function_runs_between_our_kernels():
    double = torch.cuda.jiterator._create_jit_fn("template <typename T> T twice(T x) { return x + x; }")
    with nvprims.record() as report:
        result = nvprims.jit(lambda x: double(x + 1) + 3)(torch.ones(4, device="cuda"))
    assert result.tolist() == [7.0] * 4 and len(report.kernels) == 2
