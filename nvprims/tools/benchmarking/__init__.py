"""`benchmark`: whether fusing a call helped, and where its time goes."""

from nvprims.tools.benchmarking.api import benchmark as benchmark
