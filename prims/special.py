"""The elementwise prims that loop for as long as their operands say, which no fixed composition can."""

import torch

from prims.elementwise import _family


def _recurrence(n: torch.Tensor, *terms: torch.Tensor) -> torch.Tensor:
    n, current, a, a_step, b, b_step, c_step = torch.broadcast_tensors(n, *terms)
    previous = torch.ones_like(current)
    k = 1
    while (running := (k + 1 <= n) & ~current.isnan()).any():
        following = ((a + k * a_step) * current - (b + k * b_step) * previous) / (1 + k * c_step)
        previous, current, k = current, following.where(running, current), k + 1
    return current.where(n >= 1, 1)


recurrence = _family(
    "recurrence",
    "f",
    _recurrence,
    """`recurrence(n, first, a, a_step, b, b_step, c_step)` is `p[floor(n)]`, where `p[0] = 1`, `p[1] = first` and

    `p[k + 1] = ((a + k * a_step) * p[k] - (b + k * b_step) * p[k - 1]) / (1 + k * c_step)`. Below `n = 1` it is 1.
    """,
)
igamma = _family(
    "igamma",
    "f",
    lambda a, x, upper: torch.where(upper != 0, torch.igammac(a, x), torch.igamma(a, x)),
    "`igamma(a, x, upper)` is `torch.igammac(a, x)` where `upper` is not zero, and else `torch.igamma(a, x)`.",
)
