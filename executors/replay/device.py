"""What replay needs from a device that can record launches and run them again."""

from collections.abc import Callable
from typing import Any, Protocol

from executors.target import Target


class CaptureError(RuntimeError):
    """Some work could not be recorded. None of it has run."""


class DeviceGraph(Protocol):
    def launch(self, stream: int) -> None: ...

    def patch(self, node: Any, parameters: bytes) -> None:
        """Gives one kernel other parameters, for later launches."""


class DevicePool(Protocol):
    """Memory that only captures allocate from. What they free keeps its address for as long as the pool lives."""

    nbytes: int


class GraphDevice(Protocol):
    target: Target
    total_bytes: int

    def free_bytes(self) -> int: ...

    def is_capturing(self) -> bool:
        """Whether the current stream is, for the user."""

    def new_pool(self) -> DevicePool: ...

    def capture(self, work: Callable[[], None], pool: Any, uses_blas: bool) -> DeviceGraph:
        """Records what `work` launches, and runs none of it. The graph is for the stream that is current now."""

    def last_node(self) -> Any:
        """During a capture, the kernel that was just launched."""
