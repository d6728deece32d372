"""The NumPy model rejects what the hardware cannot do, and shows what it would leave undefined."""

import inspect
import os
import unittest
from unittest import mock

import numpy as np

from tests.neuron import model
from tests.neuron.model import isa as nisa
from tests.neuron.model import language as nl
from tests.neuron.toolchain import HAS_NKI
from tests.support.environment import for_each

ONES = np.ones((128, 128), np.float32)


def run(kernel, *arguments, cores=1, chip="trn1"):
    with mock.patch.dict(os.environ, NEURON_PLATFORM_TARGET_OVERRIDE=chip):
        return model.simulate(model.jit(kernel)[cores])(*arguments)


def sbuf(rows=128, columns=128, dtype=nl.float32):
    return nl.ndarray((rows, columns), dtype, nl.sbuf)


def psum(rows=128, columns=128, dtype=nl.float32):
    return nl.ndarray((rows, columns), dtype, nl.psum)


def loaded(x, dtype=nl.float32):
    tile = sbuf(*x.shape, dtype)
    nisa.dma_copy(tile, x)
    return tile


def stored(tile):
    out = nl.ndarray(tile.shape, tile.dtype, nl.shared_hbm)
    nisa.dma_copy(out, tile)
    return out


def transpose(dst, data):
    nisa.nc_transpose(dst, data, nisa.engine.tensor)


def accumulate_onto_a_copy(x):
    sums = psum()
    nisa.tensor_copy(sums, loaded(x))
    nisa.nc_matmul(sums, sbuf(), sbuf(), accumulate=True)


def keep_alive(tiles):
    for tile in tiles * 2:
        nisa.tensor_copy(tile, tile)


def half_tiles():
    return sbuf(dtype=nl.bfloat16), sbuf(dtype=nl.bfloat16)


ILLEGAL = {  # the rule, and a kernel's body that breaks it
    "too_many_partitions": ("at most 128 partitions", lambda x: sbuf(129)),
    "one_axis": ("a free axis", lambda x: nl.ndarray((128,), nl.float32, nl.sbuf)),
    "numpy_dtype": ("not a dtype", lambda x: sbuf(dtype=np.float32)),
    "buffer_as_a_string": ("not a buffer", lambda x: nl.ndarray((1, 1), nl.float32, "sbuf")),
    "slice_past_the_end": ("outside an axis", lambda x: x[64:192, :]),
    "reshaped_partitions": ("cannot be reshaped", lambda x: sbuf().reshape((64, 256))),
    "reshaped_gaps": ("only contiguous", lambda x: x[:, 0:64].reshape((64, 128))),
    "broadcast_partitions": ("cannot be broadcast", lambda x: sbuf(1).broadcast(0, 128)),
    "branch_on_contents": ("cannot steer", lambda x: 1 if x else 0),
    "overwritten_argument": ("cannot be written", lambda x: nisa.dma_copy(x, sbuf())),
    "dma_from_psum": ("DMA cannot reach PSUM", lambda x: stored(psum())),
    "dma_of_another_size": ("as many elements", lambda x: nisa.dma_copy(sbuf(64), x)),
    "compute_on_hbm": ("only SBUF and PSUM", lambda x: nisa.tensor_copy(sbuf(), x)),
    "start_at_partition_5": ("start at partition 5", lambda x: nisa.tensor_copy(sbuf(1), sbuf()[5:6, :])),
    "64_from_partition_32": ("start at partition 32", lambda x: nisa.tensor_copy(sbuf(64), sbuf()[32:96, :])),
    "implied_broadcast": ("must agree", lambda x: nisa.tensor_tensor(sbuf(), sbuf(), sbuf(128, 1), nl.add)),
    "two_psum_inputs": ("at most one input", lambda x: nisa.tensor_tensor(sbuf(), psum(), psum(), nl.add)),
    "numpy_operator": ("takes an operator", lambda x: nisa.tensor_tensor(sbuf(), sbuf(), sbuf(), np.add)),
    "bf16_column": (
        "must be fp32",
        lambda x: nisa.tensor_scalar(sbuf(), sbuf(), nl.add, sbuf(128, 1, nl.bfloat16)),
    ),
    "wide_column": ("one value for each", lambda x: nisa.tensor_scalar(sbuf(), sbuf(), nl.add, sbuf())),
    "rsqrt_in_psum": (
        "GpSimd cannot reach",
        lambda x: nisa.tensor_scalar(sbuf(), psum(), nl.rsqrt, 0.0, engine=nisa.engine.gpsimd),
    ),
    "reduced_partitions": ("no partitions", lambda x: nisa.tensor_reduce(sbuf(128, 1), nl.add, sbuf(), (0,))),
    "constant_bias_on_trn1": ("must be a column", lambda x: nisa.activation(sbuf(), nl.exp, sbuf(), 1.0)),
    "sum_without_reset": (
        "stale",
        lambda x: nisa.activation(sbuf(), nl.exp, sbuf(), reduce_op=nl.add, reduce_res=sbuf(128, 1)),
    ),
    "product_into_sbuf": ("fp32 to PSUM", lambda x: nisa.nc_matmul(sbuf(), sbuf(), sbuf())),
    "product_in_bf16": ("fp32 to PSUM", lambda x: nisa.nc_matmul(psum(dtype=nl.bfloat16), *half_tiles())),
    "product_from_psum": ("reads SBUF", lambda x: nisa.nc_matmul(psum(), sbuf(), psum())),
    "fp32_times_bf16": ("only fp32", lambda x: nisa.nc_matmul(psum(), sbuf(), sbuf(dtype=nl.bfloat16))),
    "unequal_depths": ("same partitions", lambda x: nisa.nc_matmul(psum(), sbuf(), sbuf(64))),
    "wide_stationary": ("at most 128 columns", lambda x: nisa.nc_matmul(psum(), sbuf(128, 129), sbuf())),
    "wide_moving": ("at most 512", lambda x: nisa.nc_matmul(psum(128, 513), sbuf(), sbuf(128, 513))),
    "first_step_adds": (
        "only onto another",
        lambda x: nisa.nc_matmul(psum(), sbuf(), sbuf(), accumulate=True),
    ),
    "accumulate_onto_a_copy": ("only onto another", accumulate_onto_a_copy),
    "wide_transpose": ("at most 128 x 128", lambda x: transpose(psum(), sbuf(128, 256))),
    "transpose_into_sbuf": ("from SBUF to PSUM", lambda x: transpose(sbuf(), sbuf())),
    "casting_transpose": ("keeps its dtype", lambda x: transpose(psum(), sbuf(dtype=nl.bfloat16))),
    "bf16_transpose_on_trn1": ("only fp32", lambda x: transpose(psum(dtype=nl.bfloat16), half_tiles()[0])),
    "full_sbuf": ("SBUF overflows", lambda x: keep_alive([sbuf(1, 24 * 1024), sbuf(1, 24 * 1024 + 1)])),
    "full_psum": ("PSUM overflows", lambda x: keep_alive([psum(1, 1) for _ in range(8)])),
    "result_in_private_hbm": ("must be in shared_hbm", lambda x: nl.ndarray((1, 1), nl.float32, nl.hbm)),
}


