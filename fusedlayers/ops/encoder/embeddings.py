"""The lookups, norm and dropout that come before a text model's first layer."""

from typing import Any

from fusedlayers.backends.protocols.tokens import Lookup
from fusedlayers.encoder.description import Block, Embeddings
from fusedlayers.ops.encoder.block import Hidden, outputs_for_next
from fusedlayers.ops.encoder.context import Context
from fusedlayers.ops.op import norm_input_dtype
from fusedlayers.runtime.planner import Slot


def by_position(ids: str) -> str:
    """The name of an input [1, at least the length] that may stand in for `ids`."""
    return f"{ids} by position"


class PlannedEmbeddings:
    def __init__(self, context: Context, embeddings: Embeddings, site: int) -> None:
        self.context, self.embeddings = context, embeddings
        self.norm, self.dropout = context.norm(embeddings.norm), context.dropout(embeddings.dropout, site)
        self.tables = [context.inputs[table.weight] for table in embeddings.tables]
        self.width = self.tables[0].shape[1]
        self.kept: dict[str, Any] = {}

    def forward(self, keep: bool, following: Block) -> Hidden:
        context, plan, sequences = self.context, self.context.plan, self.context.sequences
        rows, dtype = (
            context.rows.total,
            plan.float32 if context.precision.float32_norms else self.tables[0].dtype,
        )
        leading = (rows,) if context.rows.packed else (sequences.batch, sequences.length)
        out, second = outputs_for_next(context, plan.empty((*leading, self.width), dtype), following)[:2]
        if keep:
            self.kept = {
                "entries": plan.empty((len(self.tables), rows), plan.int32),
                "summed": plan.empty((rows, self.width), norm_input_dtype(plan, self.width, dtype)),
                "stats": plan.empty((rows, 2), plan.float32),
            }
        inputs = context.inputs
        lookups = [
            Lookup(weight, inputs.get(table.ids) or inputs[by_position(table.ids)], table.frozen_entry)
            for weight, table in zip(self.tables, self.embeddings.tables, strict=True)
        ]
        context.kernels.embed_forward(
            plan, sequences, lookups, self.norm, self.dropout, out, second_out=second, **self.kept
        )
        return Hidden(out, second)

    def backward(self, grad_out: Slot) -> None:
        context, names = self.context, [table.weight for table in self.embeddings.tables]
        tables = [context.inputs[name] if name in context.wanted else None for name in names]
        vectors = (*self.embeddings.norm[:2], None)
        grads, partials = context.kernels.embed_backward(
            context.plan,
            context.rows,
            grad_out,
            self.norm,
            self.dropout,
            tables,
            context.wants_any(vectors),
            **self.kept,
        )
        context.grads.update(zip(names, grads, strict=True))
        context.finish_sums(partials, vectors, [self.width] * 3)
