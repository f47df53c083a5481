"""Times every candidate schedule of each workload's kernels, to check the heuristics' constants.

python tests/benchmarks/sweep.py [REGEX]
"""

import re
import sys

import more_workloads  # noqa: F401  (registers them)
import run
import torch
from workloads import WORKLOADS, Tensors

import nvprims
from executors.driver import autotune, compile


def show(jobs, target):
    times = autotune.time_jobs(jobs, target)
    print(f"  {jobs[0].problem.bytes_moved / 1e6:.0f} MB")
    for k in [0, *sorted(range(1, len(jobs)), key=times.__getitem__)[:4]]:
        schedule = jobs[k].schedule
        blocks = jobs[k].template.blocks
        print(f"    {times[k]:6.1f} us  {schedule}, {blocks} blocks, {schedule.resident} resident", flush=True)
    return times


if __name__ == "__main__":
    compile.tuner = lambda target, limit: autotune.tuner(target, limit, show)
    for name in filter(re.compile(sys.argv[1] if sys.argv[1:] else "").search, WORKLOADS):
        print(name)
        fn, args = WORKLOADS[name](Tensors("cuda"))
        run.step(nvprims.jit(fn, autotune=0), args, [])
        torch.cuda.synchronize()
