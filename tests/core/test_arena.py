import itertools
import random
import unittest

from fusedlayers.runtime.arena import Lifetime, arrange, end_to_end
from fusedlayers.runtime.sizes import Sizes
from tests.support.seeds import shifted


def random_spans(generator):
    starts = sorted(generator.randrange(12) for _ in range(10))
    return [(start, start + generator.randrange(4)) for start in starts]


class ArenaTest(unittest.TestCase):
    def assert_apart(self, lives, offsets, total):
        placed = list(zip(lives, offsets, strict=True))
        self.assertTrue(all(offset % 256 == 0 and offset + life.size <= total for life, offset in placed))
        for (early, low), (late, high) in itertools.combinations(placed, 2):
            if late.first <= early.last and early.size and late.size:
                self.assertTrue(low + early.size <= high or high + late.size <= low, placed)

    def test_buffers_in_use_together_never_overlap(self):
        generator = random.Random(shifted(0))
        for _ in range(200):
            lives = [Lifetime(*span, generator.randrange(3000)) for span in random_spans(generator)]
            self.assert_apart(lives, *arrange(lives))

    def test_nor_do_they_at_other_sizes_than_the_examples(self):
        generator = random.Random(shifted(1))
        for _ in range(200):
            spans = random_spans(generator)
            sizes = Sizes([generator.choice((0, 1, 300, 2000)) for _ in spans])
            offsets, total = arrange(
                [Lifetime(*span, size) for span, size in zip(spans, sizes.variables, strict=True)]
            )
            self.assertEqual(sizes.guards, {})
            function = sizes.function([*offsets, total])
            for _ in range(5):
                values = [generator.randrange(10 ** generator.randrange(7)) for _ in spans]
                *offsets, total = function(*values)
                self.assert_apart(
                    [Lifetime(*span, size) for span, size in zip(spans, values, strict=True)], offsets, total
                )

    def test_a_chain_of_steps_needs_only_two_buffers(self):
        lives = [Lifetime(step, step + 1, 1024) for step in range(4)]
        self.assertEqual(arrange(lives), ([0, 1024, 0, 1024], 2048))

    def test_end_to_end_aligns_each_buffer(self):
        self.assertEqual(end_to_end([1, 0, 256, 257]), ([0, 256, 256, 512], 1024))
