"""PyTorch's operations, written in prims. Each ref has the signature of the torch function of its name."""

from refs.library import *  # noqa: F403
from refs.mode import TorchRefsMode as TorchRefsMode
from refs.movement import *  # noqa: F403
from refs.pointwise import *  # noqa: F403
from refs.reductions import *  # noqa: F403
