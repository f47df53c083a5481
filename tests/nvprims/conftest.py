import pytest

from tests.nvprims.ways import WAYS, Way


@pytest.fixture(params=WAYS)
def way(request, executor):
    return Way(request.param, executor)
