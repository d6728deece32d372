"""A segment: consecutive blocks that run as one plan and one autograd node.

Its fixed inputs are the parameters that its description names. The varying ones are:

- `x`, or with embeddings each table's ids, which `by_position` names if one row serves every batch;
- `key_mask` [batch or 1, length] and `mask` [batch, heads, length or 1 each, length], additive or true where
  hidden; dropout's `seed`;
- for each attention block, under `own_input`'s names: the rotary tables `cos` and `sin`, and in place of
  `mask` an additive `bias`;
- to skip padding, either a mask that `index.py` names, or the fields of a `TokenIndex`. Without its `counts`,
  `origins` has one entry for each row in use.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

from fusedlayers.backends.protocols.attention import Sequences
from fusedlayers.backends.protocols.common import Rows
from fusedlayers.dispatch import Call
from fusedlayers.encoder.checks import ArgumentError, check_block, check_embeddings, require_shape, sides
from fusedlayers.encoder.description import (
    AttentionBlock,
    Block,
    Embeddings,
    Precision,
    dropout_rates,
    parameter_names,
)
from fusedlayers.ops.encoder.attention import BIAS, MASKS, TABLES, PlannedAttention, own_input
from fusedlayers.ops.encoder.block import Hidden, PlannedBlock
from fusedlayers.ops.encoder.context import Context, EncoderKernels
from fusedlayers.ops.encoder.embeddings import PlannedEmbeddings, by_position
from fusedlayers.ops.encoder.fp8 import least_rows
from fusedlayers.ops.encoder.index import PADDING, VISIBLE, BatchOp, plan_index
from fusedlayers.ops.encoder.mlp import PlannedMlp
from fusedlayers.ops.op import MAX_ROWS, Grads
from fusedlayers.runtime.host import FLOAT_DTYPES
from fusedlayers.runtime.planner import Slot


class Segment(NamedTuple):
    blocks: tuple[Block, ...]
    precision: Precision
    embeddings: Embeddings | None = None
    first_block: int = 0  # its place among the blocks that share a seed, each with dropout sites of its own
    causal: bool = False
    sequence_first: bool = False
    # When padding is skipped: whether `x` and the result are packed rows, as between two segments.
    takes_rows: bool = False
    returns_rows: bool = False
    copies_x: bool = False  # so that the caller may change `x` before backward
    is_flat: bool = False  # the caller's own rows are packed, and its rotary tables are [1, rows, head size]


class SegmentOp(BatchOp):
    name = "segment"
    STRIDED = MASKS
    kernels: EncoderKernels
    options: Segment
    inputs: dict[str, Slot]

    @staticmethod
    def needs_seed(options: Segment) -> bool:
        rates = [rate for block in options.blocks for rate in dropout_rates(block)]
        return sum(rates) + (options.embeddings.dropout if options.embeddings else 0) > 0

    @staticmethod
    def axes(options: Segment) -> dict[str, str]:
        tables = options.embeddings.tables if options.embeddings else ()
        own = {BIAS: "b.ll", **dict.fromkeys(TABLES, ".r" if options.is_flat else "bl")}
        return {
            **{own_input(name, index): own[name] for name in own for index in range(len(options.blocks))},
            **dict.fromkeys((VISIBLE, PADDING, "token_rows", "key_mask"), "bl"),
            **dict.fromkeys([table.ids for table in tables], "bl"),
            **dict.fromkeys([by_position(table.ids) for table in tables], ""),
            "x": "r" if options.takes_rows else "lb" if options.sequence_first else "bl",
            "mask": "b.ll",
            "cu_seqlens": "c",
            "origins": "r",
            "counts": "",
            "seed": "",
        }

    def _grid(self) -> tuple[int, int]:
        inputs, options = self.inputs, self.options
        if options.embeddings or options.takes_rows:
            name = options.embeddings.tables[0].ids if options.embeddings else "token_rows"
            return inputs[name].shape[0], inputs[name].shape[-1]
        first, second = (*inputs["x"].shape, 1)[:2]
        return (second, first) if options.sequence_first else (first, second)

    def _width(self) -> int:
        return sides(self.options.blocks[0].out, self.inputs)[1]

    def check(self) -> None:
        inputs, options, (batch, length), width = self.inputs, self.options, self._grid(), self._width()
        grid = (length, batch) if options.sequence_first else (batch, length)
        shapes: dict[str, Any] = dict.fromkeys((VISIBLE, PADDING, "token_rows"), (batch, length))
        shapes["x"] = (*(inputs["origins"].shape if options.takes_rows else grid), width)
        shapes |= {"key_mask": ((batch, 1), length), "cu_seqlens": (batch + 1,), "counts": (3,), "seed": (2,)}
        if options.embeddings:
            check_embeddings(options.embeddings, inputs, width)
            shapes |= {table.ids: ((batch, 1), length) for table in options.embeddings.tables}
            for table in options.embeddings.tables:
                row = inputs.get(by_position(table.ids))
                if row and (len(row.shape) != 2 or row.shape[0] != 1 or row.shape[1] < length):
                    require_shape(table.ids, row, 1, length)
        self._require(shapes)
        for index, block in enumerate(options.blocks):
            check_block(block, inputs, width)
            if isinstance(block, AttentionBlock):
                places = (1, *inputs["origins"].shape) if options.is_flat else ((batch, 1), length)
                rotary = *places, block.heads.head_size // 2 * 2
                mask = (batch, 1), (block.heads.query_heads, 1), (length, 1), length
                self._require({"mask": mask, own_input(BIAS, index): mask})
                self._require({own_input(name, index): rotary for name in TABLES})
        if batch * length > MAX_ROWS:
            raise ArgumentError(f"there are more than {MAX_ROWS} tokens")
        if "x" in inputs and self.plan.host.dtype_names.get(inputs["x"].dtype) not in FLOAT_DTYPES:
            raise ArgumentError(f"a block got hidden states of dtype {inputs['x'].dtype}")

    def _require(self, shapes: dict[str, Any]) -> None:
        for name, shape in shapes.items():
            if name in self.inputs:
                require_shape(name, self.inputs[name], *shape)

    def _sequences(self) -> Sequences:
        inputs, (batch, length), sequence_first = self.inputs, self._grid(), self.options.sequence_first
        total = batch * length
        if VISIBLE in inputs or PADDING in inputs:
            # Only inference comes here. It promises a sequence the same bits whatever else is in the batch.
            cu_seqlens, origins, token_rows, counts = plan_index(self.kernels, self.plan, inputs)
            real_tokens = counts._replace(shape=(1,), offset=4, aligned=False)
            rows = Rows(total, True, total, real_tokens)
            return Sequences(batch, length, rows, sequence_first, cu_seqlens, origins, False, token_rows)
        if "origins" not in inputs:
            return Sequences(batch, length, Rows(total), sequence_first)
        origins, live = inputs["origins"], inputs.get("counts")
        rows = Rows(origins.shape[0], True, live and total, live)
        sequences = Sequences(batch, length, rows, sequence_first, inputs["cu_seqlens"], origins, True)
        return sequences._replace(token_rows=inputs["token_rows"])

    def _blocks_for(self, rows: Rows) -> tuple[Block, ...]:
        """Padding counts, so that the choice depends on the batch's shape and not on what it holds."""
        blocks = self.options.blocks
        if any(block.fp8 for block in blocks) and rows.total < least_rows(self._width()):
            return tuple(block._replace(fp8=False) for block in blocks)
        return blocks

    def explained(self, calls: tuple[Call, ...]) -> tuple[Call, ...]:
        too_few = (
            f"without FP8, because it would be slower with fewer than {least_rows(self._width())} tokens"
        )
        return tuple(
            call._replace(reason=f"{call.reason}; {'products in FP8' if planned.block.fp8 else too_few}")
            if asked.fp8
            else call
            for call, asked, planned in zip(calls, self.options.blocks, self.blocks, strict=False)
        )

    def forward(self, keep: bool) -> tuple[Slot, tuple[()]]:
        kernels, plan, options = self.kernels, self.plan, self.options
        sequences = self._sequences()
        token_rows: Any = sequences.token_rows
        self.token_rows = token_rows
        context = Context(
            kernels, plan, self.inputs, sequences, options.precision, options.causal, options.is_flat
        )
        self.context, packed = context, sequences.rows.packed
        blocks = self._blocks_for(sequences.rows)
        self.embeddings = options.embeddings and PlannedEmbeddings(context, options.embeddings, site=0)
        if self.embeddings:
            states = self.embeddings.forward(keep, blocks[0])
        elif packed and not options.takes_rows:
            states = Hidden(kernels.pack_tokens(plan, self.inputs["x"], sequences))
        else:
            states = self._given(self.inputs["x"], keep)

        self.blocks: list[PlannedBlock] = []
        followers = (*blocks[1:], None)
        for index, (block, following) in enumerate(zip(blocks, followers, strict=True)):
            kind = PlannedAttention if isinstance(block, AttentionBlock) else PlannedMlp
            planned = kind(context, block, index, site=1 + 2 * (options.first_block + index))
            if packed and kind is PlannedMlp and self.blocks and not block.norm_first:
                if states.operand:  # under autocast, where the weights' casts are much of what is saved
                    planned.casts_again = True
                else:
                    planned.recomputes_from = self.blocks[-1]  # 1% more time for 8% less memory
            states = planned.forward(states, keep, following)
            self.blocks.append(planned)
        if packed and not options.returns_rows:
            return kernels.unpack_tokens(plan, states.values, sequences, self.token_rows), ()
        return states.values, ()

    def _given(self, x: Slot, keep: bool) -> Hidden:
        if not (keep and self.options.copies_x) or self.options.blocks[0].norm_first:
            return Hidden(x)
        dtype = self.plan.dtypes.get(self.options.precision.products, x.dtype)
        return Hidden(x, self.kernels.cast_rows(self.plan, self.context.rows, x, dtype))

    def backward(self, grad_out: Slot, saved: Any, wanted: Collection[str]) -> Grads:
        kernels, plan, options, context = self.kernels, self.plan, self.options, self.context
        context.wanted, packed = wanted, context.rows.packed
        # Whether a gradient is wanted before each block, and after the last.
        flows = [context.wants_any(parameter_names(options.embeddings) if options.embeddings else ["x"])]
        for index, block in enumerate(options.blocks):
            masks = (*MASKS, own_input(BIAS, index)) if isinstance(block, AttentionBlock) else ()
            flows.append(flows[-1] or context.wants_any([*parameter_names(block), *masks]))

        if packed and not options.returns_rows:
            grad_out = kernels.pack_tokens(plan, grad_out, context.sequences)
        grads: Any = Hidden(grad_out)
        for index, planned in reversed(list(enumerate(self.blocks))):
            if flows[index + 1]:
                grads = planned.backward(grads, flows[index], options.blocks[index - 1] if index else None)
        grad = grads and grads.values
        if flows[0] and self.embeddings:
            self.embeddings.backward(grad)
        elif flows[0] and packed and not options.takes_rows:
            context.grads["x"] = kernels.unpack_tokens(plan, grad, context.sequences, self.token_rows)
        else:
            context.grads["x"] = grad
        return context.all_gradients()
