"""What the two kinds of block share: the norm, the residual, and the products at either end."""

import itertools
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from fusedlayers.backends.protocols.common import NO_DROPOUT
from fusedlayers.backends.protocols.fp8 import Fp8Rows
from fusedlayers.backends.protocols.norm import BranchScales, Residual
from fusedlayers.encoder.description import Block, Norm
from fusedlayers.ops.encoder.context import Context
from fusedlayers.ops.encoder.fp8 import Fp8Products
from fusedlayers.ops.encoder.projection import Product
from fusedlayers.ops.op import norm_input_dtype
from fusedlayers.runtime.planner import Slot


class Hidden(NamedTuple):
    """The states between two blocks, or their gradient, which is the sum of both fields'."""

    values: Slot
    operand: Slot | None = None  # for the next block's first product
    fp8: Fp8Rows | None = None  # in its place, if that block runs in FP8
    stats: Slot | None = None  # of that block's norm, if it comes first and has made the operand


class InnerGrads(NamedTuple):
    projected: Slot  # the gradient of the first product's result
    partials: Slot | None  # partial sums of its columns
    hidden: Any  # not a gradient: the last product's operand


def outputs_for_next(context: Context, like: Slot, following: Block | None) -> Hidden:
    """Under autocast a norm writes its result twice, which saves the next block a cast."""
    dtype = context.plan.dtypes.get(context.precision.products, like.dtype)
    needs_cast = following is not None and not (following.norm_first or following.fp8) and dtype != like.dtype
    return Hidden(like, context.plan.empty(like.shape, dtype) if needs_cast else None)


