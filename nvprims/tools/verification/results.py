"""What `verify` returns, and how it prints."""

from dataclasses import dataclass, field

from executors.program import Kernel


@dataclass(frozen=True)
class Check:
    """Errors are relative L2 distances, the worst over the kernel's results. For integers, the share that differ."""

    kernel: Kernel
    backward: bool
    from_aten: float = 0.0
    from_float64: float = 0.0
    aten_from_float64: float = 0.0
    diverges: bool = False
    partial: bool = False  # it only accumulates, so it is judged with the kernel that finishes its work


@dataclass(frozen=True)
class Comparison:
    """A result, the gradients or an updated tensor beside the original function's, or a ref beside its operator."""

    subject: str
    distance: float
    allowed: float

    @property
    def diverges(self) -> bool:
        return self.distance > self.allowed


@dataclass(frozen=True, repr=False)
class Verification:
    """True if no kernel and no comparison diverges. It prints as a table."""

    checks: list[Check]  # one for each kernel, forward then backward
    comparisons: list[Comparison] = field(default_factory=list)
    uncompared: str = ""  # why the call's results could not be compared with the original function's

    @property
    def first_divergence(self) -> Check | None:
        return next((check for check in self.checks if check.diverges), None)

    def __bool__(self) -> bool:
        return self.first_divergence is None and not any(each.diverges for each in self.comparisons)

    def __str__(self) -> str:
        return "\n".join([*self._kernel_lines(), *self._comparison_lines()])

    __repr__ = __str__

    def _kernel_lines(self) -> list[str]:
        width = max([6, *(len(check.kernel.name) for check in self.checks)])
        lines = [f"{'':12}{'kernel':{width}}  {'vs aten':>9}  {'vs float64':>10}  {'aten vs float64':>15}"]
        for number, check in enumerate(self.checks):
            errors = f"{check.from_aten:9.1e}  {check.from_float64:10.1e}  {check.aten_from_float64:15.1e}"
            verdict = "  DIVERGES" if check.diverges else ""
            errors = "judged with the kernel that finishes it" if check.partial else errors + verdict
            half = "backward" if check.backward else "forward"
            lines.append(f"{number:<3}{half:9}{check.kernel.name:{width}}  {errors}")
        if (first := self.first_divergence) is None:
            return [*lines, "no kernel diverges"]
        lines.append(f"the first to diverge is kernel {self.checks.index(first)}, {first.kernel.name}")
        return [*lines, *(f"  from {location}" for location in first.kernel.locations)]

    def _comparison_lines(self) -> list[str]:
        lines = [
            f"{each.subject} DIVERGES from the original: by {each.distance:.1e}, where {each.allowed:.1e} is allowed"
            for each in self.comparisons
            if each.diverges
        ]
        if self.uncompared:
            return [*lines, f"the results were not compared with the original function's, as {self.uncompared}"]
        worst = max((each.distance for each in self.comparisons), default=0.0)
        return lines or [f"the call agrees with the original function, within {worst:.1e}"]
