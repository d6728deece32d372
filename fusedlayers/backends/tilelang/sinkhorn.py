"""The Sinkhorn iteration and its gradient. Neighbouring threads hold the rows of one token's matrix."""

from typing import NamedTuple

import tilelang.language as T

from fusedlayers.backends.tilelang.block import Array, Block, Value, held, where
from fusedlayers.backends.tilelang.tiles import wide


class Iteration(NamedTuple):
    block: Block
    size: int  # n, padded to a power of 2; the matrices are zero beyond n
    n: Value
    repeat: Value
    eps: Value
    tileops: Value  # 1 for that convention, and 0 for DeepSeek's

    def valid(self, j: Value) -> Value:
        return T.And(self.block.thread % self.size < self.n, j < self.n)

    def each(self) -> Value:
        return self.block.each(self.size)

    def sums(self, matrix: Array, factors: Array | None, of_columns: bool) -> Array:
        """For each entry, the sum of `matrix * factors` along its column, or else its row."""
        totals = self.block.zeros(self.size if of_columns else 1)
        for j in self.each():
            totals[j if of_columns else 0] += matrix[j] * factors[j] if factors else matrix[j]
        if of_columns:
            self.block.sum(totals, group=self.size)
        return totals

    def balanced(self, matrix: Array, eps: Value, of_columns: bool, out: Array) -> Array:
        """Write the matrix over its sums plus `eps` to `out`, and return those divisors."""
        totals, divisors = self.sums(matrix, None, of_columns), self.block.registers(self.size)
        for j in self.each():
            divisors[j] = where(self.valid(j), totals[j if of_columns else 0] + eps, 1.0)
            out[j] = matrix[j] / divisors[j]
        return divisors

    def round(self, matrix: Array) -> None:
        for of_columns in (False, True):
            self.balanced(matrix, self.eps, of_columns, matrix)

    def unbalance(self, grad: Array, balanced: Array, divisors: Array, of_columns: bool) -> None:
        """Carry `grad` back through the step that gave `balanced`."""
        along = self.sums(grad, balanced, of_columns)
        for j in self.each():
            grad[j] = where(self.valid(j), (grad[j] - along[j if of_columns else 0]) / divisors[j])


def _first_round(iteration: Iteration, logits: Array) -> tuple[Array, Array, Array, Array]:
    """Each row's largest logit, its shares, and the matrix after the first columns with their divisors."""
    block = iteration.block
    peak, shares, matrix = (
        block.registers(1),
        block.registers(iteration.size),
        block.registers(iteration.size),
    )
    for _ in block.each():
        peak[0] = logits[0]
    for j in iteration.each():
        peak[0] = T.Select(j < iteration.n, T.max(peak[0], logits[j]), peak[0])
    for j in iteration.each():
        shares[j] = where(iteration.valid(j), T.exp(logits[j] - peak[0]))
    iteration.balanced(shares, where(iteration.tileops != 0, iteration.eps), False, shares)
    for j in iteration.each():
        matrix[j] = where(iteration.valid(j), shares[j] + where(iteration.tileops == 0, iteration.eps))
    return peak, shares, matrix, iteration.balanced(matrix, iteration.eps, True, matrix)


@T.macro
def sinkhorn(iteration: Iteration, logits: Array) -> Array:
    matrix = _first_round(iteration, logits)[2]
    for _ in T.serial(iteration.repeat - 1):
        iteration.round(matrix)
    return matrix


@T.macro
def sinkhorn_backward(iteration: Iteration, logits: Array, grad: Array, history: Array) -> None:
    """Turn `grad` from the matrix's gradient into the logits'.

    The rounds run again, and then backward. `history` [programs, repeat - 1, size, threads] keeps the start
    of each; a thread reads only what it wrote.
    """
    block, size, eps, rounds = iteration.block, iteration.size, iteration.eps, iteration.repeat - 1
    peak, shares, start, start_divisors = _first_round(iteration, logits)
    matrix, halfway = block.registers(size), block.registers(size)
    for j in iteration.each():
        matrix[j] = start[j]
    for step in T.serial(rounds):
        first = held((wide(block.program) * rounds + step) * size * block.threads)
        for j in iteration.each():
            history[first + j * block.threads + block.thread] = matrix[j]
        iteration.round(matrix)
    for step in T.serial(rounds):
        first = held((wide(block.program + 1) * rounds - 1 - step) * size * block.threads)
        for j in iteration.each():
            matrix[j] = history[first + j * block.threads + block.thread]
        row_divisors = iteration.balanced(matrix, eps, False, halfway)
        iteration.unbalance(grad, matrix, iteration.balanced(halfway, eps, True, matrix), True)
        iteration.unbalance(grad, halfway, row_divisors, False)
    iteration.unbalance(grad, start, start_divisors, True)

    along, through_peak = iteration.sums(grad, shares, False), block.zeros(2)  # its sum, and the ties
    for j in iteration.each():
        grad[j] = shares[j] * (grad[j] - along[0])
        through_peak[0] += grad[j]
        through_peak[1] += where(T.And(j < iteration.n, logits[j] == peak[0]), T.float32(1))
    for j in iteration.each():
        # With eps in the first divisor, the result depends on the maximum that was subtracted.
        if iteration.tileops != 0 and j < iteration.n and logits[j] == peak[0]:
            grad[j] -= through_peak[0] / through_peak[1]
