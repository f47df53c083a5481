"""Completes templates to a source file: helpers, the parameter struct, and the kernel's heading."""

import functools
import struct
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import NamedTuple

import torch

from executors.cuda.kernel import Template
from executors.cuda.parameters import Parameter
from executors.scheduling.heuristics import ceil_power
from executors.scheduling.schedule import Schedule
from executors.target import Code
from executors.torch_hooks import outside_modes

OPTIONAL_HEADERS = ("float8", "reductions", "scans", "random", "atomics", "special", "fragments")
_HEADERS = ("numbers", "float8", "vectors", *OPTIONAL_HEADERS[1:])  # in the order of their inclusion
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


class _Argument(NamedTuple):
    """The kernel's one argument."""

    types: str  # C++ that defines them
    declaration: str
    opening: str  # statements that define `p` and `block` from it
    format: str
    parameters: list[Parameter]


def _declaration(field: Parameter, overwritten: Collection[str]) -> str:
    if field.name in overwritten:
        return f"  {field.type.removeprefix('const ')} {field.name};  // a result may be stored over it\n"
    return f"  {field.type} {field.name};\n"


def _one_job(fields: list[Parameter], overwritten: Collection[str], reverses_blocks: bool) -> _Argument:
    types = "struct alignas(8) Params {\n" + "".join(_declaration(field, overwritten) for field in fields) + "};"
    block = "gridDim.x - 1 - blockIdx.x" if reverses_blocks else "blockIdx.x"
    format = "".join(field.format for field in fields)
    format += "x" * (-struct.calcsize(f"={format}") % 8)
    return _Argument(types, "Params p", f"  const unsigned block = {block};", format, fields)


def _many_jobs(jobs: Sequence[Template], fields: list[list[Parameter]], overwritten: Collection[str]) -> _Argument:
    """The parameters of each job and its first block, in arrays that a binary search can go through."""
    one, room = _one_job(fields[0], overwritten, False), ceil_power(len(jobs))
    types = f"{one.types}\nstruct Jobs {{\n  Params params[{room}];\n  unsigned first_block[{room}];\n}};"
    starts = [Parameter("", "", "I", "number", sum(job.blocks for job in jobs[:k])) for k in range(room)]
    unused = struct.calcsize(f"={one.format}") * (room - len(jobs))
    format = f"{one.format * len(jobs)}{unused}x{room}I"
    parameters = [field for own in fields for field in own] + starts
    return _Argument(types, "Jobs jobs", _FIND_JOB.format(half=room // 2), format, parameters)


def _preamble(template: Template) -> list[str]:
    """The index types, the headers that the template needs, and its users' functions."""
    index = template.parameters.index_type
    return [
        f"using Index = {index};\nusing Unsigned = unsigned {index};\n",
        *(_header(name) for name in _HEADERS if name in template.headers or name not in OPTIONAL_HEADERS),
        *(f"namespace {space} {{\n{prim.cuda_source}\n}}\n" for prim, space in template.custom.items()),
    ]


def complete(
    name: str, schedule: Schedule, jobs: Sequence[Template], overwritten: Collection[str] = ()
) -> KernelSource:
    """One kernel for templates of the same text. If there are several, each block finds which one it belongs to.

    `overwritten` names the operands' fields that may point to the same memory as a result's.
    """
    first = jobs[0]
    varying = [len(set(values)) > 1 for values in zip(*(job.parameters.sizes for job in jobs))]
    resolved = [job.parameters.resolve(job.text, varying) for job in jobs]
    body, fields = resolved[0]
    if len(jobs) == 1:
        reverses_blocks = schedule.backwards and not first.loops  # a loop over rows reverses them itself
        argument = _one_job(fields, overwritten, reverses_blocks)
    else:
        argument = _many_jobs(jobs, [own for _, own in resolved], overwritten)
    attributes = f"NV_KERNEL({schedule.threads}, {schedule.blocks_per_sm})"
    if schedule.cluster > 1:
        attributes += f" NV_CLUSTER({schedule.cluster})"
    lines = [*_preamble(first), f"{argument.types}\n", f"{attributes} {name}(NV_PARAMS {argument.declaration}) {{"]
    if first.shared_bytes or first.names_shared:
        lines.append("  NV_SHARED(shared);")
    lines += [argument.opening, body, "}\n"]
    code = Code(name, "\n".join(lines), schedule.threads, schedule.cluster, first.shared_bytes)
    return KernelSource(code, f"={argument.format}", argument.parameters, sum(job.blocks for job in jobs))
