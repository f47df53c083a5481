import errno
import multiprocessing
import os
import subprocess
import sys
import threading
from unittest import mock

import pytest
import torch

from executors import events
from executors.runtime import builds, disk_cache, gpu, nvrtc
from executors.runtime.emulator import host_compiler

KERNEL = "struct P { float* y; }; NV_KERNEL(32, 1) kernel(NV_PARAMS P p) { p.y[0] = p.y[1] * p.y[2]; }"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NVPRIMS_CACHE_DIR", str(tmp_path))
    builds.forget_binaries()
    return disk_cache.cache_directory()


def compiles(key="key"):
    """How often a new process would compile to get the binary."""
    builds.forget_binaries()
    before = builds.compile_count()
    assert builds.start(key, lambda: key.encode() * 100)() == key.encode() * 100
    return builds.compile_count() - before


def test_the_disk_saves_a_compile_and_is_private(folder):
    assert [compiles(), compiles()] == [1, 0]
    assert [path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())] == [0, 0]


def test_a_build_in_progress_is_shared():
    go, before = threading.Event(), builds.compile_count()
    waits = [builds.start("key", lambda: go.wait() and b"binary") for _ in range(8)]
    go.set()
    assert {wait() for wait in waits} == {b"binary"}
    assert builds.compile_count() == before + 1


def test_listeners_hear_of_a_compile_and_not_of_a_hit(monkeypatch):
    monkeypatch.setattr(events.listening, "listeners", [listener := mock.Mock()])
    assert [compiles(), compiles(), listener.built.call_count] == [1, 0, 1]


def test_a_forked_child_finishes_a_build_that_its_parent_began():
    parent, go = os.getpid(), threading.Event()
    wait = builds.start("key", lambda: (os.getpid() != parent or go.wait()) and b"binary")
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(wait() != b"binary"), daemon=True)
    with builds._builds.lock:
        child.start()
    child.join(60)
    go.set()
    assert child.exitcode == 0 and wait() == b"binary"


def test_a_failed_build_is_tried_again():
    with pytest.raises(ZeroDivisionError):
        builds.start("key", lambda: 1 / 0)()
    assert builds.start("key", lambda: b"binary")() == b"binary"


@pytest.mark.parametrize("damage", [lambda entry: b"", lambda entry: entry[:-1], lambda entry: entry[:-1] + b"?"])
def test_a_damaged_entry_costs_one_compile(folder, damage):
    compiles()
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [compiles(), compiles()] == [1, 0]


def test_an_entry_is_good_only_under_its_own_key(folder):
    compiles("one")
    (folder / "one.kernel").rename(folder / "two.kernel")
    assert compiles("two") == 1


def test_a_folder_that_others_can_write_is_not_read(folder):
    compiles()
    folder.chmod(0o777)
    assert [compiles(), compiles()] == [1, 1]


def test_a_file_in_the_folders_place_costs_only_compiles(folder):
    folder.write_text("mine")
    assert [compiles(), compiles(), disk_cache.clear_cache(), folder.read_text()] == [1, 1, 0, "mine"]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_failed_write_leaves_nothing(folder, monkeypatch, code):
    def fail(*paths):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "replace", fail)
    assert [compiles(), compiles(), list(folder.iterdir())] == [1, 1, []]


def test_both_caches_are_bounded(monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 4000)
    monkeypatch.setattr(builds._builds.recent, "limit", 4)
    for i in range(40):
        builds.start(f"key{i}", lambda: bytes(300))()
    assert 0 < disk_cache.cache_info().bytes <= 4000
    disk_cache.clear_cache()
    assert [builds.start(key, lambda: b"again")() for key in ("key39", "key0")] == [bytes(300), b"again"]


def test_clearing_spares_other_files(folder):
    compiles()
    (folder / "notes.txt").write_text("mine")
    assert "1 kernels" in str(disk_cache.cache_info())
    assert disk_cache.clear_cache() == 1
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


def test_eight_processes_share_the_cache_while_one_is_killed():
    script = """if True:
        import os, runpy, sys
        cache = runpy.run_path(sys.argv[1])
        if sys.argv[2] == "0":
            os.replace = lambda *paths: os.kill(os.getpid(), 9)
        for i in range(100):
            assert cache["read"](str(i % 5)) in (None, bytes([i % 5]) * 50000)
            cache["write"](str(i % 5), bytes([i % 5]) * 50000)
    """
    processes = [subprocess.Popen([sys.executable, "-c", script, disk_cache.__file__, str(i)]) for i in range(8)]
    assert [process.wait() for process in processes] == [-9] + [0] * 7
    assert disk_cache.read("3") == bytes([3]) * 50000


@pytest.mark.parametrize("capability", [(7, 5), (8, 0), (9, 0)])
def test_nvrtc_needs_no_gpu_and_logs_registers(capability):
    cubin, log = nvrtc.compile_cubin(KERNEL, capability)
    assert cubin.startswith(b"\x7fELF") and "registers" in log


def test_a_cubins_key_covers_the_source_and_the_architecture():
    assert len({nvrtc.cubin_key(text, sm) for text in (KERNEL, KERNEL + " ") for sm in ((8, 0), (9, 0))}) == 4


def test_a_missing_compiler_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RuntimeError, match=r"install g\+\+"):
        host_compiler._compiler.__wrapped__()


def test_missing_bindings_say_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(RuntimeError, match="pip install .*nvidia-cuda-nvrtc"):
        nvrtc._library.__wrapped__()
    with pytest.raises(RuntimeError, match="pip install .*cuda-bindings"):
        gpu.driver.__wrapped__()


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a driver")
def test_a_missing_driver_says_what_to_install():
    with pytest.raises(RuntimeError, match="driver for CUDA 1[23]|not compiled with CUDA"):
        gpu.gpu_target(0)
