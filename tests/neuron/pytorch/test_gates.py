"""The device suite's gates, with a tiny model on the simulator."""

from tests.huggingface.support import stock_model
from tests.neuron.pytorch.gates import NeuronGates
from tests.neuron.pytorch.stand_in import simulated_device


class SimulatedGateTest(NeuronGates):
    def test_tiny_bert(self):
        reference = stock_model(layers=1, vocab_size=30522, hidden_size=128, intermediate_size=128)
        with simulated_device(cores=2):
            self.assert_gates_hold(reference.cpu().eval(), 128, 3, "cpu", lambda model: model)
