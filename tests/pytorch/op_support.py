"""Binds the op suites to torch."""

import numpy as np
import torch
import torch.nn.functional as F

import fusedlayers_torch
from fusedlayers_torch.framework import TORCH
from tests.pytorch.support import DEVICE, TorchTest, poisoned_buffers


class TorchOps(TorchTest):
    library, functional, framework = fusedlayers_torch, fusedlayers_torch.functional, TORCH
    no_grad = staticmethod(torch.no_grad)
    poisoned_buffers = staticmethod(poisoned_buffers)
    weights_out_in = True
    clips_logits = False
    smoothing_and_ignoring = ((0.0, -100), (0.0, 3), (0.2, -100))
    soft_label_options = ()

    def tensor(self, values, dtype, trainable=False):
        return torch.tensor(np.asarray(values)).to(DEVICE, getattr(torch, dtype)).requires_grad_(trainable)

    def cast(self, tensor, dtype):
        return tensor.to(getattr(torch, dtype))

    def array(self, tensor):
        return tensor.detach().double().cpu().numpy()

    def placed(self, module):
        return module.to(DEVICE)

    def assign(self, parameter, values):
        parameter.data.copy_(torch.from_numpy(values))

    def gradients(self, outputs, upstreams, leaves):
        return torch.autograd.grad(outputs, leaves, upstreams)

    def stock_cross_entropy(self, logits, labels, **options):
        """With the classes on the last axis."""
        return F.cross_entropy(logits.movedim(-1, 1) if logits.ndim > 2 else logits, labels, **options)
