"""Runs one call of a stack along its route."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fusedlayers.adapter.framework import Framework
from fusedlayers.backends.nki import forward as nki
from fusedlayers.dispatch import NKI, PORTABLE
from fusedlayers.encoder.batch import Batch
from fusedlayers.encoder.description import ATTENTION, AttentionBlock, Precision, kind_of
from fusedlayers.encoder.portable import PackedRows
from fusedlayers.encoder.route import BlockUse, Leg, Piece, Route, calls_of
from fusedlayers.ops.encoder.attention import BIAS, own_input
from fusedlayers.runtime.host import Tensor

# The model's own code for one block: (the layer's index, ATTENTION or MLP or LAYER, its input).
OriginalCode = Callable[[int, str, Tensor], Tensor]
Tensors = Mapping[str, Tensor]


class Job:
    def __init__(
        self,
        framework: Framework,
        route: Route,
        parameters: Sequence[Tensor],
        batch: Batch,
        precision: Precision,
    ) -> None:
        self.framework, self.route, self.parameters = framework, route, parameters
        self.batch, self.precision = batch, precision

    def run(self, x: Tensor, original: OriginalCode | None, terms: Tensors | None = None) -> Tensor:
        """From the padded batch to the padded batch. `terms` may hold attention's `cos`, `sin` and `bias`."""
        batch, legs, terms = self.batch, self.route.legs, terms or {}
        is_zeroed = False  # whether `x` holds zeros at padding
        for leg in legs:
            rows = self._portable_rows(x) if leg.backend == PORTABLE else None
            packs = rows is not None or (batch.packs and len(leg.pieces) > 0)
            if leg is legs[0] and not packs:
                x = batch.zero_padding(x)  # padding may hold NaN
            if leg.pieces:
                x = self.run_pieces(leg.pieces, {"x": x}, self.shared_inputs(leg, x), lambda _: terms)
            else:
                x = self._run_blocks(leg, x, rows, original, terms)
            is_zeroed = packs
        return x if is_zeroed else batch.zero_padding(x)

    def shared_inputs(self, leg: Leg, like: Tensor) -> dict[str, Tensor]:
        """What each of the leg's segments takes."""
        seed = {"seed": self.framework.draw_seed(like)} if leg.needs_seed else {}
        return {**self.batch.segment_inputs(leg.backend, leg.attends), **seed}

    def run_pieces(
        self,
        pieces: Sequence[Piece],
        first_inputs: Tensors,
        shared: Tensors,
        terms_of: Callable[[int], Tensors] | None = None,
    ) -> Any:
        """`first_inputs` holds `x`, or the embeddings' ids. `terms_of` takes a layer's index."""
        for _, request, (start, end), attention, program in pieces:
            inputs = {**first_inputs, **shared}
            for index, layer in () if terms_of is None else attention:
                for name, tensor in terms_of(layer).items():  # type: ignore[misc]
                    inputs[own_input(name, index)] = tensor
            x = self.framework.run(request, inputs, self.parameters[start:end], program)
            first_inputs = {"x": x}
        return first_inputs["x"]

    def _portable_rows(self, x: Tensor) -> PackedRows | None:
        batch = self.batch
        if not (batch.packs and batch.skips_padding) or not self.framework.may_synchronize(x):
            return None
        batch.portable_rows = batch.portable_rows or PackedRows(batch)
        grid = x.shape[1::-1] if batch.sequence_first else x.shape[:2]
        fits = tuple(grid) == (batch.portable_rows.sequences, batch.portable_rows.length)
        return batch.portable_rows if fits and batch.portable_rows.is_useful else None

    def _run_blocks(
        self, leg: Leg, x: Tensor, rows: PackedRows | None, original: Any, terms: Tensors
    ) -> Tensor:
        framework, batch = self.framework, self.batch
        parameters = dict(zip(self.route.names, self.parameters, strict=True)) if leg.backend else {}
        x = x if rows is None else rows.pack(x)
        for part in leg.parts:
            layer, block, _ = part
            for call in calls_of(part):
                framework.record(call.op, call.backend, call.reason, x)
            if leg.backend == NKI:
                use = BlockUse(x, parameters, {**batch.masks(), **terms}, batch.causal)
                x = nki.run_block(framework.neuron_runtime(), block, use, self.precision)  # type: ignore[arg-type]
            elif rows is None:
                x = original(layer, kind_of(block), x)
            elif not isinstance(block, AttentionBlock):
                x = original(layer, kind_of(block), x[None])[0]
            elif rows.can_attend(block) and BIAS not in terms:
                x = rows.attention(block, {**parameters, **terms}, x)
            else:
                x = rows.pack(original(layer, ATTENTION, rows.unpack(x)))
        return x if rows is None else rows.unpack(x)
