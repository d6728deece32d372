"""Tensors and their views. Values are held as fp32, and rounded to the tensor's dtype at each write."""

import dataclasses
import enum
import math

import numpy as np

from tests.neuron.model.machine import PARTITIONS, core, require

BFLOAT16 = np.dtype([("bfloat16", np.uint16)])  # NumPy has no such type, so arrays carry its bits


class Buffer(enum.Enum):
    sbuf = enum.auto()
    psum = enum.auto()
    private_hbm = enum.auto()
    shared_hbm = enum.auto()


class DType(enum.Enum):
    float32 = np.dtype(np.float32)
    float16 = np.dtype(np.float16)
    bfloat16 = BFLOAT16


def rounded(values, dtype):
    """To nearest, with ties to even."""
    if dtype is DType.float32:
        return values
    if dtype is DType.float16:
        return values.astype(np.float16)
    bits = values.view(np.uint32)
    nearest = (bits + (0x7FFF + (bits >> 16 & 1))) & 0xFFFF0000
    return np.where(np.isnan(values), values, nearest.view(np.float32))


@dataclasses.dataclass(frozen=True, eq=False)
class Allocation:
    buffer: Buffer
    dtype: DType
    partition_bytes: int


class Tensor:
    """`marks` has a value for each element: in PSUM whether a product wrote it, in HBM which core did."""

    def __init__(self, allocation, values, marks=None, first_partition=0):
        self.allocation, self.values, self.marks = allocation, values, marks
        self.first_partition = first_partition
        self.shape, self.dtype, self.buffer = values.shape, allocation.dtype, allocation.buffer
        self.on_chip = self.buffer in (Buffer.sbuf, Buffer.psum)

    @classmethod
    def allocate(cls, shape, dtype, buffer):
        require(isinstance(dtype, DType), f"{dtype!r} is not a dtype of nki.language")
        require(isinstance(buffer, Buffer), f"{buffer!r} is not a buffer of nki.language")
        require(all(type(size) is int and size > 0 for size in shape), f"{shape} is not a positive shape")
        if buffer in (Buffer.sbuf, Buffer.psum):
            require(len(shape) >= 2, "a tile needs a partition axis and a free axis")
            require(shape[0] <= PARTITIONS, f"a tile has at most 128 partitions, not {shape[0]}")
        allocation = Allocation(buffer, dtype, math.prod(shape[1:]) * dtype.value.itemsize)
        marks = None if buffer is Buffer.sbuf else np.zeros(shape, np.int8)
        return cls(allocation, np.full(shape, np.nan, np.float32), marks)

    @classmethod
    def from_numpy(cls, array):
        require(array.dtype in [dtype.value for dtype in DType], f"the model has no {array.dtype} tensors")
        require(array.flags.c_contiguous, "a kernel's arguments must be contiguous")
        if array.dtype == BFLOAT16:
            values = (array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        else:
            values = array.astype(np.float32, copy=False).view()
        values.flags.writeable = False
        return cls(Allocation(Buffer.shared_hbm, DType(array.dtype), 0), values)

    def to_numpy(self):
        if self.dtype is DType.bfloat16:
            return (self.values.view(np.uint32) >> 16).astype(np.uint16).view(BFLOAT16)
        return self.values.astype(self.dtype.value)

    def _view(self, change, skipped_partitions=0):
        marks = None if self.marks is None else change(self.marks)
        return Tensor(self.allocation, change(self.values), marks, self.first_partition + skipped_partitions)

    def __getitem__(self, key):
        """Unlike NumPy, NKI does not trim a slice that runs past the end."""
        require(
            isinstance(key, tuple) and len(key) == len(self.shape), "the model needs an index for each axis"
        )
        for part, size in zip(key, self.shape, strict=True):
            require(isinstance(part, slice) and part.step is None, "the model takes only plain slices")
            start, stop = part.start or 0, size if part.stop is None else part.stop
            require(0 <= start < stop <= size, f"{start}:{stop} is empty or outside an axis of {size}")
        return self._view(lambda array: array[key], (key[0].start or 0) if self.on_chip else 0)

    def reshape(self, shape):
        require(math.prod(shape) == self.values.size, f"{self.shape} cannot become {shape}")
        require(not self.on_chip or shape[0] == self.shape[0], "the partition axis cannot be reshaped")
        view = self._view(lambda array: array.reshape(shape))
        require(np.may_share_memory(view.values, self.values), "only contiguous axes can be reshaped")
        return view

    def broadcast(self, dim, size):
        require(self.shape[dim] == 1, "only an axis of size 1 can be broadcast")
        require(not self.on_chip or dim != 0, "the partition axis cannot be broadcast")
        return self._view(
            lambda array: np.broadcast_to(array, (*self.shape[:dim], size, *self.shape[dim + 1 :]))
        )

    def __bool__(self):
        require(False, "a tensor's contents cannot steer Python")

    def read(self):
        """As [partitions, free elements], if on chip."""
        if self.on_chip:
            return self.values.reshape(self.shape[0], -1)
        if self.marks is not None:
            self._require_untouched_by_other_core()
        return self.values

    def write(self, values, by_product=False):
        require(self.values.flags.writeable, "arguments and broadcast views cannot be written")
        if self.buffer is Buffer.psum:
            self.marks[...] = by_product
        elif not self.on_chip:
            self._require_untouched_by_other_core()
            self.marks[...] = core().index + 1
        self.values[...] = rounded(np.asarray(values, np.float32), self.dtype).reshape(self.shape)

    def _require_untouched_by_other_core(self):
        require(not (self.marks == 2 - core().index).any(), "the cores race on shared HBM")
