"""Checks a layer's arguments, and turns Paddle's masks into the core's."""

from collections.abc import Mapping

import paddle
from paddle import Tensor, nn

from fusedlayers.runtime.host import FLOAT_DTYPES
from fusedlayers_paddle.host import DTYPE_NAMES
from fusedlayers_paddle.precision import autocast_off

_LARGEST_EPSILON = 1e-3  # Paddle's own norm refuses more, so a static graph could not follow


def check_model(model: nn.Layer) -> None:
    if not isinstance(model, nn.Layer):
        raise TypeError(f"model must be a paddle.nn.Layer, not {type(model).__name__}")


def _check_tensor(tensor: Tensor, name: str) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")


def check_input(x: Tensor, name: str, width: int, sequences: bool = True) -> None:
    _check_tensor(x, name)
    if x.ndim == 0 or x.shape[-1] != width or (sequences and x.ndim != 3):
        expected = f"[{'batch, length' if sequences else '...'}, {width}]"
        raise ValueError(f"{name} must have shape {expected}, but has {list(x.shape)}")
    if not x.is_floating_point():
        raise ValueError(f"{name} must be floating point, but has dtype {x.dtype}")


def check_block(x: Tensor, x_name: str, parameters: Mapping[str, Tensor | None], epsilon: float) -> None:
    """`parameters` begins with the norm's two, which may be float32 beside 16-bit tensors."""
    if not 0 <= epsilon <= _LARGEST_EPSILON:
        raise ValueError(f"the norm's epsilon must be between 0 and {_LARGEST_EPSILON}, but is {epsilon}")
    dtype = x.dtype
    for index, (name, parameter) in enumerate(parameters.items()):
        if parameter is not None and parameter.dtype != dtype:
            castable = all(DTYPE_NAMES.get(kind) in FLOAT_DTYPES for kind in (dtype, parameter.dtype))
            float32_norm = index < 2 and parameter.dtype == paddle.float32
            if not (castable and (float32_norm or paddle.is_autocast_enabled())):
                raise ValueError(f"{x_name} has dtype {dtype}, but {name} has dtype {parameter.dtype}")


def check_mask(mask: Tensor, name: str, x: Tensor, heads: int) -> None:
    _check_tensor(mask, name)
    batch, length, _ = x.shape
    scores = [batch, heads, length, length]
    sizes = [1] * (4 - mask.ndim) + list(mask.shape)
    allowed = [sizes[0] if batch == 1 else batch, *scores[1:]]  # the stock ops also broadcast one sequence
    if len(sizes) > 4 or any(size not in (1, full) for size, full in zip(sizes, allowed, strict=True)):
        raise ValueError(f"{name} must broadcast to {scores}, but has shape {list(mask.shape)}")
    if mask.is_complex():
        raise ValueError(f"{name} must be boolean, integer or floating point, but has dtype {mask.dtype}")


def widens_batch(mask: Tensor | None, x: Tensor) -> bool:
    return mask is not None and mask.ndim == 4 and mask.shape[0] not in (1, x.shape[0])


def core_masks(mask: Tensor | None, length: int) -> dict[str, Tensor]:
    """The `key_mask` or the `mask` of `BlockInputs`. In a boolean or integer mask, 1 means keep."""
    if mask is None:
        return {}
    if not mask.is_floating_point():
        with autocast_off():
            mask = (mask.astype("float32") - 1.0) * 1e9
    elif mask.dtype not in DTYPE_NAMES:
        mask = mask.astype("float32")
    if mask.ndim < 4:
        mask = mask.unsqueeze(list(range(4 - mask.ndim)))
    if mask.shape[3] != length:
        mask = mask.expand([*mask.shape[:3], length])
    return {"key_mask": mask.squeeze([1, 2])} if mask.shape[1] == mask.shape[2] == 1 else {"mask": mask}
