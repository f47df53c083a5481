"""A function that the mode has handed to `jit`. The user did not ask for that, so it is taken back where it fails."""

from collections.abc import Callable
from typing import Any

from executors.options import Options
from nvprims import torch_hooks
from nvprims.function.jitted import Jitted

CALLS_PER_TRACE = 256  # that earn a function one more call that traces


class Declined(Exception):
    """`jit` would run the whole call eagerly. Nothing of it has run. Without a reason, the next may fare better."""


class Handover(Jitted):
    """It takes as its first argument the module or the closure that it works for, and so holds none.

    Once it has a `refusal`, it is called no more. `patience` is how many calls may trace before that.
    """

    def __init__(self, function: Callable[..., Any], options: Options, patience: int, uses_dynamo: bool) -> None:
        super().__init__(function, options)
        self.refusal = ""
        self._patience, self._uses_dynamo = patience, uses_dynamo
        self._allowance: float = patience

    def repeat(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        """The call's result if the latest entry serves it, or else MISS. It captures no Python."""
        return self._latest(self.__wrapped__, args, kwargs)

    def review(self, traced: bool) -> None:
        """After a call that has returned."""
        self._allowance = min(self._patience, self._allowance + (-1 if traced else 1 / CALLS_PER_TRACE))
        if self._allowance <= 0:
            self.refusal = "it had to be traced again and again"

    @torch_hooks.hidden_from_dynamo
    def _search(self, args: tuple, kwargs: dict, out: Any) -> Any:
        if self._uses_dynamo and torch_hooks.inside_data_parallel():
            return self._run_captured("only Dynamo cuts a graph where DDP can begin to send gradients", args, kwargs)
        return super()._search(args, kwargs, out)

    def _run_captured(self, reason: str, args: Any, kwargs: Any) -> Any:
        if not self._uses_dynamo:
            raise Declined(reason)
        return super()._run_captured(reason, args, kwargs)

    def _run_eagerly(self, reason: str, args: Any, kwargs: Any, warns: bool) -> Any:
        raise Declined(reason if warns else "")

    def _note_eager(self, reason: str, warns: bool) -> None:
        self.refusal = reason
        super()._note_eager(reason, warns=False)
