import itertools
import random

import pytest

from executors.lowering.index import ZERO, Axis, coordinates, linear


def test_splitting_and_joining_cancels():
    position = Axis("p", 6000).index
    parts = coordinates(position, (10, 20, 30), (600, 30, 1))
    assert linear(parts, (600, 30, 1)).replace({}) == position


def test_a_lane_drops_out_of_a_division_that_it_cannot_carry_into():
    lane = Axis("i", 8)
    assert lane not in ((Axis("v", 100).index * 8 + lane.index) // 64).axes
    assert lane in ((Axis("v", 100).index * 8 + lane.index) // 49).axes


@pytest.mark.parametrize("seed", range(50))
def test_simplified_expressions_keep_their_values_and_bounds(seed):
    r = random.Random(seed)
    axes = [Axis(name, r.randint(2, 9)) for name in "ab"]
    steps = [
        (r.choice(["//", "%", "*", "+"]), r.choice([2, 3, 4, 6, 8, 12]), r.randrange(2), r.randint(0, 8))
        for _ in range(5)
    ]

    def run(variables):
        value = variables[0]
        for op, n, which, factor in steps:
            value = eval(f"value {op} {n}", {"value": value}) + variables[which] * factor
        return value

    index = run([axis.index for axis in axes])
    for point in itertools.product(*(range(axis.extent) for axis in axes)):
        assert index.replace({axis: ZERO + i for axis, i in zip(axes, point)}) == ZERO + run(point)
        assert index.low <= run(point) <= index.high
