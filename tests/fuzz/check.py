"""Checks a program against eager. For a long run: `python -m tests.fuzz.check FIRST_SEED COUNT`."""

import random
import sys
import traceback
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest import mock

import torch

import nvprims
from executors.scheduling.heuristics import choose
from executors.scheduling.tuning import Tuning
from tests.fuzz.programs import random_program, random_resizings

# Each pushes small tensors into the schedules that large ones get.
FORCINGS = {
    "default": None,
    "registers": Tuning(),
    "shared": Tuning(register_row=32),
    "cluster": Tuning(register_row=32, shared_bytes=512, shared_threads=32),
    "stream": Tuning(register_row=32, stream_threads=32, stream_bytes=32),
    "loops": Tuning(
        threads=64, loop_rows=64, column_threads_x=8, column_threads=64, row_bytes=16, pack=8, pack_bytes=64
    ),
}


@contextmanager
def forced(name):
    if name == "default":
        yield
        return

    def forced_choice(problem, device):
        few = replace(device, multiprocessors=2 if name == "loops" else device.multiprocessors)
        return choose(problem, replace(few, shared_per_block=0) if name == "stream" else few, FORCINGS[name])

    with (
        mock.patch("executors.driver.jobs.choose", forced_choice),
        mock.patch("executors.passes.thresholds.LARGE", 64),
        mock.patch("executors.fusion.domain.LONG_RUN", 32),
        mock.patch.multiple("executors.fusion.stage", _MANY_POINTS=64, _MUCH_WORK=4),
        mock.patch.multiple("executors.passes.scans", _ALONG=(4, 16), _ACROSS=(64, 4)),
    ):
        yield


def _in_mode(fn, executor):
    def run(*args):
        with nvprims.TorchRefsNvfuserMode(executor=executor, min_bytes=0):
            return fn(*args)

    return run


def _with_gradients(fn):
    def run(*args):
        results = fn(*args)
        outputs = [y for y in results if y.requires_grad]
        if not outputs:
            return results, ()
        cotangents = [(torch.arange(y.numel(), device=y.device) % 3 - 1).to(y.dtype).view(y.shape) for y in outputs]
        return results, torch.autograd.grad(
            outputs, [x for x in args if x.requires_grad], cotangents, allow_unused=True
        )

    return run


def _compare(got, expected, epsilon, scale, layout, in_float64):
    """Inexact results may also differ by as much as eager's own rounding errors, which cancellation can magnify."""
    if got is None or expected is None:
        assert all(x is None or not x.any() for x in (got, expected))
        return
    if expected.is_floating_point() and expected.numel():
        scale = max(scale, expected.double().nan_to_num(0, 0, 0).abs().max().item())
    slack = 8 * epsilon * scale if expected.is_floating_point() else 0
    if slack and not torch.allclose(got, expected, rtol=0, atol=slack, equal_nan=True):
        slack += 4 * (expected - in_float64()).nan_to_num(0, 0, 0).abs().max().item()
    torch.testing.assert_close(got, expected, rtol=0, atol=slack, equal_nan=True)
    if layout and expected.numel():
        assert all(n == 1 or a == b for n, a, b in zip(got.shape, got.stride(), expected.stride())), "strides differ"


def check(program, way, forcing, device, executor, resizings=(), dynamic=None):
    """One compiled function serves the program and then its `resizings`."""
    fn = program.function()
    if way == "jit":
        compiled = _with_gradients(nvprims.jit(fn, executor=executor, strict=True, dynamic=dynamic))
    else:
        compiled = _in_mode(_with_gradients(fn), executor)
    for each in (program, *resizings):
        try:
            _check_call(each, compiled, forcing, device)
        except Exception as failure:
            raise AssertionError(f"at the shapes {[shape for shape, *_ in each.inputs]}") from failure


def _check_call(program, compiled, forcing, device):
    expected_args, args = program.arguments(device), program.arguments(device)
    try:
        expected, expected_gradients = _with_gradients(program.function())(*expected_args)
    except RuntimeError:  # such as a saved tensor that was then overwritten
        return
    with forced(forcing):
        got, gradients = compiled(*args)

    def in_float64(position):
        wide_args = program.arguments(device, wide=True)
        results, wide_gradients = _with_gradients(program.function(wide=True))(*wide_args)
        return [*results, *wide_args, *wide_gradients][position]

    for k, (a, b) in enumerate(zip([*got, *args], [*expected, *expected_args], strict=True)):
        _compare(a, b, program.epsilon, program.scale, True, partial(in_float64, k))
    # A gradient adds up as many rounded terms as there are elements.
    spread = max(x.numel() for x in (*args, *got)) ** 0.5
    for k, (a, b) in enumerate(zip(gradients, expected_gradients, strict=True), len(got) + len(args)):
        _compare(a, b, max(program.epsilon, 2**-23), program.scale * spread, False, partial(in_float64, k))


def check_seed(seed, device, executor):
    chance = random.Random(seed)
    program = random_program(chance)
    way, forcing = "mode" if seed % 5 == 0 else "jit", list(FORCINGS)[seed % len(FORCINGS)]
    resizings = random_resizings(program, chance, 2 if way == "mode" else 6)
    try:
        check(program, way, forcing, device, executor, resizings, dynamic=seed % 7 > 1 or None)
    except AssertionError as failure:
        raise AssertionError(f"seed {seed}, {way}, {forcing}, {failure}: {program}") from failure.__cause__


def main(first, count):
    device, executor = ("cuda", "nvprims") if torch.cuda.is_available() else ("cpu", "emulator")
    failures = 0
    for seed in range(first, first + count):
        try:
            check_seed(seed, device, executor)
        except AssertionError as failure:
            failures += 1
            print(f"{failure}\n{''.join(traceback.format_exception(failure.__cause__, limit=-3))[-1200:]}", flush=True)
    print(f"fuzz: {count - failures} passed, {failures} failed")
    return failures


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])) > 0)
