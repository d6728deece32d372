"""Moves tokens between a padded batch and packed rows. Each op is the other's backward."""

from collections.abc import Collection
from typing import Any, NamedTuple

from fusedlayers import dispatch
from fusedlayers.ops.op import MAX_ROWS, Grads, Layout, NothingSaved, Op
from fusedlayers.runtime.host import FLOAT_DTYPES, Tensor
from fusedlayers.runtime.planner import Planner, Slot


class MoveOptions(NamedTuple):
    compute_dtype: str
    sequence_first: bool


class MoveInputs(NamedTuple):
    x: Tensor
    origins: Tensor  # as in BlockInputs
    slots: Tensor
    row_count: Tensor | None = None


class _Move(Op):
    Options = MoveOptions
    Inputs = MoveInputs
    Saved = NothingSaved
    traced = False
    backward_reads_x = False
    packs: bool

    @classmethod
    def obstacle(cls, options: MoveOptions, inputs: MoveInputs) -> str | None:
        if options.compute_dtype not in FLOAT_DTYPES:
            return f"the kernels take {', '.join(FLOAT_DTYPES)}"
        batch, length = inputs.slots.shape
        return f"there are more than {MAX_ROWS} tokens" if batch * length > MAX_ROWS else None

    def _leading_shape(self, packed: bool) -> tuple[int, ...]:
        batch, length = self.inputs.slots.shape
        return (
            tuple(self.inputs.origins.shape)
            if packed
            else (length, batch)
            if self.options.sequence_first
            else (batch, length)
        )

    def check(self) -> None:
        leading = self._leading_shape(not self.packs)
        if self.inputs.x.shape[:-1] != leading:
            self.refuse("x", [*leading, "width"])

    def layouts(self) -> list[Layout | None]:
        return [((*self._leading_shape(self.packs), self.inputs.x.shape[-1]), self.inputs.x.dtype)]

    def _move(self, source: Slot, packs: bool) -> Slot:
        out = self.plan.empty((*self._leading_shape(packs), source.shape[-1]), source.dtype)
        self.kernels.move_tokens(self.plan, source, out, *self.inputs[1:], packs, self.options.sequence_first)
        return out

    def forward(self, keep: bool) -> tuple[Slot, Any]:
        return self._move(self.inputs.x, self.packs), ()

    def backward(self, grad_out: Slot, saved: Any, wanted: Collection[str]) -> Grads:
        return {"x": self._move(grad_out, not self.packs)}


class Pack(_Move):
    name = "pack"
    packs = True


class Unpack(_Move):
    name = "unpack"
    packs = False


def plan_index(plan: Planner, slots: list[Slot], backend: str, floor: float) -> list[Slot]:
    """From a contiguous key mask: `starts`, `origins`, `slots`, and [real tokens, whether any is biased]."""
    return dispatch.load_backend(backend).index_tokens(plan, slots[0], floor)
