import math
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F

import nvprims
from executors.cuda.expressions import EXPRESSIONS
from executors.driver import autotune, plan
from executors.driver.compile import compile_graph
from executors.driver.generated import compile_generated
from executors.options import Options
from executors.runtime.emulator.target import emulator_target
from executors.target import BuildError
from refs.tracing.tracer import Tracer
from tests.benchmarks.compile_time import recurrence

pytestmark = pytest.mark.gpu


@pytest.fixture
def run(device, executor):
    """Checks a function against eager, and returns its report."""

    def run(fn, *args, numerics="default", strict=True, **tolerance):
        ours, theirs, spare = ([a.to(device, copy=True) for a in args] for _ in range(3))
        got = nvprims.jit(fn, executor=executor, strict=strict, numerics=numerics)(*ours)
        torch.testing.assert_close((got, ours), (fn(*theirs), theirs), equal_nan=True, **tolerance)
        return nvprims.explain(fn, *spare, executor=executor)

    torch.manual_seed(0)
    return run


def body(kernel):
    return kernel.source[kernel.source.index("NV_KERNEL") :]


def test_a_cut_says_why(run):
    report = run(lambda x: x - x.sum(0, keepdim=True) - x.sum(1, keepdim=True), torch.randn(40, 50))
    assert len(report.kernels) == 2
    assert "different axes" in report.kernels[1].cuts[0]


def test_an_update_is_made_by_the_kernel_that_computes_it(run):
    report = run(lambda p, g: p.mul_(0.5).add_(g), torch.randn(1000), torch.randn(1000))
    assert [kernel.bytes_moved for kernel in report.kernels] == [3 * 4000]


def test_inputs_can_swap(run):
    def swap(a, b):
        old = a.clone()
        a.copy_(b)
        b.copy_(old)

    run(swap, torch.randn(300), torch.randn(300))


def test_spare_threads_of_a_lone_row_do_not_update_it_twice(run):
    run(lambda x: x.amax() < x.sub_(1), torch.arange(14).view(2, 7))


def test_a_scatter_into_an_input_touches_only_its_targets(run):
    def append(cache, at, new):
        cache.index_copy_(1, at, new * 2)
        return cache.sum(-1)

    report = run(append, torch.randn(4, 500, 64), torch.tensor([7, 9]), torch.randn(4, 2, 64))
    assert sum(kernel.bytes_moved for kernel in report.kernels) < 1.1 * 4 * 500 * 64 * 4


def test_a_scatter_into_an_input_spares_the_old_contents_while_they_are_needed(run):
    run(lambda x, at: (x.index_copy_(0, at, x[:2] + x.sum()), x + 1), torch.randn(50, 8), torch.tensor([1, 0]))


def test_results_of_one_random_draw_share_a_kernel(device, executor):
    x = torch.randn(64, 256, device=device)
    assert len(nvprims.explain(lambda x: torch.native_dropout(x, 0.5, True), x, executor=executor).kernels) == 1


def test_independent_work_of_one_kind_shares_a_launch(run):
    tensors = [torch.randn(n, 64) for n in range(1, 21)]
    assert len(run(lambda *xs: [x.mul_(3.0) for x in xs], *tensors).kernels) == 1


def test_a_cast_that_changes_nothing_costs_nothing(run):
    x = torch.randn(64)
    plain, cast = (run(fn, x).kernels[0] for fn in (lambda x: x + x, lambda x: x.to(x.dtype, copy=True) + x.float()))
    assert body(plain).partition("\n")[2] == body(cast).partition("\n")[2]


def test_a_class_loss_needs_no_reduction_in_backward(device, executor):
    x, y = torch.randn(8, 1000, device=device, requires_grad=True), torch.tensor([0, 999, -100, 5] * 2, device=device)
    (got,) = torch.autograd.grad(nvprims.jit(F.cross_entropy, executor=executor)(x, y), x)
    torch.testing.assert_close(got, torch.autograd.grad(F.cross_entropy(x, y), x)[0])
    assert "combine" not in body(nvprims.explain(F.cross_entropy, x, y, executor=executor).kernels[-1])


