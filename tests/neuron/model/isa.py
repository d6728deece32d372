"""The model's `nki.isa`. Each instruction has its published parameters, in their published order."""

import enum

import numpy as np

from tests.neuron.model import language as nl
from tests.neuron.model.machine import PARTITIONS, core, require
from tests.neuron.model.tensor import Tensor

engine = enum.Enum("engine", "unknown tensor scalar gpsimd vector")
reduce_cmd = enum.Enum("reduce_cmd", "idle reset_reduce")
nc_version = enum.Enum("nc_version", {"gen2": 2, "gen3": 3, "gen4": 4})
_Engine, _ReduceCommand = engine, reduce_cmd  # parameters shadow the published names


def get_nc_version():
    return nc_version(core().target.generation)


def _unmodelled(*options):
    require(not any(options), "the model does not have this option")


def _issue(*tiles):
    """The rules for every operand of a compute engine."""
    for tile in tiles:
        require(isinstance(tile, Tensor) and tile.on_chip, "compute engines reach only SBUF and PSUM")
        require(len(tile.shape) <= 4, "an operand has at most three free axes")
        step = 128 if tile.shape[0] > 64 else 64 if tile.shape[0] > 32 else 32
        require(
            tile.first_partition % step == 0,
            f"{tile.shape[0]} partitions cannot start at partition {tile.first_partition}",
        )
    core().issue(*tiles)


def _issue_elementwise(tiles, columns=()):
    columns = [column for column in columns if isinstance(column, Tensor)]
    _issue(*tiles, *columns)
    require(
        len({(tile.shape[0], tile.values.size) for tile in tiles}) == 1,
        "element-wise operands must agree in partitions and in free size",
    )
    for column in columns:
        require(column.shape == (tiles[0].shape[0], 1), "a column has one value for each partition")


def _fp32_operand(operand):
    if isinstance(operand, Tensor):
        require(operand.dtype is nl.float32, "a column operand must be fp32")
        return operand.read()
    require(type(operand) is float, f"{operand!r} is neither a float nor a column")
    return np.float32(operand)


def _function(op, kind):
    require(isinstance(op, kind), f"this instruction takes an {kind.__name__.lower()} of nki.language")
    return op.function


def dma_copy(dst, src, priority=None, oob_mode=None, dge_mode=None, engine=None, name=None):
    _unmodelled(priority, oob_mode, dge_mode, engine)
    require(nl.psum not in (dst.buffer, src.buffer), "DMA cannot reach PSUM")
    require(dst.values.size == src.values.size, "DMA needs as many elements on each side")
    core().issue(dst, src)
    dst.write(src.read())


def tensor_copy(dst, src, engine=None, name=None):
    _unmodelled(engine)
    _issue_elementwise([dst, src])
    dst.write(src.read())


def nc_matmul(
    dst,
    stationary,
    moving,
    is_stationary_onezero=False,
    is_moving_onezero=False,
    is_transpose=False,
    accumulate=None,
    tile_position=(),
    tile_size=(),
    perf_mode=None,
    name=None,
):
    _unmodelled(is_stationary_onezero, is_moving_onezero, is_transpose, tile_position, tile_size, perf_mode)
    _issue(dst, stationary, moving)
    require(stationary.buffer is nl.sbuf and moving.buffer is nl.sbuf, "a product reads SBUF")
    require(dst.buffer is nl.psum and dst.dtype is nl.float32, "a product writes fp32 to PSUM")
    require((stationary.dtype is nl.float32) == (moving.dtype is nl.float32), "fp32 multiplies only fp32")
    _unmodelled(dst.first_partition, stationary.first_partition, moving.first_partition)  # these need tiling
    left, right = stationary.read(), moving.read()
    require(len(left) == len(right), "a product's operands must have the same partitions")
    require(left.shape[1] <= 128, "the stationary operand has at most 128 columns")
    require(right.shape[1] <= 512, "the moving operand has at most 512 columns")
    require(dst.shape == (left.shape[1], right.shape[1]), "dst is not the shape of the product")
    require(type(accumulate) is bool, "the model needs accumulate to be stated")
    product = left.T @ right
    if accumulate:
        require(dst.marks.all(), "a product can accumulate only onto another product")
        product += dst.read()
    dst.write(product, by_product=True)


