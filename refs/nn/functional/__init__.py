"""The refs of `torch.nn.functional`."""

# isort: off
# fmt: off
from refs.nn.functional.activations import (
    celu, celu_, elu, elu_, gelu, glu, hardshrink, hardsigmoid, hardswish, hardtanh, hardtanh_, leaky_relu, leaky_relu_,
    logsigmoid, mish, mish_, prelu, relu, relu6, relu_, selu, selu_, silu, softplus, softshrink, tanhshrink, threshold,
    threshold_,
)
from refs.nn.functional.dropout import alpha_dropout, dropout

__all__ = [
    "alpha_dropout", "celu", "celu_", "dropout", "elu", "elu_", "gelu", "glu", "hardshrink", "hardsigmoid", "hardswish",
    "hardtanh", "hardtanh_", "leaky_relu", "leaky_relu_", "logsigmoid", "mish", "mish_", "prelu", "relu", "relu6",
    "relu_", "selu", "selu_", "silu", "softplus", "softshrink", "tanhshrink", "threshold", "threshold_",
]
