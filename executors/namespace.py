"""The globals of generated Python. No object is written into its text: each gets a name."""

from typing import Any


class Namespace:
    def __init__(self, scope: dict[str, Any]) -> None:
        self.scope = scope
        self._names: dict[int, str] = {}

    def constant(self, value: Any) -> str:
        if value is None or type(value) in (bool, int):
            return repr(value)
        name = self._names.setdefault(id(value), f"c{len(self._names)}")
        self.scope[name] = value
        return name

    @property
    def has_constants(self) -> bool:
        return bool(self._names)