class PlannedBlock(ABC):
    """`forward` leaves slots on the object. Those that `backward` reads are kept for it."""

    def __init__(self, context: Context, block: Any, index: int, site: int) -> None:
        """`index` is its place in the segment."""
        self.context, self.block, self.index = context, block, index
        self.inner_dropout = context.dropout(block.inner_dropout, site)
        self.dropout = context.dropout(block.dropout, site + 1)
        self.norm = None if block.norm.skipped else context.norm(block.norm)
        self.recomputes_from: PlannedBlock | None = None
        self.casts_again = False  # whether backward casts the first product's weight anew

    @abstractmethod
    def inner_forward(self, operand: Slot, keep: bool) -> Slot:
        """From the first product's operand to the last one's."""

    @abstractmethod
    def inner_fp8(self, products: Fp8Products) -> Fp8Rows:
        """The last product's operand."""

    @abstractmethod
    def inner_backward(self, grad_branch: Slot) -> InnerGrads: ...

    def forward(self, states: Hidden, keep: bool, following: Block | None) -> Hidden:
        context, block, x = self.context, self.block, states.values
        kernels, plan, rows = context.kernels, context.plan, context.rows
        name = plan.host.dtype_names[x.dtype]
        self.x, self.width, self.compute = x, x.shape[-1], plan.dtypes[context.precision.products or name]
        self.stats = plan.empty((rows.total, 2), plan.float32) if keep and self.norm else None
        result = plan.dtypes[context.precision.after_block(name, block.norm_first)]
        reaches_residual = self._product_reaches_residual()
        is_summed = reaches_residual and not block.dropout
        if block.fp8:
            self.projected_out, bias = self._fp8_products(states, x if is_summed else None), None
        else:
            hidden = self._last_operand(states, keep)
            may_normalize = reaches_residual and result == x.dtype and not (following and following.fp8)
            if may_normalize and (normed := self._normed_product(hidden, keep, following)):
                return normed
            self.projected_out, bias = self._last_product(hidden, x if is_summed else None)
        branch, self.summed = self._tail(keep), None
        if is_summed and block.norm_first:
            return Hidden(branch)
        if self.scales.columns and self.scales.columns.dtype != result:
            result = plan.float32
        out, second = outputs_for_next(context, plan.empty(x.shape, result), following)[:2]
        clamps = block.tail.clamps and result == plan.dtypes["float16"]
        residual = None if is_summed else Residual(x, bias, self.dropout, self.scales, clamps)
        if block.norm_first:
            kernels.norm_forward(plan, rows, branch, out, None, residual, second_out=second)
        elif following and following.fp8 and not following.norm_first:
            return Hidden(out, fp8=kernels.norm_to_fp8(plan, rows, branch, self.norm, residual, out))
        else:
            if keep:
                kept_as = norm_input_dtype(plan, self.width, result)
                self.summed = branch if is_summed else plan.empty((rows.total, self.width), kept_as)
            kernels.norm_forward(
                plan,
                rows,
                branch,
                out,
                self.norm,
                residual,
                summed=None if is_summed else self.summed,
                stats=self.stats,
                second_out=second,
            )
        return Hidden(out, second)

    def _last_operand(self, states: Hidden, keep: bool) -> Slot:
        context, block, x = self.context, self.block, states.values
        kernels, plan, rows = context.kernels, context.plan, context.rows
        planes = itertools.count(2)  # after those of the branch's dropout and of drop-path
        self.first = Product(context, block.projections, self.compute, self.dropout.site, planes)
        self.last = Product(context, [block.out], self.compute, self.dropout.site, planes)
        self.first.prepare_weights(self.last)
        self.first.keeps_cast = not self.casts_again
        if block.norm_first and states.operand:
            self.operand, self.stats = states.operand, states.stats
        elif block.norm_first:
            self.operand = plan.empty((rows.total, self.width), self.compute)
            kernels.norm_forward(plan, rows, x, self.operand, self.norm, stats=self.stats)
        elif states.operand or x.dtype == self.compute:
            self.operand = states.operand or x
        else:
            self.operand = kernels.cast_rows(plan, rows, x, self.compute)
        return self.inner_forward(self.operand, keep)

    def _last_product(self, hidden: Slot, residual: Slot | None) -> tuple[Slot, Slot | None]:
        """Its result, and the bias that the residual kernel still has to add."""
        if residual:
            return self.last.added_to(residual, hidden), None
        tail = self.block.tail
        adds_bias = bool(tail.norm or tail.scale)  # backward reads the branch with its bias
        return self.last.forward(hidden, adds_bias), None if adds_bias else self.last.bias

    def _normed_product(self, hidden: Slot, keep: bool, following: Block | None) -> Hidden | None:
        """The block's result, if its last product can apply the next norm: its own, or `following`'s."""
        context, plan, last, norm_first = self.context, self.context.plan, self.last, self.block.norm_first
        owner = following if norm_first else self.block
        if owner is None or owner.norm_first != norm_first or owner.norm.skipped:
            return None
        summed = plan.empty(self.x.shape, self.x.dtype)
        stats = plan.empty((context.rows.total, 2), plan.float32) if keep else None
        normed = context.kernels.normed_linear(
            plan,
            context.rows,
            hidden,
            last.weight,
            last.transposed,
            context.norm(owner.norm),
            Residual(self.x, last.bias, self.dropout),
            summed if keep or norm_first else None,
            stats,
        )
        if normed is None:
            return None
        self.scales, self.summed = BranchScales(), None
        if norm_first:
            return Hidden(summed, normed, stats=stats)
        if keep:
            self.summed, self.stats = summed, stats
        return Hidden(normed)

    def _product_reaches_residual(self) -> bool:
        """If at most dropout lies between the two, and their sum belongs in the product's 16-bit dtype."""
        x, block, tail, plan = self.x, self.block, self.block.tail, self.context.plan
        between = (block.out.adapters, tail.drop_path, tail.norm, tail.scale, tail.clamps)
        kept_as = norm_input_dtype(plan, self.width, x.dtype)
        return x.aligned and x.dtype == kept_as == self.compute != plan.float32 and not any(between)

    def _fp8_products(self, states: Hidden, residual: Slot | None) -> Slot:
        context, norm = self.context, self.norm if self.block.norm_first else None
        operand = states.fp8 or context.kernels.norm_to_fp8(context.plan, context.rows, states.values, norm)
        products = Fp8Products(context, self.block, operand, self.compute)
        return products.branch(self.inner_fp8(products), residual)

    def _tail(self, keep: bool) -> Slot:
        """What the residual kernel takes."""
        context, plan, tail = self.context, self.context.plan, self.block.tail
        dropped = context.dropout(tail.drop_path, self.dropout.site)
        paths = context.kernels.drop_path_scales(plan, context.sequences, dropped) if dropped.rate else None
        self.scales = BranchScales(context.slot(tail.scale), paths)
        self.branch = self.projected_out
        if tail.norm:
            self.branch = plan.empty(self.branch.shape, self.compute)
            self.branch_stats = plan.empty((context.rows.total, 2), plan.float32) if keep else None
            context.kernels.norm_forward(
                plan,
                context.rows,
                self.projected_out,
                self.branch,
                context.norm(tail.norm),
                stats=self.branch_stats,
            )
        return self.branch

    def _operand_again(self) -> Slot:
        context, source = self.context, self.recomputes_from
        if source is None or source.summed is None:
            return self.operand
        operand = context.plan.empty((context.rows.total, self.width), self.compute)
        context.kernels.norm_forward(context.plan, context.rows, source.summed, operand, source.norm)
        return operand

    def backward(self, grads: Hidden, wants_x: bool, earlier: Block | None) -> Hidden | None:
        context, block, first, grad_out = self.context, self.block, self.first, grads.values
        grad_residual, grad_branch = self._residual_backward(grads, wants_x)
        grad_projected, partials, hidden = self.inner_backward(grad_branch)
        first.bias_gradients(partials)

        # The two products come together, so that BLAS breaks the run of launches only once.
        operand = self._operand_again() if first.wants_weights else None
        if self.last.wants_weights:
            self.last.weight_gradients(grad_branch, hidden)
        if operand:
            first.weight_gradients(grad_projected, operand)

        if not block.norm_first:
            if grad_residual and earlier and not earlier.norm_first and grad_residual.dtype != self.compute:
                # The earlier block's norm adds the two, since our fastest product takes no wider addend.
                return Hidden(grad_residual, first.input_gradient(grad_projected))
            return grad_residual and Hidden(first.input_gradient(grad_projected, grad_residual))
        vectors = block.norm.weight, block.norm.bias, None
        grad_x = context.plan.empty(self.x.shape, self.x.dtype) if wants_x else None
        if wants_x or context.wants_any(vectors):
            partials = context.kernels.norm_backward(
                context.plan,
                context.rows,
                first.input_gradient(grad_projected),
                self.norm,
                NO_DROPOUT,
                context.wants_any(vectors),
                summed=self.x if self.norm else None,
                stats=self.stats,
                grad_skip=grad_out,
                grad_summed=grad_x,
            )
            context.finish_sums(partials, vectors, [self.width] * 3)
        return grad_x and Hidden(grad_x)

    def _residual_backward(self, grads: Hidden, wants_x: bool) -> tuple[Slot | None, Any]:
        """Gradients of a post-norm block's residual, and of the last product's result."""
        context, block, plan = self.context, self.block, self.context.plan
        ends_in_norm = not block.norm_first
        grad_residual = plan.empty(self.x.shape, self.x.dtype) if ends_in_norm and wants_x else None
        twin = grad_residual if ends_in_norm else grads.values
        tail, is_scaled = block.tail, any(self.scales)
        shares_twin = twin is not None and not (block.dropout or is_scaled) and twin.dtype == self.compute
        grad_branch = None if shares_twin else plan.empty((context.rows.total, self.width), self.compute)
        vectors = (
            *(block.norm[:2] if ends_in_norm else (tail.scale, None)),
            None if tail.norm else block.out.bias,
        )
        partials = context.kernels.norm_backward(
            plan,
            context.rows,
            grads.values,
            self.norm if ends_in_norm else None,
            self.dropout,
            context.wants_any(vectors),
            summed=self.summed,
            stats=self.stats if ends_in_norm else None,
            second_grad=grads.operand,
            grad_summed=grad_residual,
            grad_branch=grad_branch,
            scales=self.scales if is_scaled else None,
            branch=self.branch if tail.scale in context.wanted else None,
        )
        context.finish_sums(partials, vectors, [self.width] * 3)
        grad: Any = twin if shares_twin else grad_branch
        return grad_residual, self._second_norm_backward(grad, tail.norm) if tail.norm else grad

    def _second_norm_backward(self, grad: Slot, norm: Norm) -> Slot:
        context, vectors = self.context, (norm.weight, norm.bias, self.block.out.bias)
        grad_projected = context.plan.empty((context.rows.total, self.width), self.compute)
        partials = context.kernels.norm_backward(
            context.plan,
            context.rows,
            grad,
            context.norm(norm),
            NO_DROPOUT,
            context.wants_any(vectors),
            summed=self.projected_out,
            stats=self.branch_stats,
            grad_summed=grad_projected,
        )
        context.finish_sums(partials, vectors, [self.width] * 3)
        return grad_projected
