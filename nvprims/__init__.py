"""Runs PyTorch code as fused, generated CUDA kernels."""

from nvprims import shadowing  # noqa: F401  (first, as it explains why the imports below would fail)

# isort: split
from executors.program import Unsupported as Unsupported
from executors.replay.wrapper import release_cuda_graphs as release_cuda_graphs
from nvprims.deferred.mode import TorchRefsNvfuserCapabilityMode as TorchRefsNvfuserCapabilityMode
from nvprims.deferred.mode import TorchRefsNvfuserMode as TorchRefsNvfuserMode
from nvprims.function.api import explain as explain
from nvprims.function.api import jit as jit
from nvprims.primtorch import ops as ops
from nvprims.primtorch.modes import NvfuserPrimsMode as NvfuserPrimsMode
from nvprims.primtorch.ops import *  # noqa: F403
from nvprims.reporting.recording import record as record
from nvprims.reporting.report import Report as Report
from nvprims.tools.benchmarking import benchmark as benchmark
from nvprims.tools.user_cuda import elementwise as elementwise
from nvprims.tools.verification import verify as verify
