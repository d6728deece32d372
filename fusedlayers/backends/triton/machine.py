"""What a machine needs, besides a GPU, to compile and launch the kernels."""

import functools

import triton

from fusedlayers.runtime.cuda import driver, launch
from fusedlayers.runtime.host import Chip

_OLDEST_ARCH = 80
_FIRST_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version


@functools.cache
def shortcoming(chip: Chip) -> str | None:
    """Its cause and its cure."""
    if chip.vendor == "hip":
        return _amd_shortcoming()
    if int(chip.arch) < _OLDEST_ARCH:
        return f"the kernels need sm_80 or later (Ampere or a newer GPU), and this GPU is sm_{chip.arch}"
    try:
        loadable = driver.cuda_version()
    except OSError as error:
        return f"the kernels launch only on Linux, or in WSL, and need its CUDA driver ({error})"
    try:
        launch.compiled_launcher()
    except OSError as error:
        return f"no C compiler works ({error}); install one, such as gcc, or name one in CC"
    compiled_for = _assembler_version(int(chip.arch))
    if compiled_for <= loadable:
        return None
    needed = _FIRST_DRIVERS.get(compiled_for)
    return (
        f"Triton {triton.__version__} compiles for CUDA {compiled_for}, which this CUDA {loadable} driver "
        f"cannot load; install {f'driver {needed} or later' if needed else 'a newer driver'}, "
        "or an older Triton"
    )


def _assembler_version(arch: int) -> int:
    """CUDA's major version, or 0 if Triton no longer has this private function."""
    try:
        from triton.backends.nvidia.compiler import get_ptxas
    except ImportError:
        return 0
    return int(get_ptxas(arch).version.partition(".")[0])


def _amd_shortcoming() -> str | None:
    """Triton's own launcher serves these GPUs, and its driver builds a Python extension as it starts."""
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:
        return f"Triton's launcher does not build ({error}); install a C compiler and Python's headers"
    return None
