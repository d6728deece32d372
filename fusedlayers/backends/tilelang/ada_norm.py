"""AdaLN: `gate * (scale * layer_norm(x) + shift)`. A block holds one row at a time."""

# ruff: noqa: B023  (each lambda is called at once, as the kernel is traced)

from collections.abc import Sequence
from typing import NamedTuple

import tilelang.language as T

from fusedlayers.backends.protocols.ada_norm import AdaNorm
from fusedlayers.backends.tilelang import normalizing
from fusedlayers.backends.tilelang.block import Array, Block, Value, divided, held
from fusedlayers.backends.tilelang.launch import Float, Int, Kernel, Long
from fusedlayers.backends.tilelang.tiles import Shape, Tile, vector_length, wide
from fusedlayers.runtime.planner import Planner, Slot

_SCALE, _SHIFT, _GATE = range(3)


class _Spec(NamedTuple):
    threads: int
    shape: Shape
    per_token: tuple[bool, ...]  # for scale, shift and, if there is one, gate


class _Modulations:
    """One sample's scale, shift and gate."""

    def __init__(self, spec: _Spec, sample: Value, tensors: list[Array], strides: list[Value]) -> None:
        self._per_token, self._tensors = spec.per_token, tensors
        self._starts, self._strides = [wide(sample) * stride for stride in strides[::2]], strides[1::2]
        self._rows: dict[int, Array] = {}

    def load(self, row: Tile, per_token: bool) -> None:
        """Those that have a row for each token, or the others."""
        for part, flag in enumerate(self._per_token):
            if flag == per_token:
                self._rows[part] = row.load(self._tensors[part], self._starts[part], self._strides[part])

    def applied(self, i: Value, normalized: Value, scale_offset: Value) -> Value:
        return normalized * self.factor(i, scale_offset) + self._rows[_SHIFT][i]

    def factor(self, i: Value, scale_offset: Value) -> Value:
        return self._rows[_SCALE][i] + scale_offset

    def gated(self, i: Value, value: Value) -> Value:
        return value * self._rows[_GATE][i] if _GATE in self._rows else value


class _Gradient:
    """Of one modulation: written for each token, or summed over the block's tokens."""

    def __init__(self, row: Tile, target: Array | None, per_token: bool) -> None:
        self._target = target
        self._total = None if target is None or per_token else row.block.zeros(row.size)

    def add(self, row: Tile, start: Value, element: normalizing.Element) -> None:
        if self._total is not None:
            for i in row.each():
                self._total[i] += element(i)
        elif self._target is not None:
            row.store(self._target, element, start)

    def finish(self, row: Tile) -> None:
        if self._target is not None and self._total is not None:
            row.at(row.block.program).store(self._target, self._total.__getitem__)


@Kernel
def _ada_norm_forward(
    block: Block,
    spec: _Spec,
    x: Array,
    scale: Array,
    shift: Array,
    gate: Array,
    out: Array,
    stats: Array | None,
    tokens: Int,
    vectors: Int,
    scale_sample: Long,
    scale_token: Long,
    shift_sample: Long,
    shift_token: Long,
    gate_sample: Long,
    gate_token: Long,
    scale_offset: Float,
    eps: Float,
) -> None:
    sample, token = divided(block.program, tokens)
    start = held(wide(sample * tokens) * vectors)
    row = Tile(block, spec.shape, tokens, vectors, token)
    strides = [scale_sample, scale_token, shift_sample, shift_token, gate_sample, gate_token]
    modulations = _Modulations(spec, sample, [scale, shift, gate], strides)

    # What comes from memory is asked for before the sums. Shared rows are in the cache, and can wait.
    values = row.load(x, start)
    modulations.load(row, per_token=True)
    normalized = normalizing.normalize(row, values, eps, stats, block.program)
    modulations.load(row, per_token=False)
    row.store(out, lambda i: modulations.gated(i, modulations.applied(i, normalized(i), scale_offset)), start)


