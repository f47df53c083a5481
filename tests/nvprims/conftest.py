import pytest

from nvprims.calls import stored
from tests.nvprims.ways import WAYS, Way


@pytest.fixture(params=WAYS)
def way(request, executor):
    """The test fails if no kernel ran, as a fallback gives the right values too."""
    way = Way(request.param, executor)
    yield way
    assert way.kernels or not way.reports or not way.must_fuse, "no kernel ran"


@pytest.fixture(autouse=True)
def own_traces(monkeypatch):
    """No test finds a trace that another has stored. The kernels stay in the shared cache."""
    entries = {}
    monkeypatch.setattr(stored, "disk_cache", type("Disk", (), {"read": entries.get, "write": entries.__setitem__}))
    return entries
