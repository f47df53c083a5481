"""The private parts of torch that this package needs."""

import functools
import importlib
import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes


@contextmanager
def _quiet() -> Iterator[None]:
    """Torch logs the traceback of each rule that raises. Our callers handle the exception."""
    logger, thread = logging.getLogger(FakeTensorMode.__module__), threading.get_ident()

    def is_from_elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread

    logger.addFilter(is_from_elsewhere)
    try:
        yield
    finally:
        logger.removeFilter(is_from_elsewhere)


@contextmanager
def fake_tensors(symbolic: bool) -> Iterator[None]:
    """Inside, operations only work out their results' metadata, whatever modes and autocast are on outside.

    For `symbolic` sizes, torch's rules in Python go before those in C++, which mostly take plain ones.
    """
    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch.no_grad(),
        torch._C._EnablePythonDispatcher() if symbolic else nullcontext(),
        _quiet(),
        FakeTensorMode(allow_fallback_kernels=False) as mode,
    ):
        mode.cache_enabled = False  # its keys take only torch's own symbolic sizes
        yield


@functools.cache
def enable_symbolic_numbers() -> None:
    """`SymInt` gets its arithmetic only when this module is imported."""
    importlib.import_module("torch.fx.experimental.sym_node")


def named_arguments(op: Any, args: Sequence, keywords: Any) -> dict[str, Any]:
    """Those of a call of an overload, by the names in its schema. `keywords` is a dict, or its items."""
    return dict(zip((argument.name for argument in op._schema.arguments), args)) | dict(keywords)
