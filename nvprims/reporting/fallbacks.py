"""Makes it heard when PyTorch runs a whole function or graph."""

import sys
import warnings
from typing import Any

from executors import events
from executors.options import Options
from executors.program import Fallback, Unsupported
from nvprims import torch_hooks
from nvprims.reporting.report import Report
from refs.tracing.recorder import user_line


def name_of(fn: Any) -> str:
    return getattr(fn, "__qualname__", type(fn).__name__)


def report_of(*fallbacks: Fallback) -> Report:
    report = Report()
    report.forward.fallbacks += fallbacks
    return report


def warn(fallback: Fallback, heard: set[str]) -> None:
    """Warns at the user's line, unless `heard` says that this reason was given before."""
    if fallback.reason not in heard:
        heard.add(fallback.reason)
        where = fallback.location or user_line()
        message = f"nvprims runs {fallback.operation} eagerly: {fallback.reason}"
        events.log.info("%s (%s)", message, where)
        file, _, line = where.rpartition(":")
        warnings.warn_explicit(message, UserWarning, file or sys.argv[0], int(line or 0), "nvprims")


def ran_eagerly(name: str, reason: str, heard: set[str] | None) -> Report:
    """Tells of one call of a whole function. With `heard` None it does not warn."""
    fallback = Fallback(f"all of {name}", reason, user_line())
    if heard is not None:
        warn(fallback, heard)
    events.fell_back(fallback)
    return report_of(fallback)


def intercepted(name: str, other: str, options: Options, heard: set[str]) -> Report:
    """Tells of a call that runs eagerly so that something else, a mode for one, sees each of its operations."""
    if torch_hooks.only_shapes_wanted() or torch_hooks.under_own_mode():
        return report_of(Fallback(f"all of {name}", f"it is called under {other}"))
    if options.strict:
        raise Unsupported(f"a strict run cannot be fused under {other}")
    return ran_eagerly(name, f"it is called under {other}", heard)
