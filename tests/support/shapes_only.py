"""A host whose tensors have shapes and addresses but no memory, to plan for a GPU that is not there."""

import math
from typing import NamedTuple

from fusedlayers.runtime.arena import aligned
from fusedlayers.runtime.host import ITEM_SIZES, Host, contiguous_strides

STREAM = 0x7000_0000_2000


class Placeholder(NamedTuple):
    address: int
    shape: tuple[int, ...]
    dtype: str

    def data_ptr(self):
        return self.address

    @property
    def end(self):
        return self.address + math.prod(self.shape) * ITEM_SIZES[self.dtype]


class ShapesOnlyHost(Host):
    def __init__(self, chip):
        super().__init__(chip, {name: name for name in ITEM_SIZES}, "gpu", 0)
        self.allocated = []

    def tensor(self, *shape, dtype):
        address = aligned(self.allocated[-1].end) + 4096 if self.allocated else 2**40
        self.allocated.append(Placeholder(address, shape, dtype))
        return self.allocated[-1]

    def allocator(self, shape, dtype):
        return lambda: self.tensor(*shape, dtype=dtype)

    def view(self, whole, offset, shape, dtype):
        part = Placeholder(whole.address + offset, shape, dtype)
        assert whole.address <= part.address and part.end <= whole.end
        return part

    def layouts(self, tensors):
        return tuple((shape, dtype, self.device, contiguous_strides(shape)) for _, shape, dtype in tensors)

    def zero(self, out):
        pass

    def copy(self, out, source):
        pass

    def matmul(self, transposed, out, left, right, bias, addend):
        pass

    def stream(self):
        return STREAM

    def allows_tf32(self):
        return False
