"""What the kernels in Gluon share. Gluon is experimental, so only they import this."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from fusedlayers.backends.triton.launch import Kernel
from fusedlayers.runtime.host import FP8


class GluonKernel(Kernel):
    make_jit, make_source = staticmethod(gluon.jit), GluonASTSource

    def descriptor_type(self, dtype: str, block: list[int]) -> str:
        element = gl.float8e4nv if dtype == FP8 else getattr(gl, dtype)
        layout: Any = gl.NVMMASharedLayout.get_default_for(block, element)
        return f"{super().descriptor_type(dtype, block)[:-1]},{layout!r}>"


@gluon.constexpr_function
def product_layout(columns: int, warps: int, depth: int = 16) -> gl.NVMMADistributedLayout:
    """Each warp holds 16 rows. `depth` is that of one instruction."""
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, depth])


@gluon.jit
def new_barriers(slots: gl.constexpr, arrivals: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [slots, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(slots):
        mbarrier.init(barriers.index(slot), count=arrivals)
    return barriers
