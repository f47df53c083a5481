"""The special functions that torch also has in its top-level namespace."""

from refs.special.bessel import i0, i0_
from refs.special.gamma import (
    digamma,
    digamma_,
    igamma,
    igamma_,
    igammac,
    igammac_,
    mvlgamma,
    mvlgamma_,
    polygamma,
    polygamma_,
)
from refs.special.probability import logit, logit_

__all__ = [
    "digamma", "digamma_", "i0", "i0_", "igamma", "igamma_", "igammac", "igammac_", "logit", "logit_", "mvlgamma",
    "mvlgamma_", "polygamma", "polygamma_",
]  # fmt: skip
