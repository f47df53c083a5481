"""The refs of `torch.nn.functional`."""

# isort: off
# fmt: off
from refs.nn.functional.activations import (
    celu, celu_, elu, elu_, gelu, glu, hardshrink, hardsigmoid, hardswish, hardtanh, hardtanh_, leaky_relu, leaky_relu_,
    logsigmoid, mish, mish_, prelu, relu, relu6, relu_, selu, selu_, silu, softplus, softshrink, tanhshrink, threshold,
    threshold_,
)
from refs.nn.functional.dropout import alpha_dropout, dropout
from refs.nn.functional.linear import (
    bilinear, conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d, linear,
    scaled_dot_product_attention,
)
from refs.nn.functional.losses_classes import (
    cross_entropy, multi_margin_loss, multilabel_margin_loss, nll_loss,
)
from refs.nn.functional.losses_distances import (
    cosine_embedding_loss, cosine_similarity, hinge_embedding_loss, margin_ranking_loss, pairwise_distance, pdist,
    triplet_margin_loss,
)
from refs.nn.functional.losses_regression import (
    binary_cross_entropy, binary_cross_entropy_with_logits, huber_loss, kl_div, l1_loss, mse_loss,
    multilabel_soft_margin_loss, poisson_nll_loss, smooth_l1_loss, soft_margin_loss,
)
from refs.nn.functional.normalization import (
    batch_norm, group_norm, instance_norm, layer_norm, log_softmax, normalize, rms_norm, softmax, softmin,
)

__all__ = [
    "batch_norm", "bilinear", "binary_cross_entropy", "binary_cross_entropy_with_logits", "conv1d", "conv2d", "conv3d",
    "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "cosine_embedding_loss", "cosine_similarity",
    "cross_entropy", "group_norm", "hinge_embedding_loss", "huber_loss", "instance_norm", "kl_div", "l1_loss",
    "layer_norm", "linear", "log_softmax", "margin_ranking_loss", "mse_loss", "multi_margin_loss",
    "multilabel_margin_loss", "multilabel_soft_margin_loss", "nll_loss", "normalize", "pairwise_distance", "pdist",
    "poisson_nll_loss", "rms_norm", "scaled_dot_product_attention", "smooth_l1_loss", "soft_margin_loss", "softmax",
    "softmin", "triplet_margin_loss",
    "alpha_dropout", "celu", "celu_", "dropout", "elu", "elu_", "gelu", "glu", "hardshrink", "hardsigmoid", "hardswish",
    "hardtanh", "hardtanh_", "leaky_relu", "leaky_relu_", "logsigmoid", "mish", "mish_", "prelu", "relu", "relu6",
    "relu_", "selu", "selu_", "silu", "softplus", "softshrink", "tanhshrink", "threshold", "threshold_",
]
