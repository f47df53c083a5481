"""Refs that draw random numbers."""

# isort: off
# fmt: off
from refs.sampling.distributions import (
    bernoulli, bernoulli_, cauchy, cauchy_, exponential, exponential_, geometric, geometric_, log_normal, log_normal_,
    normal_,
)
from refs.sampling.factories import normal, rand, rand_like, randint, randint_like, randn, randn_like

__all__ = [
    "bernoulli", "bernoulli_", "cauchy", "cauchy_", "exponential", "exponential_", "geometric", "geometric_",
    "log_normal", "log_normal_", "normal", "normal_", "rand", "rand_like", "randint", "randint_like", "randn",
    "randn_like",
]
