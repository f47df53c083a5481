import pytest
import torch
import torch.nn.functional as F

import nvprims
from executors.runtime import nvrtc
from tests.fuzz.products import agree, is_generated, planned_for

HEADS, GROUPS, HEAD, ROOM = 4, 2, 32, 200
WIDTH = HEADS * HEAD


def floats(*shape, scale=1.0):
    return torch.randn(shape, dtype=torch.float64) * scale


def caches():
    return floats(1, GROUPS, ROOM, HEAD), floats(1, GROUPS, ROOM, HEAD)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def attend(q, keys, values, position):
    """As Hugging Face's models do: the cache is repeated for each head, and masked."""
    keys, values = (t[:, :, None].expand(-1, -1, HEADS // GROUPS, -1, -1).flatten(1, 2) for t in (keys, values))
    mask = torch.arange(keys.shape[2], device=q.device) <= position[:, None]
    return F.scaled_dot_product_attention(q, keys, values, mask[None, None])


def layer(x, position, cos, sin, keys, values, qkv, out, scales):
    projected = F.linear(F.rms_norm(x, (WIDTH,), eps=1e-5), qkv).unflatten(-1, (-1, HEAD)).transpose(1, 2)
    q, k, v = projected.split([HEADS, GROUPS, GROUPS], 1)
    q, k = (t * cos[position] + torch.cat([-t.chunk(2, -1)[1], t.chunk(2, -1)[0]], -1) * sin[position] for t in (q, k))
    keys.index_copy_(2, position, k)
    values.index_copy_(2, position, v)
    return x + F.linear(attend(q, keys, values, position).transpose(1, 2).flatten(2), out.to(x.dtype)) * scales


def layer_arguments(queries=1):
    angles, out = floats(ROOM, HEAD), torch.randint(-127, 128, (WIDTH, WIDTH), dtype=torch.int8)
    qkv = floats(WIDTH + 2 * GROUPS * HEAD, WIDTH, scale=0.1)
    position = torch.arange(150, 150 + queries)
    return floats(1, queries, WIDTH), position, angles.cos(), angles.sin(), *caches(), qkv, out, floats(WIDTH) / 1000


@pytest.mark.parametrize(("dtype", "queries"), [(torch.bfloat16, 1), (torch.float16, 5), (torch.float32, 1)])
def test_the_rotary_embedding_and_the_cache_updates_are_part_of_attention(dtype, queries, device, executor):
    report = agree(layer, layer_arguments(queries), dtype, device, executor)
    assert [is_generated(kernel) for kernel in report.kernels] == [True] * 3 and not report.fallbacks


def test_verify_checks_each_generated_kernel(device, executor):
    arguments = [t.to(device, torch.bfloat16 if t.is_floating_point() else t.dtype) for t in layer_arguments()]
    verification = nvprims.verify(layer, *arguments, executor=executor)
    assert verification and [is_generated(check.kernel) for check in verification.checks] == [True] * 3


def masked(q, keys, values, bias):
    return F.scaled_dot_product_attention(q, keys, values, bias)


@pytest.mark.parametrize("low", [-torch.inf, torch.finfo(torch.bfloat16).min])
def test_padding_and_a_masked_tail_are_never_used(low, device, executor):
    q, keys, values = (t.to(device, torch.bfloat16) for t in (floats(1, GROUPS, 1, HEAD), *caches()))
    bias = q.new_full((1, 1, 1, ROOM), low)
    bias[..., 40:60] = 0
    expected = masked(q, keys, values, bias)
    keys[:, :, :32] = values[:, :, :32] = keys[:, :, 64:] = values[:, :, 64:] = torch.nan
    got = nvprims.jit(masked, executor=executor)(q, keys, values, bias)
    torch.testing.assert_close(got, expected, atol=1e-2, rtol=1e-2)


def test_what_a_boolean_mask_becomes_for_cudnn_hides_keys_too(device, executor):
    def by_cudnn(q, keys, values, mask):
        bias = torch.where(mask, 0.0, torch.scalar_tensor(-65504.0, dtype=q.dtype, device=q.device))
        bias = bias.expand(1, GROUPS, 1, ROOM)
        return torch.ops.aten._scaled_dot_product_cudnn_attention(q, keys, values, bias, False)[0]

    q, keys, values = (t.to(device, torch.bfloat16) for t in (floats(1, GROUPS, 1, HEAD), *caches()))
    mask = (torch.arange(ROOM, device=device) < 60)[None, None, None]
    expected = masked(q, keys, values, mask)
    keys[:, :, 64:] = values[:, :, 64:] = torch.nan
    got = nvprims.jit(by_cudnn, executor=executor)(q, keys, values, mask)
    torch.testing.assert_close(got, expected, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("low", [-65536, -1e9])
def test_a_large_score_makes_up_for_a_low_bias(low, device, executor):
    keys, values = (t.to(device, torch.bfloat16) for t in caches())
    q, bias = keys.new_ones(1, GROUPS, 1, HEAD), keys.new_zeros(1, 1, 1, ROOM)
    bias[..., 64:], keys[:, :, 150] = low, -low
    got = nvprims.jit(masked, executor=executor)(q, keys, values, bias)
    torch.testing.assert_close(got, values[:, :, 150:151])


def test_the_lowest_bias_on_every_key_hides_none(device, executor):
    q, keys, values = (t.to(device, torch.bfloat16) for t in (floats(1, GROUPS, 1, HEAD), *caches()))
    got = nvprims.jit(masked, executor=executor)(q, keys, values, q.new_full((1, 1, 1, ROOM), torch.finfo(q.dtype).min))
    torch.testing.assert_close(got, values.mean(2, keepdim=True), atol=1e-2, rtol=1e-2)


def test_a_query_that_comes_from_the_updated_cache_sees_the_update(device, executor):
    def own_query(keys, values, new, position):
        keys[:, :, position] = new
        return F.scaled_dot_product_attention(keys[:, :, 9:10], keys, values)

    tensors = *caches(), floats(1, GROUPS, 1, HEAD), torch.tensor([9])
    assert is_generated(agree(own_query, tensors, torch.float16, device, executor).kernels[-1])


def test_a_position_beyond_the_cache_is_an_error():
    arguments = [t.half() if t.is_floating_point() else t for t in layer_arguments(5)]
    arguments[1] += ROOM
    with pytest.raises(IndexError):
        nvprims.jit(layer, executor="emulator")(*arguments)


def test_the_counters_of_all_layers_advance_in_one_launch_at_the_end(device, executor):
    def two_layers(q, keys, values, first, second):
        for counter in (first, second):
            q = attend(q, keys, values, counter)
            counter += 1
        return q

    tensors = floats(1, HEADS, 1, HEAD), *caches(), torch.tensor([20]), torch.tensor([30])
    report = agree(two_layers, tensors, torch.float16, device, executor)
    assert [is_generated(kernel) for kernel in report.kernels] == [True, True, False]


def test_a_growing_cache_is_traced_once_and_its_projections_are_still_generated(device, executor):
    def step(x, weight, keys):
        q = F.linear(x, weight).view(1, HEADS, 1, HEAD)
        keys = torch.cat([keys, q], 2)
        return F.scaled_dot_product_attention(q, keys, keys), keys

    x, weight, keys = (
        t.to(device).float() for t in (floats(WIDTH), floats(WIDTH, WIDTH) / 9, floats(1, HEADS, 5, HEAD))
    )
    fast = nvprims.jit(step, executor=executor)
    for _ in range(2):
        _, keys = fast(x, weight, keys)
    with nvprims.record() as report:
        for _ in range(20):
            expected = step(x, weight, keys)
            _, keys = got = fast(x, weight, keys)
            torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)
    assert report.traces == report.builds == 0 and any(map(is_generated, report.kernels))


@pytest.mark.parametrize(
    ("planned", "capability"), [("a T4", (7, 5)), ("no clusters", (8, 6)), ("as it is", (9, 0)), ("as it is", (12, 0))]
)
def test_the_kernels_compile_for_each_generation_without_spills(planned, capability):
    if capability not in nvrtc.architectures():
        pytest.skip("this NVRTC does not know the architecture")
    with planned_for(planned):
        report = agree(layer, layer_arguments(), torch.float16, "cpu", "emulator")
    assert [is_generated(kernel) for kernel in report.kernels] == [True] * 3
    for kernel in report.kernels:
        assert " 0 bytes spill stores" in nvrtc.compile_cubin(kernel.source, capability)[1]
