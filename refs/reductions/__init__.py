"""Reductions, scans and normalisations."""

from refs.reductions import segments  # noqa: F401  (imported for the operator that it registers)
from refs.reductions.batch_normalization import native_batch_norm
from refs.reductions.exponentials import log_softmax, logsumexp, softmax
from refs.reductions.extrema import all, allclose, amax, amin, aminmax, any, argmax, argmin, equal, max, min
from refs.reductions.histograms import histc
from refs.reductions.normalization import native_group_norm, native_layer_norm
from refs.reductions.norms import dist, renorm
from refs.reductions.scans import cummax, cummin, cumprod, cumprod_, cumsum, cumsum_, logcumsumexp
from refs.reductions.sums import count_nonzero, mean, nanmean, nansum, prod, sum, sum_to_size, trace
from refs.reductions.variance import std, std_mean, var, var_mean

__all__ = [
    "all", "allclose", "amax", "amin", "aminmax", "any", "argmax", "argmin", "count_nonzero", "cummax", "cummin",
    "cumprod", "cumprod_", "cumsum", "cumsum_", "dist", "equal", "histc", "log_softmax", "logcumsumexp", "logsumexp",
    "max", "mean", "min", "nanmean", "nansum", "native_batch_norm", "native_group_norm", "native_layer_norm",
    "prod", "renorm", "softmax", "std", "std_mean", "sum", "sum_to_size", "trace", "var", "var_mean",
]  # fmt: skip
