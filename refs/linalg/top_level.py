"""What stands on `linalg`, but has its name in `torch` itself."""

import torch

from refs.core.registry import ref
from refs.core.value import Value
from refs.linalg.norms import matrix_norm
from refs.reductions.dims import Dims
from refs.reductions.norms import vector_norm


@ref("norm", out=True)
def norm(
    input: Value, p: float | str | None = "fro", dim: Dims = None, keepdim: bool = False, *,
    dtype: torch.dtype | None = None,
) -> Value:  # fmt: skip
    """The vector norm of order `p`, the Frobenius norm (`"fro"`) or the nuclear norm (`"nuc"`)."""
    if p == "nuc":
        if dim is None and input.ndim != 2:
            raise RuntimeError(f"the nuclear norm needs a matrix or two dims, but got shape {input.shape}")
        return matrix_norm(input, p, (-2, -1) if dim is None else dim, keepdim, dtype=dtype)
    if isinstance(p, str) and p != "fro":
        raise RuntimeError(f"norm: the only named orders are 'fro' and 'nuc', but got {p!r}")
    return vector_norm(input, 2 if p is None or isinstance(p, str) else p, dim, keepdim, dtype=dtype)
