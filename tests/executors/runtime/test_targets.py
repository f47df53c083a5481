"""Hand-written kernels. The sound ones run on the GPU too; the faulty ones are for the emulator to catch."""

import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
import scipy.special
import torch

from executors.runtime.emulator.target import KernelFault, emulator_target
from executors.runtime.gpu import gpu_target
from executors.target import BuildError, Code, Properties

KERNEL = """
struct Params {{ const {type}* x; {type}* y; }};
NV_KERNEL({threads}, 1) {attribute} kernel(NV_PARAMS Params p) {{
  NV_SHARED(shared);
  float* s = (float*)shared;
  const int t = threadIdx.x, i = blockIdx.x * {threads} + t;
  {type} v;
  nv::load_constant<sizeof v>(&v, p.x + i);
  {body}
  nv::store<sizeof v>(p.y + i, &v);
}}
"""


@pytest.fixture
def target(device):
    return gpu_target(0) if device == "cuda" else emulator_target()


def run(target, body, x, threads=64, cluster=1, shared=256):
    attribute = f"NV_CLUSTER({cluster})" if cluster > 1 else ""
    type = "double" if x.dtype == torch.float64 else "float"
    text = KERNEL.format(body=body, threads=threads, attribute=attribute, type=type)
    built = target.build(Code("kernel", text, threads, cluster, shared))()
    x = x.to(target.device)
    y = target.empty(tuple(x.shape), x.stride(), x.dtype)
    target.declare([x, y])
    built.launch(x.numel() // threads, struct.pack("PP", x.data_ptr(), y.data_ptr()), target.stream())
    return y.cpu()


def numbers(*shape):
    return torch.randint(-100, 100, shape, generator=torch.Generator().manual_seed(0)).float()


def test_shuffles_and_barriers_sum_a_row(target):
    body = """
    for (int m = 1; m < 32; m *= 2) v += __uint_as_float(nv::shuffle_xor(__float_as_uint(v), m));
    if (t % 32 == 0) s[t / 32] = v;
    nv::sync_block();
    v = s[0] + s[1];"""
    x = numbers(5, 64)
    assert torch.equal(run(target, body, x), x.sum(1, keepdim=True).expand_as(x))


def test_a_block_reads_its_peer(target):
    if target.properties.max_cluster < 2:
        pytest.skip("this GPU has no clusters")
    body = """
    s[t] = v;
    nv::cluster_arrive(); nv::cluster_wait();
    v = __uint_as_float(nv::load_peer((unsigned*)s + t, blockIdx.x % 2 ^ 1));
    nv::cluster_arrive(); nv::cluster_wait();"""
    x = numbers(3, 2, 64)
    assert torch.equal(run(target, body, x, cluster=2), x.flip(1))


def test_shared_memory_beyond_48_kilobytes_takes_an_async_copy(target):
    body = "nv::copy_async<4>(s + 15000 + t, p.x + (i ^ 1)); nv::commit(); nv::wait<0>(); v = s[15000 + t];"
    x = numbers(64, 2)
    assert torch.equal(run(target, body, x, shared=60 * 1024), x.flip(1))


def test_new_threads_can_build_and_launch(target):
    x = numbers(16, 4, 64)
    with ThreadPoolExecutor(4) as pool:
        assert torch.equal(torch.stack(list(pool.map(lambda part: run(target, "v += 1;", part), x))), x + 1)


def test_multiply_adds_are_not_contracted(target):
    x = torch.linspace(1, 2, 64)
    assert torch.equal(run(target, "v = v * v - 2;", x), x * x - 2)


@pytest.mark.parametrize(
    ("dtype", "body"),
    [
        (torch.float16, "v = nv::half_to_float(nv::floats_to_halves(0, v) >> 16);"),
        (torch.bfloat16, "v = __uint_as_float(nv::floats_to_bfloats(0, v));"),
    ],
)
def test_conversions_round_as_torch_does(target, dtype, body):
    x = (torch.arange(-(2**19), 2**19, dtype=torch.int32) << 12).view(torch.float32)  # has every tie
    found, expected = run(target, body, x, threads=1024, shared=0), x.to(dtype).float()
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("erfinv", "erfinv"),
        ("erfcinv", "erfcinv"),
        ("erfcx", "erfcx"),
        ("normcdfinv", "ndtri"),
        ("cyl_bessel_i1", "i1"),
    ],
)
def test_math_that_the_c_library_lacks(target, name, expected):
    sizes = torch.cat([torch.logspace(-300, 0, 16, dtype=torch.float64), torch.logspace(-2, 2, 14), torch.zeros(1)])
    x = torch.cat([sizes, -sizes, torch.tensor([1 - 2**-53, torch.nan], dtype=torch.float64)])
    wanted = torch.from_numpy(getattr(scipy.special, expected)(x.numpy()))
    torch.testing.assert_close(run(target, f"v = {name}(v);", x), wanted, rtol=1e-13, atol=0, equal_nan=True)


