"""Code that was written before an option declines it, rather than compute something else."""

import collections
import unittest
from types import SimpleNamespace

from fusedlayers import dispatch, use_backend
from fusedlayers.encoder.description import (
    AttentionBlock,
    HeadLayout,
    MlpBlock,
    Norm,
    Projection,
    unknown_option,
)
from fusedlayers.encoder.route import BlockUse
from fusedlayers.ops.residual_norm import ResidualNormOptions
from tests.support.environment import for_each

PROJECTION, NORM = Projection("weight", None), Norm(None, None, 1e-5)
MLP = MlpBlock((PROJECTION,), PROJECTION, NORM, False, 0.0, 0.0, "gelu")
ATTENTION = AttentionBlock(*MLP[:6], HeadLayout(2, 2, 64, 0.125))
NORM_OPTIONS = ResidualNormOptions("float32", 1e-5, 0.0)
USE = BlockUse(SimpleNamespace(shape=(1, 128, 128)), {"weight": SimpleNamespace(shape=(128, 128))}, {}, False)


def with_new_field(record, value):
    """As a later release might define it, with a default of zero."""
    defaults = [*record._field_defaults.values(), 0]
    return collections.namedtuple("Later", [*record._fields, "new"], defaults=defaults)(*record, value)


def in_projection(value):
    return MLP._replace(projections=(with_new_field(PROJECTION, value),))


class UnknownOptionTest(unittest.TestCase):
    def test_only_a_field_that_is_set_and_not_known_counts(self):
        self.assertIsNone(unknown_option(in_projection(0), ()))
        self.assertIsNone(unknown_option(in_projection(1), ("new",)))
        self.assertEqual(unknown_option(in_projection(1), ("gated",)), "new")

    @for_each(
        nki_block=("nki", "mlp", lambda value: with_new_field(MLP, value)),
        nki_projection=("nki", "mlp", in_projection),
        nki_window=(
            "nki",
            "attention",
            lambda value: ATTENTION._replace(heads=HeadLayout(2, 2, 64, 0.125, value)),
        ),
        nki_norm=("nki", "residual_norm", lambda value: with_new_field(NORM_OPTIONS, value)),
        tilelang_norm=("tilelang", "residual_norm", lambda value: with_new_field(NORM_OPTIONS, value)),
    )
    def test_a_back_end_declines(self, variant):
        backend, op, options = variant
        with use_backend(backend):
            self.assertEqual(dispatch.limits(op, options(0), USE, False), ((backend, None),))
            limits = dispatch.limits(op, options(1), USE, False)
        self.assertRegex(dict(limits)[backend] or "", "the option (new|window)$")
