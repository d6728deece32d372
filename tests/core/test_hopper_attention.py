"""Which calls the Gluon attention takes, and that it and the normed product compile. Only a GPU runs them."""

import unittest
from unittest import mock

from fusedlayers.backends.protocols.attention import Attention, Columns, Heads, Sequences
from fusedlayers.backends.protocols.common import NO_DROPOUT, Dropout, Rows
from fusedlayers.backends.protocols.norm import NormWeights, Residual
from fusedlayers.encoder.description import HeadLayout
from fusedlayers.runtime.host import Chip
from fusedlayers.runtime.planner import Planner
from tests.support.environment import for_each, require, run_python
from tests.support.shapes_only import ShapesOnlyHost

require("triton")

HOPPER = Chip("cuda", 90, 132)


def attention_call(
    chip=HOPPER, dtype="bfloat16", head_size=64, key_heads=2, first=0, causal=False, dropout=0.0, mask=None
):
    """A plan, Q, K and V, the description of their attention, and its context."""
    plan = Planner(ShapesOnlyHost(chip), False)
    matrix = plan.empty((608, 8 + 6 * head_size), dtype)
    qkv = Heads(*(Columns(matrix, first + 2 * part * head_size) for part in range(3)))
    layout = HeadLayout(2, key_heads, head_size, 0.125, 0)
    drops = Dropout(dropout, plan.empty((2,), "int32"), 0) if dropout else NO_DROPOUT
    mask = mask and plan.empty((1, 1, 304, 304), mask)
    attention = Attention(Sequences(2, 304, Rows(608)), layout, causal, drops, mask)
    return plan, qkv, attention, plan.empty((608, 2 * head_size), dtype)


def served(version="3.6.0", context_changes=None, **options):
    """Whether the Gluon kernels take the call's forward, and its backward."""
    from fusedlayers.backends.triton import interpreter
    from fusedlayers.backends.triton.attention.hopper.choice import forward_spec, one_pass_spec
    from fusedlayers.backends.triton.attention.spec import AttentionArguments

    plan, qkv, attention, context = attention_call(**options)
    context = context._replace(**context_changes or {})
    with mock.patch.object(interpreter, "ENABLED", False), mock.patch("triton.__version__", version):
        shared = AttentionArguments(plan, qkv, attention, qkv)
        return bool(forward_spec(shared, qkv, context)), bool(one_pass_spec(shared, qkv, qkv, context))


def plan_attention(kernels, **options):
    plan, qkv, attention, context = attention_call(**options)
    attended = kernels.attention_forward(plan, qkv, attention, context, True)
    kernels.attention_backward(plan, qkv, attention, attended, context, qkv, True)
    return plan


def plan_normed_product(kernels):
    plan, rows = Planner(ShapesOnlyHost(HOPPER), False), Rows(2**15)
    x, skip = (plan.empty((rows.total, width), "bfloat16") for width in (512, 256))
    norm, residual = NormWeights(None, None, 1e-5, False), Residual(skip, None, NO_DROPOUT)
    kernels.normed_linear(plan, rows, x, plan.empty((256, 512), "bfloat16"), True, norm, residual, None, None)
    return plan


def print_compiled_kernels():
    """Runs in a process without the interpreter."""
    from fusedlayers.backends.triton import backend as kernels
    from fusedlayers.backends.triton import launch

    with mock.patch.object(launch, "_CHECKED_VERSIONS", ("",)):
        plans = (
            plan_attention(kernels),
            plan_attention(kernels, key_heads=1, causal=True, mask="bfloat16"),
            plan_normed_product(kernels),
        )
    with mock.patch.object(launch, "compiled_step", lambda kernel, *_: print(kernel.name)):
        for plan in plans:
            for step in plan.steps:
                step.load()


class ChoiceTest(unittest.TestCase):
    def test_they_take_a_plain_call(self):
        self.assertEqual(served(), (True, True))

    @for_each(
        another_chip={"chip": Chip("cuda", 100, 148)},
        another_triton={"version": "3.8.0"},
        float32={"dtype": "float32"},
        a_context_of_another_dtype={"context_changes": {"dtype": "float32"}},
        an_unaligned_context={"context_changes": {"aligned": False}},
        unaligned_columns={"first": 4},
        an_unmeasured_head_size={"head_size": 48},
    )
    def test_they_decline(self, options):
        self.assertEqual(served(**options), (False, False))

    @for_each(grouped_keys={"key_heads": 1}, a_causal_mask={"causal": True}, a_full_mask={"mask": "bool"})
    def test_they_also_take(self, options):
        self.assertEqual(served(**options), (True, True))

    def test_of_dropout_over_padded_rows_they_take_only_the_backward(self):
        self.assertEqual(served(dropout=0.1), (False, True))


class CompileTest(unittest.TestCase):
    def test_they_compile(self):
        import triton

        if not triton.__version__.startswith(("3.6.", "3.9.")):
            self.skipTest("the Gluon kernels are written for Triton 3.6 and 3.9")
        program = "from tests.core.test_hopper_attention import print_compiled_kernels as run; run()"
        result = run_python("-c", program, FUSEDLAYERS_TEST_COMPILE_ONLY="1")
        self.assertEqual(result.returncode, 0, result.stderr[-3000:])
        attention = (
            "hopper_attention_forward_kernel",
            "prepare_queries_kernel",
            "_hopper_attention_backward_kernel",
        )
        normed = "_clear_moments_kernel", "hopper_normed_product_kernel"
        self.assertEqual(result.stdout.split(), [*attention, *attention, "sum_groups_kernel", *normed])
