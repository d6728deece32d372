"""The stand-alone ops at the far end of tensors with more than 2**31 elements."""

import torch

from fusedlayers_torch import functional
from tests.pytorch.far_end import TAIL, FarEnd, randn
from tests.pytorch.support import DEVICE
from tests.support.environment import ON_GPU, for_each
from tests.support.thorough import on_gpu_or_thorough


def rows_for(width):
    return 2**31 // width + 2 * TAIL if ON_GPU else TAIL + 1


@on_gpu_or_thorough
class OpFarEndTest(FarEnd):
    def assert_tail_is_as_on_its_own(self, function, by_row, shared=()):
        """Only the last rows have an upstream gradient, so the `shared` tensors' gradients must agree too."""

        def at_the_tail(tensors):
            leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in (*tensors, *shared)]
            with self.on_triton():
                out = function(*leaves)[-TAIL:]
            learned = {index: leaf for index, leaf in enumerate(leaves) if leaf.requires_grad}
            grads = torch.autograd.grad(out, list(learned.values()), out.detach())
            tails = (
                grad[-TAIL:] if index < len(tensors) else grad
                for index, grad in zip(learned, grads, strict=True)
            )
            return [tensor.detach().clone() for tensor in (out, *tails)]

        for large, small in zip(at_the_tail(by_row), at_the_tail([x[-TAIL:] for x in by_row]), strict=True):
            self.assert_same_but_for_rounding(large, small)

    @for_each(per_token=True, per_sample=False)
    def test_ada_norm(self, per_token):
        tokens, width = (16, 4096) if ON_GPU else (2, 8)
        samples = rows_for(tokens * width)
        self.require(60, (samples - TAIL) * tokens * width)
        x, modulation = randn(samples, tokens, width), randn(samples, tokens if per_token else 1, 3 * width)
        self.assert_tail_is_as_on_its_own(
            lambda x, modulation: functional.ada_layer_norm_zero(x, *modulation.chunk(3, -1)), [x, modulation]
        )

    def test_cross_entropy(self):
        classes = 30522 if ON_GPU else 11
        rows = rows_for(classes)
        self.require(15, (rows - TAIL) * classes)
        logits, labels = randn(rows, classes), torch.randint(classes, (rows,), device=DEVICE)
        self.assert_tail_is_as_on_its_own(
            lambda *x: functional.cross_entropy(*x, reduction="none"), [logits, labels]
        )
        with self.on_triton():
            large = functional.cross_entropy_with_grad(logits, labels, 1)[1][-TAIL:]
            self.assert_same_but_for_rounding(
                large, functional.cross_entropy_with_grad(logits[-TAIL:], labels[-TAIL:], 1)[1]
            )

    def test_linear_cross_entropy_with_many_rows(self):
        width = 8192 if ON_GPU else 8
        rows = rows_for(width)
        self.require(30, (rows - TAIL) * width)
        labels = torch.randint(40, (rows,), device=DEVICE)

        def loss(x, labels, weight):
            return functional.linear_cross_entropy(x, weight, labels, reduction="none")

        self.assert_tail_is_as_on_its_own(
            loss, [randn(rows, width), labels], [randn(40, width) * width**-0.5]
        )

    def test_linear_cross_entropy_with_many_classes(self):
        width = 8192 if ON_GPU else 8
        classes = rows_for(width)
        self.require(30, (classes - TAIL) * width)
        x, weight = randn(3, width) * width**-0.5, randn(classes, width)
        bias = torch.where(torch.arange(classes, device=DEVICE) < classes - TAIL, -1e4, 0).to(x.dtype)
        found = []
        for kept in (classes, TAIL):  # the other classes have no probability
            leaves = [tensor.detach().requires_grad_() for tensor in (x, weight[-kept:], bias[-kept:])]
            labels = kept - 1 - torch.arange(3, device=DEVICE) % TAIL
            with self.on_triton():
                loss = functional.linear_cross_entropy(*leaves[:2], labels, linear_bias=leaves[2])
            found.append([loss, *(grad[-TAIL:].clone() for grad in torch.autograd.grad(loss, leaves))])
        for large, small in zip(*found, strict=True):
            self.assert_same_but_for_rounding(large, small)

    def test_mhc(self):
        width = 2560 if ON_GPU else 8
        tokens = rows_for(4 * width)
        self.require(35, (tokens - TAIL) * 4 * width)

        def connected(x, phi, b):
            x_res, x_layer, h_post = functional.mhc_pre(x, phi, b, 1.0, 1.0, 1.0)
            return functional.mhc_post(x_layer, h_post, x_res)

        parameters = [randn(4 * width, 24).float() * (4 * width) ** -0.5, randn(24).float()]
        self.assert_tail_is_as_on_its_own(connected, [randn(tokens, 4, width)], parameters)
