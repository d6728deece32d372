"""A plan's symbolic sizes give what plain integers would, wherever its guards pass."""

import itertools
import operator
import unittest

from fusedlayers.runtime.sizes import Sizes, example_of, larger, smaller
from tests.support.environment import for_each

VALUES = list(itertools.product((1, 2, 7, 64, 129), repeat=2))


def formulas(a, b):
    tiles = (a * b + 63) // 64
    reflected = [3 + a, 3 - a, 3 * a, 300 // a, 300 % a, 0 - a, 1 // a, 0 * a]
    neutral = [a + 0, a - 0, a * 1, a // 1, a % 1]
    extremes = [smaller(a, b), smaller(5, a), larger(a - b, 0), larger(a, a)]
    return [tiles, tiles * 64 - a % b, -a, a - -3, (b - a) // 4, 12, *reflected, *neutral, *extremes]


class SizeTest(unittest.TestCase):
    def test_arithmetic_needs_no_guard(self):
        sizes = Sizes([5, 9])
        found = formulas(*sizes.variables)
        self.assertEqual(list(map(example_of, found)), formulas(5, 9))
        function = sizes.function(found, guarded=True)
        for values in VALUES:
            self.assertEqual(function(*values), formulas(*values))

    @for_each(**{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")})
    def test_a_guard_passes_exactly_where_the_outcome_repeats(self, compare):
        def outcomes(a, b):
            return compare(a * 2, b), compare(7, a), bool(b % 2)

        for examples in VALUES:
            sizes = Sizes(examples)
            self.assertEqual(outcomes(*sizes.variables), outcomes(*examples))
            fits = sizes.function([], guarded=True)
            for values in VALUES:
                self.assertEqual(fits(*values) is not None, outcomes(*values) == outcomes(*examples))

    def test_equal_formulas_are_one_size_and_compare_without_a_guard(self):
        sizes = Sizes([5, 9])
        a, b = sizes.variables
        self.assertIs(a * b + 1, a * b + 1)
        self.assertTrue(a * b == a * b)
        self.assertEqual(sizes.guards, {})

    @for_each(
        integer=int, loop=range, float=float, division=lambda size: size / 2, shift=lambda size: 1 << size
    )
    def test_code_that_would_fix_a_size_raises(self, fix):
        with self.assertRaises(TypeError):
            fix(*Sizes([5]).variables)

    def test_a_long_chain_needs_no_recursion(self):
        sizes = Sizes([1])
        self.assertEqual(sizes.function([sum(sizes.variables * 3000)])(2), [6000])
