"""Our packages have plain names, so a user's own `executors.py`, `refs.py` or `prims.py` may be found instead."""

from importlib.util import find_spec
from pathlib import Path

_MARKS = {"prims": "prim.py", "refs": "extension.py", "executors": "forwarding.py"}  # a file that only ours has


def _check(name: str, mark: str) -> None:
    try:
        spec = find_spec(name)
    except ValueError:  # something that is no real module has been put in `sys.modules`
        spec = None
    if spec is None or any(Path(folder, mark).exists() for folder in spec.submodule_search_locations or ()):
        return
    found = spec.origin or ", ".join(spec.submodule_search_locations or ())
    raise ImportError(
        f"nvprims cannot import its package {name!r}, because {found} shadows it. Rename that, or move it into a "
        "package of your own.",
        name=name,
    )


for _name, _mark in _MARKS.items():
    _check(_name, _mark)