def test_picking_a_log_probability_needs_no_scatter_in_backward(device, executor):
    def fn(x, y):
        return x.log_softmax(-1).gather(-1, y)

    x, y = torch.randn(2, 4, 1000, device=device, requires_grad=True), torch.randint(1000, (2, 4, 1), device=device)
    (got,) = torch.autograd.grad(nvprims.jit(fn, executor=executor)(x, y).square().sum(), x)
    torch.testing.assert_close(got, torch.autograd.grad(fn(x, y).square().sum(), x)[0])
    (kernel,) = nvprims.explain(fn, x, y, executor=executor).backward.kernels
    assert "combine" not in body(kernel) and "atomic" not in body(kernel)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int32])
@pytest.mark.parametrize("reduce", ["sum", "prod", "amax", "amin"])
def test_one_element_is_scattered_into_each_row_of_a_constant(run, reduce, dtype):
    index, values = torch.randint(7, (5, 1, 9)), (torch.randn(5, 1, 9) * 4).to(dtype)
    run(lambda i, v: v.new_full((5, 7, 9), 2).scatter_reduce(1, i, v, reduce), index, values)
    assert len(run(lambda i, v: v.new_full((5, 7, 9), 2).scatter(1, i, v), index, values).kernels) == 1


@pytest.mark.parametrize("through", [torch.int32, torch.bfloat16, torch.bool])
@pytest.mark.parametrize("value", [2.6, -0.0])
def test_a_constant_that_is_scattered_into_keeps_its_casts(run, value, through):
    def fn(index, values):
        return 1 / values.new_full((5, 7), value).to(through).float().scatter(1, index, values)

    run(fn, torch.randint(7, (5, 1)), torch.randn(5, 1))


@pytest.mark.parametrize("fn", [lambda x: x.sum(0), lambda x: x.sum(-1), lambda x: F.avg_pool2d(x, 2)])
def test_a_short_sum_of_negative_zeros_is_positive(run, fn):
    run(lambda x: 1 / fn(x * 0), -torch.ones(3, 100, 4))


def test_loads_under_several_masks_stay_within_shared_memory(run):
    def fn(x, grad):
        winners = F.max_pool2d(x, 3, 2, 1, return_indices=True)[1]
        window = [3, 3], [2, 2], [1, 1], [1, 1], False
        return torch.ops.aten.max_pool2d_with_indices_backward(grad, x, *window, winners).var((0, 2, 3))

    run(fn, *(torch.randn(4, 32, n, n).contiguous(memory_format=torch.channels_last) for n in (32, 16)))


@pytest.mark.parametrize("label", [7, -1])
def test_one_hot_checks_its_classes(label):
    fast = nvprims.jit(lambda y: F.one_hot(y, num_classes=7) * 0.9, executor="emulator", strict=True)
    assert torch.equal(fast(torch.tensor([6, 0])), F.one_hot(torch.tensor([6, 0]), 7) * 0.9)
    with pytest.raises((IndexError, RuntimeError)):
        fast(torch.tensor([0, label]))


def test_an_index_into_rows_of_a_constant_is_checked():
    with pytest.raises(IndexError):
        nvprims.jit(lambda i: torch.zeros(2, 4).scatter(1, i, 1.0), executor="emulator")(torch.tensor([[0], [4]]))


def test_a_small_operand_in_another_order_is_turned_first(run):
    x, table, index = torch.randn(32, 8, 64, 64), torch.randn(100, 8), torch.randint(100, (64, 64))
    report = run(lambda x, t, i: (x + t[i].permute(2, 0, 1)).softmax(-1), x, table, index)
    assert len(report.kernels) == 2 and "checked" not in body(report.kernels[1])
    run(lambda x, a, b: x * (a.mT + b), x, torch.randn(64, 64), torch.randn(32, 8, 1, 1))


