"""Warns when a call on a GPU runs the framework's own ops, and names the way back to the kernels."""

import re
import warnings

from fusedlayers import dispatch
from fusedlayers.dispatch import AUTO, PORTABLE, Call

# The framework's own ops are what these calls ask for.
_INTENDED = re.compile("being exported|being traced|meta device|static graph|^named$")
# The first pattern that a reason matches gives its way out.
_WAYS_OUT = (
    ("hook", "Remove the hook, or put it on the whole layer"),
    ("cache|past_key_values", "Pass use_cache=False, unless you generate text"),
    ("output_attentions|attention weights", "Leave output_attentions off"),
    ("attn_implementation", "Load the model with attn_implementation='sdpa'"),
    ("mask", "Pass the mask as the tokenizer makes it, [batch, length]"),
    ("adapter|LoRA", "Use plain LoRA on unquantised weights, or merge the adapter"),
    (
        "replaced|overridden|is a |holds a |subclass",
        "Use the stock part, or describe yours to register_family",
    ),
    ("dtype|fp16|the kernels take", "Use bfloat16 or float32 throughout, or autocast"),
    ("activation", "Choose one of those"),
    ("is given|is set|has .* set", "Leave that off where you can"),
)
_warned: set[str] = set()


def record(call: Call, is_on_gpu: bool) -> None:
    dispatch.record(call)
    if is_on_gpu and call.backend == PORTABLE and AUTO in dispatch.named_backends:
        reason = call.reason
        if reason not in _warned and reason not in dispatch.machine_refusals and not _INTENDED.search(reason):
            way_out = next((f"{way}. " for pattern, way in _WAYS_OUT if re.search(pattern, reason)), "")
            warn_once(
                f"fusedlayers runs {call.op} on the framework's own ops, because {reason}. {way_out}"
                "explain(model, ...) lists such calls, and use_backend('triton', 'portable') allows them "
                "in silence.",
                reason,
            )


def warn_once(message: str, key: str = "") -> None:
    if (key or message) not in _warned:
        _warned.add(key or message)
        # A registry of its own, or Python would not show the same text for a second model.
        warnings.warn_explicit(message, UserWarning, __file__, 0, __name__, {})


def warn_again() -> None:
    """Each model that is patched gets its own warnings."""
    _warned.clear()
