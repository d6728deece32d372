"""The NKI back end. Importing this module imports `nki`."""

from fusedlayers.backends.nki.kernels.attention import attend
from fusedlayers.backends.nki.kernels.mlp import mlp
from fusedlayers.backends.nki.kernels.norm import residual_norm
from fusedlayers.backends.nki.kernels.projections import project_context, project_qkv
from fusedlayers.runtime.host import FLOAT_DTYPES, Chip

KERNELS = {
    "project_qkv": project_qkv,
    "attend": attend,
    "project_context": project_context,
    "mlp": mlp,
    "residual_norm": residual_norm,
}


def refusal(chip: Chip, dtype: str) -> str | None:
    return None if dtype in FLOAT_DTYPES else f"the kernels take {', '.join(FLOAT_DTYPES)}"
