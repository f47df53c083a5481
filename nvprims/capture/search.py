"""The bookkeeping of a search through Python objects, in which an attribute is followed once some code names it."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from nvprims.capture.places import Place, Unproven, literal

Follow = Callable[[str, bool], None]  # takes an attribute's name, and whether the user's code names it


class Search:
    def __init__(self) -> None:
        self.places: list[Place] = []
        self.names: dict[str, bool] = {}  # each attribute that code reads, and whether the user's code does
        self.probed: set[str] = set()  # those that `getattr` or `hasattr` may find missing
        self.queue: deque[Place] = deque()
        self._owners: list[Follow] = []
        self._pending: deque[str] = deque()

    def add(self, parent: Place, step: str, value: Any, name: str = "", exposed: bool | None = None) -> Place:
        place = Place(parent, step, value, name)
        place.exposed = parent.exposed if exposed is None else exposed
        self.queue.append(place)
        return place

    def item(self, parent: Place, key: Any, exposed: bool | None = None) -> Place:
        return self.add(parent, f"{{}}[{literal(key)}]", parent.value[key], key if type(key) is str else "", exposed)

    def keep(self, place: Place) -> Place:
        """Lists a place that is only tested, or only leads to others."""
        self.places.append(place)
        return place

    def learn(self, names: Iterable[str], by_user: bool = True, probed: bool = False) -> None:
        for name in names:
            if name not in self.names or (by_user and not self.names[name]) or (probed and name not in self.probed):
                self.names[name] = by_user or self.names.get(name, False)
                self.probed.update([name] if probed else ())
                self._pending.append(name)

    def watch(self, follow: Follow) -> None:
        """Calls `follow` for every name, known by now or learnt later. It may hear of one more than once."""
        self._owners.append(follow)
        for name, by_user in list(self.names.items()):
            follow(name, by_user)

    def close(self) -> None:
        self._owners.clear()

    def next_place(self) -> Place | None:
        while self._pending and not self.queue:
            name = self._pending.popleft()
            for follow in list(self._owners):
                follow(name, self.names[name])
        return self.queue.popleft() if self.queue else None


def refusal(place: Place, what: str) -> Unproven:
    return Unproven(f"{place.name!r} is {what}" if place.name else f"the function reaches {what}")
