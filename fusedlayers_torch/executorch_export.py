"""Writes a model as an ExecuTorch program. ExecuTorch is imported only when that is asked for."""

import copy
import importlib
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fusedlayers.functional.checks import ArgumentError, check_choice
from fusedlayers_torch import executorch_loss

BACKENDS = ("xnnpack", "portable", "vulkan")
_one_export = threading.RLock()  # an export changes state that the whole process shares


def export_to_executorch(model: nn.Module, args: tuple[Any, ...], *, backend: str = "xnnpack") -> bytes:
    """The bytes of a `.pte` file whose `forward` computes `model(*args)`, for inputs of these shapes.

    `backend` is "xnnpack", "portable" or "vulkan". For Vulkan, this library's cross entropy becomes the op
    `et_vk.fused_ce`, and an argument that the op cannot take raises `ValueError`.

        Path("model.pte").write_bytes(export_to_executorch(model.eval(), (tokens,)))
    """
    _check_arguments(model, args, backend)
    # Vulkan's partitioner draws random tensors, which would move the caller's generator.
    with _one_export, torch.random.fork_rng(devices=[]):
        with _root_logger_kept():
            exir, partitioners = _import_exir(), _partitioners(backend)
        with _root_logger_kept(), _vulkan_loss() if backend == "vulkan" else nullcontext():
            program = torch.export.export(model, tuple(map(_example, args)), strict=False)
            return exir.to_edge_transform_and_lower(program, partitioner=partitioners).to_executorch().buffer


def _check_arguments(model: nn.Module, args: tuple[Any, ...], backend: str) -> None:
    check_choice("backend", backend, BACKENDS)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if not isinstance(args, tuple):
        raise TypeError(f"args must be a tuple of the model's arguments, not {type(args).__name__}")
    values = {f"args[{index}]": value for index, value in enumerate(args)}
    values |= {f"model.{name}": value for name, value in (*model.named_parameters(), *model.named_buffers())}
    for name, value in values.items():
        if isinstance(value, Tensor) and not value.is_cpu:
            raise ArgumentError(f"{name} must be on the CPU, but is on {value.device}")


def _example(value: Any) -> Any:
    """A contiguous copy. The file would keep a view's strides, and read a tensor given twice only once."""
    if not isinstance(value, Tensor):
        return value
    return value.detach().clone(memory_format=torch.contiguous_format).requires_grad_(value.requires_grad)


def _import_exir() -> Any:
    try:
        return importlib.import_module("executorch.exir")
    except ImportError as error:
        raise ImportError(
            f"export_to_executorch needs ExecuTorch ({error}): pip install 'fusedlayers[executorch]'"
        ) from error


def _partitioners(backend: str) -> list[Any]:
    if backend == "xnnpack":
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

        return [XnnpackPartitioner()]
    if backend == "vulkan":
        from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner

        return [VulkanPartitioner()]
    return []


@contextmanager
def _root_logger_kept() -> Iterator[None]:
    """Importing ExecuTorch's partitioners sets the root logger's level, and using them gives it a handler."""
    root = logging.getLogger()
    level, handlers = root.level, list(root.handlers)
    try:
        yield
    finally:
        root.setLevel(level)
        root.handlers[:] = handlers


@contextmanager
def _vulkan_loss() -> Iterator[None]:
    """Emits `et_vk.fused_ce`, and keeps its tensors in buffers.

    ExecuTorch's entry for the op allows textures, which the op refuses on the device. The option
    `texture_limits` is no cure: it moves every other op too, and leaves the scalar loss in a texture.
    """
    from executorch.backends.vulkan import utils
    from executorch.backends.vulkan.op_registry import vulkan_supported_ops
    from executorch.exir.dialects._ops import ops

    op = ops.edge.et_vk.fused_ce.default
    stock = vulkan_supported_ops[op]
    on_buffers = copy.copy(stock)
    on_buffers.inputs_storage = utils.TensorRepSetList(utils.CONTIGUOUS_BUFFER)
    on_buffers.outputs_storage = utils.TensorRepSetList(utils.CONTIGUOUS_BUFFER)
    vulkan_supported_ops[op] = on_buffers
    try:
        with executorch_loss.emitting():
            yield
    finally:
        vulkan_supported_ops[op] = stock
