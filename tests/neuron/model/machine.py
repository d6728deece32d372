"""The chips' limits, and the state of the core that is running."""

import contextlib
import itertools
from typing import NamedTuple

PARTITIONS = 128
BANK_BYTES = 2048
PSUM_BANKS = 7  # of eight, since the compiler may keep one


class IllegalKernel(Exception):
    """The kernel breaks a documented rule, or uses something that the model cannot vouch for."""


def require(condition, rule):
    if not condition:
        raise IllegalKernel(rule)


class Target(NamedTuple):
    generation: int
    sbuf_bytes: int  # in each partition
    core_counts: tuple


TARGETS = {"trn1": Target(2, 192 * 1024, (1,)), "trn2": Target(3, 224 * 1024, (1, 2))}

_running = []


def core():
    require(_running, "NKI was called outside a kernel")
    return _running[-1]


class Core:
    """A tile takes up room from the first instruction that touches it to the last, as the compiler has it."""

    def __init__(self, target, index, count, shared):
        self.target, self.index, self.count = target, index, count
        self._shared, self._shared_count = shared, 0
        self._clock = 0
        self._lifetimes = {}  # allocation -> [first instruction, last instruction]

    @contextlib.contextmanager
    def running(self):
        _running.append(self)
        try:
            yield
        finally:
            _running.pop()

    def share(self, tensor):
        """The cores' nth allocations in shared HBM are one tensor."""
        if self.index == 0:
            self._shared.append(tensor)
        self._shared_count += 1
        twins = self._shared[self._shared_count - 1 : self._shared_count]
        require(
            [(twin.shape, twin.dtype) for twin in twins] == [(tensor.shape, tensor.dtype)],
            "both cores must allocate the same shared tensors",
        )
        return twins[0]

    def issue(self, *operands):
        self._clock += 1
        for tensor in operands:
            self._lifetimes.setdefault(tensor.allocation, [self._clock, 0])[1] = self._clock

    def peak(self, buffer):
        """The most that was live at once: bytes of each SBUF partition, or PSUM banks."""
        changes = [0] * (self._clock + 2)
        for allocation, (first, last) in self._lifetimes.items():
            if allocation.buffer.name == buffer:
                size = (
                    -(-allocation.partition_bytes // BANK_BYTES)
                    if buffer == "psum"
                    else allocation.partition_bytes
                )
                changes[first] += size
                changes[last + 1] -= size
        return max(itertools.accumulate(changes))

    def check_capacity(self):
        sbuf, psum = self.peak("sbuf"), self.peak("psum")
        require(sbuf <= self.target.sbuf_bytes, f"SBUF overflows, with {sbuf} live bytes in a partition")
        require(psum <= PSUM_BANKS, f"PSUM overflows, with {psum} live banks")
