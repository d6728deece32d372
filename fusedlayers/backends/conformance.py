"""Which Protocols each back end meets. Only mypy reads this, as each import needs a toolchain."""

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from fusedlayers.backends.nki import backend as nki
    from fusedlayers.backends.protocols.ada_norm import AdaNormKernels
    from fusedlayers.backends.protocols.attention import AttentionKernels
    from fusedlayers.backends.protocols.common import Backend
    from fusedlayers.backends.protocols.fp8 import Fp8Kernels
    from fusedlayers.backends.protocols.loss import LossKernels
    from fusedlayers.backends.protocols.low_rank import LowRankKernels
    from fusedlayers.backends.protocols.matmul import MatmulKernels
    from fusedlayers.backends.protocols.mhc import MhcKernels
    from fusedlayers.backends.protocols.norm import BlockNormKernels, NormKernels
    from fusedlayers.backends.protocols.tokens import TokenKernels
    from fusedlayers.backends.tilelang import backend as tilelang
    from fusedlayers.backends.triton import backend as triton

    class _TileLang(Backend, AdaNormKernels, MhcKernels, NormKernels, Protocol):
        pass

    class _Triton(
        _TileLang,
        AttentionKernels,
        BlockNormKernels,
        Fp8Kernels,
        LossKernels,
        LowRankKernels,
        MatmulKernels,
        TokenKernels,
        Protocol,
    ):
        pass

    _nki: Backend = nki  # its kernels run outside plans, through `nki/forward.py`
    _tilelang: _TileLang = tilelang
    _triton: _Triton = triton
