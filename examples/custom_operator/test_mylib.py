import torch
from mylib import softcap

from refs.testing import Call, Operator, conformance_tests


def samples(device, dtype, requires_grad):
    for shape in [(), (0, 3), (8, 33)]:
        yield Call.of(torch.randn(shape, device=device, dtype=dtype, requires_grad=requires_grad), cap=2.0)


SOFTCAP = Operator("softcap", softcap, samples, dtypes=[torch.float32, torch.float64], gradient_dtypes=[torch.float32])

TestSoftcap = conformance_tests([SOFTCAP])
