"""Each GPU, driver and NVRTC get a route or advice. A stand-in for the driver shows what is asked of it."""

import contextlib
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch
from cuda.bindings import driver

from executors import torch_hooks
from executors.runtime import gpu, nvrtc, toolchain
from executors.runtime.toolchain import Route, ToolchainError, choose_route
from executors.target import BuildError, Code

ARCHITECTURES = {
    (12, 6): [(6, 0), (7, 0), (7, 5), (8, 0), (8, 6), (8, 9), (9, 0)],
    (13, 0): [(7, 5), (8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (12, 0)],
}
CODE = Code("kernel", "struct P { float* y; }; NV_KERNEL(32, 1) kernel(NV_PARAMS P p) { p.y[0] = 1; }", 32)


@pytest.mark.parametrize(
    ("capability", "driver_version", "release", "route"),
    [
        ((9, 0), (13, 0), (13, 0), Route((9, 0))),
        ((7, 0), (12, 2), (12, 6), Route((7, 0))),  # machine code needs only the driver's major release
        ((8, 9), (13, 1), (12, 6), Route((8, 9))),
        ((12, 1), (13, 0), (13, 0), Route((12, 0))),
        ((12, 0), (12, 8), (12, 6), Route((9, 0), as_ptx=True)),
        ((11, 0), (13, 0), (13, 0), Route((10, 0), as_ptx=True)),
    ],
)
def test_a_route_is_found(capability, driver_version, release, route):
    assert choose_route(capability, driver_version, release, ARCHITECTURES[release]) == route


@pytest.mark.parametrize(
    ("capability", "driver_version", "release", "advice"),
    [
        ((9, 0), (12, 4), (13, 0), r"release 580 or later.*pip install 'cuda-bindings==12.\*' 'nvidia-cuda-nvrtc-cu12"),
        ((8, 0), (11, 8), (12, 6), r"Install a driver for CUDA 12 \(release 525 or later\)$"),
        ((7, 0), (13, 0), (13, 0), "too old for NVRTC 13.0.*nvidia-cuda-nvrtc-cu12"),
        ((6, 0), (12, 6), (12, 6), "needs 7.0 or later"),
        ((10, 0), (12, 4), (12, 6), "Install a driver for CUDA 12.6"),
    ],
)
def test_without_a_route_the_error_says_what_to_install(capability, driver_version, release, advice):
    with pytest.raises(ToolchainError, match=advice):
        choose_route(capability, driver_version, release, ARCHITECTURES[release])


def test_nvrtc_has_the_major_version_of_the_bindings():
    assert nvrtc.version()[0] == toolchain.wanted_major() == int(metadata.version("cuda-bindings").split(".")[0])


class Machine:
    """Two GPUs, of which the first is current, in a thread that has no context yet."""

    def __init__(self):
        self.capability, self.version, self.failing = (9, 0), 99000, None
        self.contexts, self.images, self.current = [], [], 0

    def __getattr__(self, name):
        if not name.startswith("cu"):
            return getattr(driver, name)
        status = driver.CUresult.CUDA_ERROR_INVALID_VALUE if name == self.failing else driver.CUresult.CUDA_SUCCESS
        return lambda *args: (status, self.answer(name, *args))

    def answer(self, name, *args):
        if name == "cuDeviceGetAttribute" and "COMPUTE_CAPABILITY" in args[0].name:
            return self.capability[args[0].name.endswith("MINOR")]
        if name == "cuModuleLoadData":
            self.images.append(args[0])
        if name in ("cuCtxSetCurrent", "cuCtxPushCurrent"):
            self.contexts.append(args[0])
        if name == "cuCtxPopCurrent":
            self.contexts.pop()
        answers = {"cuDriverGetVersion": self.version, "cuCtxGetCurrent": len(self.contexts), "cuGetErrorString": b"no"}
        return answers.get(name, 1)

    @contextlib.contextmanager
    def device(self, index):
        previous, self.current = self.current, index
        yield
        self.current = previous


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    cuda = SimpleNamespace(
        init=lambda: None, device_count=lambda: 2, current_device=lambda: machine.current, device=machine.device
    )
    monkeypatch.setattr(gpu, "torch", SimpleNamespace(**vars(torch) | {"cuda": cuda}))
    monkeypatch.setattr(gpu, "driver", lambda: machine)
    monkeypatch.setattr(torch_hooks, "raw_stream_getter", lambda index: int)
    monkeypatch.setattr(torch_hooks, "allocator", lambda kind: lambda *layout: f"on cuda:{machine.current}")
    return machine


@pytest.mark.parametrize("call", ["cuModuleLoadData", "cuFuncSetAttribute"])
def test_a_failure_to_load_is_a_build_error(machine, call):
    machine.failing = call
    with pytest.raises(BuildError, match=f"could not load kernel .*300000 shared bytes.*{call}"):
        gpu._Gpu(0).build(Code(CODE.name, CODE.text, 32, shared_bytes=300_000))()


def test_loading_and_allocating_leave_the_current_device_alone(machine):
    second = gpu._Gpu(1)
    second.build(CODE)()
    assert machine.images[0].startswith(b"\x7fELF") and machine.contexts == []
    assert second.empty((0,), (1,), torch.float32) == "on cuda:1" and machine.current == 0


def test_a_gpu_newer_than_nvrtc_is_given_ptx(machine):
    machine.capability = (50, 0)
    target = gpu._Gpu(0)
    target.build(CODE)()
    assert b".entry kernel" in machine.images[0] and machine.images[0].endswith(b"\0")
    assert target.properties.capability == max(nvrtc.architectures())


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a driver")
def test_ptx_for_an_older_gpu_runs(monkeypatch):
    if gpu._driver_version() < nvrtc.version():
        pytest.skip("the driver cannot read this NVRTC's PTX")
    monkeypatch.setattr(toolchain, "choose_route", lambda *versions: Route((7, 5), as_ptx=True))
    target, y = gpu._Gpu(0), torch.zeros(1, device="cuda:0")
    target.build(CODE)().launch(1, y.data_ptr().to_bytes(8, "little"), target.stream())
    assert y.item() == 1 and target.properties.max_cluster == 1


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a driver")
def test_the_driver_refuses_too_much_shared_memory():
    target = gpu.gpu_target(0)
    with pytest.raises(BuildError, match="could not load"):
        target.build(Code(CODE.name, CODE.text, 32, shared_bytes=target.properties.shared_per_block + 1024))()
    assert torch.ones(1, device="cuda:0").item() == 1
