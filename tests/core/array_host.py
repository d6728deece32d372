"""Runs a whole encoder layer, forward and backward, on CuPy or NumPy arrays with torch blocked.

Run as `python tests/core/array_host.py cupy|numpy CASE SEED RESULTS.npz`. On NumPy it needs
TRITON_INTERPRET=1. It must not import the `tests` package, which loads torch to look for a GPU.
"""

import contextlib
import importlib
import math
import sys
from importlib.machinery import PathFinder
from typing import NamedTuple
from unittest import mock

import numpy as np

from fusedlayers import dispatch
from fusedlayers.encoder.description import (
    AttentionBlock,
    HeadLayout,
    MlpBlock,
    Norm,
    Precision,
    Projection,
    parameter_names,
)
from fusedlayers.ops.encoder.segment import Segment, SegmentOp
from fusedlayers.ops.program import Request, program_for, run_backward
from fusedlayers.runtime.host import Chip, Host

EPS = 1e-5
POISON = 0x7FFF7FFF  # NaN as any float
ATTENTION = ("norm1", "out", "q", "k", "v")
MLP = ("norm2", "linear2", "linear1")

_find = PathFinder.find_spec
blocking_torch = mock.patch.object(
    PathFinder,
    "find_spec",
    lambda name, *rest, **more: None if name == "torch" else _find(name, *rest, **more),
)


class Case(NamedTuple):
    dtype: str
    norm_first: bool = False
    batch: int = 2
    length: int = 37
    heads: int = 2
    width: int = 32
    ffn: int = 72
    tma: bool = False
    then_torch: bool = False


CASES = {
    "float32": Case("float32"),
    "float16_pre_norm": Case("float16", norm_first=True),
    "small_tma": Case("float16", tma=True),
    "large_tma": Case("float16", False, 4, 520, 8, 512, 2048, tma=True),  # rows * width * ffn > 2**31
    "then_torch": Case("float16", tma=True, then_torch=True),
}


class Array:
    def __init__(self, values):
        assert values.flags.c_contiguous
        self.values, self.shape, self.dtype = values, values.shape, values.dtype

    def data_ptr(self):
        return self.values.ctypes.data if isinstance(self.values, np.ndarray) else self.values.data.ptr


