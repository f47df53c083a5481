"""The suites: which check each runs, and on what by default."""

import warnings
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

import torch

from refs.testing import checks, meta_checks
from refs.testing.expectations import DTYPES, Outcome
from refs.testing.operators import Operator


@dataclass(frozen=True)
class Suite:
    name: str
    check: Callable[[Operator, str, str, int], Iterable[Outcome]]  # of an operator, device, dtype and limit on samples
    dtypes: tuple[str, ...]  # in a sliced run; "main" is float32, or int64 for an operator that has none
    samples: int  # likewise
    share: float  # of its tests that a sliced run takes
    applies: Callable[[Operator, str, str], bool] = lambda op, device, dtype: True

    def dtypes_for(self, op: Operator, device: str, chosen: Collection[str] | None = None) -> list[str]:
        wanted = {op.main_dtype(device) if dtype == "main" else dtype for dtype in chosen or self.dtypes}
        return [dtype for dtype in op.dtypes_on(device) if dtype in wanted and self.applies(op, device, dtype)]

    def outcomes(self, op: Operator, device: str, dtype: str, limit: int | None = None) -> list[Outcome]:
        with warnings.catch_warnings(), torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            warnings.simplefilter("ignore")
            return list(self.check(op, device, dtype, self.samples if limit is None else limit))


def has_errors(op: Operator, device: str, dtype: str) -> bool:
    """Bad samples bring their own dtypes, so they are tried under one."""
    return op.bad_samples is not None and dtype == (op.main_dtype(device) or op.dtypes_on(device)[0])


def _has_destinations(op: Operator, device: str, dtype: str) -> bool:
    return op.supports_out or op.in_place is not None


SUITES = {
    suite.name: suite
    for suite in (
        Suite("refs", checks.refs, tuple(DTYPES), samples=12, share=0.15),
        Suite("destinations", checks.destinations, ("i64", "f32"), samples=4, share=0.15, applies=_has_destinations),
        Suite("errors", checks.errors, ("main",), samples=0, share=1, applies=has_errors),
        Suite("gradients", checks.gradients, ("f64",), samples=8, share=0.3, applies=Operator.is_differentiable),
        Suite("kernels", checks.kernels, ("i64", "bf16", "f32"), samples=5, share=0.08),
        Suite(
            "kernel_gradients",
            checks.kernel_gradients,
            ("f32",),
            samples=4,
            share=0.04,
            applies=Operator.is_differentiable,
        ),
        Suite("meta", meta_checks.meta, ("main",), samples=6, share=0.2),
        Suite("dispatch_meta", meta_checks.dispatch_meta, ("main",), samples=6, share=0.2),
    )
}
