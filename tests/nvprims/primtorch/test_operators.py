import pytest
import torch
from torch.testing import assert_close

import nvprims
import refs
from nvprims.primtorch import ops

INF, NAN = float("inf"), float("nan")
ONE_TENSOR = [n for n in ops.__all__ if str(getattr(ops, n).overloads()) == "['default']"
              and len(getattr(ops, n).default._schema.arguments) == 1 and n != "view_of"]  # fmt: skip
TWO_TENSORS = [
    "add", "atan2", "bitwise_and", "bitwise_or", "bitwise_xor", "div", "eq", "fmod", "ge", "gt", "le", "lt", "mul",
    "ne", "pow", "remainder", "sub",
]  # fmt: skip


@pytest.fixture
def x(device):
    torch.manual_seed(0)
    return torch.rand(3, 4, device=device) * 0.8 + 0.1


def each_way(function, *args):
    """The results in eager and as refs."""
    with refs.TorchRefsMode(strict=True):
        through_refs = function(*args)
    return function(*args), through_refs


def test_there_are_66_operators():
    assert len(set(ops.__all__)) == 66
    assert len(ONE_TENSOR) == 33
    assert all(getattr(nvprims, name) is getattr(torch.ops.nvprims, name) for name in ops.__all__)


@pytest.mark.parametrize("name", ONE_TENSOR + TWO_TENSORS)
def test_an_elementwise_operator_agrees_with_torch(name, x):
    x = (x * 50).int() if "bitwise" in name else torch.complex(x, -x) if name in ("real", "imag") else x
    operands = (x,) if name in ONE_TENSOR else (x, x.flip(0))
    for result in each_way(getattr(ops, name), *operands):
        assert_close(result, getattr(torch, name)(*operands))


@pytest.mark.parametrize("name", TWO_TENSORS)
def test_either_operand_may_be_a_number(name, x):
    x = (x * 50).int() if "bitwise" in name else x
    for result in each_way(lambda a: (getattr(ops, name)(a, 3), getattr(ops, name)(3, a)), x):
        three = torch.full_like(x, 3)
        assert_close(result, (getattr(torch, name)(x, three), getattr(torch, name)(three, x)))


CALLS = {
    "integer div": (lambda a: ops.div((a * -50).int(), 7), lambda a: (a * -50).int().div(7, rounding_mode="trunc")),
    "cpu scalar": (lambda a: ops.mul(a, torch.tensor(2.0, dtype=torch.float64)), lambda a: a * 2),
    "where": (lambda a: ops.where(a > 0.5, a, 0), lambda a: a.where(a > 0.5, 0)),
    "convert": (lambda a: ops.convert_element_type(a, torch.float64), lambda a: a.double()),
    "clone": (lambda a: ops.clone(a.t(), memory_format=torch.contiguous_format), lambda a: a.t().contiguous()),
    "full": (lambda a: ops.full([2], 3, dtype=a.dtype, device=a.device) * a[0, :2], lambda a: 3 * a[0, :2]),
    "broadcast": (lambda a: ops.broadcast_in_dim(a, [3, 2, 4], [0, 2]), lambda a: a[:, None].expand(3, 2, 4)),
    "squeeze": (lambda a: ops.squeeze(a[None, :1], [0]), lambda a: a[:1]),
    "transpose": (lambda a: ops.transpose(a, [1, 0]), lambda a: a.t()),
    "view": (lambda a: ops.view(ops.view.shape(ops.view_of(a), [12]), [12], [2, 6]), lambda a: a.view(2, 6)),
    "sum": (lambda a: ops.sum(a, [1], output_dtype=torch.float64), lambda a: a.sum(1, dtype=torch.float64)),
    "integer sum": (lambda a: ops.sum((a * 9).int(), None), lambda a: (a * 9).int().sum().int()),
    "no dims": (lambda a: ops.amax(a, []), lambda a: a * 1),
    "amin": (lambda a: ops.amin(a, [-2]), lambda a: a.amin(0)),
    "var": (lambda a: ops.var(a, [0], correction=0), lambda a: a.var(0, correction=0)),
    "var_mean": (lambda a: nvprims.var_mean(a, 1, keepdim=True)[0], lambda a: a.var(1, keepdim=True)),
    "biased": (lambda a: sum(nvprims.var_mean(a, None, False)), lambda a: a.var(correction=0) + a.mean()),
}


