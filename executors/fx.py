"""`execute` and `make_traced`, the ways in that primTorch had. A call is traced once for each description of it."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from executors.fx_programs import Programs
from executors.fx_signature import describe
from executors.names import parse_options
from executors.program import Options, Unsupported
from refs.core.torch_hooks import is_intercepted
from refs.core.value import Untraceable

MOST_ENTRIES = 512

_entries: OrderedDict[Hashable, Programs | str] = OrderedDict()  # a string says why the call runs eagerly
_lock = threading.RLock()


def execute(
    gm: torch.fx.GraphModule, *args: Any, executor: str = "aten", executor_parameters: Mapping[str, Any] | None = None
) -> Any:
    """Runs a `make_fx` graph. `"nvprims"` (or `"nvfuser"`) fuses what it can; `"strictly_nvfuser"` refuses the rest.

    Of `executor_parameters`, `use_python_fusion_cache=False` traces anew. All others are accepted and ignored.
    """
    options = parse_options(executor)
    if not isinstance(gm, torch.fx.GraphModule):
        raise TypeError(f"execute takes a GraphModule, as make_fx returns, not a {type(gm).__name__}")
    return _call(gm, args, {}, options, (executor_parameters or {}).get("use_python_fusion_cache", True))


def make_traced(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `f(*args, executor="aten", **kwargs)`, which runs `fn` as a prims graph on that executor."""

    @functools.wraps(fn, updated=())
    def traced(*args: Any, executor: str = "aten", **kwargs: Any) -> Any:
        return _call(fn, args, kwargs, parse_options(executor), True)

    return traced


def _call(fn: Any, args: tuple, kwargs: dict[str, Any], options: Options, cached: bool) -> Any:
    try:
        if is_intercepted():
            raise Untraceable("it is called under a dispatch mode or a torch.func transform")
        key, tensors = describe(fn, args, kwargs)
        with _lock:
            entry = _entries.get((options, key)) if cached else None
            if entry is None:
                entry = _compile(functools.partial(fn, *args, **kwargs), tensors, options)
                key, after = describe(fn, args, kwargs)  # as the next call will find what the function counts or logs
                if cached and list(map(id, after)) == list(map(id, tensors)):
                    _entries[options, key] = entry
                if len(_entries) > MOST_ENTRIES:
                    _entries.popitem(last=False)
    except Untraceable as refusal:
        entry = str(refusal)
    if isinstance(entry, Programs):
        return entry(tensors)
    if options.strict:
        raise Unsupported(f"a strict run cannot be traced: {entry}")
    return fn(*args, **kwargs)


def _compile(call: Callable[[], Any], tensors: list[torch.Tensor], options: Options) -> Programs | str:
    try:
        return Programs(call, tensors, options)
    except Untraceable as refusal:
        return str(refusal)
