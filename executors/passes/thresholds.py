"""The sizes at which both the passes and fusion change course. They were measured on an H100."""

from prims.sizes import divides, hint

LARGE = 2**16  # elements; below this a launch costs more than any poor order of access
MAX_OUTER_ROW = 512  # the longest row across the memory order that a block keeps in registers
SHORT_RUN = 128  # elements; a shorter run that is no multiple of 4 wastes much of each access
MIN_RUN = 32  # elements that a partial sum must cover for its workspace to cost little


def is_poor_run(length: int) -> bool:
    """Whether a reduction over many such runs had better treat them as columns."""
    return hint(length) < MIN_RUN or (hint(length) < SHORT_RUN and not divides(4, length))
