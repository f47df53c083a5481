import pytest

from tests.nvprims.ways import WAYS, Way


@pytest.fixture(params=WAYS)
def way(request, executor):
    """The test fails if no kernel ran, as a fallback gives the right values too."""
    way = Way(request.param, executor)
    yield way
    assert way.kernels or not way.reports or not way.must_fuse, "no kernel ran"
