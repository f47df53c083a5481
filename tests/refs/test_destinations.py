"""A write that eager refuses is refused, and one that it accepts is made."""

import pytest
import torch

import nvprims
import refs

OVERLAPPING = {
    "shifted out": lambda x: torch.sin(x[:-1], out=x[1:]),
    "second operand": lambda x: torch.add(x[0], x[1], out=x.view(-1)[6:10]),
    "transposed": lambda x: x.add_(x.T),
    "own row": lambda x: x.sub_(x[0]),
    "copy": lambda x: x[1:].copy_(x[:-1]),
    "cat": lambda x: torch.cat([x[:1], x[1:2]], out=x[:2]),
    "gather": lambda x: torch.gather(x, 0, torch.zeros_like(x, dtype=torch.int64), out=x),
}
ALLOWED = {
    "same view": lambda x: torch.add(x, x[:], out=x),
    "other rows": lambda x: x[:2].add_(x[2:]),
    "other columns": lambda x: x[:, :2].mul_(x[:, 2:]),
    "fill with an own element": lambda x: x.fill_(x[1, 1]),
    "masked fill with an own element": lambda x: x.masked_fill_(x > 7, x[1, 1]),
    "wider": lambda x: torch.add(x, 1, out=torch.empty_like(x, dtype=torch.float64)),
    "magnitude": lambda x: torch.abs(x * 1j, out=torch.empty_like(x)),
    "certain draws": lambda x: torch.bernoulli(x.sign(), out=x.long()),
    "truth in bytes": lambda x: torch.any(x, 0, out=x.new_empty(4, dtype=torch.uint8)),
}
WRONG_DTYPE = {
    "neg": lambda x: torch.neg(x, out=x.double()),
    "abs": lambda x: torch.abs(x, out=x.double()),
    "mm": lambda x: torch.mm(x, x, out=x.double()),
    "amax": lambda x: torch.amax(x, 0, out=x[0].double()),
    "any": lambda x: torch.any(x, 0, out=x[0].double()),
    "max": lambda x: torch.max(x, 0, out=(x[0].clone(), x[0].int())),
}


@pytest.fixture(params=["mode", "traced"])
def ours(request):
    def under_mode(function):
        def run(x):
            with refs.TorchRefsMode(strict=True):
                return function(x)

        return run

    return under_mode if request.param == "mode" else lambda function: nvprims.jit(function, executor="aten")


@pytest.fixture
def x(device):
    return torch.arange(16.0, device=device).view(4, 4)


@pytest.mark.parametrize("name", [*OVERLAPPING, *WRONG_DTYPE])
def test_a_destination_that_eager_refuses_is_refused(name, ours, x):
    function, before = (OVERLAPPING | WRONG_DTYPE)[name], x.clone()
    for run in (function, ours(function)):
        with pytest.raises(RuntimeError, match="single memory location" if name in OVERLAPPING else None):
            run(x)
        assert torch.equal(x, before)


@pytest.mark.parametrize("name", ALLOWED)
def test_a_destination_that_eager_accepts_is_written(name, ours, x):
    copy = x.clone()
    torch.testing.assert_close((ours(ALLOWED[name])(x), x), (ALLOWED[name](copy), copy))


def test_direct_calls_check_their_destinations(x):
    with pytest.raises(RuntimeError, match="single memory location"):
        refs.sin(x[:-1], out=x[1:])
    with pytest.raises(RuntimeError, match="single memory location"):
        refs.add_(x, x.T)
    with pytest.raises(RuntimeError, match="dtype"):
        refs.floor(x, out=x.double())


def test_multinomial_looks_at_its_destination_before_its_probabilities(device):
    with refs.TorchRefsMode(strict=True), pytest.raises(RuntimeError, match="Long tensor out"):
        torch.multinomial(torch.zeros(2, device=device), 2, out=torch.zeros(2, device=device))


FACTORIES = {
    "rand": lambda out: torch.rand(40, out=out),
    "normal": lambda out: torch.normal(1.0, 2.0, (40,), out=out),
    "fftfreq": lambda out: torch.fft.fftfreq(40, 0.3, out=out),
    "rfftfreq": lambda out: torch.fft.rfftfreq(78, 0.3, out=out),
    "hann_window": lambda out: torch.ops.aten.hann_window.out(40, out=out),
}


@pytest.mark.parametrize("name", FACTORIES)
def test_a_factory_computes_in_the_dtype_and_on_the_device_of_its_destination(name, device):
    out = torch.zeros(40, dtype=torch.float64, device=device)
    with refs.TorchRefsMode(strict=True):
        FACTORIES[name](out)
    assert (out != out.float()).sum() > 20
