"""The way in by `torch.compile`."""

from nvprims.backend.entry_points import aten_backend as aten_backend
from nvprims.backend.entry_points import nvprims_backend as nvprims_backend
