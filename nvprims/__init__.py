"""Runs PyTorch code as fused, generated CUDA kernels."""

from executors.program import Unsupported as Unsupported
from executors.report import Report as Report
from nvprims.compat import NvfuserPrimsMode as NvfuserPrimsMode
from nvprims.jitted import explain as explain
from nvprims.jitted import jit as jit
from nvprims.mode import TorchRefsNvfuserCapabilityMode as TorchRefsNvfuserCapabilityMode
from nvprims.mode import TorchRefsNvfuserMode as TorchRefsNvfuserMode
from nvprims.ops import *  # noqa: F403
from nvprims.user_cuda import elementwise as elementwise
from nvprims.verifying import verify as verify
