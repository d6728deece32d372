"""Which calls this back end covers. Compilers trace this, so it imports no toolchain."""

from typing import Any

from fusedlayers.ops.block_types import BlockInputs, BlockOptions

STEP = 128  # a tile's partitions
MAX_LENGTH = 1024
MAX_HEAD_SIZE = 128  # a head lies along the partitions for its product with the keys
# At these widths a group of tokens still fits Trainium 1's SBUF in fp32.
MAX_WIDTH = 2048
MAX_FEED_FORWARD = 8192

_NO_DROPOUT = "it has no dropout; call eval() first"


def obstacle(op: str, options: Any, inputs: Any) -> str | None:
    if op == "pack":  # accepted so that no other back end packs: `plan_packing` then leaves the batch padded
        return None
    if op not in ("attention", "mlp", "residual_norm"):
        return f"it has no kernel for {op}"
    if 0 in inputs.x.shape:
        return "there are no tokens"
    if op == "residual_norm":
        if inputs.x.shape[-1] > MAX_WIDTH:
            return f"the width is above {MAX_WIDTH}"
        return _NO_DROPOUT if options.dropout else None
    if options.inner_dropout or options.residual_dropout:
        return _NO_DROPOUT
    if inputs.slots is not None:
        return "the tokens are packed"
    return _size_obstacle("width", inputs.x.shape[-1], MAX_WIDTH) or (
        _attention_obstacle(options, inputs)
        if op == "attention"
        else _size_obstacle("feed-forward width", inputs.out_weight.shape[1], MAX_FEED_FORWARD)
    )


def _size_obstacle(name: str, size: int, largest: int) -> str | None:
    if size % STEP or size > largest:
        return f"the {name} is not a multiple of {STEP} up to {largest}"
    return None


def _attention_obstacle(options: BlockOptions, inputs: BlockInputs) -> str | None:
    head_size = inputs.x.shape[-1] // options.heads
    if options.causal or inputs.mask is not None:
        return "it takes only a padding mask, not a causal or a full one"
    if head_size > MAX_HEAD_SIZE:
        return f"the head size is above {MAX_HEAD_SIZE}"
    if inputs.cos is not None and head_size % 2:
        return "rotary positions need an even head size"
    return _size_obstacle("length", inputs.x.shape[0 if options.sequence_first else 1], MAX_LENGTH)
