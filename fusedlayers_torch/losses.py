"""The cross-entropy losses for torch."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedlayers.dispatch import PORTABLE
from fusedlayers.functional import cross_entropy as core
from fusedlayers.functional.checks import ArgumentError, Checks
from fusedlayers.ops.cross_entropy import CrossEntropy, CrossEntropyInputs, LossOptions
from fusedlayers.ops.linear_cross_entropy import LinearCrossEntropy, LinearLossInputs
from fusedlayers_torch import executorch_loss
from fusedlayers_torch.framework import TORCH
from fusedlayers_torch.kinds import linear_change
from fusedlayers_torch.scripting import Unscriptable, refuse_overrides

_IGNORED_BY_DEFAULT = -100


def _options(input: Tensor, projects: bool, settings: core.Settings) -> LossOptions:
    name, autocast = TORCH.dtype_name(input), TORCH.autocast_dtype(input)
    compute = autocast if autocast and projects and name else name
    return LossOptions(compute, "float32" if autocast else name, *settings)


def _stock_loss(
    logits: Tensor, target: Tensor, weight: Tensor | None, n_valid: Tensor | None, options: LossOptions
) -> Tensor:
    """Also takes what only the kernels would: int32 labels, and float32 weights beside 16-bit logits."""
    labels = target.long() if target.dtype == torch.int32 else target
    widen = weight is not None and weight.dtype == torch.float32 and TORCH.autocast_dtype(logits) is None

    def stock(reduction: str) -> Tensor:
        values = TORCH.widened(logits) if widen else logits
        return F.cross_entropy(
            values, labels, weight, None, options.ignore_index, None, reduction, options.smoothing
        )

    loss = core.stock_loss(TORCH, stock, options, n_valid)
    return loss.to(logits.dtype) if widen else loss


def _by_row(input: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """The logits with the classes last, and labels in the shape of their other axes."""
    rows = input.movedim(1, -1) if input.ndim > 2 else input
    return rows, target[0] if input.ndim == 1 and target.shape == (1,) else target


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = _IGNORED_BY_DEFAULT,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    n_valid: Tensor | float | None = None,
) -> Tensor:
    """`torch.nn.functional.cross_entropy`. `n_valid` replaces the divisor of the mean."""
    if size_average is not None or reduce is not None:
        reduction = nn.L1Loss(size_average, reduce).reduction  # torch translates them, and warns
    checks = Checks(TORCH, "input", input)
    settings = core.checked_settings(reduction, ignore_index, label_smoothing)
    count = core.check_call(checks, "target", target, weight, reduction, n_valid)
    if target.is_floating_point():
        core.check_probabilities("target", target, input.shape)
    options = _options(input, False, settings)
    if executorch_loss.is_emitting():
        return executorch_loss.cross_entropy(*_by_row(input, target), weight, n_valid, options)
    if not core.falls_back(checks, CrossEntropy, target, weight):
        inputs = CrossEntropyInputs(*_by_row(input, target), weight, count)
        loss = core.cross_entropy(checks, "target", options, inputs)
        if loss is not None:
            return loss
    return _stock_loss(input, target, weight, count, options)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: object = None,
    n_valid: Tensor | float | None = None,
) -> Tensor:
    """`cross_entropy(linear(input, linear_weight, linear_bias), target)`, without holding all logits.

    `input` may have any leading axes. `options` sets the chunking of torch's own function, and is not read.
    """
    checks = Checks(TORCH, "input", input)
    ignored = _IGNORED_BY_DEFAULT if ignore_index is None else ignore_index
    given = core.checked_settings(reduction, ignored, label_smoothing)
    count = core.check_call(checks, "target", target, weight, reduction, n_valid)
    shape = core.check_projection(checks, linear_weight, None, out_in=True, further_axes=True)
    if ignore_index is not None and target.is_floating_point():
        raise ArgumentError("ignore_index applies to class labels, but target holds probabilities")
    stock_target = _like_logits(target, input, shape)
    settings = _options(input, True, given)
    obstacle = "linear_weight has more than two axes" if linear_weight.ndim > 2 else None
    if not core.falls_back(checks, LinearCrossEntropy, target, weight, obstacle):
        inputs = LinearLossInputs(input, linear_weight, linear_bias, target, weight, count)
        loss = core.linear_cross_entropy(checks, settings, inputs)
        if loss is not None:
            return loss
    logits = _stock_logits(checks, linear_weight, linear_bias)
    if executorch_loss.is_emitting():
        if linear_weight.ndim > 2:
            logits = logits.unflatten(-1, shape).movedim(input.ndim - 1, -1)
        return executorch_loss.cross_entropy(logits, target, weight, n_valid, settings)
    return _stock_loss(_classes_second(logits, shape), stock_target, weight, count, settings)


def _stock_logits(checks: Checks, weight: Tensor, bias: Tensor | None) -> Tensor:
    if bias is not None:
        checks.tensor("linear_bias", bias)
        if weight.ndim > 2 and bias.squeeze().ndim == weight.ndim - 1:  # flattening would hide swapped axes
            checks.shape("linear_bias", bias.squeeze(), weight.shape[:-1])
    try:
        return F.linear(checks.x, weight.flatten(0, -2), None if bias is None else bias.flatten())
    except RuntimeError:
        # Only now, because torch also takes a bias that is flat or has one value.
        core.check_projection(checks, weight, bias, out_in=True, further_axes=True)
        raise


def _classes_second(logits: Tensor, shape: tuple[int, ...]) -> Tensor:
    """From [..., product of `shape`] to the layout of torch's loss. `shape` begins with the classes."""
    split = logits.unflatten(-1, shape)
    return split.movedim(logits.ndim - 1, 1) if logits.ndim > 2 else split


