import pytest
import torch
import torch.nn.functional as F

import nvprims
from executors.driver.compile import compile_graph
from executors.options import Options
from refs.tracing.tracer import Tracer
from tests.fuzz.products import agree, is_generated, planned_for

WIDTH, DEPTH = 96, 256


def floats(*shape, scale=1.0):
    return torch.randn(shape, dtype=torch.float64) * scale


def weights(width=WIDTH, depth=DEPTH):
    return floats(width, depth, scale=depth**-0.5)


def octets(*shape, dtype=torch.uint8):
    return torch.randint(256, shape).to(dtype)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def one_kernel(device, executor):
    def check(function, *tensors, dtype=torch.bfloat16):
        report = agree(function, tensors, dtype, device, executor)
        assert not report.fallbacks
        (kernel,) = report.kernels
        assert is_generated(kernel)
        return kernel

    return check


@pytest.mark.parametrize(
    ("function", "shapes", "dtype"),
    [
        (F.linear, [(1, 256), (96, 256), (96,)], torch.bfloat16),
        (torch.mm, [(16, 131), (131, 203)], torch.float16),
        (torch.mm, [(203, 131), (131, 3)], torch.float32),
        (torch.bmm, [(3, 5, 64), (3, 64, 100)], torch.bfloat16),
    ],
)
def test_a_product_of_few_rows_is_one_kernel(function, shapes, dtype, one_kernel):
    one_kernel(function, *(floats(*shape) for shape in shapes), dtype=dtype)


def _int4(x, packed, scales):
    nibbles = torch.stack([packed & 15, packed >> 4], -1).flatten(-2).to(x.dtype) - 8
    return F.linear(x, (nibbles.unflatten(-1, (-1, 32)) * scales[..., None]).flatten(-2))


def _scaled_rows(x, weight, scales):
    return F.linear(x, weight.to(x.dtype)) * scales


FORMATS = {
    "int8": lambda: (_scaled_rows, octets(WIDTH, DEPTH, dtype=torch.int8), floats(WIDTH)),
    "float8": lambda: (_scaled_rows, torch.randn(WIDTH, DEPTH).to(torch.float8_e4m3fn), floats(WIDTH)),
    "int4": lambda: (_int4, octets(WIDTH, DEPTH // 2), floats(WIDTH, DEPTH // 32)),
}


@pytest.mark.parametrize("format", FORMATS)
def test_quantised_weights_are_read_as_they_are_stored(format, one_kernel):
    function, weight, scales = FORMATS[format]()
    assert one_kernel(function, floats(8, DEPTH), weight, scales).bytes_moved < 1.3 * WIDTH * DEPTH


def test_experts_are_read_where_they_lie(one_kernel):
    one_kernel(
        lambda x, w, chosen: x @ w[chosen].mT, floats(2, 1, DEPTH), floats(4, WIDTH, DEPTH), torch.tensor([3, 1])
    )


def test_a_norm_gate_up_and_their_activation_are_one_kernel(one_kernel):
    def gated(x, gain, gate, up):
        h = F.rms_norm(x, (DEPTH,), gain, 1e-5)
        return F.silu(F.linear(h, gate)) * F.linear(h, up)

    one_kernel(gated, floats(3, DEPTH), floats(DEPTH), weights(), weights())


@pytest.mark.parametrize("statistic", ["amax", "sum", "mean"])
def test_a_statistic_beside_the_variance_keeps_its_own_value(statistic, device, executor):
    def standardised(x, weight):
        centred = x - getattr(x, statistic)(-1, keepdim=True)
        return (centred / x.var(-1, correction=0, keepdim=True).sqrt()).mm(weight.t())

    x, weight = (t.to(device).float() for t in (floats(2, DEPTH), weights()))
    tracer = Tracer()  # which takes all that it runs for one call
    operands = [tracer.input(x), tracer.input(weight)]
    program = compile_graph(tracer.graph([tracer.run(lambda: standardised(*operands))]), Options(executor))
    torch.testing.assert_close(program.run([x, weight]), [standardised(x, weight)], atol=1e-4, rtol=1e-4)
    assert list(map(is_generated, program.kernels)) == [True]


def test_siblings_of_different_widths_share_a_launch(one_kernel):
    with planned_for("few multiprocessors"):  # so that blocks loop over tiles
        one_kernel(lambda x, a, b: (F.linear(x, a), F.linear(x, b)), floats(2, DEPTH), weights(), weights(70))


def test_an_infinite_weight_spoils_only_its_own_column(device, executor):
    x, weight = torch.ones(2, 131, device=device).half(), torch.ones(200, 131, device=device).half()
    weight[7, -1] = torch.inf
    with nvprims.record() as report:
        torch.testing.assert_close(nvprims.jit(F.linear, executor=executor)(x, weight), F.linear(x, weight))
    assert all(map(is_generated, report.kernels)) and not report.fallbacks


def test_a_misaligned_weight_may_be_changed_in_place_first(device, executor):
    def changed(x, weight, row):
        weight[row] = x
        return F.linear(x, weight)

    x, row = torch.randn(1, DEPTH, device=device), torch.tensor([5], device=device)
    ours = torch.randn(WIDTH * DEPTH + 1, device=device)[1:].view(WIDTH, DEPTH)
    theirs = ours.clone()
    with nvprims.record() as report:
        got = nvprims.jit(changed, executor=executor)(x, ours, row)
    torch.testing.assert_close((got, ours), (changed(x, theirs, row), theirs), atol=1e-4, rtol=1e-5)
    assert is_generated(report.kernels[-1])


def test_gradients_flow_through_a_generated_product(device, executor):
    x, weight = torch.randn(4, DEPTH, device=device), torch.randn(WIDTH, DEPTH, device=device) / 16
    inputs = x.requires_grad_(), weight.requires_grad_()

    def loss(x, weight):
        return F.linear(x, weight).tanh().square().sum()

    with nvprims.record() as report:
        got = torch.autograd.grad(nvprims.jit(loss, executor=executor)(*inputs), inputs)
    torch.testing.assert_close(got, torch.autograd.grad(loss(*inputs), inputs), atol=1e-5, rtol=1e-4)
    assert sum(map(is_generated, report.kernels)) == 2


@pytest.mark.parametrize(
    ("rows", "dtype", "options"),
    [
        (17, torch.bfloat16, {}),
        (12, torch.float32, {}),
        (1, torch.float64, {}),
        (1, torch.float32, {"numerics": "eager"}),
    ],
)
def test_other_products_stay_with_the_library(rows, dtype, options, device, executor):
    x, weight = floats(rows, DEPTH).to(device, dtype), weights().to(device, dtype)
    with nvprims.record() as report:
        nvprims.jit(F.linear, executor=executor, **options)(x, weight)
    assert not report.kernels and [fallback.library for fallback in report.fallbacks] == [True]


def test_a_varying_batch_is_traced_once_and_gets_a_kernel_where_it_recurs(device, executor):
    linear, weight = nvprims.jit(F.linear, executor=executor, dynamic=True), weights().to(device, torch.float32)
    with nvprims.record() as report:
        for rows in (3, 20, 7, *[4] * 40):
            x = torch.randn(rows, DEPTH, device=device)
            torch.testing.assert_close(linear(x, weight), F.linear(x, weight))
    assert report.traces == 1 and any(map(is_generated, report.kernels))
