"""Decides how a padded batch is packed, and moves tensors in and out of that form."""

from collections.abc import Hashable
from itertools import pairwise
from typing import Any

from fusedlayers.adapter.framework import Framework
from fusedlayers.dispatch import NKI, PORTABLE, Call
from fusedlayers.ops.chain import Stage
from fusedlayers.ops.packing import MoveInputs, MoveOptions, Pack, Unpack
from fusedlayers.runtime.host import Tensor


def check_skip_padding(value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"skip_padding must be a bool, not {value!r}")


def _padding_floor(dtype: str) -> float:
    """Float mask entries at or below this mark padding: -1e4, as the mask's dtype rounds it."""
    return -9984.0 if dtype == "bfloat16" else -1e4


def _padding(framework: Framework, key_mask: Tensor) -> Tensor:
    dtype = framework.dtype_name(key_mask)
    return key_mask if dtype == "bool" else key_mask <= _padding_floor(dtype)


class Packing:
    """Leaves the batch padded and only zeroes the padding. Used where packing is impossible or pointless."""

    def __init__(self, framework: Framework, key_mask: Tensor | None, sequence_first: bool) -> None:
        self.framework, self.sequence_first = framework, sequence_first
        self.given_mask = key_mask
        # What attention needs in addition to the tokens, as fields of BlockInputs.
        self.attention_inputs: dict[str, Any] = {"key_mask": key_mask}
        self.kind: Hashable = ()  # equal for two packings that a layer treats alike

    def zero_padding(self, x: Tensor) -> Tensor:
        if self.given_mask is None:
            return x
        padding = _padding(self.framework, self.given_mask)
        return self.framework.fill(x, (padding.T if self.sequence_first else padding)[..., None], 0.0)

    def pack(self, x: Tensor) -> Tensor:
        return self.zero_padding(x)

    def unpack(self, rows: Tensor) -> Tensor:
        return self.zero_padding(rows)


class PackedRows(Packing):
    """Real tokens as the rows of one matrix.

    The matrix is of about that size if the token count was read to the host, and otherwise has a row for
    every position. Spare rows at its end are zeros, or are never touched if `row_count` is set.
    """

    def __init__(
        self,
        framework: Framework,
        key_mask: Tensor,
        sequence_first: bool,
        call: Call,
        index: tuple[Tensor, Tensor, Tensor],
        biased: bool,
        row_count: Tensor | None = None,
        lengths: list[int] | None = None,
    ) -> None:
        super().__init__(framework, key_mask, sequence_first)
        self.call, self.row_count, self.lengths = call, row_count, lengths
        self.kind = call, sequence_first
        starts, self.origins, self.slots = index
        self.row_inputs = {"slots": self.slots, "row_count": row_count}
        self.attention_inputs = {
            **self.row_inputs,
            "starts": starts,
            "origins": self.origins,
            "key_mask": key_mask if biased else None,
        }

    def stage(self, packs: bool) -> Stage:
        call = Call(Pack.name if packs else Unpack.name, self.call.backend, self.call.reason)
        return Stage(
            call,
            MoveOptions("", self.sequence_first),
            MoveInputs(None, self.origins, self.slots, self.row_count),
        )

    def pack(self, x: Tensor) -> Tensor:
        if self.call.backend != PORTABLE:
            return self.framework.run(x, [self.stage(True)])
        batch, length = self.slots.shape
        index = (
            self.origins % length * batch + self.origins // length if self.sequence_first else self.origins
        )
        return self.framework.take(x.reshape([-1, x.shape[-1]]), index)

    def unpack(self, rows: Tensor) -> Tensor:
        if self.call.backend != PORTABLE:
            return self.framework.run(rows, [self.stage(False)])
        slots = self.slots.T if self.sequence_first else self.slots
        taken = self.framework.take(rows, (slots + self.framework.to_int32(slots < 0)).reshape([-1]))
        return self.zero_padding(taken.reshape([*slots.shape, rows.shape[-1]]))

    def defined(self, rows: Tensor) -> Tensor:
        """`rows` with nothing uninitialised, for code that is not ours."""
        return rows if self.row_count is None else self.framework.fill(rows, (self.origins < 0)[:, None], 0.0)


class LateCountedRows(PackedRows):
    """Reads the token count only when tokens first move. The GPU idles from then until the next launch."""

    def __init__(self, summary: Tensor, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._unread_summary = summary

    def stage(self, packs: bool) -> Stage:
        if self._unread_summary is not None:
            self.origins = _with_spare_rows(self.origins, self._unread_summary.tolist()[0])
            self._unread_summary = None
        return super().stage(packs)


def _with_spare_rows(origins: Tensor, count: int) -> Tensor:
    """Each row count needs plans of its own, so counts are rounded up, by at most a product's tile."""
    step = max(1, min(128, origins.shape[0] // 64))
    return origins[: -(-count // step) * step]


def plan_packing(framework: Framework, x: Tensor, key_mask: Tensor, sequence_first: bool) -> Packing:
    """Packing for `x` under a [batch, length] `key_mask`, with at most one host synchronisation."""
    batch, length = key_mask.shape
    call = framework.choose(
        Pack, MoveOptions(framework.dtype_name(x), sequence_first), MoveInputs(x, None, key_mask)
    )
    may_synchronize, on_kernels = framework.may_synchronize(x), call.backend != PORTABLE
    if batch * length == 0 or call.backend == NKI or not (on_kernels or may_synchronize):
        return Packing(framework, key_mask, sequence_first)

    dtype = framework.dtype_name(key_mask)
    found = framework.index_on_kernels(key_mask, call.backend, _padding_floor(dtype)) if on_kernels else None
    starts, origins, slots, summary = found or _portable_index(framework, key_mask)
    inference = not framework.records_gradients()
    if on_kernels and (inference or not may_synchronize):
        # Inference uses only our kernels, which read the count on the device. BLAS cannot.
        index = (starts, origins, slots)
        return PackedRows(
            framework, key_mask, sequence_first, call, index, dtype != "bool", summary if inference else None
        )

    if on_kernels and dtype == "bool":  # this saves more than noticing that nothing is padded would
        return LateCountedRows(
            summary, framework, key_mask, sequence_first, call, (starts, origins, slots), False
        )

    count, biased, *bounds = (summary if on_kernels else framework.concat([summary, starts], 0)).tolist()
    if count == batch * length and not biased:
        return Packing(framework, None, sequence_first)
    if count == 0:
        return Packing(framework, key_mask, sequence_first)
    lengths = [end - start for start, end in pairwise(bounds)] or None
    return PackedRows(
        framework,
        key_mask,
        sequence_first,
        call,
        (starts, _with_spare_rows(origins, count) if on_kernels else origins[:count], slots),
        bool(biased),
        lengths=lengths,
    )


def _portable_index(framework: Framework, key_mask: Tensor) -> tuple[Tensor, ...]:
    """What the back ends' `index_tokens` returns."""
    padding = _padding(framework, key_mask)
    ones = framework.to_int32(~padding)
    running = framework.to_int32(ones.reshape([-1]).cumsum(0)).reshape(ones.shape)
    order = framework.stable_argsort(1 - ones.reshape([-1]))
    origins = framework.fill(framework.to_int32(order), framework.take(ones.reshape([-1]), order) == 0, -1)
    ends = running[:, -1]
    biased = framework.to_int32(((key_mask != 0) & ~padding).any()).reshape([1])
    starts = framework.concat([ends[:1] * 0, ends], 0)
    return starts, origins, framework.fill(running - 1, padding, -1), framework.concat([ends[-1:], biased], 0)
