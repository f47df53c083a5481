"""All the settings that a compile depends on. Every way in accepts the same names for them, old ones included."""

from dataclasses import dataclass
from typing import Any, Literal

_EXECUTORS = {
    "aten": "aten",
    "nvprims": "nvprims",
    "emulator": "emulator",
    "nvfuser": "nvprims",
    "strictly_nvfuser": "nvprims",
}


@dataclass(frozen=True)
class Options:
    executor: str = "nvprims"
    strict: bool = False
    numerics: Literal["default", "eager"] = "default"
    autotune: int | None = None  # how many schedules to try for each kernel: None for no tuning, 0 for all
    eager_masks: bool = False  # whether dropout draws as eager does even under the default numerics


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
