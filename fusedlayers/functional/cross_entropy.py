"""The cross-entropy losses. Their portable form is the framework's own loss, which each adapter calls."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from fusedlayers.adapter.framework import Framework
from fusedlayers.functional.checks import (
    ArgumentError,
    Checks,
    LabelError,
    as_integer,
    check_choice,
    check_number,
    same_shape,
)
from fusedlayers.ops.cross_entropy import CrossEntropy, CrossEntropyInputs, CrossEntropyWithGrad, LossOptions
from fusedlayers.ops.linear_cross_entropy import LinearCrossEntropy, LinearLossInputs
from fusedlayers.ops.op import Op
from fusedlayers.runtime.host import Tensor

REDUCTIONS = ("mean", "sum", "none")
_LABEL_DTYPES = ("int32", "int64")
NValid = Tensor | float | None


class Settings(NamedTuple):
    reduction: str
    ignore_index: int
    smoothing: float


def checked_settings(reduction: str, ignore_index: int, smoothing: float) -> Settings:
    """As Python values, whichever types they came in."""
    check_choice("reduction", reduction, REDUCTIONS)
    smoothing = check_number("label_smoothing", smoothing, 0, 1)
    return Settings(str(reduction), as_integer("ignore_index", ignore_index), float(smoothing))


def _divisor(checks: Checks, n_valid: NValid) -> Tensor | None:
    """`n_valid` as a tensor beside the logits, so that a new value needs no new plan."""
    framework = checks.framework
    if n_valid is None:
        return None
    count: Tensor = n_valid
    if not framework.is_tensor(count):
        return framework.scalar(check_number("n_valid", count, 0), checks.x)
    checks.one_value("n_valid", count)
    if framework.holds_host_values(count) and not framework.holds_host_values(checks.x):
        return framework.scalar(count.item(), checks.x)
    checks.tensor("n_valid", count)
    return (count if framework.dtype_name(count) else framework.cast(count, framework.float32)).detach()


def check_call(
    checks: Checks,
    label_name: str,
    labels: Tensor,
    class_weight: Tensor | None,
    reduction: str,
    n_valid: NValid,
) -> Tensor | None:
    """Check what holds for every form of the loss, and return `n_valid` as a tensor."""
    checks.main()
    checks.tensor(label_name, labels)
    if class_weight is not None:
        checks.tensor("weight", class_weight)
    if n_valid is not None and reduction != "mean":
        raise ArgumentError(f"n_valid is the divisor of a mean, but reduction is {reduction!r}")
    return _divisor(checks, n_valid)


def check_probabilities(name: str, labels: Tensor, logits_shape: Sequence[int]) -> None:
    if not same_shape(labels.shape, logits_shape):
        raise ArgumentError(
            f"{name} holds probabilities, so it must have the shape of the logits, {list(logits_shape)}, "
            f"but has {list(labels.shape)}. Class indices must be integers."
        )


def falls_back(
    checks: Checks, op: type[Op], labels: Tensor, class_weight: Tensor | None, obstacle: str | None = None
) -> bool:
    """Whether this form of the loss has no kernel. Raises instead if only kernel back ends are named."""
    framework = checks.framework
    if labels.is_floating_point():
        obstacle = "the labels are probabilities"
    elif framework.dtype_name(labels) not in _LABEL_DTYPES:
        obstacle = "the labels are neither int32 nor int64"
    elif framework.wants_gradient(class_weight):
        obstacle = "the class weights want a gradient"
    if obstacle is not None:
        framework.fall_back(op, checks.x, obstacle)
    return obstacle is not None


def stock_loss(
    framework: Framework, stock: Callable[[str], Tensor], options: LossOptions, n_valid: Tensor | None
) -> Tensor:
    """`stock(reduction)`, with `n_valid` as the divisor of a mean."""
    if n_valid is None:
        return stock(options.reduction)
    losses = stock("none")
    total = framework.widened(losses).sum()  # in fp16 the sum could overflow
    count = framework.cast(n_valid, total.dtype).sum()
    # Dividing by zero could turn the ignored rows' zero gradients into NaN, so only the value gets it.
    mean = total / framework.fill(count, count == 0, 1.0)
    return framework.cast(mean if options.empty_is_zero else mean + 0 / count, losses.dtype)


def _check_targets(
    checks: Checks,
    x: Tensor,
    name: str,
    labels: Tensor,
    class_weight: Tensor | None,
    classes: int,
    ignore_index: int | None,
) -> None:
    """With no `ignore_index`, every negative label is ignored."""
    checks.shape(name, labels, x.shape[:-1])
    if class_weight is not None:
        checks.floats("weight", class_weight)
        checks.shape("weight", class_weight, (classes,))
    if checks.framework.holds_host_values(labels) and 0 not in labels.shape:
        unknown = labels >= classes
        if ignore_index is not None:
            unknown = (unknown | (labels < 0)) & (labels != ignore_index)
        if unknown.any():
            label = labels.reshape([-1])[unknown.reshape([-1])].tolist()[0]
            raise LabelError(
                f"{name} holds {label}, which is neither ignored nor a class from 0 to {classes - 1}"
            )


def cross_entropy(
    checks: Checks, label_name: str, options: LossOptions, inputs: CrossEntropyInputs
) -> Tensor | None:
    """The loss from the kernels, or None if the caller should run the stock one."""
    x, labels, class_weight, _ = inputs
    _check_targets(checks, x, label_name, labels, class_weight, x.shape[-1], options.ignore_index)
    return checks.framework.run_op(CrossEntropy, options, inputs)


def check_width(checks: Checks, width: int) -> None:
    """A module's weight is its own, so a mismatch is the input's fault."""
    checks.main()
    checks.shape(checks.name, checks.x, (*checks.x.shape[:-1], width))


def check_projection(
    checks: Checks, weight: Tensor, bias: Tensor | None, out_in: bool, further_axes: bool = False
) -> tuple[int, ...]:
    """Return the shape of one row's logits."""
    checks.floats("linear_weight", weight, allow_float32=False)
    width = checks.x.shape[-1]
    has_axes = weight.ndim == 2 or (further_axes and weight.ndim > 2)
    if not has_axes or weight.shape[-1 if out_in else 0] != width:
        expected = f"[classes, {width}]" if out_in else f"[{width}, classes]"
        raise ArgumentError(f"linear_weight must have shape {expected}, but has {list(weight.shape)}")
    shape = tuple(weight.shape[:-1] if out_in else weight.shape[1:])
    if bias is not None:
        checks.floats("linear_bias", bias, allow_float32=False)
        checks.shape("linear_bias", bias, shape)
    return shape


