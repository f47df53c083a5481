"""Programs around which a compiler goes wrong without a word agree with eager through every way in."""

import contextlib

import pytest
import torch

from refs.torch_hooks import RELEASE
from tests.nvprims.faults import eager_parity, python_state, surroundings  # noqa: F401  they fill `CASES`
from tests.nvprims.faults.harness import CASES
from tests.nvprims.ways import WAYS, Way

# `torch.compile(backend="eager")` fails these too, so no backend can pass them.
DYNAMO_FAILS = {
    "lru_tensor": "Dynamo ignores the cache and calls the function",
    "fx_module": "Dynamo does not notice that a graph was edited",
    "unused_result_of_a_custom_function": "Dynamo traces a custom backward once, with a tensor for every cotangent",
}
if RELEASE < (2, 13):
    DYNAMO_FAILS |= {
        "class_counter": "Dynamo does not guard a number that is read from a class",
        "property_setter": "Dynamo does not call the setter",
    }


class Compile:
    """What a case is given. `block()` surrounds a call with its backward, and may be nested."""

    def __init__(self, way):
        self.way, self.inside = way, False

    def reset(self):
        if self.way.name == "backend":
            torch.compiler.reset()

    @contextlib.contextmanager
    def block(self):
        with contextlib.nullcontext() if self.inside else self.way.block():
            outer, self.inside = self.inside, True
            try:
                yield
            finally:
                self.inside = outer

    def __call__(self, fn):
        fast = self.way.wrap(fn)

        def call(*args):
            with self.block():
                return fast(*args)

        return call


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("way_name", WAYS)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.gpu
def test_it_agrees_with_eager(name, way_name, device, executor, request):
    case = CASES[name]
    if hasattr(case, "cpu_only") or hasattr(case, "asserts_on_device"):
        device, executor = "cpu", "emulator"
    elif hasattr(case, "gpu_only") and device == "cpu":
        pytest.skip("it needs a GPU")
    if way_name == "backend" and name in DYNAMO_FAILS:
        request.applymarker(pytest.mark.xfail(reason=DYNAMO_FAILS[name], raises=AssertionError))
    torch.manual_seed(0)
    with torch._dynamo.config.patch(recompile_limit=32):
        case(Compile(Way(way_name, executor)), device)
