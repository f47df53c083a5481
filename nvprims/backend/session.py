"""What a caller that is above Dynamo, on this thread, asks of the graphs that run for it."""

import threading
from dataclasses import dataclass, field
from typing import Any

from nvprims.calls.reports import joined
from nvprims.capture.graph import Trace
from nvprims.reporting.report import Report


@dataclass
class Rehearsal:
    """What a call would run. During one, graphs are compiled afresh and write to no tensor of the user's."""

    reports: list[Report] = field(default_factory=list)
    traces: list[Trace] = field(default_factory=list)  # in the order of the call
    refusal: str = ""  # why something was not traced
    whole: bool = False  # whether one graph has all of the call, so that nothing needs its results

    @property
    def report(self) -> Report:
        return joined(self.reports)


class Rehearsed(BaseException):
    """Ends a rehearsal before Dynamo's code makes the function's writes to Python objects."""


class _Session(threading.local):
    ran: list[Any] | None = None  # gets each graph that runs
    rehearsal: Rehearsal | None = None
    watcher: Any = None  # a dispatch mode for what runs between graphs, which steps aside for them


session = _Session()
