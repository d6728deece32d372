"""The cross-entropy losses for Paddle, with the conventions of Paddle's own."""

from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import Tensor, nn

from fusedlayers.dispatch import PORTABLE
from fusedlayers.functional import cross_entropy as core
from fusedlayers.functional.checks import ArgumentError, Checks, as_integer
from fusedlayers.ops.cross_entropy import CrossEntropy, CrossEntropyInputs, LossOptions
from fusedlayers.ops.linear_cross_entropy import LinearCrossEntropy, LinearLossInputs
from fusedlayers_paddle import compat
from fusedlayers_paddle.framework import PADDLE, call_core
from fusedlayers_paddle.kinds import MODULES

_IGNORED_BY_DEFAULT = -100


def _options(
    dtype: str, weight: Tensor | None, reduction: str, ignore_index: int, smoothing: float
) -> LossOptions:
    widened = paddle.is_autocast_enabled() and compat.kept_in_float32("cross_entropy_with_softmax")
    result = "float32" if widened else dtype if weight is None else PADDLE.dtype_name(weight)
    by_count = ignore_index >= 0 or weight is not None  # otherwise Paddle takes a plain mean of all rows
    return LossOptions(
        dtype, result, reduction, ignore_index, smoothing, False, not by_count, empty_is_zero=True
    )


def _smoothing_obstacle(options: LossOptions) -> str | None:
    smooths_ignored = options.smoothing and options.ignore_index >= 0
    return "Paddle does not ignore a class when it smooths labels" if smooths_ignored else None


def _smoothed(weight: Tensor | None, smoothing: float) -> Tensor | None:
    """Paddle weighs a whole row by the weights' mean under its smoothed label."""
    if weight is None or not smoothing:
        return weight
    wide = PADDLE.widened(weight)
    return (1 - smoothing) * wide + smoothing * wide.mean()


def _smoothed_rows(logits: Tensor, label: Tensor, options: LossOptions) -> tuple[Tensor, Tensor]:
    """The logits and soft labels that leave ignored rows out, where Paddle's own smoothing raises."""
    ignored = label == options.ignore_index
    shares = F.one_hot(PADDLE.fill(label, ignored, 0), logits.shape[-1])
    shares = F.label_smooth(shares, epsilon=options.smoothing).astype(logits.dtype)
    rows = ignored.unsqueeze(-1)
    # Paddle's gradient takes each row's shares to sum to one, so zero shares alone would not stop it.
    return PADDLE.fill(logits, rows, 1.0), PADDLE.fill(shares, rows, 0.0)


def _stock_loss(
    logits: Tensor,
    label: Tensor,
    weight: Tensor | None,
    n_valid: Tensor | None,
    options: LossOptions,
    soft_label: bool,
    axis: int = -1,
    use_softmax: bool = True,
) -> Tensor:
    has_indices = label.ndim == logits.ndim - 1 and axis in (-1, logits.ndim - 1)
    if options.smoothing and options.ignore_index < 0 and has_indices:
        logits, label = _smoothed_rows(logits, label, options)
        options, soft_label = options._replace(smoothing=0.0), True

    def stock(reduction: Any) -> Tensor:
        return F.cross_entropy(
            logits,
            label,
            weight,
            options.ignore_index,
            reduction,
            soft_label,
            axis,
            use_softmax,
            options.smoothing,
        )

    return core.stock_loss(PADDLE, stock, options, n_valid)


def _shaped_as_stock(loss: Tensor, options: LossOptions, keeps_axis: bool, axis: int = -1) -> Tensor:
    return loss.unsqueeze(axis) if options.reduction == "none" and (keeps_axis or options.smoothing) else loss


def cross_entropy(
    input: Tensor,
    label: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,  # `to_static` cannot resolve a name here
    reduction: str = "mean",
    soft_label: bool = False,
    axis: int = -1,
    use_softmax: bool = True,
    label_smoothing: float = 0.0,
    name: str | None = None,
    *,
    target: Tensor | None = None,
    n_valid: Tensor | float | None = None,
) -> Tensor:
    """`paddle.nn.functional.cross_entropy`. `n_valid` replaces the divisor of the mean."""
    if label is not None and target is not None:
        raise ArgumentError("target is another name for label: give only one")
    settings = (reduction, ignore_index, label_smoothing)
    label = target if label is None else label
    return _cross_entropy(input, label, weight, n_valid, settings, soft_label, axis, use_softmax)


