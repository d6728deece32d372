"""What a base model hands its layers for one call."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from fusedlayers.encoder.batch import Batch
from fusedlayers.encoder.job import Job
from fusedlayers_torch.host import DTYPE_NAMES, PLAIN_TYPES

KEYWORD = "fusedlayers_batch"  # transformers hands a model's extra keyword arguments on to each layer


class Probe(Exception):
    """Given in place of a `Shared`, the first layer raises it, with the arguments that it got."""

    arguments: dict[str, Any]


class NeedsStockMasks(Exception):
    """The layers have to run one by one after all, but were not given the masks for that."""


class Shared:
    """With a `job`, only the stock loop lies between the layers, and each runs the segments that end at it.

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
        self.has_stock_masks = True
        self.takes_no_mask = False  # the job was made on the assumption that the layers get none
        # Made here, so that a layer that checkpointing runs again gets the same seed.
        self._inputs = job.shared_inputs(job.route.legs[0], job.parameters[0]) if job else {}
        self._terms: dict[int, dict[str, Tensor]] = {}  # of the layers whose segment is still to run
        self._converted: tuple[Any, Any] = None, None

    def converted(self, value: Any, convert: Callable[[Any], Any]) -> Any:
        """Converts once what every layer gets."""
        if self._converted[0] is not value:
            self._converted = value, convert(value)
        return self._converted[1]

    def give_up_job(self) -> None:
        if not self.has_stock_masks:
            raise NeedsStockMasks
        self.job = None

    def turn_of(self, layer: nn.Module) -> int:
        return [other is layer for other in self.layers].index(True)

    def run_turn(self, turn: int, x: Tensor, terms: dict[str, Tensor]) -> Tensor:
        job: Any = self.job
        self._terms[turn] = terms
        pieces = [piece for piece in job.route.legs[0].pieces if piece.layer == turn]
        if job.batch.flat_rows is None or not pieces:
            return job.run_pieces(pieces, {"x": x}, self._inputs, self._terms.pop)
        return job.run_pieces(pieces, {"x": x.squeeze(0)}, self._inputs, self._terms.pop)[None]

    def suits_job(self, x: Any, mask: Any, terms: dict[str, Tensor]) -> bool:
        """The job was made before the embeddings, for hidden states like the weights."""
        job: Any = self.job
        weight, batch = job.parameters[-1], job.batch
        if type(x) not in PLAIN_TYPES or x.dim() != 3 or (self.takes_no_mask and mask is not None):
            return False
        if batch.flat_rows is not None:
            fits = x.shape[:2] == (1, batch.flat_rows) and "bias" not in terms
        else:
            fits = batch.key_mask is None or batch.key_mask.shape == x.shape[:2]
        return (
            fits
            and x.device == weight.device
            and (x.dtype in DTYPE_NAMES if job.precision.products else x.dtype == weight.dtype)
            and unusable_terms(terms) is None
        )


def unusable_terms(terms: dict[str, Tensor]) -> str | None:
    for name, tensor in terms.items():
        if name != "bias" and tensor.requires_grad:
            return "the rotary tables need a gradient"
        if name == "bias" and (tensor.dim() != 4 or not tensor.is_floating_point()):
            return "the attention bias is not a 4-D mask of floats"
    return None
