"""What the NKI back end refuses, and that it says why."""

import sys

import torch

from fusedlayers import BackendError, trace, use_backend
from fusedlayers_torch.framework import TORCH
from fusedlayers_torch.functional import cross_entropy
from tests.neuron.pytorch.stand_in import simulated_device
from tests.neuron.pytorch.support import FUSED, ONE_TILE, NeuronTest, layer_and_inputs
from tests.neuron.toolchain import replaced_modules, simulator
from tests.pytorch.support import patched
from tests.support.environment import for_each

case = ONE_TILE._replace


class RefusalTest(NeuronTest):
    def assert_refused(self, reason, layer, inputs):
        """Named alone it raises, and with `portable` after it the trace has the reason."""
        fused = patched(layer)
        with use_backend("nki"), self.assertRaisesRegex(BackendError, f"nki cannot run {reason}"):
            fused(**inputs)
        with use_backend("nki", "portable"), trace() as calls:
            fused(**inputs)
        self.assertRegex(next(call for call in calls if call.backend == "portable").reason, reason)

    @for_each(
        length=("attention: .*length", case(length=100)),
        width=("attention: .*width", case(head_size=48)),
        head_size=("attention: .*head size", case(heads=1, head_size=256)),
        feed_forward_width=("mlp: .*feed-forward width", case(ffn=200)),
        causal=("attention: .*only a padding mask", case(mask="causal")),
        full_mask=("attention: .*only a padding mask", case(mask="bool")),
        empty_batch=("attention: .*no tokens", case(batch=0)),
    )
    def test_beyond_the_limits(self, variant):
        with simulated_device(), torch.no_grad():
            self.assert_refused(variant[0], *layer_and_inputs(variant[1]))

    def test_float64(self):
        with simulated_device(), torch.no_grad():
            self.assert_refused("attention: the kernels take float32", *layer_and_inputs(dtype="float64"))

    def test_gradients(self):
        with simulated_device():
            self.assert_refused("attention: .*inference.*no_grad", *layer_and_inputs())

    def test_dropout(self):
        layer, inputs = layer_and_inputs()
        layer.dropout2.p = 0.1
        with simulated_device(), torch.no_grad():
            self.assert_refused(r"mlp: .*dropout.*eval\(\)", layer, inputs)
        with self.on_nki(FUSED):
            patched(layer).eval()(**inputs)

    def test_cpu_tensors(self):
        with simulator(), torch.no_grad():
            self.assert_refused(
                "attention: it has no kernels for cpu devices, only for neuron", *layer_and_inputs()
            )

    def test_without_the_package_it_gives_the_install_line(self):
        with replaced_modules({"nki": None}):
            self.assert_refused("attention: .*pip install .*AWS's Neuron package index", *layer_and_inputs())

    def test_auto_never_picks_it(self):
        layer, inputs = layer_and_inputs()
        with simulated_device(), use_backend("auto"), trace() as calls, torch.no_grad():
            patched(layer)(**inputs)
        self.assertEqual([call.backend for call in calls], ["portable"] * 2)

    def test_the_stand_ins_leave_nothing_behind(self):
        layer, inputs = layer_and_inputs()
        names = (
            "nki",
            "nki.isa",
            "torch_neuronx",
            "fusedlayers_torch.neuron",
            "fusedlayers.backends.nki.backend",
        )
        before = [sys.modules.get(name) for name in names]
        with self.on_nki(FUSED):
            patched(layer)(**inputs)
        self.assertEqual([sys.modules.get(name) for name in names], before)
        with torch.no_grad():
            self.assert_refused("attention: .*(pip install|only for neuron)", layer, inputs)

    def test_an_op_without_a_kernel(self):
        logits, labels = torch.zeros(4, 128, requires_grad=True), torch.zeros(4, dtype=torch.long)
        with self.on_nki([]), self.assertRaisesRegex(BackendError, "no kernel for cross_entropy"):
            cross_entropy(logits, labels)

    def test_another_back_end_never_gets_a_foreign_device(self):
        def chosen(x):
            return TORCH.choose("residual_norm", x, "float32", None, ()).backend

        with simulator(), use_backend("triton", "nki", "portable"):
            self.assertEqual(chosen(torch.zeros(4, 128, device="meta")), "portable")
            with simulated_device():
                self.assertEqual(chosen(torch.zeros(4, 128)), "nki")
