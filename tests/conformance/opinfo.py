"""PyTorch's operator database as `Operator`s, and the suites that run on it."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch.testing._internal.common_methods_invocations import op_db

from refs.testing import Operator, suites
from refs.testing.calls import with_special_values
from tests.conformance.by_name import DIRECT

# Importing the database forbids setting torch.backends flags, for every other test in the process.
torch.backends.flags_frozen.__globals__["__allow_nonbracketed_mutation_flag"] = True

LISTS = Path(__file__).parents[1] / "expectations"
SUITES = suites.SUITES | {DIRECT.name: DIRECT}

_TAKE_NAN = {
    *("softmax", "log_softmax", "logsumexp", "logcumsumexp", "cumsum", "cumprod", "cummax", "cummin", "aminmax"),
    *("max", "min", "var_mean", "std_mean", "clamp", "lerp", "addcmul", "addcdiv", "nn.functional.layer_norm"),
    *("native_batch_norm", "nn.functional.group_norm", "nn.functional.gelu", "nn.functional.leaky_relu"),
}
_UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
# Eager's running mean turns an infinity into NaN or keeps it, by the order of the elements. Ours keeps it.
_MEAN_IS_RESULT = {"var_mean": 1, "std_mean": 1, "native_batch_norm": 1}
# Eager promises no strides for an `out=` that it resizes, and for these they vary with the library behind it.
_RESIZE_THEIR_OWN_WAY = ("fft.", "linalg.", "cholesky")


def _operator(info):
    op = Operator.from_opinfo(info)
    special_values = op.special_values or (with_special_values if info.name in _TAKE_NAN else None)
    # Eager's polynomials return an unset variable at NaN, and on CUDA would count up to an infinite degree.
    if "polynomial" in info.name:
        special_values = partial(with_special_values, many=True, nan=False)
    return replace(
        op,
        special_values=special_values,
        defines_values=info.name not in _UNINITIALISED,
        mean_result=_MEAN_IS_RESULT.get(info.name),
        resizes_out_freely=info.name.startswith(_RESIZE_THEIR_OWN_WAY),
    )


# The jiterator's entries compile CUDA source that they bring along, and are no operators.
OPS = {info.full_name: _operator(info) for info in op_db if not info.name.startswith("jiterator_")}