def test_a_build_error_has_the_compilers_log(target):
    with pytest.raises(BuildError, match="undeclared_thing"):
        run(target, "v = undeclared_thing;", numbers(64))


PEER = "nv::cluster_arrive(); nv::cluster_wait();"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("nv::load_constant<4>(&v, p.x + i + 1);", "out of bounds"),
        ("nv::store<4>(p.y + i - 1, &v);", "out of bounds"),
        ("nv::copy<4>(s + t + 1, &v);", "out of bounds.*shared memory"),
        ("nv::atomic_add(p.y + 128, v);", "out of bounds"),
        ("uint4 w; nv::load_constant<16>(&w, p.x + 1);", "misaligned"),
        ("*(uint4*)(s + 1) = {};", "misaligned"),
        ("float a[2] = {}; v = a[t];", "outside a local array"),
        ("s[t + 1] = v;", "outside shared memory"),
        ("s[t - 1] = v;", "before the start of its shared memory"),
        ("volatile float huge[1 << 20]; huge[0] = v;", "stack overflow"),
        ("if (t) nv::sync_block();", "never reach"),
        ("if (t) nv::sync_block(); else nv::sync_block();", "diverged"),
        ("if (t == 40) return; nv::shuffle_xor(0, 1);", "never reach"),
        ("nv::cluster_wait();", "without cluster_arrive"),
        ("nv::load_peer((unsigned*)s, 0);", "may not have started"),
        (PEER + "nv::load_peer((unsigned*)s, 0);", "may have exited"),
    ],
)
def test_the_emulator_reports_a_fault_and_goes_on(body, message):
    x = numbers(2, 64)
    with pytest.raises(KernelFault, match=message):
        run(emulator_target(), body, x, cluster=2)
    assert torch.equal(run(emulator_target(), "nv::sync_block();", x), x)


@pytest.mark.parametrize(
    "body",
    [
        "v = s[t];",
        "s[t] = v; v = s[t ^ 32];",
        "s[t] = v; nv::copy_async<4>(s + t, p.x + i); nv::commit(); nv::wait<1>(); v = s[t];",
        "if (t == 3) return;",
    ],
)
def test_the_emulator_poisons_what_is_not_yet_written(body):
    assert run(emulator_target(), body, numbers(2, 64)).isnan().any()


def test_a_failed_index_is_an_index_error():
    with pytest.raises(IndexError, match="out of range"):
        run(emulator_target(), "if (i == 70) nv::fail_index();", numbers(2, 64))


def test_the_emulator_keeps_to_the_properties_it_imitates():
    with pytest.raises(BuildError, match="2 blocks in a cluster"):
        run(emulator_target(Properties(capability=(8, 0), max_cluster=1)), "", numbers(2, 64), cluster=2)
    with pytest.raises(KernelFault, match="3 blocks in clusters of 2"):
        run(emulator_target(), "", numbers(3, 64), cluster=2)
