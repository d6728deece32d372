"""Batches whose sequences lie end to end in one row, as `DataCollatorWithFlattening` makes them."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedlayers.encoder.batch import Batch
from fusedlayers_torch.framework import TORCH
from fusedlayers_torch.hf.batch import FLASH
from fusedlayers_torch.hf.shared import KEYWORD, Probe

BOUNDS = "cu_seq_lens_q"
_separates: dict[tuple[Any, ...], bool] = {}  # by stock class, attention implementation and causality


def _stock_separates(model: Any, stock: Any, ids: Tensor, causal: bool) -> bool:
    """Whether the stock model keeps sequences apart by their positions alone.

    That depends on the family and the release, so a short call is followed as far as its first layer.
    """
    key = stock, model.config._attn_implementation, causal, vars(model.config).get("is_causal")
    if key not in _separates:
        short: dict[str, Any] = {"input_ids": ids[:, :1].repeat(1, 4), KEYWORD: Probe()}
        short["position_ids"] = torch.arange(4, device=ids.device)[None] % 2
        try:
            with torch.no_grad(), torch.random.fork_rng([ids.device] if ids.is_cuda else []):
                stock.forward(
                    model, **short, **{"use_cache": False} if hasattr(model.config, "use_cache") else {}
                )
        except Probe as probe:
            mask: Any = probe.arguments.get("attention_mask")
            if key[1] in FLASH:
                _separates[key] = probe.arguments.get("position_ids") is not None
            elif hasattr(mask, "mask_mod"):  # flex attention's
                _separates[key] = not mask.mask_mod(*torch.tensor([0, 0, 2, 1], device=ids.device))
            else:  # whether the second sequence's first token sees the one before it
                _separates[key] = mask is not None and bool(mask[0, 0, 2, 1] != mask[0, 0, 2, 2])
    return _separates.get(key, False)


def flat_batch(
    model: Any, stock: Any, arguments: dict[str, Any], source: Tensor, causal: bool
) -> Batch | None:
    """For a call with one row and no mask. None if only the stock masks can say who sees whom."""
    rows, bounds, longest = source.shape[1], arguments.get(BOUNDS), arguments.get("max_length_q")
    if bounds is None:
        positions, ids = arguments["position_ids"], arguments.get("input_ids")
        if ids is None or positions.shape != (1, rows) or not TORCH.may_synchronize(source):
            return None
        if not _stock_separates(model, stock, ids, causal):
            return None
        if model.config._attn_implementation in FLASH:
            starts = positions[0, 1:] == positions.min()
        else:
            starts = positions[0].diff() != 1
        bounds, longest = F.pad(starts, (1, 1), value=True).nonzero()[:, 0], None
    elif not isinstance(bounds, Tensor) or bounds.dim() != 1 or len(bounds) < 2 or bounds.is_floating_point():
        raise ValueError(
            f"{BOUNDS} must be a 1-D integer tensor: each sequence's first token, then their count"
        )
    if (longest is None or isinstance(longest, Tensor)) and not TORCH.may_synchronize(source):
        return None
    longest = int(bounds.diff().max()) if longest is None else longest
    longest = int(longest) if isinstance(longest, Tensor) else longest
    if longest * (len(bounds) - 1) < rows:
        raise ValueError(
            f"{len(bounds) - 1} sequences of up to max_length_q={longest} cannot hold {rows} tokens"
        )
    return Batch.flat(TORCH, bounds.to(source.device), longest, rows, causal)


def separated(
    mask: Any, grid: Sequence[int], bounds: Tensor, causal: bool, additive: torch.dtype | None
) -> Tensor:
    """A 4-D mask, or None, with the other sequences' keys hidden too. `bounds` count through all rows.

    `additive` is a dtype if the mask may not be boolean.
    """
    tokens = torch.arange(grid[0] * grid[1], device=bounds.device if mask is None else mask.device)
    sequence = torch.bucketize(tokens, bounds.to(tokens), right=True).view(grid[0], 1, grid[1])
    visible = sequence[..., None] == sequence[:, :, None]
    visible = visible.tril() if causal else visible
    if mask is None and additive is None:
        return visible
    if mask is not None and mask.dtype == torch.bool:
        return visible & mask
    mask = torch.zeros((), dtype=additive, device=tokens.device) if mask is None else mask
    return torch.where(visible, mask, torch.finfo(mask.dtype).min)
