"""Arithmetic on shapes and strides. Strides and offsets count elements, and are never negative."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod

from prims.sizes import equal, hint

Shape = tuple[int, ...]


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> Shape:
    """The strides of a gapless tensor whose dims lie in `order`, outermost first."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


@lru_cache(maxsize=4096)
def contiguous_strides(shape: Shape) -> Shape:
    return dense_strides(shape, range(len(shape)))


def channels_last_strides(shape: Shape) -> Shape:
    return dense_strides(shape, (0, *range(2, len(shape)), 1))


def suggests_channels_last(shape: Shape, strides: Shape) -> bool:
    """Whether the strides of a batch of images rise in that order, and cannot be read as contiguous."""
    if len(shape) not in (4, 5) or strides[1] == 0 or 0 in shape:
        return False
    least = strides[1]
    for dim in (1, *range(len(shape) - 1, 1, -1), 0):
        if strides[dim] < least or (dim == 0 and least == strides[1]):
            return False
        least = strides[dim] * shape[dim]
    return True


def any_negative(sizes: Sequence[int]) -> bool:
    """Unlike `min`, it compares no two symbolic sizes with each other."""
    return any(n < 0 for n in sizes)


def same_strides(shape: Sequence[int], first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether both put every element in the same place."""
    if first is second or 0 in shape:
        return True
    kept = [dim for dim, n in enumerate(shape) if n != 1]
    return equal(tuple([first[dim] for dim in kept]), tuple([second[dim] for dim in kept]))


def memory_order(strides: Sequence[int]) -> list[int]:
    """Dims by falling stride."""
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The number of storage elements from a tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum((n - 1) * stride for n, stride in zip(shape, strides))


def is_nested(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether each dim steps over all the finer ones, so that division recovers an index from an address."""
    reach = 1
    for stride, n in sorted([pair for pair in zip(strides, shape) if pair[1] > 1], key=lambda pair: hint(pair[0])):
        if stride < reach:
            return 0 in shape
        reach += (n - 1) * stride
    return True


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the elements fill their span, each exactly once."""
    return is_nested(shape, strides) and span(shape, strides) == prod(shape)


@lru_cache(maxsize=4096)
def elementwise_strides(shape: Shape, operands: tuple[Shape, ...]) -> Shape:
    """The strides that eager gives an elementwise result, from its operands' strides broadcast to `shape`.

    The first operand that tells two dims apart decides their order. A broadcast dim tells nothing.
    """

    def belongs_outside(a: int, b: int) -> bool | None:
        for strides in operands:
            if strides[a] and strides[b]:
                if strides[a] != strides[b]:
                    return strides[a] > strides[b]
                if shape[a] > shape[b]:
                    return True
        return None

    inner_first = list(reversed(range(len(shape))))
    for start in range(1, len(shape)):
        moving = start
        for other in reversed(range(start)):
            verdict = belongs_outside(inner_first[other], inner_first[moving])
            if verdict:
                inner_first[other], inner_first[moving] = inner_first[moving], inner_first[other]
                moving = other
            elif verdict is not None:
                break
    return dense_strides(shape, inner_first[::-1])


@lru_cache(maxsize=4096)
def view_strides(shape: Shape, strides: Shape, target: Shape) -> Shape | None:
    """The strides under which the same elements, in row-major order, have the shape `target`; None if none do."""
    if 0 in shape:
        return strides if shape == target else contiguous_strides(target)
    runs: list[list[int]] = []  # [length, stride] of each stretch of dims that is evenly spaced
    for n, stride in zip(shape, strides):
        if n == 1:
            continue
        if runs and runs[-1][1] == n * stride:
            runs[-1] = [runs[-1][0] * n, stride]
        else:
            runs.append([n, stride])
    result: list[int] = []
    left, step = runs.pop() if runs else (1, 1)
    for n in reversed(target):
        if left == 1 and n > 1:
            left, step = runs.pop()
        if left % n:
            return None
        result.append(step)
        left, step = left // n, step * n
    return tuple(reversed(result))
