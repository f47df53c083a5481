"""Short names for dtypes and specs."""

import torch

from prims.prim import Spec

SHORT_DTYPES = {
    torch.bool: "b8", torch.uint8: "u8", torch.int8: "i8", torch.int16: "i16", torch.int32: "i32", torch.int64: "i64",
    torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32", torch.float64: "f64",
    torch.complex32: "c32", torch.complex64: "c64", torch.complex128: "c128",
}  # fmt: skip


def describe(spec: Spec) -> str:
    """For example `bf16[8, 256]`."""
    return SHORT_DTYPES.get(spec.dtype, str(spec.dtype).removeprefix("torch.")) + str(list(spec.shape))
