"""What a base model hands its layers for one call."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from fusedlayers.encoder.batch import Batch
from fusedlayers.encoder.job import Job
from fusedlayers_torch.host import DTYPE_NAMES, PLAIN_TYPES

KEYWORD = "fusedlayers_batch"  # transformers hands a model's extra keyword arguments on to each layer


class Shared:
    """With a `job`, only the stock loop lies between the layers, and each runs the segments that begin at it.

    The others return their input, which may be packed rows. This is not a tuple or a dataclass, whose
    tensors FSDP would cast.
    """

    def __init__(
        self,
        batch: Batch | None,
        implementation: str | None,
        skips: bool,
        job: Job | None = None,
        layers: Sequence[nn.Module] = (),
        reason: str | None = None,  # why attention must run the original code
    ) -> None:
        self.batch, self.implementation, self.skips, self.reason = batch, implementation, skips, reason
        self.job, self.layers = job, layers
        # Made here, so that a layer that checkpointing runs again gets the same seed.
        self._inputs = job.shared_inputs(job.route.legs[0], job.parameters[0], {}) if job else {}

    def run_turn(self, layer: nn.Module, x: Tensor, rotary: dict[str, Tensor]) -> Tensor | None:
        """None if the layers have to run one by one after all."""
        job: Any = self.job
        turn = [other is layer for other in self.layers].index(True)
        if turn == 0 and not _suits(job, x, rotary):
            self.job = None
            return None
        pieces = [piece for piece in job.route.legs[0].pieces if piece.layer == turn]
        return job.run_pieces(pieces, {"x": x}, {**self._inputs, **rotary})


def _suits(job: Job, x: Tensor, rotary: dict[str, Tensor]) -> bool:
    """The job was made before the embeddings, for hidden states like the weights."""
    weight, key_mask = job.parameters[-1], job.batch.key_mask
    return (
        type(x) in PLAIN_TYPES
        and x.dim() == 3
        and x.device == weight.device
        and (x.dtype in DTYPE_NAMES if job.precision.products else x.dtype == weight.dtype)
        and (key_mask is None or key_mask.shape == x.shape[:2])
        and not any([table.requires_grad for table in rotary.values()])
    )