@pytest.mark.parametrize("way", ["jit", "mode"])
@pytest.mark.parametrize("rows", [slice(0, 20), slice(20, 40), slice(40, 64)])
def test_windows_reach_the_parts_of_a_storage_beyond_an_updated_view(rows, way, device, executor):
    def fn(part, whole):
        part.neg_()
        return F.pad(whole, (1, -1)) + F.pad(whole, (-2, 2))

    ours = torch.randn(64, 256, device=device)
    theirs, part = ours.clone(), ours[rows]
    if way == "jit":
        got = nvprims.jit(fn, executor=executor, strict=True)(part, ours)
    else:
        with nvprims.TorchRefsNvfuserMode(executor=executor, min_bytes=0):
            got = fn(part, ours)
    torch.testing.assert_close((got, ours), (fn(theirs[rows], theirs), theirs))


def test_rows_read_one_order_where_two_meet(run):
    report = run(lambda x, y: (x + y.T).softmax(-1), torch.randn(256, 512), torch.randn(512, 256))
    assert [kernel.bytes_moved // 2**19 for kernel in report.kernels] == [3, 2]


def test_an_index_is_checked_along_a_broadcast_dim():
    fast = nvprims.jit(lambda a, i: a.expand(3, 2).gather(0, i), executor="emulator")
    with pytest.raises(IndexError):
        fast(torch.ones(2), torch.tensor([[0, 5]]))


def test_a_value_that_is_compared_keeps_its_rounding(run):
    run(lambda x: (y := x * 1.1) == y.amax(1, keepdim=True), torch.randn(300, 300).bfloat16())
    run(lambda x: (x * 0.1).floor(), torch.arange(256).bfloat16())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_eager_numerics_have_eagers_bits(run, dtype):
    args = [torch.randn(4096).to(dtype) for _ in range(3)]
    report = run(lambda a, b, c: (a * b + c) / b - a * c, *args, numerics="eager", rtol=0, atol=0)
    assert len(report.kernels) == 1


def test_division_by_a_shared_divisor_rounds_as_division_does(run):
    special = [0.0, -0.0, math.inf, -math.inf, math.nan]
    a = torch.cat([torch.randn(2043) * 100, torch.tensor(special)])
    b = torch.cat([torch.randn(50), torch.tensor([*special, 1e-42, 1e-35, 3e30, 448.0])])[:, None]
    run(lambda a, b: (a / b).view(torch.int32).where(~(a / b).isnan(), 0), a, b, strict=False)


def test_a_quick_division_by_a_shared_divisor_has_the_whole_range(run):
    special = [0.0, -0.0, math.inf, math.nan, 1e-40, -1e-36, 3.0, 1e33, -3e38]
    a, b = torch.tensor(special * 128).bfloat16(), torch.tensor(special).bfloat16()[:, None]
    run(lambda a, b: a / b, a, b, rtol=2**-7, atol=1e-40)


def test_a_float32_sigmoid_is_as_accurate_as_eagers_down_to_zero(run):
    x = torch.cat([torch.linspace(-110, 30, 20_000), torch.tensor([-math.inf, math.inf, math.nan, -1e30])])
    run(torch.sigmoid, x, rtol=3e-7, atol=3e-45)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8_rounds_as_eager_does(run, dtype):
    every_half = torch.arange(-(2**15), 2**15).short().view(torch.float16).float()
    run(lambda x: x.to(dtype).float(), every_half, rtol=0, atol=0)
    run(lambda x: x.to(dtype).view(torch.uint8), every_half.nan_to_num(), strict=False)
    run(lambda x: x.float(), torch.arange(256).byte().view(dtype), rtol=0, atol=0)


@pytest.mark.parametrize("fn", [torch.exp, torch.tanh, torch.sigmoid, torch.erf])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_quick_functions_are_within_a_unit_in_the_last_place(fn, dtype, device, executor):
    x = torch.arange(-(2**15), 2**15).short().view(dtype).to(device)
    limits = torch.finfo(dtype)
    got = nvprims.jit(lambda x: fn(x), executor=executor, strict=True)(x)
    torch.testing.assert_close(got, fn(x.double()).to(dtype), rtol=limits.eps, atol=2 * limits.tiny, equal_nan=True)


def test_a_misaligned_matmul_is_padded(run, monkeypatch):
    monkeypatch.setattr("executors.passes.matmul_padding._LEAST_SIDE", 8)
    monkeypatch.setattr("executors.passes.matmul_padding._LEAST_WORK", 0)
    x, w, b = (torch.randint(-2, 3, shape).bfloat16() for shape in ((16, 21), (35, 21), (35,)))
    report = run(lambda x, w, b: (y := F.linear(x, w, b), y.t() @ x), x, w, b, strict=False)
    assert report.kernels  # the padding, as nothing else here is ours to compute


def test_new_row_counts_and_floats_reuse_kernels(device, executor):
    def norm(x, w, eps):
        return F.layer_norm(x, w.shape, w, eps=eps)

    w, sources = torch.ones(768, device=device), set()
    for rows in [*range(1, 26), *range(100, 2600, 100)]:
        report = nvprims.explain(norm, torch.ones(rows, 768, device=device), w, 1 / rows, executor=executor)
        sources |= {kernel.source for kernel in report.kernels}
    assert len(sources) <= 4


def test_a_chain_of_thousands_of_operations_compiles(run):
    def chain(x, y):
        for _ in range(1000):
            x = (x + y) % 7
        return x

    run(chain, torch.arange(20), torch.arange(20))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="the emulator would take minutes")
