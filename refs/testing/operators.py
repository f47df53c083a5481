"""What the suites need to know about an operator. An operator, device and dtype always give the same calls."""

import random
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from refs.testing.calls import Call, with_special_values
from refs.testing.expectations import DTYPES

Dtypes = Collection[torch.dtype] | Mapping[str, Collection[torch.dtype]]


@dataclass(frozen=True)
class Operator:
    """A function of tensors, and the calls to try it on. What `function` does eagerly defines the right result.

    `samples(device, dtype, requires_grad)` yields `Call`s, and `bad_samples(device)` those that should raise. Dtypes
    are one collection, or one each for "cpu" and "cuda".
    """

    name: str  # in test ids and in the lists
    function: Callable[..., Any]
    samples: Callable[[str, torch.dtype, bool], Iterable[Call]]
    dtypes: Dtypes = (torch.float32,)
    gradient_dtypes: Dtypes = ()
    bad_samples: Callable[[str], Iterable[Call]] | None = None
    in_place: Callable[..., Any] | None = None  # the variant that writes to its first argument
    supports_out: bool = False
    special_values: Callable[[Call], Call] | None = with_special_values  # None if NaN is not a legal input
    defines_values: bool = True  # False if its result is uninitialised
    mean_result: int | None = None  # which result is a running mean, and may be NaN in eager for an infinite input
    resizes_out_freely: bool = False  # whether the strides of an `out=` that it resizes are unspecified

    def __post_init__(self) -> None:
        if not self.name or "|" in self.name or self.name.startswith("#") or self.name != " ".join(self.name.split()):
            raise ValueError(f"{self.name!r} cannot name an operator in a list: leave out '|', '#' and line breaks")

    @classmethod
    def from_opinfo(cls, info: Any) -> "Operator":
        """From an entry like those of PyTorch's operator database."""

        def samples(device: str, dtype: torch.dtype, requires_grad: bool) -> Iterable[Call]:
            return map(_as_call, info.sample_inputs_func(info, device, dtype, requires_grad))

        def bad_samples(device: str) -> Iterable[Call]:
            return (_as_call(error.sample_input) for error in info.error_inputs_func(info, device))

        kinds = {kind.__name__ for kind in type(info).__mro__}
        special_values: Callable[[Call], Call] | None = None  # elsewhere eager may hang, or assert on the device
        if kinds & {"UnaryUfuncInfo", "BinaryUfuncInfo"}:
            special_values = partial(with_special_values, tensors=1 + ("BinaryUfuncInfo" in kinds), many=True)
        elif "ReductionOpInfo" in kinds:
            special_values = with_special_values
        devices = ("cpu", "cuda")
        return cls(
            info.full_name,
            info.op,
            samples,
            dtypes={device: info.supported_dtypes(device) for device in devices},
            gradient_dtypes={d: info.supported_backward_dtypes(d) for d in devices} if info.supports_autograd else (),
            bad_samples=bad_samples if info.error_inputs_func else None,
            in_place=info.inplace_variant,
            supports_out=info.supports_out,
            special_values=special_values,
        )

    def dtypes_on(self, device: str) -> list[str]:
        """In the lists' shorthand, which the other methods take too."""
        return _shorthand(self.dtypes, device)

    def main_dtype(self, device: str) -> str | None:
        """float32, or int64 for an operator that has none, or None."""
        return next((dtype for dtype in ("f32", "i64") if dtype in self.dtypes_on(device)), None)

    def is_differentiable(self, device: str, dtype: str) -> bool:
        return dtype in _shorthand(self.gradient_dtypes, device)

    def calls(self, device: str, dtype: str, limit: int, requires_grad: bool = False) -> list[Call]:
        """The first three samples, and a seeded choice of the rest. A limit of 0 is none."""
        _seed()
        found = self._checked(self.samples(device, getattr(torch, DTYPES[dtype]), requires_grad))
        later = random.Random(0).sample(found[3:], len(found[3:]))
        return (found[:3] + later)[: limit or None]

    def bad_calls(self, device: str) -> list[Call]:
        _seed()
        return self._checked(self.bad_samples(device)) if self.bad_samples else []

    def _checked(self, samples: Iterable[Call]) -> list[Call]:
        calls = list(samples)
        for call in calls:
            if not isinstance(call, Call):
                raise TypeError(f"a sample of {self.name} is a {type(call).__name__}; write it as Call.of(...)")
        return calls


def _shorthand(dtypes: Dtypes, device: str) -> list[str]:
    supported = dtypes.get(device, ()) if isinstance(dtypes, Mapping) else dtypes
    return [short for short, name in DTYPES.items() if getattr(torch, name) in supported]


def _as_call(sample: Any) -> Call:
    return Call((sample.input, *sample.args), dict(sample.kwargs))


def _seed() -> None:
    torch.manual_seed(0)
    random.seed(0)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(0)