@pytest.mark.parametrize("name", CALLS)
def test_an_operator_has_torchs_value_and_gradient(name, x):
    ours, theirs = CALLS[name]
    for result in each_way(ours, x):
        assert_close(result, theirs(x))
    if theirs(x.requires_grad_()).requires_grad:
        assert_close(*[torch.autograd.grad(f(x).square().sum(), x) for f in (ours, theirs)])


def test_operators_work_on_meta_tensors_and_under_transforms(x):
    assert ops.sum(x.to("meta"), [0]).shape == (4,)
    assert_close(torch.vmap(torch.func.grad(lambda a: ops.sum(ops.sin(a), [0])))(x), x.cos())
    assert_close(torch.func.jvp(ops.exp, (x,), (x,))[1], x.exp() * x)


def test_rand_like_follows_the_seed(x):
    torch.manual_seed(1)
    first = ops.rand_like(x)
    torch.manual_seed(1)
    assert torch.equal(first, torch.rand_like(x))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda a: ops.add(a, a[0]), "broadcast"),
        (lambda a: ops.add(a, a.double()), "promote"),
        (lambda a: ops.mul(a.int(), 0.5), "promote"),
        (lambda a: ops.sin(a.int()), "not defined for torch.int32"),
        (lambda a: ops.where(a[0] > 0, a, a), "broadcast"),
        (lambda a: ops.broadcast_in_dim(a, [4, 3], [1, 0]), "ascending"),
        (lambda a: ops.squeeze(a, [0]), "size 1"),
        (lambda a: ops.view(a, [12], [12]), "shape"),
        (lambda a: ops.sum(a, [0, -2]), "twice"),
    ],
)
def test_a_bad_call_names_its_fault(call, message, x):
    with pytest.raises(RuntimeError, match=message):
        call(x)


def test_var_mean_and_its_consumers_are_one_kernel(x, executor):
    def normalise(a):
        variance, mean = nvprims.var_mean(a, [1], keepdim=True, correction=0)
        return (a - mean) * ops.rsqrt(variance)

    fused = nvprims.jit(normalise, executor=executor, strict=True)
    assert_close(fused(x), normalise(x))
    assert len(fused.report.kernels) == 1


def batch(device, dtype=torch.float32, affine=True, tracked=True):
    torch.manual_seed(0)
    input = torch.randn(4, 3, 2, 5, device=device, dtype=dtype).contiguous(memory_format=torch.channels_last)
    weight, bias, mean, var = torch.rand(4, 3, device=device, dtype=dtype).add(0.5).unbind()
    return [
        input,
        *[a.clone() if keep else None for a, keep in zip((weight, bias, mean, var), [affine] * 2 + [tracked] * 2)],
    ]


@pytest.mark.parametrize("training, affine, tracked", [(True, True, True), (True, False, False), (False, False, True)])
@pytest.mark.gpu
def test_batch_norm_fuses_and_updates_its_statistics(training, affine, tracked, device, executor):
    ours, theirs = (batch(device, affine=affine, tracked=tracked) for _ in range(2))
    fused = nvprims.jit(lambda *a: nvprims.native_batch_norm(*a, training, 0.25, 1e-5), executor=executor, strict=True)
    got, expected = fused(*ours), torch.native_batch_norm(*theirs, training, 0.25, 1e-5)
    assert_close(got, expected)
    assert got[0].stride() == expected[0].stride()
    assert_close(ours, theirs)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.gpu
