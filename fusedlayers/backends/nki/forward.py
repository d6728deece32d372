"""Each op's forward pass as NKI kernel calls.

These kernels return their results, and the Neuron compiler has to see them in the model's graph. So this
code runs on the framework's own tensors, under its tracer, rather than against a `Planner`.
"""

from abc import ABC, abstractmethod
from typing import Any

from fusedlayers.encoder import checks
from fusedlayers.encoder.description import AttentionBlock, Block, Precision, Projection
from fusedlayers.encoder.route import BlockUse
from fusedlayers.ops.residual_norm import ResidualNorm
from fusedlayers.runtime.host import Tensor


class Runtime(ABC):
    """What an adapter provides. Its tensors also need slicing, `reshape` and `swapaxes`."""

    @abstractmethod
    def contiguous(self, tensor: Tensor) -> Tensor: ...

    @abstractmethod
    def launch(self, kernel: str, *arguments: Any) -> Any:
        """Call one of `backend.KERNELS` on every core, with its tensors made contiguous."""

    @abstractmethod
    def dtype_name(self, tensor: Tensor) -> str: ...

    @abstractmethod
    def cast(self, tensor: Tensor, dtype: str) -> Tensor: ...

    @abstractmethod
    def additive(self, mask: Tensor) -> Tensor:
        """In fp32, with -inf where a boolean mask is true."""


def _rows(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.reshape([-1, tensor.shape[-1]])


class _Block:
    """A block's tensors in the form that the kernels take."""

    def __init__(self, runtime: Runtime, block: Block, use: BlockUse, precision: Precision) -> None:
        self.runtime, self.parameters = runtime, use.parameters
        dtype = runtime.dtype_name(use.x)
        self.compute = precision.products or dtype
        self.x = runtime.cast(use.x, precision.after_block(dtype, block.norm_first))
        weight, bias, eps, rms = block.norm[:4]
        # The last arguments of each kernel that may apply the norm.
        self.norm = self._vector(weight), self._vector(bias), eps, rms, block.norm_first

    def _vector(self, name: str | None) -> Any:
        return None if name is None else self.parameters[name]

    def operands(self, projections: tuple[Projection, ...], parts: int = 1) -> list[Any]:
        """Each part's [in, out] weight and bias in turn, whether or not they are stored packed."""
        arguments, pieces = [], parts // len(projections)
        for projection in projections:
            weight, bias = self.parameters[projection.weight], self._vector(projection.bias)
            size = weight.shape[0] // pieces
            for piece in range(pieces):
                rows = slice(piece * size, (piece + 1) * size)
                own_weight = weight if pieces == 1 else weight[rows]
                own_bias = bias if pieces == 1 or bias is None else bias[rows]
                arguments += [self.runtime.cast(own_weight, self.compute).swapaxes(0, 1), own_bias]
        return arguments


def run_block(runtime: Runtime, block: Block, use: BlockUse, precision: Precision) -> Tensor:
    """For a block that `limits.obstacle` accepts."""
    checks.check_block(block, use.parameters, use.x.shape[-1])
    ready = _Block(runtime, block, use, precision)
    out = ready.operands((block.out,))
    if isinstance(block, AttentionBlock):
        return runtime.contiguous(_attention(runtime, block, use, ready, out))
    up_and_gate = (
        ready.operands(block.projections, 2)
        if block.gated
        else [*ready.operands(block.projections), None, None]
    )
    rows = runtime.launch("mlp", _rows(ready.x), *up_and_gate, *out, block.activation, *ready.norm)
    return rows.reshape(use.x.shape)


def _attention(
    runtime: Runtime, block: AttentionBlock, use: BlockUse, ready: _Block, out: list[Any]
) -> Tensor:
    batch = ready.x.swapaxes(0, 1) if block.sequence_first else ready.x
    x, heads, (count, length, _) = _rows(batch), block.heads.query_heads, batch.shape
    table = (count, 1), length, block.heads.head_size
    for name, shape in (("key_mask", table[:2]), ("cos", table), ("sin", table)):
        if name in use.tensors:
            checks.require_shape(name, use.tensors[name], *shape)
    rotary = _rows(use.tensors.get("cos")), _rows(use.tensors.get("sin"))
    q, k, v = runtime.launch(
        "project_qkv", x, *ready.operands(block.projections, 3), *rotary, heads, *ready.norm
    )
    key_bias = runtime.additive(use.tensors["key_mask"]) if "key_mask" in use.tensors else None
    context = runtime.launch("attend", q, k, v, key_bias, length, heads)
    result = runtime.launch("project_context", x, context, *out, *ready.norm).reshape(batch.shape)
    return result.swapaxes(0, 1) if block.sequence_first else result


def run_residual_norm(runtime: Runtime, options: Any, inputs: Any) -> Tensor:
    ResidualNorm(None, None, options, inputs).check()  # type: ignore[arg-type]  # it reads only shapes
    x = _rows(runtime.cast(inputs.x, options.compute_dtype))
    norm = inputs.norm_weight, inputs.norm_bias, float(options.eps)
    out = runtime.launch("residual_norm", x, inputs.bias, _rows(inputs.residual), *norm)
    return out.reshape(inputs.x.shape)
