"""PyTorch's operations, written in prims. Each ref has the signature of the torch function of its name."""

from refs import assertions, foreach  # noqa: F401  (imported for the operators that they register)
from refs import fft as fft
from refs import linalg as linalg
from refs import meta as meta
from refs import nn as nn
from refs import special as special
from refs.extension import register as register
from refs.library import *  # noqa: F403
from refs.linalg.top_level import norm as norm
from refs.mode import TorchRefsMode as TorchRefsMode
from refs.movement import *  # noqa: F403
from refs.nn.functional import relu as relu
from refs.nn.functional import relu_ as relu_
from refs.pointwise import *  # noqa: F403
from refs.reductions import *  # noqa: F403
from refs.sampling import *  # noqa: F403
from refs.special.top_level import *  # noqa: F403

# isort: split
from refs import direct
from refs import testing as testing

direct.pair_with_torch(__name__)