def _like_logits(target: Tensor, input: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Probabilities in the layout that `_classes_second` gives the logits; class labels as they are."""
    if not target.is_floating_point():
        return target
    core.check_probabilities("target", target, (*input.shape[:-1], *shape))
    return target.movedim(input.ndim - 1, 1) if input.ndim > 2 else target


def cross_entropy_with_grad(logits: Tensor, labels: Tensor, n_valid: Tensor | float) -> tuple[Tensor, Tensor]:
    """The losses' sum over `n_valid`, and its gradient, outside autograd. Negative labels are ignored."""
    if executorch_loss.is_emitting():
        core.check_with_grad(TORCH, logits, labels, n_valid)
        return executorch_loss.cross_entropy_with_grad(logits, labels, n_valid)
    return core.cross_entropy_with_grad(TORCH, logits, labels, n_valid)


class FusedCrossEntropyLoss(nn.CrossEntropyLoss):
    """`nn.CrossEntropyLoss` on the fused kernels."""

    def __prepare_scriptable__(self) -> "FusedCrossEntropyLoss":
        # A stock twin would lack a subclass's methods, and torch would leave it in the caller's model.
        # Only an instance's own methods can be lost, as torch reuses the code that it compiled for the class.
        refuse_overrides(self, type(self))
        return self

    # TorchScript takes no keyword-only argument, and skips only the branch that `is_scripting` rules out.
    def forward(self, input: Tensor, target: Tensor, n_valid: Tensor | float | None = None) -> Tensor:
        weight, ignored, smoothing = self.weight, self.ignore_index, self.label_smoothing
        if torch.jit.is_scripting():
            if n_valid is not None:
                raise RuntimeError("a scripted loss takes no n_valid: use torch.export")
            return F.cross_entropy(input, target, weight, None, ignored, None, self.reduction, smoothing)
        else:
            return cross_entropy(
                input, target, weight, None, ignored, None, self.reduction, smoothing, n_valid=n_valid
            )


class FusedLinearCrossEntropyLoss(Unscriptable):
    """Holds the output projection as `linear`, with the arguments and keys of `nn.LinearCrossEntropyLoss`."""

    weight: Tensor | None

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        out_features: tuple[int, ...] = (),
        bias: bool = False,
        device: Any = None,
        dtype: Any = None,
        reduction: str = "mean",
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        options: object = None,
    ) -> None:
        super().__init__()
        core.checked_settings(reduction, 0 if ignore_index is None else ignore_index, label_smoothing)
        if weight is not None:
            Checks(TORCH, "weight", weight).shape("weight", weight, (num_classes,))
        self.num_classes, self.out_features, self.options = num_classes, out_features, options
        self.reduction, self.ignore_index, self.label_smoothing = reduction, ignore_index, label_smoothing
        self.register_buffer("weight", weight)
        self.linear = nn.Linear(in_features, num_classes * math.prod(out_features), bias, device, dtype)

    def forward(self, input: Tensor, target: Tensor, *, n_valid: Tensor | float | None = None) -> Tensor:
        shape = (self.num_classes, *self.out_features)
        shared: dict[str, Any] = {
            "weight": self.weight,
            "reduction": self.reduction,
            "label_smoothing": self.label_smoothing,
            "n_valid": n_valid,
        }
        if self.ignore_index is not None:
            shared["ignore_index"] = self.ignore_index
        change = linear_change(self.linear, "linear")
        if change:  # such as an adapter, or a shard that only its own hooks gather
            TORCH.record(LinearCrossEntropy.name, PORTABLE, change, input)
            return cross_entropy(
                _classes_second(self.linear(input), shape), _like_logits(target, input, shape), **shared
            )
        weight, bias = self.linear.weight, self.linear.bias
        core.check_width(Checks(TORCH, "input", input), weight.shape[-1])
        if self.out_features:
            weight, bias = weight.unflatten(0, shape), None if bias is None else bias.unflatten(0, shape)
        return linear_cross_entropy(input, weight, target, linear_bias=bias, **shared)
