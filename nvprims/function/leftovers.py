"""Sees what Dynamo leaves out of its graphs. A strict call runs each such operation as a kernel, or raises."""

import functools
from typing import Any

import torch

from executors.options import Options
from executors.program import Fallback, Unsupported
from nvprims import torch_hooks
from nvprims.backend.session import session
from nvprims.calls.cache import Entries
from nvprims.calls.entry import TraceFailed
from nvprims.capture.guards import MISS
from nvprims.capture.places import Unproven
from nvprims.reporting.fallbacks import report_of
from nvprims.reporting.report import Report
from refs.core.value import Untraceable, convert_leaves
from refs.torch_hooks import TorchDispatchMode
from refs.tracing.recorder import user_line

_BOOKKEEPING = ("detach", "alias", "lift_fresh", "empty", "empty_like", "empty_strided", "record_stream", "set_")


class Leftovers(TorchDispatchMode):
    def __init__(self, options: Options) -> None:
        super().__init__()
        self._options = options

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import Dynamo with this module

    def __enter__(self) -> "Leftovers":
        self._outer, session.watcher = session.watcher, self
        torch_hooks.push_mode(self)
        return self

    def __exit__(self, *exception: Any) -> None:
        torch_hooks.pop_mode(None)
        session.watcher = self._outer

    @torch_hooks.hidden_from_dynamo
    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if _computes(op, args):
            reads = torch.Tag.data_dependent_output in op.tags
            if not session.rehearsal:
                if reads:
                    raise Unsupported(f"a strict run cannot be traced: a tensor's data is read ({user_line()})")
                return _alone(op, self._options)(args, kwargs or {})
            reason = "a tensor's data is read" if reads else "Dynamo left it out of its graphs"
            session.rehearsal.reports.append(report_of(Fallback(str(op), reason, user_line())))
        return op(*args, **(kwargs or {}))


def _computes(op: Any, args: tuple) -> bool:
    """Dynamo itself passes floats in and out of graphs as 0-dim tensors."""
    if op.is_view or op.namespace == "profiler" or op.overloadpacket.__name__ in _BOOKKEEPING:
        return False
    first = args[0] if args else None
    if isinstance(first, torch.Tensor):
        return (first.ndim, first.dtype, first.device.type) != (0, torch.float64, "cpu")
    return op is not torch.ops.aten.scalar_tensor.default


class _Operator:
    examples = ()  # Dynamo has seen none of its arguments

    def __init__(self, op: Any) -> None:
        self.__qualname__, self._op = str(op), op

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._op(*args, **kwargs)


class _Alone(Entries):
    """One operator as a program of its own. It is called below autograd, which has done its part."""

    graph_break = None

    def __init__(self, op: Any, options: Options) -> None:
        super().__init__(options, from_dynamo=True)
        self._op = _Operator(op)

    def __call__(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        originals: dict[int, torch.Tensor] = {}

        def detached(tensor: torch.Tensor) -> torch.Tensor:
            alias = tensor.detach() if tensor.requires_grad else tensor
            originals[id(alias)] = tensor
            return alias

        call: Any = self._op, *convert_leaves((args, kwargs), torch.Tensor, detached), None
        try:
            result = self._run_cached(*call)
            result = self._run_new(*call) if result is MISS else result
        except TraceFailed as failure:
            raise failure.error from None
        except (Unproven, Untraceable) as refusal:
            raise Unsupported(f"a strict run cannot be traced: {refusal}") from refusal
        if session.ran is not None:
            session.ran.append(self)
        return convert_leaves(result, torch.Tensor, lambda tensor: originals.get(id(tensor), tensor))

    @property
    def report(self) -> Report:
        return self._report


_alone = functools.lru_cache(maxsize=256)(_Alone)