def test_more_than_two_billion_elements():
    x = torch.ones(2**31 + 1000, dtype=torch.uint8, device="cuda")
    x[-3] = 9
    y, where, total = nvprims.jit(lambda x: (x + 1, x.argmax(), x.sum()), strict=True)(x)
    assert (y[-3].item(), y[-1].item(), where.item(), total.item()) == (10, 2, len(x) - 3, len(x) + 8)


def test_positions_past_two_billion_are_merged_in_64_bits():
    kernels = nvprims.explain(torch.argmax, torch.empty(2**31 + 8, dtype=torch.uint8), executor="emulator").kernels
    assert len(kernels) == 2 and all("using Index = long long;" in kernel.source for kernel in kernels)


def test_columns_that_are_all_alike_have_their_own_accumulators(run):
    run(lambda x: (x.fill_(3).argmax(0), x.sum(0)), torch.randn(2000, 64))


def test_a_dividend_that_grows_with_the_rows_does_not_overflow(run):
    run(lambda x: x + torch.arange(1001, device=x.device) * 100003 % 977, torch.randn(200, 1001))
    run(lambda x: x[:, torch.arange(4801, device=x.device) * 4410 // 4801], torch.randn(128, 4410))


def test_a_whole_sum_does_not_make_a_block_hold_every_column():
    kernels = nvprims.explain(lambda x: (x.sum(0), x.sum()), torch.empty(64, 2**18), executor="emulator").kernels
    assert max(kernel.schedule.items for kernel in kernels) <= 16


def test_dims_of_size_one_keep_the_strides_that_order_a_result(device, executor):
    def fn(x):
        return x.unfold(0, 1, 2).unsqueeze(1).expand(1, 3, 1, 7, 5, 1) * 2

    x = torch.randn(35, device=device).as_strided((1, 1, 7, 5), (1, 1, 5, 1))
    torch.testing.assert_close(nvprims.jit(fn, executor=executor)(x), fn(x), check_stride=True)


@pytest.mark.parametrize("write", [torch.index_copy, torch.index_add])
def test_a_scatter_of_slices_whose_last_dim_is_odd(run, write):
    run(lambda x, i, y: write(x, 0, i, y), torch.randn(7, 8, 49), torch.randperm(7), torch.randn(7, 8, 49))


def test_a_row_of_two_odd_halves_is_peeled(run):
    run(lambda x, y: (torch.cat((x, -x), -1) * y).softmax(-1), torch.randn(8, 197), torch.randn(8, 394))


def test_the_gradient_of_a_large_narrow_table_needs_no_wide_copy(device, executor):
    ids, table = torch.tensor([[5, 0, 5], [999, 5, 2]], device=device), torch.randn(1000, 64, device=device).bfloat16()
    grad, fn = torch.randn(2, 3, 64, device=device).bfloat16(), lambda t: F.embedding(ids, t, padding_idx=2)
    fast, wide = nvprims.jit(fn, executor=executor, strict=True), table.requires_grad_().float()
    (ours,), (right,) = (
        torch.autograd.grad(fast(table), table, grad),
        torch.autograd.grad(fn(wide), table, grad.float()),
    )
    torch.testing.assert_close(ours, right)
    assert sum(kernel.bytes_moved for kernel in nvprims.explain(fast, table).kernels) < 1.3 * table.nbytes


def test_an_address_whose_terms_pass_two_billion_stays_in_32_bits(run):
    report = run(lambda x: x.T.reshape(-1)[1:] + 1, torch.randn(3, 70_001))
    assert "using Index = int;" in report.kernels[0].source


def test_filling_empty_slices_checks_no_index(run):
    run(lambda x, i: x.index_fill(0, i, 2), torch.zeros(0, 0), torch.tensor([0]))


def test_many_parts_are_joined_a_few_at_a_time(run):
    parts = [torch.randn(3, k % 5, 8) for k in range(150)]
    report = run(lambda *parts: torch.cat([part * 2 for part in parts], 1) + 1, *parts)
    assert max(body(kernel).count("?") for kernel in report.kernels) < 100


@pytest.mark.parametrize("width", [3, 40])
def test_distances_between_all_points_are_written_in_order(run, width):
    report = run(lambda a, b: (a[:, None] - b).square().sum(-1), torch.randn(70, width), torch.randn(64, width))
    assert len(report.kernels) == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_few_halves_are_added_to_many_in_place(run, dtype):
    x, index, y = torch.ones(64, 33, dtype=dtype), torch.tensor([3, 63, 3]), torch.randint(-9, 9, (3, 33)).to(dtype)
    report = run(lambda x, i, y: x.index_add_(0, i, y), x, index, y)
    assert len(report.kernels) == 1 and report.kernels[0].bytes_moved < x.nbytes


def traced(fn, *tensors):
    tracer = Tracer()
    return tracer.graph([tracer.run(fn, *map(tracer.input, tensors))])


def test_a_kernel_that_fails_to_compile_falls_back_with_a_reproducer(monkeypatch):
    monkeypatch.setitem(EXPRESSIONS["f"], "neg", "oops({0})")
    x = torch.ones(3)
    with pytest.warns(UserWarning, match="failed to compile") as caught:
        assert compile_graph(traced(lambda x: -x, x), Options("emulator")).run([x])[0].tolist() == [-1] * 3
    with open(str(caught[0].message).rpartition(" ")[2]) as reproducer:
        assert "oops" in reproducer.read()
    with pytest.raises(BuildError, match="oops"):
        compile_graph(traced(lambda x: -x, x), Options("emulator", strict=True)).run([x])


def test_autotuning_takes_the_fastest_of_a_limited_number_and_remembers_it(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("NVPRIMS_CACHE_DIR", str(tmp_path))
    x, tried = torch.randn(3000, 520), []

    def measure(jobs, target):
        tried.append([job.schedule for job in jobs])
        return [3.0, 2.0, 1.0]

    for _ in range(2):
        chooser = autotune.tuner(emulator_target(), 3, measure)
        program = compile_generated(traced(lambda x: x.amax(1), x), Options("emulator"), emulator_target(), (), chooser)
        assert [program.kernels[0].schedule] == tried[0][2:]
    assert len(tried) == 1
    assert "tuning" in capsys.readouterr().err
    torch.testing.assert_close(program.run([x])[0], x.amax(1))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="only a GPU is timed")
def test_autotuning_leaves_tensors_and_random_state_alone():
    x, state = torch.ones(4000, 1000, device="cuda"), torch.cuda.get_rng_state()
    nvprims.jit(lambda x: x.add_(x.sum(1, keepdim=True)), autotune=4)(x)
    assert (x == 1001).all()
    assert torch.equal(state, torch.cuda.get_rng_state())


def test_an_index_is_not_overwritten_in_the_kernel_that_checks_it(run):
    def step(table, position):
        found = table[position]
        position.add_(1)
        return found

    run(step, torch.randn(7), torch.full((5,), 6))


def test_positions_in_a_view_that_is_never_stored_do_not_overflow(run):
    def fn(x):
        return x[:, None].expand(6, 1_000_000_007).reshape(-1)[3::999_999_937] + 1

    x = torch.arange(6.0)
    assert nvprims.jit(fn, executor="emulator", strict=True)(x).tolist() == [1, 1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("length", [100, 100_000])
def test_a_mean_beside_a_variance_keeps_its_infinity(run, length):
    x = torch.randn(2, length)
    x[0, 3] = math.inf
    run(lambda x: (x.mean(-1), x.var(-1)), x)


@pytest.mark.parametrize("width", [333, 768, 20_000])
def test_a_constant_row_normalises_to_zero(width, device, executor):
    x = torch.full((3, width), 1000.1, device=device)
    for source in (lambda x: x, lambda x: x.bfloat16().float() * 27.7, lambda x: torch.cat([x, x], 1)):
        norm = nvprims.jit(lambda x, f=source: F.layer_norm(y := f(x), y.shape[1:]), executor=executor, strict=True)
        assert not norm(x).any()


def test_a_shared_sum_whose_users_meet_in_one_kernel_is_not_stored(device, executor):
    def gates(a, b, bias, state):
        first, second = (a + b + bias).chunk(2, 1)
        return first.sigmoid() * state + second.tanh()

    args = [torch.randn(n, device=device, requires_grad=True) for n in ((512, 256), (512, 256), 256, (512, 128))]
    assert len(nvprims.explain(gates, *args, executor=executor).kernels) == 3


@pytest.mark.parametrize("rows", [8, 21])
def test_a_few_long_rows_share_their_columns_operands(run, rows):
    x, a, b, c = (torch.randn(2, n, 16392) for n in (rows, 1, 1, 1))
    (kernel,) = run(lambda x, a, b, c: (x - a) * b + c, x, a, b, c).kernels
    assert kernel.schedule.threads_y == 1 < kernel.schedule.unroll


def test_outer_products_of_one_factor_share_a_kernel(run):
    def fn(x, a, b):
        factor = F.softplus(x)[:, None]
        return factor * a, factor + b

    assert len(run(fn, torch.randn(5000), torch.randn(16), torch.randn(16)).kernels) == 1


def test_a_factor_is_stored_where_its_short_broadcast_lies_across_memory(run):
    report = run(lambda x, y: y.movedim(0, -1) * x.sin()[..., None], torch.randn(256, 16), torch.randn(32, 256, 16))
    assert len(report.kernels) == 2


@pytest.mark.parametrize("rows", [8, 16, 32, 64])
@pytest.mark.parametrize("reduction", [torch.sum, torch.argmax, torch.var])
def test_partial_results_merge_where_their_count_is_that_of_a_cats_rows(run, reduction, rows):
    def fn(x, a, b):
        total = reduction(x, 0)
        return torch.cat([total + a, total * b])

    run(fn, torch.randint(-3, 4, (2048, 256)).float(), torch.randn(rows, 256), torch.randn(rows, 256))


def test_a_few_bytes_are_not_worth_fusing_again(device, executor, monkeypatch):
    monkeypatch.setattr(plan, "choose_materialized", choose := Mock(wraps=plan.choose_materialized))
    x, y = (torch.ones(16, 512, device=device, requires_grad=True) for _ in range(2))
    report = nvprims.explain(recurrence(60), x, y, executor=executor)
    assert report.forward.kernels and report.backward.kernels and choose.call_count == 2
