"""The Tensor methods that are named for a dtype. Each returns its input if that has the dtype already."""

import torch

from refs.core.registry import ref
from refs.core.signatures import Public
from refs.core.value import Value
from refs.pointwise.copies import to


def _cast(name: str, dtype: torch.dtype) -> Public[Value]:
    def cast(input: Value, *, memory_format: torch.memory_format = torch.preserve_format) -> Value:
        return to(input, dtype, memory_format=memory_format)

    cast.__name__ = cast.__qualname__ = name
    cast.__doc__ = f"`input.to({dtype})`."
    return ref()(cast)


bfloat16 = _cast("bfloat16", torch.bfloat16)
bool = _cast("bool", torch.bool)
byte = _cast("byte", torch.uint8)
cdouble = _cast("cdouble", torch.complex128)
cfloat = _cast("cfloat", torch.complex64)
chalf = _cast("chalf", torch.complex32)
char = _cast("char", torch.int8)
double = _cast("double", torch.float64)
float = _cast("float", torch.float32)
half = _cast("half", torch.float16)
int = _cast("int", torch.int32)
long = _cast("long", torch.int64)
short = _cast("short", torch.int16)
