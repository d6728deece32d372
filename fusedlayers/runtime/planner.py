"""Records the buffers and launches of an op's forward and backward.

Choosing tiles and building arguments takes several times longer than the launches themselves, so ops never
touch real tensors. They run once on a `Planner` and its `Slot` placeholders, and `layout.py` turns the record
into plans that later calls replay.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fusedlayers.runtime.cuda import cublaslt
from fusedlayers.runtime.cuda.launch import KernelLaunch
from fusedlayers.runtime.host import ITEM_SIZES, DType, Host
from fusedlayers.runtime.sizes import example_of

# Called with each slot's address or None, the step's sizes, and the stream.
AddressCall = Callable[[list[Any], list[int], int], None]


class Slot(NamedTuple):
    """Stands for a tensor while an op is planned."""

    buffer: int
    shape: tuple[int, ...]
    dtype: DType
    aligned: bool = True  # to 16 bytes
    strides: tuple[int, ...] = ()  # given for an op's inputs; every other slot is contiguous
    offset: int = 0  # bytes into the buffer


class TensorCall(NamedTuple):
    """A method of the host, which takes a tensor or None for each slot."""

    function: Callable[..., None]


class Step(NamedTuple):
    load: Callable[[], AddressCall | TensorCall | KernelLaunch]  # may wait for a compiler
    slots: Sequence[Slot | None]
    sizes: Sequence[int]


class Planner:
    def __init__(self, host: Host, allows_tf32: bool) -> None:
        self.host, self.allows_tf32 = host, allows_tf32
        self.chip, self.dtypes = host.chip, host.dtypes
        self.float32, self.int32 = host.dtypes["float32"], host.dtypes["int32"]
        self.buffers: list[Slot] = []
        self.steps: list[Step] = []
        self.carried: dict[Any, Any] = {}  # what a launcher leaves for its next launch in this plan

    def given(self, shape: Sequence[int], dtype: DType, aligned: bool, strides: tuple[int, ...]) -> Slot:
        """A slot for a tensor that the caller will pass in."""
        self.buffers.append(Slot(len(self.buffers), tuple(shape), dtype, aligned, strides))
        return self.buffers[-1]

    def empty(self, shape: Sequence[int], dtype: DType) -> Slot:
        return self.given(shape, dtype, True, ())

    def add(self, load: Callable[[], Any], slots: Sequence[Slot | None], sizes: Sequence[int] = ()) -> None:
        self.steps.append(Step(load, slots, sizes))

    def bytes(self, slot: Slot) -> int:
        return math.prod(slot.shape) * ITEM_SIZES[self.host.dtype_names[slot.dtype]]

    def rows_of(self, matrix: Slot, first: int, count: int) -> Slot:
        """Some rows of a contiguous matrix, in its memory."""
        offset = matrix.offset + self.bytes(matrix._replace(shape=(first, *matrix.shape[1:])))
        aligned = matrix.aligned and offset % 16 == 0
        return matrix._replace(shape=(count, *matrix.shape[1:]), aligned=aligned, offset=offset)

    def _call_host(self, function: Callable[..., None], *slots: Slot | None) -> None:
        self.add(functools.partial(TensorCall, function), slots)

    def zeros(self, shape: Sequence[int], dtype: DType) -> Slot:
        out = self.empty(shape, dtype)
        if self.bytes(out):
            self._call_host(self.host.zero, out)
        return out

    def contiguous(self, x: Slot) -> Slot:
        """A contiguous copy of a strided input."""
        out = self.empty(x.shape, x.dtype)
        if self.bytes(out):
            self._call_host(self.host.copy, out, x)
        return out

    def _blas_product(
        self, transposed: tuple[bool, bool], out: Slot, left: Slot, right: Slot, *terms: Slot | None
    ) -> Slot:
        """`out = left @ right + bias + addend`, with the last two as `terms`. Leading axes are rows."""
        bias, addend = terms
        matrices = [_as_matrix(slot) for slot in (left, right, out)]
        if not example_of(self.bytes(out)):  # a size that is zero is never symbolic
            return out
        if not example_of(self.bytes(left)):
            return addend or self.zeros(out.shape, out.dtype)
        library, names = self.host.cublaslt, self.host.dtype_names
        suits_cublaslt = all(slot.aligned for slot in (left, right, bias, addend) if slot)
        # Exact fp32 takes long enough to hide the framework's call, which sums in the stock layer's order.
        suits_cublaslt &= left.dtype != self.float32 or self.allows_tf32
        if library is not None and suits_cublaslt and (bias is None or bias.dtype == out.dtype):
            kinds = names[left.dtype], names[out.dtype]
            product = cublaslt.Products(library, kinds, transposed, bias is not None, self.allows_tf32)
            sizes = [size for matrix in matrices for size in matrix.shape]
            if product.supports(list(map(example_of, sizes))):
                workspace = self.empty((product.workspace // 4,), self.int32)
                self.add(lambda: product, (left, right, out, bias, addend, workspace), sizes)
                return out
        function = functools.partial(self.host.matmul, transposed)
        self._call_host(function, matrices[2], *matrices[:2], bias, addend and _as_matrix(addend))
        return out

    def matmul(self, x: Slot, weight: Slot, transposed: bool, bias: Slot | None) -> Slot:
        out = self.empty((math.prod(x.shape[:-1]), weight.shape[0 if transposed else 1]), x.dtype)
        return self._blas_product((False, transposed), out, x, weight, bias, None)

    def matmul_add(self, total: Slot, x: Slot, weight: Slot, transposed: bool, bias: Slot | None) -> Slot:
        out = self.empty(total.shape, total.dtype)
        return self._blas_product((False, transposed), out, x, weight, bias, total)

    def matmul_over_rows(self, left: Slot, right: Slot, dtype: DType) -> Slot:
        out = self.empty((left.shape[-1], right.shape[-1]), dtype)
        return self._blas_product((True, False), out, left, right, None, None)


def _as_matrix(slot: Slot) -> Slot:
    return slot._replace(shape=(math.prod(slot.shape[:-1]), slot.shape[-1]), strides=())
