"""Which of the blocks that `patch_model(fp8=True)` has marked run their products in FP8."""

from typing import Any

from fusedlayers.adapter.framework import Conditions, Framework
from fusedlayers.backends.protocols.fp8 import WIDTH_STEP
from fusedlayers.dispatch import Call
from fusedlayers.encoder.checks import Parameters, sides
from fusedlayers.encoder.description import Block, adapters_of, dropout_rates
from fusedlayers.encoder.watch import Watch
from fusedlayers.ops.op import MAX_WIDTH
from fusedlayers.runtime.host import Tensor

FP8_FLAG = "_fusedlayers_fp8"  # an attribute of a layer, which only those that ask for FP8 have
# At this width FP8 already needs over 8000 real tokens to gain. Narrower layers have not been measured.
LEAST_WIDTH = 384


def wants_fp8(layer: Any) -> bool:
    return hasattr(layer, FP8_FLAG)  # torch.compile guards this, but not a key that `__dict__` lacks


def set_fp8(layer: Any, fp8: bool) -> None:
    if vars(layer).pop(FP8_FLAG, False) != fp8:
        Watch.expire_all()  # any module above the layer may remember a route through it
    if fp8:
        vars(layer)[FP8_FLAG] = True


def _obstacle(block: Block, parameters: Parameters, dtype: str, gradients: bool) -> str | None:
    if gradients:
        return "gradients are on; use no_grad()"
    if dtype == "float32":
        return "the layer runs in float32; use float16, bfloat16 or autocast"
    if any(dropout_rates(block)):
        return "dropout is on; call eval()"
    if adapters_of(block):
        return "the block has LoRA adapters; merge them"
    for projection in (*block.projections, block.out):
        inputs, outputs = sides(projection, parameters)
        if inputs % WIDTH_STEP or outputs % WIDTH_STEP:
            return f"a weight has a side that is not a multiple of {WIDTH_STEP}"
        if inputs > MAX_WIDTH:
            return f"a weight has more than {MAX_WIDTH} inputs"
    return None


def choose_fp8(
    framework: Framework, block: Block, call: Call, parameters: Parameters, x: Tensor, conditions: Conditions
) -> tuple[Block, Call]:
    """The block, marked if it can run in FP8, or else its call with the reason.

    A marked block's plan has the last word, since only that knows how many tokens there are.
    """
    if call.backend != "triton":
        framework.warn_once(f"fp8=True has no effect on blocks that run on the {call.backend} back end.")
        return block, call
    dtype = conditions.precision.products or framework.dtype_name(x)
    reason = framework.fp8_refusal(x) or _obstacle(block, parameters, dtype, conditions.gradients)
    if reason:
        framework.warn_once(f"fusedlayers runs blocks without FP8, because {reason}.")
    elif sides(block.out, parameters)[1] < LEAST_WIDTH:
        reason = f"the width is below {LEAST_WIDTH}"
    if reason:
        return block, Call(call.op, call.backend, f"{call.reason}; without FP8, because {reason}")
    return block._replace(fp8=True), call
