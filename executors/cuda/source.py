"""Completes templates to a source file: helpers, the parameter struct, and the kernel's heading."""

import functools
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files

import torch

from executors.cuda.kernel import Template
from executors.cuda.parameters import Parameter, SizeHistory
from executors.scheduling.heuristics import ceil_power
from executors.scheduling.schedule import Schedule
from executors.target import Code
from executors.torch_hooks import outside_modes

# Each header that not every kernel needs, by a word in the kernels that do.
_OPTIONAL = {
    "float8": "nv::e[45]m", "reductions": "nv::(combine|Scan)", "scans": "nv::Scan", "random": "nv::uniform",
    "atomics": "nv::atomic_", "special": "nv::(igamma|recurrence)",
}  # fmt: skip
_HISTORY = SizeHistory()
_FIND_JOB = """\
  unsigned job = 0;
  #pragma unroll
  for (int step = {half}; step > 0; step /= 2) job += blockIdx.x >= jobs.first_block[job + step] ? step : 0;
  const Params& p = jobs.params[job];
  const unsigned block = blockIdx.x - jobs.first_block[job];"""


@dataclass(frozen=True)
class KernelSource:
    """`format` packs `parameters`, in order, into the kernel's one argument."""

    code: Code
    format: str
    parameters: list[Parameter]
    blocks: int


@functools.cache
def _header(name: str) -> str:
    text = files("executors.cuda").joinpath("include", f"{name}.cuh").read_text()
    if name != "float8":
        return text
    with outside_modes():
        overflowed = torch.full((), 1000.0, device="cpu").to(torch.float8_e4m3fn).float()
        return f"#define NV_E4M3_SATURATES {int(not overflowed.isnan())}\n{text}"


def struct_bytes(template: Template) -> int:
    """The most that its parameters can take up."""
    parameters = template.parameters
    return struct.calcsize("=" + "".join(field.format for field in parameters.fields)) + 8 * len(parameters.sizes) + 16


def complete(name: str, schedule: Schedule, jobs: Sequence[Template], remember: bool = True) -> KernelSource:
    """One kernel for templates of the same text. If there are several, each block finds which one it belongs to."""
    first = jobs[0]
    varying = (_HISTORY if remember else SizeHistory()).varying(first.text, [job.parameters.sizes for job in jobs])
    resolved = [job.parameters.resolve(job.text, varying) for job in jobs]
    body, fields = resolved[0]
    layout = "".join(field.format for field in fields)
    layout += "x" * (-struct.calcsize(f"={layout}") % 8)
    struct_text = "struct alignas(8) Params {\n" + "".join(f"  {field.type} {field.name};\n" for field in fields) + "};"
    parameters = [field for _, own in resolved for field in own]
    blocks = sum(job.blocks for job in jobs)
    if len(jobs) == 1:
        reverse = schedule.backwards and "turn" not in body  # a loop over rows reverses them itself
        argument, opening = "Params p", f"  const unsigned block = {'gridDim.x - 1 - ' * reverse}blockIdx.x;"
    else:
        room = max(ceil_power(len(jobs)), 2)
        struct_text += f"\nstruct Jobs {{\n  Params params[{room}];\n  unsigned first_block[{room}];\n}};"
        starts = [sum(job.blocks for job in jobs[:k]) for k in range(room)]
        parameters += [Parameter("", "", "I", "number", start) for start in starts]
        layout = f"{layout * len(jobs)}{struct.calcsize(f'={layout}') * (room - len(jobs))}x{room}I"
        argument, opening = "Jobs jobs", _FIND_JOB.format(half=room // 2)
    index = first.parameters.index_type
    optional = [header for header, word in _OPTIONAL.items() if re.search(word, struct_text + body)]
    cluster = f" NV_CLUSTER({schedule.cluster})" if schedule.cluster > 1 else ""
    parts = [
        f"using Index = {index};\nusing Unsigned = unsigned {index};\n",
        *(_header(header) for header in ("numbers", *(["float8"] if "float8" in optional else []), "vectors")),
        *(_header(header) for header in optional if header != "float8"),
        *(f"namespace {space} {{\n{prim.cuda_source}\n}}\n" for prim, space in first.custom.items()),
        f"{struct_text}\n",
        f"NV_KERNEL({schedule.threads}, {schedule.blocks_per_sm}){cluster} {name}(NV_PARAMS {argument}) {{",
        *(["  NV_SHARED(shared);"] if "shared" in body else []),
        f"{opening}\n{body}\n}}\n",
    ]
    code = Code(name, "\n".join(parts), schedule.threads, schedule.cluster, first.shared_bytes)
    return KernelSource(code, f"={layout}", parameters, blocks)