def test_batch_norm_and_its_gradients_agree_with_eager(dtype, layout, training, device, executor):
    def fn(*tensors):
        return nvprims.native_batch_norm(*tensors, training, 0.25, 1e-5)

    torch.manual_seed(0)
    shape = (16, 24, 14, 14) if device == "cuda" else (4, 8, 3, 2)
    x, cotangent = (torch.randn(shape, device=device).to(dtype, memory_format=layout) for _ in range(2))
    fused, wide = nvprims.jit(fn, executor=executor, strict=True), torch.promote_types(dtype, torch.float32)

    def eager(*tensors):
        return torch.native_batch_norm(*tensors, training, 0.25, 1e-5)

    def step(function, x, state):
        weight, bias, mean, var = (row.clone() for row in state)
        leaves = [a.detach().requires_grad_() for a in (x, weight, bias)]
        out, *saved = function(*leaves, mean, var)
        return out, *saved, mean, var, *torch.autograd.grad(out, leaves, cotangent.to(out.dtype))

    for parameters in {wide, dtype} if device == "cuda" else [wide]:  # the CPU's own kernel would round midway
        state = torch.rand(4, shape[1], device=device, dtype=parameters) + 0.5
        results = step(fused, x, state), step(eager, x, state), step(eager, x.double(), state.double())
        for got, expected, exact in zip(*results):
            size = max(exact.abs().max().item() if exact.numel() else 0, 1)
            tolerance = max(2 * torch.finfo(got.dtype).eps, 32 * torch.finfo(wide).eps) * size
            assert_close(got.double(), exact, rtol=0, atol=tolerance)
            # Eager's contiguous CUDA kernel rounds the partial sums of a parameter's gradient to the input's dtype.
            assert_close(got, expected, rtol=0, atol=max(tolerance, 2 * torch.finfo(dtype).eps * size))
        assert results[0][0].stride() == x.stride()


@pytest.mark.gpu
def test_batch_norm_keeps_extremal_values_to_their_channel(device, executor):
    ours, theirs = (batch(device, torch.float64) for _ in range(2))
    for tensors in (ours, theirs):
        tensors[0][0, 0, 0, 0], tensors[0][1, 1, 0, 0] = INF, NAN
    fused = nvprims.jit(lambda *a: nvprims.native_batch_norm(*a, True, 0.25, 1e-5), executor=executor, strict=True)
    (out, mean, invstd), expected = fused(*ours), torch.native_batch_norm(*theirs, True, 0.25, 1e-5)
    assert_close((out, invstd, ours[4]), (expected[0], expected[2], theirs[4]), equal_nan=True)
    assert mean.isfinite().tolist() == [False, False, True]


def test_batch_norm_is_differentiable(device):
    input, weight, bias, _, _ = batch(device, torch.float64, tracked=False)
    leaves = [a.requires_grad_() for a in (input, weight, bias)]
    assert torch.autograd.gradcheck(lambda *a: nvprims.native_batch_norm(*a, None, None, True, 0.1, 1e-5)[0], leaves)


def test_batch_norm_refuses_what_would_crash_pytorch(device):
    input, weight, bias, mean, var = batch(device)
    with pytest.raises(ValueError, match="both"):
        nvprims.native_batch_norm(input, weight, bias, mean, None, True, 0.1, 1e-5)
    with pytest.raises(RuntimeError, match="evaluation mode"):
        nvprims.native_batch_norm(input, weight, bias, None, None, False, 0.1, 1e-5)
    with pytest.raises(RuntimeError, match="shape"):
        nvprims.native_batch_norm(input, weight[:2], bias, mean, var, True, 0.1, 1e-5)
    with pytest.raises(RuntimeError, match="no elements"):
        nvprims.native_batch_norm(input[:0], weight, bias, mean, var, True, 0.1, 1e-5)
    assert nvprims.native_batch_norm(input[:0], weight, bias, mean, var, False, 0.1, 1e-5)[0].shape == (0, 3, 2, 5)