@compat.untranslated
def _cross_entropy(
    input: Tensor,
    label: Tensor,
    weight: Tensor | None,
    n_valid: Tensor | float | None,
    settings: tuple[str, int, float],
    soft_label: bool,
    axis: int,
    use_softmax: bool,
) -> Tensor:
    checks = Checks(PADDLE, "input", input)
    settings = core.checked_settings(*settings)
    count = core.check_call(checks, "label", label, weight, settings.reduction, n_valid)
    soft_label, axis, use_softmax = bool(soft_label), as_integer("axis", axis), bool(use_softmax)
    if label.is_floating_point() and (soft_label or settings.smoothing):  # otherwise it holds class indices
        core.check_probabilities("label", label, input.shape)
    if not -input.ndim <= axis < input.ndim:
        raise ArgumentError(f"axis must be an axis of input, which has {input.ndim}, but is {axis}")
    options = _options(PADDLE.dtype_name(input), weight, *settings)
    is_last, keeps_axis = axis % input.ndim == input.ndim - 1, label.ndim == input.ndim
    obstacle = _smoothing_obstacle(options)
    if soft_label or not use_softmax:
        obstacle = "soft_label is on" if soft_label else "use_softmax is off"
    elif options.smoothing and (keeps_axis or not is_last):
        obstacle = "Paddle smooths class labels only on the last axis, and without an axis for them"
    if not core.falls_back(checks, CrossEntropy, label, weight, obstacle):
        rows = input if is_last else input.moveaxis(axis, -1)
        labels = label.squeeze(axis) if keeps_axis else label
        inputs = CrossEntropyInputs(rows, labels, _smoothed(weight, options.smoothing), count)
        loss = core.cross_entropy(checks, "label", options, inputs)
        if loss is not None:
            return _shaped_as_stock(loss, options, keeps_axis, axis)
    return _stock_loss(input, label, weight, count, options, soft_label, axis, use_softmax)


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
    transpose_weight: bool = False,
    n_valid: Tensor | float | None = None,
) -> Tensor:
    """`cross_entropy(linear(input, linear_weight, linear_bias), target)`, without holding all logits.

    `linear_weight` is [width, classes], or with `transpose_weight` [classes, width], as a tied embedding is.
    """
    settings = (reduction, _IGNORED_BY_DEFAULT if ignore_index is None else ignore_index, label_smoothing)
    inputs = LinearLossInputs(input, linear_weight, linear_bias, target, weight, n_valid)
    return _linear_cross_entropy(tuple(inputs), settings, transpose_weight)


@compat.untranslated
def _linear_cross_entropy(
    tensors: tuple[Any, ...], settings: tuple[str, int, float], transposed: bool
) -> Tensor:
    input, linear_weight, bias, target, weight, n_valid = tensors
    checks = Checks(PADDLE, "input", input)
    settings, transposed = core.checked_settings(*settings), bool(transposed)
    count = core.check_call(checks, "target", target, weight, settings.reduction, n_valid)
    dtype = PADDLE.autocast_dtype(input) or PADDLE.dtype_name(input)
    options = _options(dtype, weight, *settings)._replace(weights_out_in=transposed)
    if not core.falls_back(checks, LinearCrossEntropy, target, weight, _smoothing_obstacle(options)):
        keeps_axis = target.ndim == input.ndim and not options.smoothing
        labels = target.squeeze(-1) if keeps_axis else target
        inputs = LinearLossInputs(
            input, linear_weight, bias, labels, _smoothed(weight, options.smoothing), count
        )
        loss = core.linear_cross_entropy(checks, options, inputs)
        if loss is not None:
            return _shaped_as_stock(loss, options, keeps_axis)
    try:
        logits = paddle.matmul(input, linear_weight, transpose_y=transposed)
        logits = logits if bias is None else logits + bias
        if target.is_floating_point():
            core.check_probabilities("target", target, logits.shape)
        return _stock_loss(logits, target, weight, count, options, target.is_floating_point())
    except (RuntimeError, TypeError, ValueError):
        # Only now, because Paddle broadcasts and promotes more than the check allows.
        core.check_projection(checks, linear_weight, bias, transposed)
        raise


def cross_entropy_with_grad(logits: Tensor, labels: Tensor, n_valid: Tensor | float) -> tuple[Tensor, Tensor]:
    """The losses' sum over `n_valid`, and its gradient, outside autograd. Negative labels are ignored."""
    empty_is_zero = True  # as in Paddle's own mean
    return call_core(core.cross_entropy_with_grad, logits, labels, n_valid, empty_is_zero)


class FusedCrossEntropyLoss(nn.CrossEntropyLoss):
    """`nn.CrossEntropyLoss` on the fused kernels."""

    def forward(
        self,
        input: Tensor,
        label: Tensor | None = None,
        target: Tensor | None = None,
        n_valid: Tensor | float | None = None,
    ) -> Tensor:
        stock = (self.weight, self.ignore_index, self.reduction, self.soft_label, self.axis, self.use_softmax)
        return cross_entropy(input, label, *stock, self.label_smoothing, target=target, n_valid=n_valid)


class FusedLinearCrossEntropyLoss(nn.Layer):
    """Holds the output projection as `linear`, and the class weights as the buffer `weight`."""

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        bias: bool = False,
        reduction: str = "mean",
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__()
        self.ignore_index = _IGNORED_BY_DEFAULT if ignore_index is None else ignore_index
        self.reduction, self.label_smoothing = reduction, label_smoothing
        core.checked_settings(reduction, self.ignore_index, label_smoothing)
        if weight is not None:
            Checks(PADDLE, "weight", weight).shape("weight", weight, (num_classes,))
        self.register_buffer("weight", weight)  # type: ignore[arg-type]
        self.linear = nn.Linear(in_features, num_classes, bias_attr=None if bias else False)

    def forward(self, input: Tensor, target: Tensor, n_valid: Tensor | float | None = None) -> Tensor:
        return self._dispatch(input, target, n_valid)

    @compat.untranslated
    def _dispatch(self, input: Tensor, target: Tensor, n_valid: Tensor | float | None) -> Tensor:
        settings = (self.reduction, self.ignore_index, self.label_smoothing)
        if change := MODULES.linear_change(self.linear, "linear"):
            PADDLE.record(LinearCrossEntropy.name, PORTABLE, change, input)
            soft = target.is_floating_point()
            return _cross_entropy(self.linear(input), target, self.weight, n_valid, settings, soft, -1, True)
        core.check_width(Checks(PADDLE, "input", input), self.linear.weight.shape[0])
        tensors = (input, self.linear.weight, self.linear.bias, target, self.weight, n_valid)
        return _linear_cross_entropy(tensors, settings, False)
