"""What the layers of a stack share in one call: the masks, and where the real tokens lie."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fusedlayers.adapter.framework import Framework
from fusedlayers.backends.protocols.tokens import TokenIndex
from fusedlayers.ops.encoder.index import PADDING, VISIBLE, IndexTokens, padding_floor
from fusedlayers.ops.op import MAX_ROWS
from fusedlayers.ops.program import Request
from fusedlayers.runtime.host import Tensor


class BatchKind(NamedTuple):
    """All that a route depends on."""

    causal: bool
    sequence_first: bool
    reason: str | None  # why attention must run the original code
    packs: bool
    learns_masks: bool
    is_too_large: bool
    is_flat: bool = False


class Batch:
    """Not a tuple or a dataclass, whose tensors FSDP would cast."""

    def __init__(
        self,
        framework: Framework,
        key_mask: Tensor | None = None,
        mask: Tensor | None = None,
        *,
        causal: bool = False,
        sequence_first: bool = False,
        skips_padding: bool = False,
        marks_real: bool = False,
        reason: str | None = None,
        given: Sequence[object] = (),
    ) -> None:
        """The masks are those of `ops/encoder/segment.py`. To skip padding, `key_mask` is [batch, length].

        With `marks_real`, it is instead zero at padding, in any dtype, as a tokenizer makes it.
        `given` are the stock layer's arguments that this stands for.
        """
        self.given = given
        self.framework, self.key_mask, self.mask = framework, key_mask, mask
        self.causal, self.sequence_first, self.reason = causal, sequence_first, reason
        self.skips_padding, self.marks_real = skips_padding and key_mask is not None, marks_real
        self.note_masks()
        self.portable_rows: Any = None
        self._index: dict[str, Tensor] | None = None
        self.flat_rows: int | None = None

    def note_masks(self) -> None:
        """Call this after assigning to a mask."""
        self.learns_masks = any([self.framework.wants_gradient(mask) for mask in (self.key_mask, self.mask)])
        self.packs = self.skips_padding and not self.learns_masks and 0 not in self.key_mask.shape  # type: ignore[union-attr]

    @classmethod
    def flat(cls, framework: Framework, cu_seqlens: Tensor, longest: int, rows: int, causal: bool) -> "Batch":
        """For hidden states that are [rows, width] already. `rows` is at most `longest` for each sequence.

        Reading `cu_seqlens` would wait for the device, so wrong values are only kept inside the rows.
        """
        lengths = cu_seqlens[1:] - cu_seqlens[:-1]
        visible = framework.arange(longest, lengths)[None] < lengths[:, None]
        visible = visible & (framework.to_int32(visible).reshape([-1]).cumsum(0) <= rows).reshape(
            visible.shape
        )
        batch = cls(framework, visible, causal=causal, marks_real=True)
        batch.packs, batch.flat_rows = True, rows
        return batch

    def stands_for(self, *arguments: object) -> bool:
        """Not if a hook or a loop of the user's has given a layer other masks."""
        return all([first is second for first, second in zip(self.given, arguments, strict=True)])

    def kind(self, tokens: int) -> BatchKind:
        return BatchKind(
            self.causal,
            self.sequence_first,
            self.reason,
            self.packs,
            self.learns_masks,
            bool(tokens > MAX_ROWS),
            self.flat_rows is not None,
        )

    def padding(self) -> Tensor:
        """[batch, length], true at padding."""
        key_mask: Any = self.key_mask
        dtype = self.framework.dtype_name(key_mask)
        if self.marks_real:
            return key_mask == 0
        return key_mask if dtype == "bool" else key_mask <= padding_floor(dtype)

    def zero_padding(self, x: Tensor) -> Tensor:
        if not self.skips_padding:
            return x
        padding = self.padding()
        return self.framework.fill(x, (padding.T if self.sequence_first else padding)[..., None], 0.0)

    def may_have_bias(self) -> bool:
        return not self.marks_real and self.framework.dtype_name(self.key_mask) != "bool"

    def masks(self) -> dict[str, Tensor]:
        """For attention on the padded batch."""
        masks = {"key_mask": self.padding() if self.marks_real else self.key_mask, "mask": self.mask}
        return {name: mask for name, mask in masks.items() if mask is not None}

    def segment_inputs(self, backend: str, attends: bool) -> dict[str, Tensor]:
        """This may wait for the GPU, which then idles until the next launch, so call it last."""
        if not self.packs:
            return self.masks() if attends else {}
        if self.flat_rows is None and not self.framework.records_gradients():
            inputs = {VISIBLE if self.marks_real else PADDING: self.key_mask}
            inputs |= {"key_mask": self.key_mask} if self.may_have_bias() else {}
        elif self.framework.is_traced():
            inputs = self._indexed(backend, may_wait=False)
        else:
            self._index = self._index or self._indexed(backend, self.framework.may_synchronize(self.key_mask))
            inputs = dict(self._index)
        if not attends:
            inputs.pop("key_mask", None)
        elif self.mask is not None:
            inputs["mask"] = self.mask
        return inputs

    def _indexed(self, backend: str, may_wait: bool) -> dict[str, Tensor]:
        """Reading the token count lets training keep activations for the real tokens only."""
        given = {VISIBLE if self.marks_real else PADDING: self.key_mask}
        index: Any = TokenIndex(*self.framework.run(Request(IndexTokens.name, backend, None, ()), given, []))
        inputs = {"token_rows": index.token_rows, "cu_seqlens": index.cu_seqlens, "origins": index.origins}
        if self.flat_rows is not None:
            inputs["origins"], is_biased = index.origins[: self.flat_rows], False
        elif may_wait:
            rows, _, is_biased = index.counts.tolist()
            inputs["origins"] = index.origins[: max(rows, 1)]
        else:
            inputs["counts"], is_biased = index.counts, self.may_have_bias()
        return inputs | ({"key_mask": self.key_mask} if is_biased else {})
