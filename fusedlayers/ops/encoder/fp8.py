"""A block's two products in FP8.

The last product's operand is made a tile or a head at a time, so no kernel sees a token's largest value.
Where a norm made the block's input, the weights bound that operand instead: an activation is no larger than
its input, and attention's result is an average of V's rows.
"""

from fusedlayers.backends.protocols.fp8 import Fp8Rows, StoredWeights
from fusedlayers.backends.protocols.matmul import Activation
from fusedlayers.encoder.checks import inner_widths
from fusedlayers.encoder.description import Block, MlpBlock, Projection
from fusedlayers.ops.encoder.context import Context
from fusedlayers.runtime.host import FP8, DType
from fusedlayers.runtime.planner import Slot


def least_rows(width: int) -> int:
    """With fewer, rounding the weights costs more than the products gain."""
    return 2048 if width >= 768 else 16384


def _stored(context: Context, parts: tuple[Projection, ...]) -> StoredWeights:
    weights = [context.inputs[part.weight] for part in parts]
    return StoredWeights(weights, [context.slot(part.bias) for part in parts], parts[0].out_first)


class Fp8Products:
    """Creating it plans the rounding of the block's weights. No such copy outlives the call."""

    def __init__(self, context: Context, block: Block, operand: Fp8Rows, dtype: DType) -> None:
        """`dtype` is that of the results which stay in 16 bits."""
        self.context, self.operand, self.dtype = context, operand, dtype
        # Two bounds multiplied would be so loose that most of a gated activation would round to zero.
        norm = None if isinstance(block, MlpBlock) and block.gated else operand.norm
        before_values = sum(inner_widths(block, context.inputs)[0][:-1])  # the columns of Q and K
        self.first, self.last = context.kernels.weights_to_fp8(
            context.plan,
            _stored(context, block.projections),
            _stored(context, (block.out,)),
            norm,
            before_values,
        )

    def project(self) -> Slot:
        """With a bound, V comes scaled, so that attention's result needs only a cast."""
        context = self.context
        return context.kernels.fp8_linear(context.plan, context.rows, self.operand, self.first, self.dtype)

    @property
    def attended_dtype(self) -> DType:
        return self.context.plan.dtypes[FP8] if self.first.bound else self.dtype

    def attended(self, result: Slot) -> Fp8Rows:
        context = self.context
        if self.first.bound:
            return Fp8Rows(result, bound=self.first.bound)
        return context.kernels.norm_to_fp8(context.plan, context.rows, result, None)

    def activated(self, activation: Activation) -> Fp8Rows:
        kernels, plan, rows = self.context.kernels, self.context.plan, self.context.rows
        if self.first.bound:
            return kernels.fp8_activated_linear(plan, rows, self.operand, self.first, activation)
        return kernels.activation_to_fp8(plan, rows, self.project(), activation)

    def branch(self, hidden: Fp8Rows, residual: Slot | None) -> Slot:
        """With its bias, and with the residual if that is given."""
        context = self.context
        return context.kernels.fp8_linear(context.plan, context.rows, hidden, self.last, self.dtype, residual)
