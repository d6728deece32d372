"""Finds the real tokens of a padded batch."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from fusedlayers.backends.protocols.tokens import TokenIndex, TokenKernels
from fusedlayers.ops.op import Op
from fusedlayers.runtime.planner import Planner, Slot

# The two names of a [batch, length] mask that says where the padding is.
VISIBLE = "visible"  # zero at padding
PADDING = "padding"  # true at padding, or additive


def padding_floor(dtype: str) -> float:
    """Float mask entries at or below this mark padding: -1e4, as the mask's dtype rounds it."""
    return -9984.0 if dtype == "bfloat16" else -1e4


def plan_index(kernels: TokenKernels, plan: Planner, inputs: Mapping[str, Slot]) -> TokenIndex:
    mask = inputs.get(VISIBLE) or inputs[PADDING]
    return kernels.index_tokens(
        plan, mask, padding_floor(plan.host.dtype_names[mask.dtype]), VISIBLE in inputs
    )


class BatchOp(Op):
    """An op that is planned for any batch size `b`, length `l` and row count `r`. `c` is `b + 1`."""

    @classmethod
    def inputs_from(cls, named: Mapping[str, Any]) -> Any:
        return named

    @staticmethod
    def other_sizes() -> Iterable[dict[str, int]]:
        for batch, length in itertools.product((2, 1, 8, 32, 256), (16, 48, 96, 192, 384, 768, 2048, 8192)):
            for rows in (batch * length, batch * length // 2, 128):
                yield {"b": batch, "c": batch + 1, "l": length, "r": min(rows, batch * length)}


class IndexTokens(BatchOp):
    name = "index_tokens"
    results = len(TokenIndex._fields)

    @staticmethod
    def axes(options: None) -> dict[str, str]:
        return {VISIBLE: "bl", PADDING: "bl"}

    def forward(self, keep: bool) -> tuple[TokenIndex, tuple[()]]:
        return plan_index(self.kernels, self.plan, self.inputs), ()
