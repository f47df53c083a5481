"""Programs that tensor compilers get wrong agree with eager through the mode, with no fallback."""

import pytest

import nvprims
from tests.nvprims.pitfalls import CASES
from tests.nvprims.test_pitfalls import check


@pytest.mark.parametrize("name", CASES)
def test_mode(name, device, executor):
    def wrap(fn):
        def inside_mode(*args):
            with nvprims.TorchRefsNvfuserMode(executor=executor, strict=True):
                return fn(*args)

        return inside_mode

    check(name, device, wrap)
