import gc
from unittest.mock import Mock

import pytest

from nvprims.calls.lock import compiling


@pytest.mark.parametrize(("objects", "collections"), [(100, 0), (100_000, 1)])
def test_only_a_large_compile_collects_what_it_made(objects, collections, monkeypatch):
    monkeypatch.setattr(gc, "collect", collect := Mock(wraps=gc.collect))
    with compiling():
        made = [[] for _ in range(objects)]
    assert len(made) == objects and collect.call_count == collections and gc.isenabled()
