"""The stand-alone ops that the compile matrix builds. `tensor` makes a placeholder."""

import functools

from fusedlayers.ops.ada_norm import AdaLayerNorm, AdaNormInputs, AdaNormOptions
from fusedlayers.ops.cross_entropy import CrossEntropy, CrossEntropyInputs, CrossEntropyWithGrad, LossOptions
from fusedlayers.ops.linear_cross_entropy import LinearCrossEntropy, LinearLossInputs
from fusedlayers.ops.mhc import MhcPost, MhcPostInputs, MhcPostOptions, MhcPre, MhcPreInputs, MhcPreOptions
from tests.support.segments import OpCall


def ada_norm(tensor, dtype, shape, modulation):
    inputs = AdaNormInputs(tensor(*shape, dtype=dtype), *[tensor(*modulation, dtype=dtype)] * 3)
    return [(AdaLayerNorm, AdaNormOptions(dtype, 1e-5, True), inputs)]


def losses(tensor, dtype, classes, smoothing):
    weight = tensor(classes, dtype=dtype) if smoothing else None
    inputs = CrossEntropyInputs(tensor(8192, classes, dtype=dtype), tensor(8192, dtype="int64"), weight, None)
    options = LossOptions(dtype, dtype, "mean", -100, smoothing)
    with_grad = (CrossEntropyWithGrad, options, inputs._replace(n_valid=tensor(dtype="float32")))
    return [(CrossEntropy, options, inputs), *([] if smoothing else [with_grad])]


def linear_loss(tensor, dtype, out_in):
    x, bias = tensor(16384, 768, dtype=dtype), tensor(30522, dtype=dtype)
    weight = tensor(*(30522, 768) if out_in else (768, 30522), dtype=dtype)
    options = LossOptions(dtype, dtype, "mean", -100, 0.0, weights_out_in=out_in)
    options = options._replace(x_gradient=True, weight_gradient=True, bias_gradient=True)
    return [
        (
            LinearCrossEntropy,
            options,
            LinearLossInputs(x, weight, bias, tensor(16384, dtype="int64"), None, None),
        )
    ]


def mhc(tensor, dtype, n, width, convention):
    x, wide = tensor(8192, n, width, dtype=dtype), functools.partial(tensor, dtype="float32")
    inputs = MhcPreInputs(x, wide(n * width, n * (n + 2)), wide(n * (n + 2)), wide(1), wide(1), None)
    post = MhcPostInputs(x, tensor(8192, width, dtype=dtype), wide(8192, n))
    return [
        (MhcPre, MhcPreOptions(dtype, n, 20, 1e-6, convention, 0.0, 0.0, 0.01), inputs),
        (MhcPost, MhcPostOptions(dtype), post),
        (MhcPost, MhcPostOptions(dtype), post._replace(weights=wide(8192, n * (n + 2)))),
    ]


OP_CASES = {
    "ada_norm_per_token": (ada_norm, "bfloat16", (4096, 4096), (4096, 4096)),
    "ada_norm_per_sample": (ada_norm, "float32", (2, 512, 4096), (2, 4096)),
    "losses": (losses, "bfloat16", 30522, 0.0),
    "smoothed_loss": (losses, "float32", 1000, 0.1),
    "linear_loss": (linear_loss, "bfloat16", True),
    "linear_loss_float16": (linear_loss, "float16", True),
    "mhc": (mhc, "bfloat16", 4, 2560, "deepseek"),
    "mhc_8_streams": (mhc, "float16", 8, 512, "deepseek"),
    "mhc_3_streams": (mhc, "float32", 3, 1000, "tileops"),
}


def op_calls(tensor, case):
    calls, *arguments = case
    for kind, options, inputs in calls(tensor, *arguments):
        given = {name: value for name, value in inputs._asdict().items() if value}
        is_forward_only = kind is CrossEntropyWithGrad or "weights" in given
        wanted = None if is_forward_only else tuple(given.keys() - {"labels", "class_weight"})
        yield OpCall(kind.name, options, {}, given, wanted)
