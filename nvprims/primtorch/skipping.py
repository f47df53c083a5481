"""`skip_ops`: which calls the user wants left as they are."""

import threading
from collections.abc import Collection, Iterable
from typing import Any

from torch.overrides import TorchFunctionMode, resolve_name


class Skips(TorchFunctionMode):
    """Names are those of torch functions, ATen operators and prims. Only as a mode does it see the first kind."""

    def __init__(self, skip_ops: Iterable[str]) -> None:
        super().__init__()
        if isinstance(skip_ops, str):
            raise TypeError(f"skip_ops takes a collection of names, as in skip_ops=[{skip_ops!r}]")
        self.names = frozenset(skip_ops)
        for name in self.names:
            if not isinstance(name, str):
                raise TypeError(f"skip_ops takes names such as 'torch.sin' or 'prims.sin.default', not {name!r}")
        self._prims = {name.split(".")[1] for name in self.names if name.startswith("prims.")}
        self._thread = threading.local()

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if resolve_name(func) not in self.names:
            return func(*args, **(kwargs or {}))
        outer, self._thread.inside = getattr(self._thread, "inside", False), True
        try:
            return func(*args, **(kwargs or {}))
        finally:
            self._thread.inside = outer

    def cover(self, op: Any, prim_names: Collection[str]) -> bool:
        """Whether this call, of an operator or of none, which uses these prims, is to be skipped."""
        return (
            getattr(self._thread, "inside", False)
            or (op is not None and (str(op) in self.names or str(op.overloadpacket) in self.names))
            or not self._prims.isdisjoint(prim_names)
        )
