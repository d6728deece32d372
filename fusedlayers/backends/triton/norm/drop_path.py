"""Drop-path: dropout of a block's whole branch, drawn once for each sequence."""

from dataclasses import dataclass

import triton.language as tl

from fusedlayers.backends.protocols.attention import Sequences
from fusedlayers.backends.protocols.common import Dropout
from fusedlayers.backends.triton.dropout import draw_each, dropout_keys
from fusedlayers.backends.triton.launch import Kernel, Spec, cdiv
from fusedlayers.runtime.planner import Planner, Slot


@dataclass(frozen=True)
class _PathSpec(Spec):
    sequence_first: bool
    block: int = 1024


@Kernel
def _drop_path_kernel(
    seed: tl.tensor,
    origins: tl.tensor,
    scales: tl.tensor,
    rows: tl.int32,
    batch: tl.int32,
    length: tl.int32,
    threshold: tl.uint32,
    keep_scale: tl.float32,
    site: tl.int32,
    spec: tl.constexpr,
) -> None:
    row = tl.program_id(0) * spec.block + tl.arange(0, spec.block)
    if origins is not None:
        sequence = tl.maximum(tl.load(origins + row, row < rows, other=0), 0) // length
    elif spec.sequence_first:
        sequence = row % batch
    else:
        sequence = row // length
    key, _ = dropout_keys(seed, site, 1)  # the branch's own dropout has this site's plane 0
    kept = draw_each(key, sequence) >= threshold.to(tl.uint32)
    tl.store(scales + row, tl.where(kept, keep_scale, 0.0), row < rows)


def drop_path_scales(plan: Planner, sequences: Sequences, dropout: Dropout) -> Slot:
    rows, spec = sequences.rows.total, _PathSpec(sequences.sequence_first, warps=4)
    scales = plan.empty((rows,), plan.float32)
    scalars = (rows, sequences.batch, sequences.length, *dropout.scalars)
    tensors = (dropout.seed, sequences.origins, scales)
    _drop_path_kernel.launch(plan, cdiv(rows, spec.block), tensors, scalars, spec)
    return scales
