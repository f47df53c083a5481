import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.fuzz.check import FORCINGS, check
from tests.fuzz.programs import random_program


@pytest.mark.parametrize("way", ["jit", "mode"])
@pytest.mark.parametrize("forcing", FORCINGS)
@settings(max_examples=15, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(program=st.randoms(note_method_calls=False).map(random_program))
def test_random_programs_agree_with_eager(program, way, forcing, device, executor):
    check(program, way, forcing, device, executor)
