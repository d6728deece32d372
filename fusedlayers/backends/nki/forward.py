"""Each op's forward pass as NKI kernel calls.

These kernels return their results, and the Neuron compiler has to see them in the model's graph. So this
code runs on the framework's own tensors, under its tracer, rather than against a `Planner`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from fusedlayers.ops.block_types import BlockInputs, BlockOptions
from fusedlayers.ops.op import OPS
from fusedlayers.runtime.host import DType, Tensor


class Runtime(ABC):
    """What an adapter provides. Its tensors also need slicing, `reshape` and `swapaxes`."""

    dtypes: Mapping[str, DType]

    @abstractmethod
    def launch(self, kernel: str, *arguments: Any) -> Any:
        """Call one of `backend.KERNELS` on every core, with its tensors made contiguous."""

    @abstractmethod
    def cast(self, tensor: Tensor, dtype: str) -> Tensor: ...

    @abstractmethod
    def additive(self, mask: Tensor) -> Tensor:
        """In fp32, with -inf where a boolean mask is true."""


def run(runtime: Runtime, op: str, options: Any, inputs: Any) -> Tensor:
    """For a call that `limits.obstacle` accepts."""
    OPS[op](None, runtime, options, inputs).check()  # type: ignore[arg-type]  # it reads only `dtypes`
    if op == "attention":
        return _attention(runtime, options, inputs)
    return _mlp(runtime, options, inputs) if op == "mlp" else _residual_norm(runtime, options, inputs)


def _rows(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.reshape([-1, tensor.shape[-1]])


def _norm(options: BlockOptions, inputs: BlockInputs) -> tuple[Any, ...]:
    """The last arguments of each kernel that may apply the block's norm."""
    return (
        inputs.norm_weight,
        inputs.norm_bias,
        float(options.eps),
        options.rms_norm,
        bool(options.norm_first),
    )


def _in_by_out(runtime: Runtime, options: BlockOptions, weight: Tensor) -> Tensor:
    return runtime.cast(weight, options.compute_dtype).swapaxes(0, 1)


def _in_projection(runtime: Runtime, options: BlockOptions, inputs: BlockInputs, parts: int) -> list[Any]:
    """Each part's weight and bias in turn, whether or not they are stored packed."""
    weights: list[Any] = [inputs.in_weight, inputs.in_weight_2, inputs.in_weight_3]
    biases = [inputs.in_bias, inputs.in_bias_2, inputs.in_bias_3]
    arguments = []
    for part in range(parts):
        weight, bias = weights[part], biases[part]
        if inputs.in_weight_2 is None:
            size = inputs.in_weight.shape[0] // parts
            weight = inputs.in_weight[part * size : (part + 1) * size]
            bias = None if inputs.in_bias is None else inputs.in_bias[part * size : (part + 1) * size]
        arguments += [_in_by_out(runtime, options, weight), bias]
    return arguments


def _attention(runtime: Runtime, options: BlockOptions, inputs: BlockInputs) -> Tensor:
    batch = inputs.x.swapaxes(0, 1) if options.sequence_first else inputs.x
    x, norm = _rows(runtime.cast(batch, options.result_dtype)), _norm(options, inputs)
    in_projection = _in_projection(runtime, options, inputs, 3)
    rotary = _rows(inputs.cos), _rows(inputs.sin)
    q, k, v = runtime.launch("project_qkv", x, *in_projection, *rotary, options.heads, *norm)
    key_bias = None if inputs.key_mask is None else runtime.additive(inputs.key_mask)
    context = runtime.launch("attend", q, k, v, key_bias, batch.shape[1], options.heads)
    out_projection = _in_by_out(runtime, options, inputs.out_weight), inputs.out_bias
    out = runtime.launch("project_context", x, context, *out_projection, *norm).reshape(batch.shape)
    return out.swapaxes(0, 1) if options.sequence_first else out


def _mlp(runtime: Runtime, options: BlockOptions, inputs: BlockInputs) -> Tensor:
    x = _rows(runtime.cast(inputs.x, options.result_dtype))
    if options.gated:
        up_and_gate = _in_projection(runtime, options, inputs, 2)
    else:
        up_and_gate = [*_in_projection(runtime, options, inputs, 1), None, None]
    down = _in_by_out(runtime, options, inputs.out_weight), inputs.out_bias
    out = runtime.launch("mlp", x, *up_and_gate, *down, options.activation, *_norm(options, inputs))
    return out.reshape(inputs.x.shape)


def _residual_norm(runtime: Runtime, options: Any, inputs: Any) -> Tensor:
    x = _rows(runtime.cast(inputs.x, options.compute_dtype))
    norm = inputs.norm_weight, inputs.norm_bias, float(options.eps)
    out = runtime.launch("residual_norm", x, inputs.bias, _rows(inputs.residual), *norm)
    return out.reshape(inputs.x.shape)
