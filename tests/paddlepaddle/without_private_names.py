"""Runs some tests with every lookup of `compat` failing, as if a Paddle release had dropped those names."""

import operator
import unittest
from unittest import mock


def _missing(*paths, real=operator.attrgetter):
    return real("no_such_name") if "." in paths[0] else real(*paths)


if __name__ == "__main__":
    with mock.patch.object(operator, "attrgetter", _missing):
        from fusedlayers_paddle import compat
    assert compat.same_place is operator.eq
    names = (
        "test_layer_parity.ParityTest.test_amp_o1_post_norm",
        "test_layer_contract.InterfaceTest.test_a_parameter_without_data_is_never_read",
        "test_skip_padding.SkipPaddingTest.test_a_stack_packs_once_hooked",
        "test_static.StaticTest.test_a_full_graph_is_portable_layer",
        "test_static.StaticTest.test_a_graph_that_may_break_runs_the_kernels_layer",
    )
    unittest.main(None, argv=["", *(f"tests.paddlepaddle.{name}" for name in names)])
