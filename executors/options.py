"""All the settings that a compile depends on. Every way in accepts the same names for them, old ones included."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

_EXECUTORS = {
    "aten": "aten",
    "nvprims": "nvprims",
    "emulator": "emulator",
    "nvfuser": "nvprims",
    "strictly_nvfuser": "nvprims",
}

ExecutorName = Literal["nvprims", "emulator", "aten", "nvfuser", "strictly_nvfuser"]
Numerics = Literal["default", "eager"]
Strictness = bool | Literal["fusible"]


@dataclass(frozen=True)
class Options:
    """Released pickles hold only the fields of their day, so every field needs a default."""

    executor: str = "nvprims"
    strict: Strictness = False
    numerics: Numerics = "default"
    autotune: int | None = None  # how many schedules to try for each kernel: None for no tuning, 0 for all
    dynamic: bool | None = None  # whether sizes are symbolic: None once they have changed
    cuda_graphs: bool | None = None  # whether to replay through CUDA graphs: None where that pays
    eager_masks: bool = False  # whether dropout draws as eager does even under the default numerics
    persistent: bool = False  # whether plans are kept on disk
    deterministic: bool = False  # as `torch.use_deterministic_algorithms`

    def with_torch_settings(self) -> "Options":
        """With the settings of torch's that planning depends on, as they are now. Planning reads no others."""
        deterministic = torch.are_deterministic_algorithms_enabled()
        return self if deterministic == self.deterministic else replace(self, deterministic=deterministic)

    def refuses(self, library: bool) -> bool:
        """Whether leaving an operation to PyTorch is an error. `library` says that it is a library call."""
        return self.strict is True or (self.strict == "fusible" and not library)


def parse_options(
    executor: str = "nvprims",
    strict: Any = False,
    numerics: Any = "default",
    autotune: Any = None,
    dynamic: Any = None,
    cuda_graphs: Any = None,
) -> Options:
    if not isinstance(executor, str) or executor not in _EXECUTORS:
        raise ValueError(f"unknown executor {executor!r}; choose one of {', '.join(_EXECUTORS)}")
    if numerics not in ("default", "eager"):
        raise ValueError(f"unknown numerics {numerics!r}; choose 'default' or 'eager'")
    if isinstance(autotune, bool):
        autotune = 10 if autotune else None
    if autotune is not None and (not isinstance(autotune, int) or autotune < 0):
        raise ValueError(f"autotune is True or a number of candidates (0 for all), not {autotune!r}")
    for name, value in (("dynamic", dynamic), ("cuda_graphs", cuda_graphs)):
        if value is not None and not isinstance(value, bool):
            raise ValueError(f"{name} is True, False or None, not {value!r}")
    if executor == "strictly_nvfuser" or strict != "fusible":
        strict = bool(strict) or executor == "strictly_nvfuser"
    return Options(_EXECUTORS[executor], strict, numerics, autotune, dynamic, cuda_graphs)
