"""The TileLang back end: the launchers that its ops call, and the chips that it cannot serve."""

import shutil

from tilelang.contrib.cc import get_cplus_compiler
from tilelang.env import CUDA_HOME

from fusedlayers.backends.tilelang.ada_norm import ada_norm_backward, ada_norm_forward
from fusedlayers.backends.tilelang.mhc_gradient import streams_gradient
from fusedlayers.backends.tilelang.mhc_projection import phi_gradient, project_streams
from fusedlayers.backends.tilelang.mhc_streams import (
    add_to_streams,
    add_to_streams_backward,
    mix_streams,
    mixing_weights_gradient,
)
from fusedlayers.backends.tilelang.mhc_weights import mixing_weights, mixing_weights_backward
from fusedlayers.backends.tilelang.residual_norm import norm_backward, norm_forward
from fusedlayers.backends.tilelang.sums import finish_sums, sum_partials
from fusedlayers.runtime.host import Chip

__all__ = [
    "ada_norm_backward",
    "ada_norm_forward",
    "add_to_streams",
    "add_to_streams_backward",
    "finish_sums",
    "mix_streams",
    "mixing_weights",
    "mixing_weights_backward",
    "mixing_weights_gradient",
    "norm_backward",
    "norm_forward",
    "phi_gradient",
    "project_streams",
    "refusal",
    "streams_gradient",
    "sum_partials",
]


def has_nvcc() -> bool:
    return bool(CUDA_HOME and shutil.which("nvcc", path=f"{CUDA_HOME}/bin"))


def refusal(chip: Chip, dtype: str) -> str | None:
    if chip.vendor == "cpu":
        if dtype == "bfloat16":
            return "TileLang's CPU target has no bfloat16"
        return None if get_cplus_compiler() else "TileLang's CPU target needs a C++ compiler; set CXX"
    if chip.vendor != "cuda" or int(chip.arch) < 80:
        return "its kernels need an NVIDIA GPU of sm_80 or later"
    return None if has_nvcc() else "TileLang needs nvcc; install the CUDA toolkit, or set CUDA_HOME"