class ModelTest(unittest.TestCase):
    @for_each(**ILLEGAL)
    def test_rejects(self, case):
        with self.assertRaisesRegex(model.IllegalKernel, case[0]):
            run(case[1], ONES)

    def test_rejects_illegal_launches(self):
        def copy(x):
            return stored(loaded(x))

        np.testing.assert_array_equal(run(copy, ONES), ONES)
        for rule, argument, options in (
            ("cannot join 2 cores", ONES, {"cores": 2}),
            ("race on shared HBM", ONES, {"cores": 2, "chip": "trn2"}),
            ("cannot be an argument", [1, 2], {}),
            ("no float64 tensors", ONES.astype(np.float64), {}),
            ("must be contiguous", ONES[:, ::2], {}),
        ):
            with self.subTest(rule), self.assertRaisesRegex(model.IllegalKernel, rule):
                run(copy, argument, **options)

    def test_a_dead_tile_frees_its_room(self):
        def kernel(x):
            for _ in range(3):
                keep_alive([sbuf(1, 48 * 1024), *(psum(1, 512) for _ in range(7))])
            return stored(loaded(x))

        np.testing.assert_array_equal(run(kernel, ONES), ONES)

    def test_what_was_never_written_is_nan(self):
        def kernel(x):
            tile = sbuf(128, 256)
            nisa.dma_copy(tile[:, 0:128], x)
            return stored(tile)

        np.testing.assert_array_equal(run(kernel, ONES), np.hstack([ONES, ONES * np.nan]))

    def test_bf16_rounds_to_nearest_even(self):
        step = 2.0**-7
        values = np.float32([[1 + step / 2, 1 + 3 * step / 2, 1 + 0.51 * step, 3.4e38, -np.inf, np.nan]])

        def kernel(x):
            return stored(loaded(loaded(x, nl.bfloat16)))

        np.testing.assert_array_equal(
            run(kernel, values), [[1, 1 + 2 * step, 1 + step, np.inf, -np.inf, np.nan]]
        )

    def test_an_infinity_spoils_a_transpose_only_on_trn1(self):
        def kernel(x):
            turned, tile = psum(2, 2), sbuf(2, 2)
            transpose(turned, loaded(x))
            nisa.tensor_copy(tile, turned)
            return stored(tile)

        values = np.float32([[1, np.inf], [3, 4]])
        np.testing.assert_array_equal(run(kernel, values), [[1, 3], [np.nan, np.nan]])
        np.testing.assert_array_equal(run(kernel, values, chip="trn2"), values.T)

    @unittest.skipUnless(HAS_NKI, "needs the real nki package")
    def test_its_parameters_are_the_real_ones(self):
        import nki.isa
        import nki.language

        for ours, real in ((nisa, nki.isa), (nl, nki.language)):
            for name, function in inspect.getmembers(ours, inspect.isfunction):
                if function.__module__ == ours.__name__ and not name.startswith("_"):
                    # Releases differ in the last, optional parameters.
                    found = [
                        list(inspect.signature(each).parameters) for each in (function, getattr(real, name))
                    ]
                    self.assertLessEqual(set(found[0]) - {"engine"}, set(found[1]), name)