def linear_cross_entropy(checks: Checks, options: LossOptions, inputs: LinearLossInputs) -> Tensor | None:
    """The loss from the kernels, or None if the caller should run the stock projection and loss."""
    framework = checks.framework
    x, weight, bias, labels, class_weight, _ = inputs
    (classes,) = check_projection(checks, weight, bias, options.weights_out_in)
    _check_targets(checks, x, "target", labels, class_weight, classes, options.ignore_index)
    options = options._replace(
        x_gradient=framework.wants_gradient(x),
        weight_gradient=framework.wants_gradient(weight),
        bias_gradient=framework.wants_gradient(bias),
    )
    return framework.run_op(LinearCrossEntropy, options, inputs)


def check_with_grad(framework: Framework, logits: Tensor, labels: Tensor, n_valid: NValid) -> Tensor | None:
    """Check the arguments of `cross_entropy_with_grad`, and return `n_valid` as a tensor."""
    checks = Checks(framework, "logits", logits)
    checks.main()
    checks.tensor("labels", labels)
    if framework.dtype_name(labels) not in _LABEL_DTYPES:
        raise ArgumentError(f"labels must be int32 or int64, but has dtype {labels.dtype}")
    _check_targets(checks, logits, "labels", labels, None, logits.shape[-1], None)
    if n_valid is None:
        raise TypeError("n_valid must be a number or a tensor, not None")
    return _divisor(checks, n_valid)


def cross_entropy_with_grad(
    framework: Framework, logits: Tensor, labels: Tensor, n_valid: Tensor | float, empty_is_zero: bool = False
) -> tuple[Tensor, Tensor]:
    count = check_with_grad(framework, logits, labels, n_valid)
    if empty_is_zero:
        count = framework.fill(count, count == 0, 1.0)
    inputs = CrossEntropyInputs(logits.detach(), labels, None, count)
    options = LossOptions(framework.dtype_name(logits), "float32", "mean", -1, 0.0)
    results = framework.run_op(CrossEntropyWithGrad, options, inputs)
    if results is None:
        with framework.without_autocast(logits):
            return _portable_with_grad(framework, inputs)
    return results


def _portable_with_grad(framework: Framework, inputs: CrossEntropyInputs) -> tuple[Tensor, Tensor]:
    logits, labels, _, n_valid = inputs
    classes, column = logits.shape[-1], labels.unsqueeze(-1)
    log_softmax = framework.log_softmax(framework.widened(logits))
    log_softmax = framework.fill(log_softmax, column >= classes, float("nan"))
    count = framework.cast(n_valid, log_softmax.dtype).sum()
    at_label = framework.arange(classes, labels) == framework.fill(column, column >= classes, 0)
    grad = (log_softmax.exp() - framework.cast(at_label, log_softmax.dtype)) / count
    loss = -framework.fill(log_softmax, ~at_label, 0.0).sum() / count
    return loss, framework.cast(framework.fill(grad, column < 0, 0.0), logits.dtype)
