"""Distances between embeddings, and the losses that hold them to a margin."""

import prims
from refs.core.promotion import demote, opmath, result_dtype, to_dtype
from refs.core.registry import ref
from refs.core.shapes import broadcast, broadcast_shape
from refs.core.value import Value
from refs.library import distances
from refs.nn.functional.losses_reduction import reduced, reduction_code
from refs.pointwise import where
from refs.reductions import sum
from refs.reductions.dims import require_float
from refs.reductions.norms import vector_norm


def _require_same_rank(name: str, *tensors: Value) -> None:
    if len({a.ndim for a in tensors}) > 1:
        raise RuntimeError(f"{name}: all tensors should have the same dimension, got {[a.shape for a in tensors]}")


@ref(method=False)
def pairwise_distance(x1: Value, x2: Value, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Value:
    """The norm of order `p` of `x1 - x2 + eps`, over the last dim."""
    return vector_norm(x1 - x2 + eps, p, -1, keepdim)


@ref(method=False)
def pdist(input: Value, p: float = 2.0) -> Value:
    """The distance of order `p` between each row and each later one."""
    return distances.pdist(input, p)


@ref(method=False)
def cosine_similarity(x1: Value, x2: Value, dim: int = 1, eps: float = 1e-8) -> Value:
    """The dot product along `dim` of both inputs, each over its length or `eps`, whichever is larger."""
    dtype, shape = result_dtype(x1, x2), broadcast_shape(x1.shape, x2.shape)
    a, b = (broadcast(to_dtype(x, opmath(dtype)), shape) for x in (x1, x2))
    require_float("cosine_similarity", a)
    a, b = (x / vector_norm(x, 2, dim, True).clamp_min(eps) for x in (a, b))
    return demote(sum(a * b, dim), dtype)


@ref(method=False)
def hinge_embedding_loss(
    input: Value, target: Value, margin: float = 1.0, size_average: bool | None = None, reduce: bool | None = None,
    reduction: str = "mean",
) -> Value:  # fmt: skip
    """`input` where the target is 1, and `max(0, margin - input)` where it is -1."""
    apart, together = where(target != 1, (margin - input).clamp_min(0), 0), where(target != -1, input, 0)
    return reduced(apart + together, reduction_code(reduction, size_average, reduce))


@ref(method=False)
def margin_ranking_loss(
    input1: Value, input2: Value, target: Value, margin: float = 0.0, size_average: bool | None = None,
    reduce: bool | None = None, reduction: str = "mean",
) -> Value:  # fmt: skip
    """`max(0, margin - target * (input1 - input2))`."""
    code = reduction_code(reduction, size_average, reduce)
    _require_same_rank("margin_ranking_loss", input1, input2, target)
    return reduced((-target * (input1 - input2) + float(margin)).clamp_min(0), code)


@ref(method=False)
def cosine_embedding_loss(
    input1: Value, input2: Value, target: Value, margin: float = 0.0, size_average: bool | None = None,
    reduce: bool | None = None, reduction: str = "mean",
) -> Value:  # fmt: skip
    """`1 - cosine` where the target is 1, and `max(0, cosine - margin)` where it is -1."""
    if target.ndim > 1 or not input1.ndim == input2.ndim == target.ndim + 1:
        raise RuntimeError(f"expected a vector for each target, but got {input1.shape}, {input2.shape}, {target.shape}")
    squares = (sum(input1 * input1, -1) + 1e-12) * (sum(input2 * input2, -1) + 1e-12)
    cosine = sum(input1 * input2, -1) / prims.sqrt(squares)
    losses = where(target == 1, 1 - cosine, 0) + where(target == -1, (cosine - margin).clamp_min(0), 0)
    return reduced(losses, reduction_code(reduction, size_average, reduce))


@ref(method=False)
def triplet_margin_loss(
    anchor: Value, positive: Value, negative: Value, margin: float = 1.0, p: float = 2, eps: float = 1e-6,
    swap: bool = False, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean",
) -> Value:  # fmt: skip
    """`max(0, margin + distance(anchor, positive) - distance(anchor, negative))`."""
    code = reduction_code(reduction, size_average, reduce)
    if margin <= 0:
        raise ValueError(f"margin must be greater than 0, got {margin}")
    _require_same_rank("triplet_margin_loss", anchor, positive, negative)
    far = pairwise_distance(anchor, negative, p, eps)
    if swap:
        far = far.minimum(pairwise_distance(positive, negative, p, eps))
    return reduced((margin + pairwise_distance(anchor, positive, p, eps) - far).clamp_min(0), code)
