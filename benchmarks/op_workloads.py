"""The benchmark's cells for the stand-alone ops, and the variants that each one compares."""

import functools
import importlib.util
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from benchmarks import ops
from benchmarks.workloads import OURS, Variant
from fusedlayers import use_backend

ON_TILELANG = "on tilelang"  # ours too, and so no peer


class OpCell(NamedTuple):
    label: str
    problem: Callable[..., ops.Problem]
    sizes: tuple[float, ...]
    training: bool

    @property
    def name(self) -> str:
        return f"op {self.label} {'training' if self.training else 'inference'}"


OP_CELLS = [
    *(OpCell("AdaLN-Zero", ops.ada_norm, (4096, 4096), training) for training in (True, False)),
    *(OpCell("residual-norm", ops.residual_norm, (16384, 1024), training) for training in (True, False)),
    OpCell("cross-entropy 30522", ops.cross_entropy, (8192, 30522), True),
    OpCell("cross-entropy 128256", ops.cross_entropy, (8192, 128256), True),
    OpCell("linear-cross-entropy all-rows", ops.linear_cross_entropy, (16384, 768, 30522, 1.0), True),
    OpCell("linear-cross-entropy 30592", ops.linear_cross_entropy, (16384, 768, 30592, 1.0), True),
    OpCell("linear-cross-entropy masked-LM", ops.linear_cross_entropy, (16384, 768, 30522, 0.15), True),
    *(OpCell("mHC", ops.mhc, (8192, 4, 2560), training) for training in (True, False)),
    OpCell("mHC one-token", ops.mhc, (1, 4, 2560), False),
]


def _on_tilelang(form: ops.Form, *tensors: Tensor) -> Tensor:
    with use_backend("tilelang"):
        return form(*tensors)


class OpWorkload:
    """One cell's variants, and the plain form in fp32 as their reference."""

    real = ...  # every value of the result is compared
    slack = 1e-2  # a peer may round its intermediate values to bf16 where eager does not

    def __init__(self, cell: OpCell, device: str = "cuda") -> None:
        torch.manual_seed(0)
        torch.compiler.reset()
        with torch.device(device):
            self.cell, self.problem = cell, cell.problem(*cell.sizes)
        problem = self.problem
        out = problem.plain(*problem.tensors)
        self.upstream = (
            (torch.randn_like(out) if out.ndim else torch.ones_like(out)) if cell.training else None
        )

        compiled = torch.compile(problem.for_compiler or problem.plain, dynamic=False)
        forms = {OURS: problem.ours, "eager": problem.plain, "compiled": compiled}
        if problem.on_tilelang and importlib.util.find_spec("tilelang"):
            forms[ON_TILELANG] = functools.partial(_on_tilelang, problem.ours)
        if problem.on_quack:
            forms[ops.QUACK] = problem.on_quack
        self.variants = {
            name: self._variant(form, name not in problem.uncapturable_peers)
            for name, form in (forms | problem.uncapturable_peers).items()
        }
        self.reference = self._variant(problem.plain, False, torch.float32)

    def restore_inputs(self) -> None:
        for variant in self.variants.values():
            variant.x.data.copy_(self.problem.tensors[0])

    def _variant(self, form: ops.Form, capturable: bool, dtype: torch.dtype | None = None) -> Variant:
        """With tensors of its own, since Liger overwrites the logits."""
        x, *others = (
            nn.Parameter(tensor.to(dtype or tensor.dtype, copy=True), self.cell.training)
            if tensor.is_floating_point()
            else tensor
            for tensor in self.problem.tensors
        )
        parameters = nn.ParameterList(tensor for tensor in others if tensor.requires_grad)
        upstream = None if self.upstream is None else self.upstream.to(dtype or self.upstream.dtype)
        return Variant(parameters, lambda first: form(first, *others), x, upstream, capturable)
