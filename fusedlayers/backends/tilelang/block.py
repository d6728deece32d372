"""A block of threads, which a GPU runs at once and TileLang's CPU target runs one after another.

A kernel is a sequence of `for ... in block.each(...)` loops, and what a thread carries from one to the next
is in `block.registers`. On the CPU each such loop also runs over the threads, and registers have an axis
for them. Both targets so have the same tiles, guards and order of sums.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import tilelang.language as T
from tilelang.language.eager.builder import Builder

Value = Any  # an expression in a kernel, or a Python number
WARP = 32
CUDA_HELPERS = """
#ifndef FUSEDLAYERS_HELPERS
#define FUSEDLAYERS_HELPERS
__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" :: "l"(address));
}
#endif
"""


@contextmanager
def when(condition: Value) -> Iterator[None]:
    """An `if` on the device, for code outside a `T.macro`."""
    with T.If(condition), T.Then():
        yield


def where(condition: Value, value: Value, otherwise: float = 0.0) -> Value:
    return T.Select(condition, value, T.cast(otherwise, value.dtype))


def held(value: Value) -> Value:
    """A value worked out once. TileLang would repeat its expression at each use, and simplify each."""
    variable = T.alloc_local((1,), value.dtype)
    T.buffer_store(variable, value, [0])
    return T.bind(variable[0])


def divided(index: Value, count: Value) -> tuple[Value, Value]:
    """The quotient and the remainder, for an index that is not negative."""
    return held(T.truncdiv(index, count)), held(T.truncmod(index, count))


class Array:
    """A buffer whose floats are read as fp32, and rounded to its dtype as they are written."""

    def __init__(self, buffer: Any, owner: "Block | None" = None) -> None:
        self.buffer, self.dtype, self._owner = buffer, str(buffer.dtype), owner

    def indices(self, index: Value) -> list[Value]:
        indices = list(index) if isinstance(index, tuple) else [index]
        return [self._owner.thread, *indices] if self._owner else indices

    def __getitem__(self, index: Value) -> Value:
        value = self.buffer[tuple(self.indices(index))]
        return T.cast(value, "float32") if "float" in self.dtype else value

    def __setitem__(self, index: Value, value: Value) -> None:
        T.buffer_store(self.buffer, T.cast(value, self.dtype), self.indices(index))


class Block:
    def __init__(self, program: Value, programs: Value, threads: int, on_gpu: bool) -> None:
        self.program, self.programs, self.threads, self.on_gpu = program, programs, threads, on_gpu
        self.thread: Value = T.get_thread_binding() if on_gpu else None

    def unrolled(self, count: int) -> Any:
        return T.unroll(count) if self.on_gpu else T.serial(count)

    def vectorized(self, count: int) -> Any:
        return T.vectorized(count) if self.on_gpu and count > 1 else T.serial(count)

    def each(self, *counts: int) -> Iterator[Value]:
        """In every thread, unrolled loops of these lengths, one inside another."""
        with ExitStack() as loops:
            if not self.on_gpu:
                self.thread = loops.enter_context(T.serial(self.threads))
            indices = tuple(loops.enter_context(self.unrolled(count)) for count in counts)
            yield indices[0] if len(indices) == 1 else indices

    def registers(self, *shape: int, dtype: str = "float32") -> Array:
        if self.on_gpu:
            return Array(T.alloc_local(shape, dtype))
        return Array(T.alloc_local((self.threads, *shape), dtype), self)

    def zeros(self, *shape: int) -> Array:
        values = self.registers(*shape)
        for index in self.each(*shape):
            values[index] = 0.0
        return values

    def shared(self, *shape: int, dtype: str = "float32") -> Array:
        return Array((T.alloc_shared if self.on_gpu else T.alloc_local)(shape, dtype))

    def leave_room_for(self, blocks: int) -> None:
        """Cap each thread's registers, so that this many blocks fit on a multiprocessor."""
        if self.on_gpu:
            Builder.current().eval(T.annotate_min_blocks_per_sm(blocks))

    def synchronize(self) -> None:
        if self.on_gpu:
            T.evaluate(T.sync_threads())

    def sum(self, values: Array, group: int | None = None, stride: int = 1) -> None:
        """Replace each of a thread's `values` with its sum over several threads.

        They are every `stride`-th of `group` neighbours: a power of 2 within a warp, or else the block.
        """
        count, group = int(values.buffer.shape[-1]), group or self.threads
        if stride < min(group, WARP):
            self._sum_within_warps(values, count, stride, (min(group, WARP) // stride).bit_length() - 1)
        if group > WARP:
            self._sum_across_warps(values, count, stride)

    def _sum_within_warps(self, values: Array, count: int, stride: int, steps: int) -> None:
        with self.unrolled(steps) as step:
            distance = T.shift_left(stride, step)
            for i in self.each(count):
                if self.on_gpu:
                    values[i] += T.shfl_xor(values[i], distance)
                else:
                    partner = [self.thread ^ distance, i]
                    with when(self.thread < partner[0]):
                        values[i] += values.buffer[tuple(partner)]
                        T.buffer_store(values.buffer, values[i], partner)

    def _sum_across_warps(self, values: Array, count: int, stride: int) -> None:
        by_warp = self.shared(count, self.threads // WARP, stride)
        for i in self.each(count):
            with when(self.thread % WARP < stride):
                by_warp[i, self.thread // WARP, self.thread % stride] = values[i]
            values[i] = 0.0
        self.synchronize()
        for i, warp in self.each(count, self.threads // WARP):
            values[i] += by_warp[i, warp, self.thread % stride]
        self.synchronize()  # a loop's next step writes here again
