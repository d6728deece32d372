"""Settings and random layer configurations, for both frameworks' property tests."""

import math
import os
from typing import NamedTuple

from tests.support.accuracy import NARROWEST_NORM
from tests.support.cases import LayerCase
from tests.support.environment import DTYPES, ON_GPU, require
from tests.support.seeds import OFFSET

require("hypothesis")

from hypothesis import HealthCheck, Phase, given, seed, settings, strategies  # noqa: E402

# Tiles are 16 to 128 long, and loads take 8 or 16 values at once.
_EDGES = (7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65)
_PATTERNS = ("right", "left", "holes", "last_column", "empty_sequence")


class Problem(NamedTuple):
    case: LayerCase
    dtype: str
    skip_padding: bool
    training: bool
    layouts: tuple  # from which each input, in turn, takes its layout in memory
    frozen: frozenset  # indices of the parameters that want no gradient


def sizes(largest):
    return strategies.integers(1, largest) | strategies.sampled_from([n for n in _EDGES if n <= largest])


@strategies.composite
def problems(draw):
    def one_of(*values):
        return draw(strategies.sampled_from(values))

    batch, heads, skip_padding = one_of(2, 1, 3), one_of(2, 1, 3), one_of(True, False)
    patterns = _PATTERNS if batch > 1 else _PATTERNS[:-1]
    case = LayerCase(
        batch=batch,
        length=draw(sizes(70)),
        heads=heads,
        head_size=max(draw(sizes(40)), math.ceil(NARROWEST_NORM / heads)),
        ffn=draw(sizes(80)),
        activation=one_of("gelu", "relu", "gelu_tanh", "silu"),
        norm_first=one_of(False, True),
        batch_first=one_of(True, False),
        bias=one_of(True, False),
        padding=one_of(*patterns, "float_holes", "bias", ""),
        mask=one_of("", "causal", "bool", "bool_per_head", "float", "float_per_head"),
        route=one_of("", "hopper", "generic"),
    )
    if case.length < 4 and case.mask.startswith("bool"):  # `case_masks` hides all keys from the fourth query
        case = case._replace(mask="causal")
    layouts = tuple(one_of("contiguous", "transposed", "stepped", "unaligned") for _ in range(3))
    frozen = draw(strategies.frozensets(strategies.integers(0, 15), max_size=6))
    return Problem(case, one_of(*DTYPES), skip_padding, one_of(True, True, False), layouts, frozen)


def seeded(strategy, count):
    """The same `count` examples at each run, or as many as FUSEDLAYERS_TEST_EXAMPLES says."""
    fixed = settings(
        max_examples=int(
            os.environ.get("FUSEDLAYERS_TEST_EXAMPLES", 2 if ON_GPU else count)
        ),  # each compiles
        derandomize=not OFFSET,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # shrinking would take minutes in the interpreter
        suppress_health_check=list(HealthCheck),
    )

    def decorate(check):
        test = fixed(given(strategy)(check))
        return seed(OFFSET)(test) if OFFSET else test

    return decorate


for_random_problems = seeded(problems(), 12)
