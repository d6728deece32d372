"""Which calls the Gluon attention kernels take, and that they compile. Only a GPU can run them."""

import unittest
from unittest import mock

from fusedlayers.backends.protocols.attention import Attention, Columns, Heads, Sequences
from fusedlayers.backends.protocols.common import NO_DROPOUT, Dropout, Rows
from fusedlayers.encoder.description import HeadLayout
from fusedlayers.runtime.host import Chip
from fusedlayers.runtime.planner import Planner
from tests.support.environment import for_each, require, run_python
from tests.support.shapes_only import ShapesOnlyHost

require("triton")

HOPPER = Chip("cuda", 90, 132)


def attention_call(
    chip=HOPPER, dtype="bfloat16", head_size=64, key_heads=2, first=0, causal=False, dropout=0.0
):
    """A plan, Q, K and V, the description of their attention, and its context."""
    plan = Planner(ShapesOnlyHost(chip), False)
    matrix = plan.empty((600, 8 + 6 * head_size), dtype)
    qkv = Heads(*(Columns(matrix, first + 2 * part * head_size) for part in range(3)))
    layout = HeadLayout(2, key_heads, head_size, 0.125, 0)
    drops = Dropout(dropout, plan.empty((2,), "int32"), 0) if dropout else NO_DROPOUT
    attention = Attention(Sequences(2, 300, Rows(600)), layout, causal, drops)
    return plan, qkv, attention, plan.empty((600, 2 * head_size), dtype)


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


def print_compiled_kernels():
    """Runs in a process without the interpreter."""
    from fusedlayers.backends.triton import backend as kernels
    from fusedlayers.backends.triton import launch

    plan, qkv, attention, context = attention_call()
    with mock.patch("fusedlayers.backends.triton.attention.hopper.choice._CHECKED_VERSIONS", ("",)):
        attended = kernels.attention_forward(plan, qkv, attention, context, True)
        kernels.attention_backward(plan, qkv, attention, attended, context, qkv, True)
    with mock.patch.object(launch, "compiled_step", lambda kernel, *_: print(kernel.name)):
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
        a_causal_mask={"causal": True},
        an_unmeasured_head_size={"head_size": 48},
    )
    def test_they_decline(self, options):
        self.assertEqual(served(**options), (False, False))

    def test_grouped_keys_take_one_pass_too(self):
        self.assertEqual(served(key_heads=1), (True, True))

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
        self.assertEqual(
            result.stdout.split(),
            [
                "hopper_attention_forward_kernel",
                "prepare_queries_kernel",
                "_hopper_attention_backward_kernel",
            ],
        )
