"""The names by which users choose an executor, old ones included. Every way in accepts the same."""

from typing import Any

from executors.program import Options

_EXECUTORS = {
    "aten": "aten",
    "nvprims": "nvprims",
    "emulator": "emulator",
    "nvfuser": "nvprims",
    "strictly_nvfuser": "nvprims",
}


def parse_options(executor: str, strict: bool = False, numerics: Any = "default") -> Options:
    if not isinstance(executor, str) or executor not in _EXECUTORS:
        raise ValueError(f"unknown executor {executor!r}; choose one of {', '.join(_EXECUTORS)}")
    if numerics not in ("default", "eager"):
        raise ValueError(f"numerics must be 'default' or 'eager', not {numerics!r}")
    return Options(_EXECUTORS[executor], bool(strict) or executor == "strictly_nvfuser", numerics)