class ArrayHost(Host):
    """Fresh buffers read as NaN, so a kernel that is skipped or runs out of turn shows."""

    def __init__(self, xp, chip, gpu=None):
        dtypes = {name: np.dtype(name) for name in ("float32", "float16", "int8", "int32", "int64", "bool")}
        super().__init__(chip, dtypes, xp.__name__, gpu)
        self.xp = xp

    def allocator(self, shape, dtype):
        return lambda: Array(self.xp.full(shape, np.nan if dtype.kind == "f" else POISON, dtype))

    def view(self, whole, offset, shape, dtype):
        memory = whole.values.reshape(-1).view("uint8")[offset : offset + math.prod(shape) * dtype.itemsize]
        return Array(memory.view(dtype).reshape(shape))

    def layouts(self, tensors):
        return tuple(
            (x.shape, x.dtype, self.device, tuple(step // x.dtype.itemsize for step in x.values.strides))
            for x in tensors
        )

    def zero(self, out):
        out.values[...] = 0

    def copy(self, out, source):
        out.values[...] = source.values

    def matmul(self, transposed, out, left, right, bias, addend):
        left, right = (
            x.values.T if flag else x.values for x, flag in zip((left, right), transposed, strict=True)
        )
        product = left.astype("float32") @ right.astype("float32")
        out.values[...] = sum((term.values for term in (bias, addend) if term), product)

    def stream(self):
        return 0

    def allows_tf32(self):
        return False


class CupyHost(ArrayHost):
    def __init__(self, cupy):
        device = cupy.cuda.Device()
        count = device.attributes["MultiProcessorCount"]
        super().__init__(cupy, Chip("cuda", int(device.compute_capability), count), device.id)

    def stream(self):
        return self.xp.cuda.get_current_stream().ptr

    def stall(self):
        """Hold this stream for about half a second, so that a launch on any other would run too early."""
        code = """extern "C" __global__ void stall() {
            for (long long start = clock64(); clock64() - start < 1000000000LL;);
        }"""
        self.xp.RawKernel(code, "stall")((1,), (1,), ())


def random_arrays(case, seed):
    """Weights are [in, out], as Paddle stores them."""
    generator, width = np.random.default_rng(seed), case.width
    shapes = dict.fromkeys(ATTENTION[1:], (width, width))
    shapes |= {"linear1": (width, case.ffn), "linear2": (case.ffn, width)}
    arrays = {name: generator.normal(size=(case.batch, case.length, width)) for name in ("x", "upstream")}
    for name in (*ATTENTION, *MLP):
        shape = shapes.get(name, (width,))
        weight = generator.normal(size=shape)
        arrays[f"{name}.weight"] = weight / np.sqrt(shape[0]) if name in shapes else 1 + 0.3 * weight
        arrays[f"{name}.bias"] = 0.3 * generator.normal(size=shape[-1])
    lengths = np.linspace(case.length, case.length // 3, case.batch).astype(int)
    key_mask = np.where(np.arange(case.length) < lengths[:, None], 0, -1e9).astype("float32")
    return {name: values.astype(case.dtype) for name, values in arrays.items()} | {"key_mask": key_mask}


def described_blocks(case):
    def projection(name):
        return Projection(f"{name}.weight", f"{name}.bias", out_first=False)

    def block(kind, names, last_field):
        norm, out, *first = map(projection, names)
        return kind(tuple(first), out, Norm(*norm[:2], EPS), case.norm_first, 0.0, 0.0, last_field)

    head_size = case.width // case.heads
    heads = HeadLayout(case.heads, case.heads, head_size, head_size**-0.5)
    return block(AttentionBlock, ATTENTION, heads), block(MlpBlock, MLP, "silu")


def fused_layer(host, case, arrays):
    blocks, varying = described_blocks(case), ("x", "key_mask")
    fixed = tuple(name for block in blocks for name in parameter_names(block))
    calls = tuple(
        dispatch.choose(op, ("triton",), host.chip, case.dtype, None) for op in ("attention", "mlp")
    )
    request = Request(SegmentOp.name, "triton", Segment(blocks, Precision()), fixed, calls)
    names = (*varying, *fixed)
    tensors, needed = [Array(arrays[name]) for name in names], tuple(name != "key_mask" for name in names)
    (out, bundle), tape = program_for(host, request, tensors[2:]).forward(varying, tensors, needed)
    kept = [tensors[index] for index in tape.recording.kept]
    grads = run_backward(tape, [*kept, bundle, Array(arrays["upstream"])])
    return {name: x.values for name, x in zip(("output", *names), (out, *grads), strict=True) if x}


def plain_layer(xp, case, arrays, stored):
    """The layer op by op, each result rounded to `stored`. An op returns its result and its backward."""
    working = "float64" if stored == "float64" else "float32"
    arrays, grads = {name: values.astype(working) for name, values in arrays.items()}, {}

    def rounded(values):
        return values.astype(stored).astype(working)

    def linear(name, x):
        def backward(grad):
            rows = grad.reshape(-1, grad.shape[-1])
            grads[f"{name}.weight"], grads[f"{name}.bias"] = x.reshape(len(rows), -1).T @ rows, rows.sum(0)
            return rounded(grad @ arrays[f"{name}.weight"].T)

        return rounded(x @ arrays[f"{name}.weight"] + arrays[f"{name}.bias"]), backward

    def norm(name, x):
        deviation = xp.sqrt(x.var(-1, keepdims=True) + EPS)
        unit = (x - x.mean(-1, keepdims=True)) / deviation

        def backward(grad):
            grads[f"{name}.weight"], grads[f"{name}.bias"] = (grad * unit).sum((0, 1)), grad.sum((0, 1))
            grad = grad * arrays[f"{name}.weight"]
            grad = grad - grad.mean(-1, keepdims=True) - unit * (grad * unit).mean(-1, keepdims=True)
            return rounded(grad / deviation)

        return rounded(unit * arrays[f"{name}.weight"] + arrays[f"{name}.bias"]), backward

    def attention(x):
        def split(values):
            return values.reshape(case.batch, case.length, case.heads, -1).swapaxes(1, 2)

        def merge(values):
            return rounded(values.swapaxes(1, 2).reshape(x.shape))

        projected, backwards = zip(*(linear(name, x) for name in "qkv"), strict=True)
        q, k, v = map(split, projected)
        scale = q.shape[-1] ** -0.5
        scores = rounded(q @ k.swapaxes(2, 3) * scale) + arrays["key_mask"][:, None, None]
        weights = xp.exp(scores - scores.max(-1, keepdims=True))
        weights = rounded(weights / weights.sum(-1, keepdims=True))
        out, out_backward = linear("out", merge(weights @ v))

        def backward(grad):
            grad = split(out_backward(grad))
            by_weight = rounded(grad @ v.swapaxes(2, 3))
            by_score = rounded(weights * (by_weight - (by_weight * weights).sum(-1, keepdims=True))) * scale
            parts = (by_score @ k, by_score.swapaxes(2, 3) @ q, weights.swapaxes(2, 3) @ grad)
            return rounded(sum(back(merge(part)) for back, part in zip(backwards, parts, strict=True)))

        return out, backward

    def mlp(x):
        projected, in_backward = linear("linear1", x)
        gate = 1 / (1 + xp.exp(-projected))
        out, out_backward = linear("linear2", rounded(projected * gate))
        slope = gate * (1 + projected * (1 - gate))
        return out, lambda grad: in_backward(rounded(out_backward(grad) * slope))

    def block(branch, name, x):
        if case.norm_first:
            normed, norm_backward = norm(name, x)
            out, backward = branch(normed)
            return rounded(x + out), lambda grad: rounded(grad + norm_backward(backward(grad)))
        out, backward = branch(x)
        out, norm_backward = norm(name, rounded(x + out))
        return out, lambda grad: rounded((inner := norm_backward(grad)) + backward(inner))

    middle, attention_backward = block(attention, "norm1", arrays["x"])
    out, mlp_backward = block(mlp, "norm2", middle)
    grads["x"] = attention_backward(mlp_backward(arrays["upstream"]))
    return {name: rounded(values) for name, values in (grads | {"output": out}).items()}


def _add_one(values):
    tl.store(values, tl.load(values) + 1)


def use_triton_from_torch():
    """Launch through Triton's own dispatch, which has to follow torch's current stream."""
    global tl
    blocking_torch.stop()
    import torch
    import triton
    import triton.language as tl

    with torch.cuda.stream(torch.cuda.Stream()):
        values = torch.ones(1, device="cuda")
        triton.jit(_add_one)[(1,)](values)
        assert values.item() == 2
        assert triton.runtime.driver.active.get_current_stream(0) == torch.cuda.current_stream().cuda_stream


def main(library, name, seed, path):
    blocking_torch.start()
    from fusedlayers.backends.triton.launch import Tiling
    from fusedlayers.backends.triton.matmul import linear

    xp, case, on_gpu = importlib.import_module(library), CASES[name], library == "cupy"
    host = CupyHost(xp) if on_gpu else ArrayHost(xp, Chip("cpu", 90, 2))
    if case.tma and name != "large_tma":
        linear.SMALL_PRODUCT = 0
    originals = random_arrays(case, int(seed))
    with (
        xp.cuda.Stream(non_blocking=True) if on_gpu else contextlib.nullcontext(),
        mock.patch.object(Tiling, "__new__", side_effect=Tiling.__new__) as descriptors,
    ):
        arrays = {key: xp.asarray(values) for key, values in originals.items()}
        with dispatch.trace() as calls:
            ours = fused_layer(host, case, arrays)
        if case.then_torch:
            use_triton_from_torch()
        for _ in range(2 * on_gpu):  # now that nothing has to compile: to build the graphs, and to reuse them
            host.stall()
            ours = fused_layer(host, case, arrays)
        groups = {"ours": ours, "stock": plain_layer(xp, case, arrays, case.dtype)}
        groups["exact"] = plain_layer(np, case, originals, "float64")
        fetch = xp.asnumpy if on_gpu else np.asarray
        results = {
            f"{group}/{key}": fetch(values).astype("float64")
            for group, found in groups.items()
            for key, values in found.items()
        }
        facts = {
            "stream": host.stream(),
            "hopper": host.chip.is_hopper,
            "descriptors": descriptors.call_count,
        }
    assert ("torch" in sys.modules) == case.then_torch
    np.savez(path, backends=[call.backend for call in calls], **facts, **results)


if __name__ == "__main__":
    main(*sys.argv[1:])
