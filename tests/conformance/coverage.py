"""Counts the OpInfo entries that agree with eager, as refs and as kernels: `python -m tests.conformance.coverage`.

It runs them, and does not read the lists. An entry counts if every call passes, in float32, or in int64 where it has
no float32.
"""

import argparse

import torch

from tests.conformance.opinfo import OPS, SUITES

_TITLES = {"refs": "refs.TorchRefsMode(strict=True)", "kernels": "nvprims.jit(op, strict=True)"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", choices=_TITLES, help="count only one of the two")
    parser.add_argument("--samples", type=int, help="at most this many samples an entry, 0 for all")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--verbose", "-v", action="store_true", help="say why each other entry does not count")
    options = parser.parse_args()
    for suite in [options.suite] if options.suite else _TITLES:
        agree = total = 0
        for name, op in OPS.items():
            dtype = op.main_dtype(options.device)
            outcomes = SUITES[suite].outcomes(op, options.device, dtype, options.samples) if dtype else []
            failures = [outcome for outcome in outcomes if outcome]
            total += bool(outcomes)
            agree += bool(outcomes) and not failures
            if failures and options.verbose:
                print(f"  {name}, {len(failures)} of {len(outcomes)} calls: {failures[0].cause}: {failures[0].reason}")
        print(f"{agree} of {total} entries agree under {_TITLES[suite]} (torch {torch.__version__}, {options.device})")


if __name__ == "__main__":
    main()
