"""Further workloads, to check that the schedules' rules are general: `run.py --more more_workloads --only more_`."""

import language_workloads  # noqa: F401  (each registers its own)
import vision_workloads  # noqa: F401
