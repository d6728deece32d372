"""Which calls this back end covers. Compilers trace this, so it imports no toolchain."""

from typing import Any

from fusedlayers.encoder.description import AttentionBlock, unknown_option

STEP = 128  # a tile's partitions
MAX_LENGTH = 1024
MAX_HEAD_SIZE = 128  # a head lies along the partitions for its product with the keys
# At these widths a group of tokens still fits Trainium 1's SBUF in fp32.
MAX_WIDTH = 2048
MAX_FEED_FORWARD = 8192

_NO_DROPOUT = "it has no dropout; call eval() first"
_ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")
_KNOWN_OPTIONS = ("rms", "sequence_first", "gated")


def obstacle(op: str, options: Any, inputs: Any) -> str | None:
    """For a block, `options` is its description and `inputs` a `BlockUse`."""
    if op not in ("attention", "mlp", "residual_norm"):
        return f"it has no kernel for {op}"
    if 0 in inputs.x.shape:
        return "there are no tokens"
    if option := unknown_option(options, () if op == "residual_norm" else _KNOWN_OPTIONS):
        return f"it does not know the option {option}"
    if op == "residual_norm":
        if inputs.x.shape[-1] > MAX_WIDTH:
            return f"the width is above {MAX_WIDTH}"
        return _NO_DROPOUT if options.dropout else None
    if options.inner_dropout or options.dropout:
        return _NO_DROPOUT
    if op == "mlp" and options.activation not in _ACTIVATIONS:
        return f"it has no {options.activation}"
    return _size_obstacle("width", inputs.x.shape[-1], MAX_WIDTH) or (
        _attention_obstacle(options, inputs)
        if op == "attention"
        else _size_obstacle(
            "feed-forward width", inputs.parameters[options.out.weight].shape[1], MAX_FEED_FORWARD
        )
    )


def _size_obstacle(name: str, size: int, largest: int) -> str | None:
    if size % STEP or size > largest:
        return f"the {name} is not a multiple of {STEP} up to {largest}"
    return None


def _attention_obstacle(block: AttentionBlock, use: Any) -> str | None:
    heads = block.heads
    if use.causal or use.tensors.get("mask") is not None or "bias" in use.tensors:
        return "it takes only a padding mask, not a causal or a full one"
    if heads.head_size > MAX_HEAD_SIZE:
        return f"the head size is above {MAX_HEAD_SIZE}"
    if heads.key_heads != heads.query_heads or heads.query_heads * heads.head_size != use.x.shape[-1]:
        return "the queries, keys and values are not each as wide as the model"
    if heads.scale != heads.head_size**-0.5:
        return "the scores have a scale of their own"
    if use.tensors.get("cos") is not None and heads.head_size % 2:
        return "rotary positions need an even head size"
    return _size_obstacle("length", use.x.shape[0 if block.sequence_first else 1], MAX_LENGTH)
