"""AdaLN-Zero."""

from collections.abc import Callable
from typing import Any

from fusedlayers.adapter.framework import Framework
from fusedlayers.functional.checks import Checks, check_count, check_number
from fusedlayers.ops.ada_norm import AdaLayerNorm, AdaNormInputs, AdaNormOptions, modulation_shapes
from fusedlayers.runtime.host import Tensor


def _spread(values: Tensor, x: Tensor) -> Tensor:
    """With the axes that make it broadcast against `x`."""
    while values.ndim < x.ndim:
        values = values.unsqueeze(-2)
    return values


def ada_layer_norm_zero(
    framework: Framework,
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    gate: Tensor | None,
    eps: float,
    unit_offset: bool,
) -> Tensor:
    checks = Checks(framework, "x", x)
    checks.main()
    eps = check_number("eps", eps, 0)
    shapes = modulation_shapes(x.shape, x.shape[-1])
    for name, values in (("scale", scale), ("shift", shift), ("gate", gate)):
        if name != "gate" or values is not None:
            checks.floats(name, values)
            checks.shape(name, values, *shapes)

    options = AdaNormOptions(framework.dtype_name(x), float(eps), bool(unit_offset))
    inputs = AdaNormInputs(x, scale, shift, gate)
    out = framework.run_op(AdaLayerNorm, options, inputs)
    return _portable(framework, options, inputs) if out is None else out


def _portable(framework: Framework, options: AdaNormOptions, inputs: AdaNormInputs) -> Tensor:
    x = inputs.x
    with framework.without_autocast(x):
        wide = framework.widened(x)
        centred = wide - wide.mean(-1, keepdim=True)  # Paddle's own norm refuses an epsilon above 1e-3
        normalized = centred * ((centred * centred).mean(-1, keepdim=True) + options.eps).rsqrt()
        scale, shift, gate = (
            None if values is None else framework.widened(_spread(values, x)) for values in inputs[1:]
        )
        out = normalized * (1 + scale if options.unit_offset else scale) + shift  # type: ignore[operator]
        return framework.cast(out if gate is None else out * gate, x.dtype)


def checked_settings(width: int, conditioning_width: int | None, eps: float) -> tuple[int, int, float]:
    width = check_count("width", width)
    conditioning_width = width if conditioning_width is None else conditioning_width
    return width, check_count("conditioning_width", conditioning_width), check_number("eps", eps, 0)


def modulate(
    framework: Framework, module: Any, x: Tensor, conditioning: Tensor, silu: Callable[[Tensor], Tensor]
) -> Tensor | tuple[Tensor, Tensor]:
    """The forward of `AdaLayerNormZero`. Its projection gives shift, scale and gate, in DiT's order."""
    checks = Checks(framework, "x", x)
    checks.main()
    checks.shape("x", x, (*x.shape[:-1], module.width))
    checks.floats("conditioning", conditioning)
    checks.shape("conditioning", conditioning, *modulation_shapes(x.shape, module.conditioning_width))
    projected = module.linear(silu(conditioning))
    checks.shape("the result of linear", projected, *modulation_shapes(x.shape, 3 * module.width))
    shift, scale, gate = projected.chunk(3, -1)
    out = ada_layer_norm_zero(
        framework, x, scale, shift, None if module.return_gate else gate, module.eps, True
    )
    return (out, _spread(gate, x)) if module.return_gate else out
