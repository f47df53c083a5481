import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.fuzz import autograd_uses, python_state
from tests.fuzz.check import FORCINGS, check, check_seed
from tests.fuzz.programs import Program, random_program


@pytest.mark.parametrize("way", ["jit", "mode"])
@pytest.mark.parametrize("forcing", FORCINGS)
@settings(max_examples=12, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(program=st.randoms(note_method_calls=False).map(random_program))
def test_random_programs_agree_with_eager(program, way, forcing, device, executor):
    check(program, way, forcing, device, executor)


@pytest.mark.parametrize("seed", [*range(24), 10499])  # which raises a sum's rounding to a high power
def test_random_programs_agree_with_eager_as_their_shapes_change(seed, device, executor):
    check_seed(seed, device, executor)


def test_divisions_by_symbolic_sizes_do_not_nest_without_end(device, executor):
    source = """def f(x):
    diagonal = torch.stack([x, -x], 1).flip(0).diagonal(0, 1, 3)
    twice = diagonal.transpose(2, 1).sub_(1).transpose(1, 2).sub_(1)
    return F.layer_norm(twice, twice.shape[-1:], eps=1) * diagonal, twice"""
    programs = [Program([((n, 24, 2), "float32", "dense", 536, False, True)], source, 5.0, 2**-23) for n in (4, 33)]
    check(programs[0], "jit", "default", device, executor, programs[1:], dynamic=True)


def test_the_fields_of_one_accumulator_stay_in_one_kernel(device, executor):
    source = """def f(x, y):
    narrow = x.float()
    normal = (narrow - narrow.mean()) * (narrow.var(correction=0) + 1).rsqrt() * x
    return y.logsumexp(2).select(1, 3), normal, torch.cat([x.flip(3), x.flip(3) * narrow], 3)"""
    inputs = [
        ((12, 8, 32, 33), "float64", "strided", 499, False, True),
        ((1, 130, 130), "float64", "permuted", 906, False, True),
    ]
    check(Program(inputs, source, 9.0, 2**-23), "mode", "registers", device, executor)


def test_random_python_state_is_followed():
    assert sum(python_state.check(seed, "emulator") > 0 for seed in range(12)) > 8


@pytest.mark.parametrize("seed", range(40))
def test_random_uses_of_autograd_agree_with_eager(seed, device, executor):
    with_kernels = seed < 4
    way = autograd_uses.check_seed(seed, device, executor if with_kernels else "aten")
    assert way.kernels or not with_kernels
