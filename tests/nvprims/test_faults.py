"""What goes wrong gives a clear error or a warning through every way in, and the next call works."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from executors.driver import generated
from executors.target import BuildError
from tests.nvprims.ways import WAYS, Way

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
INDEXING = {
    "index": lambda x, i: x[i] + 1,
    "embedding": lambda x, i: F.embedding(i, x) + 1,
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "cross_entropy": lambda x, i: F.cross_entropy(x[:2], i),
}


def python(script):
    root = Path(__file__).parents[2]
    return subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("case", INDEXING)
@pytest.mark.parametrize("name", WAYS)
def test_an_index_out_of_range_raises_and_the_next_call_works(name, case):
    fn, x = INDEXING[case], torch.randn(4, 4)
    way = Way(name, "emulator")
    fast = way(fn)
    for bad in (4, -5, 2**40):
        with pytest.raises(IndexError, match="out of range"):
            fast(x, torch.tensor([0, bad]))
    assert_close(fast(x, torch.tensor([0, 3])), fn(x, torch.tensor([0, 3])))
    assert way.kernels


@needs_gpu
@pytest.mark.parametrize("call", ["x[i] + 1", "x.index_add(0, i, x[:2])"])
@pytest.mark.gpu
def test_an_index_out_of_range_is_a_device_side_assert_as_in_eager(call):
    """That ends the CUDA context, hence a process of its own."""
    done = python(f"""if True:
        import torch, nvprims
        fast, x = nvprims.jit(lambda x, i: {call}, strict=True), torch.ones(4, 4, device="cuda")
        print(fast(x, torch.tensor([0, 3], device="cuda")).max().item(), flush=True)
        fast(x, torch.tensor([0, 2**40], device="cuda"))
        torch.cuda.synchronize()
    """)
    assert done.stdout.startswith("2.0") and done.returncode != 0, done.stderr
    assert "device-side assert" in done.stderr and "index out of range" in done.stdout + done.stderr, done.stderr


@needs_gpu
@pytest.mark.gpu
def test_out_of_memory_is_torch_s_error_and_the_next_call_works(way):
    fast, x = way(lambda a: a[:, None] * a + 1), torch.ones(2**19, device="cuda")  # a terabyte
    with pytest.raises(torch.OutOfMemoryError):
        fast(x)
    assert_close(fast(x[:4]), torch.full((4, 4), 2.0, device="cuda"))


@pytest.fixture
def broken_cosh(monkeypatch):
    def broken(kernel, target):
        code = replace(kernel.code, text=kernel.code.text.replace("cosh", "no_such_function"))
        return start_build(kernel._replace(code=code), target)

    start_build = generated._start_build
    monkeypatch.setattr(generated, "_start_build", broken)


@pytest.mark.gpu
def test_a_kernel_that_fails_to_compile_warns_once_and_updates_once(way, device, broken_cosh):
    fast, x = way(lambda a: a.add_(1).cosh()), torch.zeros(13, device=device)
    with pytest.warns(UserWarning, match="failed to compile") as caught:
        results = [fast(x), fast(x)]
    assert_close(results, [(x - 1).cosh(), x.cosh()])
    assert x.tolist() == [2] * 13
    (message,) = [str(each.message) for each in caught if "failed to compile" in str(each.message)]
    assert "no_such_function" in Path(message.rpartition(" ")[2]).read_text()
    way.must_fuse = False
    assert not way.kernels and "failed to compile" in way.unfused[0].reason


@pytest.mark.parametrize("name", WAYS)
@pytest.mark.gpu
def test_a_strict_run_raises_the_compiler_s_message(name, device, executor, broken_cosh):
    with pytest.raises(BuildError, match="no_such_function"):
        Way(name, executor, strict=True)(lambda a: a.cosh())(torch.zeros(17, device=device))


def test_a_second_process_compiles_nothing(device, executor, tmp_path, monkeypatch):
    monkeypatch.setenv("NVPRIMS_CACHE_DIR", str(tmp_path))
    script = f"""if True:
        import torch, nvprims
        from executors.runtime.builds import compile_count
        assert not torch.cuda.is_initialized()
        x = torch.ones(9, 43, device="{device}", requires_grad=True)
        block = lambda x: torch.nn.functional.dropout(x.sinh(), 0.1).softmax(-1).square().sum()
        nvprims.jit(block, executor="{executor}", strict=True)(x).backward()
        with nvprims.TorchRefsNvfuserMode(executor="{executor}", strict=True):
            block(x).backward()
        print(compile_count())
    """
    first, second = python(script), python(script)
    assert int(first.stdout or 0) > 0 and second.stdout == "0\n", first.stderr + second.stderr
