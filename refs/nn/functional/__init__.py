"""The refs of `torch.nn.functional`."""

# isort: off
# fmt: off
from refs.nn.functional.activations import (
    celu, celu_, elu, elu_, gelu, glu, logsigmoid, mish, mish_, selu, selu_, silu, softplus, tanhshrink,
)
from refs.nn.functional.rectifiers import (
    hardshrink, hardsigmoid, hardswish, hardtanh, hardtanh_, leaky_relu, leaky_relu_, prelu, relu, relu6, relu_,
    softshrink, threshold, threshold_,
)
from refs.nn.functional.dropout import alpha_dropout, dropout
from refs.nn.functional.linear import (
    bilinear, conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d, linear,
    scaled_dot_product_attention,
)
from refs.nn.functional.losses_classes import (
    cross_entropy, linear_cross_entropy, multi_margin_loss, multilabel_margin_loss, nll_loss,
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
from refs.nn.functional import embedding_bags, recurrent  # noqa: F401  (they register operators)
from refs.nn.functional.embedding import embedding, one_hot
from refs.nn.functional.interpolation import interpolate
from refs.nn.functional.pooling import avg_pool1d, avg_pool2d, avg_pool3d, max_pool1d, max_pool2d, max_pool3d
from refs.nn.functional.pooling_adaptive import (
    adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d, adaptive_max_pool1d, adaptive_max_pool2d,
    adaptive_max_pool3d,
)
from refs.nn.functional.spatial import channel_shuffle, fold, pad, pixel_shuffle, pixel_unshuffle, unfold
from refs.nn.functional.spatial_sampling import affine_grid, grid_sample

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool1d", "adaptive_max_pool2d",
    "adaptive_max_pool3d", "affine_grid", "avg_pool1d", "avg_pool2d", "avg_pool3d", "channel_shuffle", "embedding",
    "fold", "grid_sample", "interpolate", "max_pool1d", "max_pool2d", "max_pool3d", "one_hot", "pad", "pixel_shuffle",
    "pixel_unshuffle", "unfold",
    "batch_norm", "bilinear", "binary_cross_entropy", "binary_cross_entropy_with_logits", "conv1d", "conv2d", "conv3d",
    "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "cosine_embedding_loss", "cosine_similarity",
    "cross_entropy", "group_norm", "hinge_embedding_loss", "huber_loss", "instance_norm", "kl_div", "l1_loss",
    "layer_norm", "linear", "linear_cross_entropy", "log_softmax",
    "margin_ranking_loss", "mse_loss", "multi_margin_loss",
    "multilabel_margin_loss", "multilabel_soft_margin_loss", "nll_loss", "normalize", "pairwise_distance", "pdist",
    "poisson_nll_loss", "rms_norm", "scaled_dot_product_attention", "smooth_l1_loss", "soft_margin_loss", "softmax",
    "softmin", "triplet_margin_loss",
    "alpha_dropout", "celu", "celu_", "dropout", "elu", "elu_", "gelu", "glu", "hardshrink", "hardsigmoid", "hardswish",
    "hardtanh", "hardtanh_", "leaky_relu", "leaky_relu_", "logsigmoid", "mish", "mish_", "prelu", "relu", "relu6",
    "relu_", "selu", "selu_", "silu", "softplus", "softshrink", "tanhshrink", "threshold", "threshold_",
]