@Kernel
def _ada_norm_backward(
    block: Block,
    spec: _Spec,
    x: Array,
    scale: Array,
    shift: Array,
    gate: Array,
    grad_out: Array,
    stats: Array,
    grad_x: Array | None,
    grad_scale: Array | None,
    grad_shift: Array | None,
    grad_gate: Array | None,
    tokens: Int,
    vectors: Int,
    scale_sample: Long,
    scale_token: Long,
    shift_sample: Long,
    shift_token: Long,
    gate_sample: Long,
    gate_token: Long,
    scale_offset: Float,
    samples: Int,
    parts: Int,
) -> None:
    part, sample = divided(block.program, samples)
    start = held(wide(sample * tokens) * vectors)
    first = Tile(block, spec.shape, tokens, vectors, part)
    strides = [scale_sample, scale_token, shift_sample, shift_token, gate_sample, gate_token]
    modulations = _Modulations(spec, sample, [scale, shift, gate], strides)
    rows = normalizing.BackwardRows(first, x, grad_out, stats, held(sample * tokens))
    keeps_shared_rows = first.size <= normalizing.BACKWARD_ELEMENTS  # more would not fit in registers
    if keeps_shared_rows:
        modulations.load(first, per_token=False)
    of_scale = _Gradient(first, grad_scale, spec.per_token[_SCALE])
    of_shift = _Gradient(first, grad_shift, spec.per_token[_SHIFT])
    of_gate = _Gradient(first, grad_gate, spec.per_token[-1])

    for step in T.serial(1 if all(spec.per_token) else divided(tokens - part + parts - 1, parts)[0]):
        row = first.at(held(part + step * parts))
        modulations.load(row, per_token=True)
        if not keeps_shared_rows:
            modulations.load(row, per_token=False)
        normalized, upstream = rows.advance(row, None if all(spec.per_token) else parts)
        of_gate.add(row, start, lambda i: upstream[i] * modulations.applied(i, normalized[i], scale_offset))
        of_shift.add(row, start, lambda i: modulations.gated(i, upstream[i]))
        of_scale.add(row, start, lambda i: modulations.gated(i, upstream[i]) * normalized[i])
        if grad_x is not None:
            grad = block.registers(row.size)
            for k in row.each():
                grad[k] = modulations.gated(k, upstream[k]) * modulations.factor(k, scale_offset)
            rows.through_norm(row, grad, normalized)
            row.store(grad_x, grad.__getitem__, start)

    for gradient in (of_scale, of_shift, of_gate):
        gradient.finish(first)


def _describe(
    plan: Planner, norm: AdaNorm, x: Slot, grad_out: Slot | None = None
) -> tuple[_Spec, list[Slot | None], list[float]]:
    """The spec, and the tensors and scalars that both kernels start with."""
    parts, width = (norm.scale, norm.shift, norm.gate), x.shape[-1]
    tensors = [part.values if part else None for part in parts]
    strides = [stride for part in parts for stride in (part[2:] if part else (0, 0))]
    vector = vector_length(plan, x, [*tensors, grad_out], width, *strides)
    shape = (normalizing.backward_shape if grad_out else normalizing.forward_shape)(width, vector)
    spec = _Spec(shape.threads, shape, tuple(part.per_token for part in parts if part))
    counts = [count // vector for count in (width, *strides)]
    return spec, [x, *tensors], [norm.tokens, *counts, norm.scale_offset]


def ada_norm_forward(plan: Planner, norm: AdaNorm, x: Slot, out: Slot, stats: Slot | None) -> None:
    spec, tensors, scalars = _describe(plan, norm, x)
    rows = norm.samples * norm.tokens
    _ada_norm_forward.launch(plan, rows, spec, [*tensors, out, stats], [*scalars, norm.eps])


def ada_norm_backward(
    plan: Planner, norm: AdaNorm, x: Slot, stats: Slot, grad_out: Slot, wanted: Sequence[bool]
) -> list[Slot | None]:
    """Gradients for `x` and the modulations. A shared one's is partial sums [parts, samples, width]."""
    spec, tensors, scalars = _describe(plan, norm, x, grad_out)
    parts = norm.tokens
    if not all(spec.per_token):
        parts = min(parts, max(1, normalizing.resident_programs(plan, spec.shape) // max(1, norm.samples)))
    grads: list[Slot | None] = [None] * len(tensors)
    for index, (like, per_token) in enumerate(zip(tensors, (True, *spec.per_token), strict=False)):
        if like and wanted[index]:
            sums = (parts, norm.samples, x.shape[-1]), plan.float32
            grads[index] = plan.empty(like.shape, like.dtype) if per_token else plan.empty(*sums)
    scalars += [norm.samples, parts]
    _ada_norm_backward.launch(plan, parts * norm.samples, spec, [*tensors, grad_out, stats, *grads], scalars)
    return grads
