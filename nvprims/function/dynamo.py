"""Hands a call that the quick path cannot prove to Dynamo, whose graphs run through the backend.

Dynamo keeps its cache, its count of compiles and its memory of changing sizes on code objects. So each capture enters
through a code object of its own, and uses none of the room that a user's own `torch.compile` of the function needs.
"""

import builtins
import inspect
import itertools
import types
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from executors.cache import BoundedCache
from executors.options import Options
from nvprims import torch_hooks
from nvprims.backend.entry_points import CompiledGraph
from nvprims.backend.session import session
from nvprims.calls.lock import compiling
from nvprims.function.blind_spots import BlindSpots
from nvprims.function.corrections import corrected
from nvprims.function.leftovers import Leftovers

_numbers = itertools.count()
_shared = BoundedCache(256)  # the layers of a model have one `forward`, and so one capture


class NotCaptured(Exception):
    """Dynamo cannot make one graph of a function. Nothing has run."""


def _call(fn: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    return fn(*args, **kwargs)


@torch_hooks.skipped_by_dynamo
def _call_and_look(entry: Callable[..., Any], fn: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, bool, bool]:
    """What `torch.compile` returns puts autocast back as it was, so this tells how the function left it."""
    return entry(fn, args, kwargs), torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")


class Capture:
    def __init__(self, options: Options, whole: bool = False) -> None:
        """With `whole`, a function that does not make one graph is not captured."""
        self._options, self._whole = options, whole
        self._start()

    def _start(self) -> None:
        """With nothing in Dynamo's cache."""
        name = f"call_{next(_numbers)}"
        scope = {"__name__": __name__, "__builtins__": vars(builtins)}
        self._entry = types.FunctionType(_call.__code__.replace(co_name=name), scope, name)

        def backend(graph: GraphModule, example_inputs: Any, **keywords: Any) -> CompiledGraph:
            return CompiledGraph(graph, self._options)

        with compiling(), torch_hooks.validation_kept():  # the first imports Dynamo
            self.blind_spots = BlindSpots()
            settings: dict[str, Any] = {"options": {"guard_filter_fn": self.blind_spots.review}}
            if "isolate_recompiles" in inspect.signature(torch.compile).parameters:
                settings["isolate_recompiles"] = True
            self._compiled = torch.compile(
                _call_and_look, backend=backend, dynamic=self._options.dynamic, fullgraph=self._whole, **settings
            )
            self._failed: list[types.CodeType] = []  # Python runs these, and so raises eager's error if there is one
            context = partial(corrected, self._note_seeding, bool(self._options.strict))
            torch_hooks.adapt_frame_compiler(self._compiled, context, None if self._whole else self._note_failure)

    def __call__(self, fn: Any, args: tuple, kwargs: dict[str, Any], ran: list[Any]) -> Any:
        """Appends each graph that runs to `ran`."""
        if self.blind_spots.is_stale():
            self._start()
        outer, failures, refused = session.ran, len(self._failed), self.blind_spots.refused
        try:
            session.ran = ran
            if not self._options.strict and not session.rehearsal:
                return self._run(fn, args, kwargs)
            with Leftovers(self._options):
                return self._run(fn, args, kwargs)
        except Exception as failure:
            if self._whole and isinstance(failure, torch_hooks.dynamo_errors()):
                raise NotCaptured(_first_line(failure)) from failure
            if len(self._failed) > failures:  # the call was bad, and a good one deserves another attempt
                for code in self._failed[failures:]:
                    torch_hooks.forget_frames(code)
                del self._failed[failures:]
                self.blind_spots.refused = refused
            raise
        finally:
            session.ran = outer

    def _run(self, fn: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        result, on_cpu, on_gpu = self._compiled(self._entry, fn, args, kwargs)
        torch.set_autocast_enabled("cpu", on_cpu)
        torch.set_autocast_enabled("cuda", on_gpu)
        return result

    def _note_seeding(self) -> None:
        """Code that seeds counts on the numbers that follow, which eager code elsewhere may draw again."""
        self._options = replace(self._options, eager_masks=not self._options.strict)

    def _note_failure(self, code: types.CodeType, failure: Exception) -> None:
        self._failed.append(code)
        self.blind_spots.refused = f"Dynamo failed: {_first_line(failure)}"


def _first_line(failure: Exception) -> str:
    return str(failure).strip().partition("\n")[0] or type(failure).__name__


def capture_for(fn: Any, options: Options) -> Capture:
    function = getattr(fn, "__func__", fn)
    key = getattr(function, "__code__", None), options
    if key[0] is None:
        return Capture(options)
    return _shared.get(key) or _shared.store(key, Capture(options))
