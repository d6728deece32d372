"""The suites' seeds, which FUSEDLAYERS_TEST_SEED shifts so that the same tests see other values."""

import os

import numpy as np

_given = os.environ.get("FUSEDLAYERS_TEST_SEED") or "0"
if not _given.isdecimal():
    raise ValueError(f"FUSEDLAYERS_TEST_SEED must be a whole number, 0 or more, but is {_given!r}")
OFFSET = int(_given)


def shifted(seed):
    return seed + OFFSET


def rng(seed):
    return np.random.default_rng(shifted(seed))
