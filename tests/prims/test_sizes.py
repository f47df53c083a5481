"""A symbolic size gives what the int gives, for every value that meets the guards."""

import itertools
import operator
import random

from prims.sizes import Symbols, ceil_div, common_factor, divides, hint, identical, larger, smaller, surely_lt
from prims.sizes.size import bounds
from prims.sizes.symbols import evaluator

OPERATIONS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, ceil_div, smaller, larger, max]
OPERATIONS += [lambda a, b: a if a == b else b + 1, lambda a, b: int(a <= b) + a, lambda a, b: abs(a - b)]


def run(seed, values):
    generator, values = random.Random(seed), [*values, 1, 2, 3, 8]
    for _ in range(6):
        values.append(generator.choice(OPERATIONS)(generator.choice(values), generator.choice(values)))
    return values


def test_random_arithmetic_holds_wherever_its_guards_do():
    checked = 0
    for seed in range(300):
        symbols = Symbols([2 + seed % 5, 2 + seed % 7])
        try:
            results = run(seed, symbols.sizes)
        except ZeroDivisionError:
            continue
        holds, compute = evaluator(2, " and ".join(symbols.guards) or "True"), evaluator(2, repr(results))
        assert holds(*symbols.values) and compute(*symbols.values) == list(map(hint, results))
        for values in itertools.product([2, 3, 4, 7, 16], repeat=2):
            if holds(*values):
                checked += 1
                expected = run(seed, values)
                assert compute(*values) == expected
                assert [symbols.converter(values)(n) if type(n) is not int else n for n in results] == expected
                assert all(bounds(n)[0] <= value <= bounds(n)[1] for n, value in zip(results, expected))
    assert checked > 3000


def test_what_holds_for_all_sizes_needs_no_guard():
    symbols = Symbols([4, 9])
    batch, length = symbols.sizes
    assert batch * length * 8 > length * 8 and length != 1 and (batch * (length + 1)) // (length + 1) == batch
    assert divides(8, length + -length % 8) and not divides(3, length) and surely_lt(length - 1, batch * length)
    assert identical(common_factor(6 * batch * length, 4 * length), 2 * length)
    assert not symbols.guards


def test_an_equality_eliminates_a_symbol():
    symbols = Symbols([4, 5])
    past, total = symbols.sizes
    assert total == past + 1 and identical(total * 2, 2 * past + 2) and len(symbols.guards) == 1


def test_a_float_stays_symbolic_until_it_is_read():
    symbols = Symbols([4])
    scale = 1 / (symbols.sizes[0] - 1) ** 0.5
    assert evaluator(1, repr(scale))(10) == 1 / 3 and not symbols.guards
    assert float(scale) == 1 / 3**0.5 and not evaluator(1, " and ".join(symbols.guards))(10)


def test_the_size_after_a_strided_convolution_is_one_term():
    (n,) = Symbols([37]).sizes
    halved = (n + 2 - 3) // 2 + 1
    assert len(halved.terms) == 1 and repr(halved) == repr((n + 5) // 2 - 2) and halved.value == 19
