"""Compiles a call to look at it, as `explain` and `verify` do. Nothing is cached, and no tensor changes."""

import copy
from dataclasses import replace
from typing import Any

import torch

from executors.options import Options
from executors.program import Fallback
from nvprims import torch_hooks
from nvprims.backend.session import Rehearsal, Rehearsed, session
from nvprims.calls.entry import TraceFailed, compile_call
from nvprims.calls.lock import compiling
from nvprims.capture.places import NotYet, Unproven
from nvprims.function.dynamo import Capture, NotCaptured
from nvprims.reporting.fallbacks import name_of, report_of
from refs.core.value import Untraceable
from refs.torch_hooks import tree_leaves


def rehearse(fn: Any, args: tuple, kwargs: dict[str, Any], options: Options) -> Rehearsal:
    """What `fn(*args, **kwargs)` would run under `jit`, by either path."""
    options = replace(options, strict=False)
    if other := torch_hooks.interception():
        return _refused(fn, f"it is called under {other}")
    try:
        traces: list[Any] = []
        with compiling():
            return Rehearsal([compile_call(fn, args, kwargs, options, False, traces.append).report], traces)
    except (NotYet, TraceFailed) as refusal:
        return _refused(fn, str(refusal))
    except (Unproven, Untraceable) as refusal:
        reason = str(refusal)
    try:
        rehearsal = _through_dynamo(fn, args, kwargs, options, whole=True)
    except NotCaptured:
        try:  # a later graph is found only by running the earlier ones, and the Python between them
            rehearsal = _through_dynamo(*_copies(fn, args, kwargs), options, whole=False)
        except Exception as failure:
            return _refused(fn, f"{reason}, and a trial call raised {type(failure).__name__}: {failure}")
    return rehearsal if rehearsal.traces else _refused(fn, reason)


def _refused(fn: Any, reason: str) -> Rehearsal:
    return Rehearsal([report_of(Fallback(f"all of {name_of(fn)}", reason))], refusal=reason)


def _through_dynamo(fn: Any, args: tuple, kwargs: dict[str, Any], options: Options, whole: bool) -> Rehearsal:
    rehearsal, outer = Rehearsal(whole=whole), session.rehearsal
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        session.rehearsal = rehearsal
        with torch.random.fork_rng(gpus):
            Capture(options, whole)(fn, args, kwargs, [])
    except Rehearsed:
        pass
    finally:
        session.rehearsal = outer
    return rehearsal


def _copies(fn: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, tuple, dict[str, Any]]:
    """Of the module or the object whose method is called, and of the arguments. Parameters are shared."""
    owner = getattr(fn, "__self__", fn)
    parts = [owner, *tree_leaves((args, kwargs))]
    tensors = [part for part in parts if isinstance(part, torch.Tensor)]
    tensors += [p for part in parts if isinstance(part, torch.nn.Module) for p in part.parameters()]
    memo = {id(t): t if isinstance(t, torch.nn.Parameter) else torch_hooks.copy_like(t) for t in tensors}
    return copy.deepcopy((fn, args, kwargs), memo)
