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


def parse_options(executor: str, strict: bool = False, numerics: Any = "default", autotune: Any = None) -> Options:
    if not isinstance(executor, str) or executor not in _EXECUTORS:
        raise ValueError(f"unknown executor {executor!r}; choose one of {', '.join(_EXECUTORS)}")
    if numerics not in ("default", "eager"):
        raise ValueError(f"unknown numerics {numerics!r}; choose 'default' or 'eager'")
    if isinstance(autotune, bool):
        autotune = 10 if autotune else None
    if autotune is not None and (not isinstance(autotune, int) or autotune < 0):
        raise ValueError(f"autotune is True or a number of candidates (0 for all), not {autotune!r}")
    return Options(_EXECUTORS[executor], bool(strict) or executor == "strictly_nvfuser", numerics, autotune)