def nc_transpose(dst, data, engine=_Engine.unknown, name=None):
    _unmodelled(engine is not _Engine.tensor)
    _issue(dst, data)
    values, first_generation = data.read(), get_nc_version() is nc_version.gen2
    require(data.buffer is nl.sbuf and dst.buffer is nl.psum, "a transpose goes from SBUF to PSUM")
    require(values.shape[1] <= PARTITIONS, "a transpose takes at most 128 x 128")
    require(dst.shape == values.shape[::-1], "dst is not the transposed shape")
    require(dst.dtype is data.dtype, "a transpose keeps its dtype")
    require(dst.dtype is nl.float32 or not first_generation, "Trainium 1 writes only fp32 to PSUM")
    if first_generation:  # it multiplies by the identity, so one NaN or Inf spoils its whole column
        values = np.where(np.isfinite(values).all(0), values, np.float32("nan"))
    dst.write(values.T)


def activation(
    dst,
    op,
    data,
    bias=None,
    scale=1.0,
    reduce_op=None,
    reduce_res=None,
    reduce_cmd=_ReduceCommand.idle,
    engine=None,
    name=None,
):
    _unmodelled(engine)
    _issue_elementwise([dst, data], [bias, scale, reduce_res])
    values = data.read() * _fp32_operand(scale)
    if isinstance(bias, Tensor):
        values += bias.read()
    elif bias is not None:
        require(get_nc_version() is not nc_version.gen2, "on Trainium 1 the bias must be a column")
        values += _fp32_operand(bias)
    values = _function(op, nl.Activation)(values.astype(np.float64)).astype(np.float32)
    dst.write(values)
    if reduce_res is not None:
        require(reduce_op is nl.add, "an activation can only sum its results")
        require(reduce_cmd is _ReduceCommand.reset_reduce, "without reset_reduce the sum is a stale one")
        reduce_res.write(values.sum(1))


def tensor_tensor(dst, data1, data2, op, engine=None, name=None):
    _unmodelled(engine, op is nl.rsqrt)
    _issue_elementwise([dst, data1, data2])
    require(nl.sbuf in (data1.buffer, data2.buffer), "at most one input may be in PSUM")
    dst.write(_function(op, nl.Operator)(data1.read(), data2.read()))


def tensor_scalar(
    dst, data, op0, operand0, reverse0=False, op1=None, operand1=None, reverse1=False, engine=None, name=None
):
    _unmodelled(reverse0, reverse1, engine not in (None, _Engine.gpsimd), op1 is nl.rsqrt)
    _issue_elementwise([dst, data], [operand0, operand1])
    require((op1 is None) == (operand1 is None), "op1 and operand1 come together")
    require((engine is _Engine.gpsimd) == (op0 is nl.rsqrt), "rsqrt, and only rsqrt, runs on GpSimd")
    if op0 is nl.rsqrt:
        require(nl.psum not in (dst.buffer, data.buffer), "GpSimd cannot reach PSUM")
        require(operand0 == 0 and op1 is None, "rsqrt takes no operand")
    values = _function(op0, nl.Operator)(data.read(), _fp32_operand(operand0))
    dst.write(values if op1 is None else _function(op1, nl.Operator)(values, _fp32_operand(operand1)))


def tensor_reduce(dst, op, data, axis, negate=False, keepdims=False, name=None):
    _issue_elementwise([data], [dst])
    require(axis == tuple(range(1, len(data.shape))), "the model reduces all free axes, and no partitions")
    function = _function(op, nl.Operator)
    require(op.reduces, "this operator is not a reduction")
    values = function.reduce(data.read(), 1)
    dst.write(-values if negate else values)


def reciprocal(dst, data, name=None):
    _issue_elementwise([dst, data])
    dst.write(1 / data.read())
