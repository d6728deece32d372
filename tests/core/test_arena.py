import itertools
import random
import unittest

from fusedlayers.runtime.arena import Lifetime, arrange
from tests.support.seeds import shifted


class ArenaTest(unittest.TestCase):
    def test_buffers_in_use_together_never_overlap(self):
        generator = random.Random(shifted(0))
        for _ in range(200):
            starts = sorted(generator.randrange(12) for _ in range(10))
            lives = [Lifetime(at, at + generator.randrange(4), generator.randrange(3000)) for at in starts]
            offsets, total = arrange(lives)
            placed = list(zip(lives, offsets, strict=True))
            self.assertTrue(all(offset % 256 == 0 and offset + life.size <= total for life, offset in placed))
            for (early, low), (late, high) in itertools.combinations(placed, 2):
                if late.first <= early.last and early.size and late.size:
                    self.assertTrue(low + early.size <= high or high + late.size <= low, placed)

    def test_a_chain_of_steps_needs_only_two_buffers(self):
        self.assertEqual(
            arrange(Lifetime(step, step + 1, 1024) for step in range(4)), ([0, 1024, 0, 1024], 2048)
        )
