"""The accuracy rule and its exceptions, on NumPy arrays. docs/backends.md states the same for users.

Against float64, the largest error of the output and of each gradient is at most twice the stock op's in the
same dtype, plus 4 ulps of the largest value in 16 bits, or 32 ulps in fp32. Each input is judged alone, once.

The exceptions:
- mHC's three alphas are judged as one vector (`with_alphas_joined`).
- In transformers and timm, Q, K and V's bias gradients are judged as one vector (`with_qkv_biases_joined`).
- ReLU cases keep pre-activations away from zero, where rounding decides the gradient (`avoid_relu_kink`).
- Random problems have norms of at least `NARROWEST_NORM` values.
- For the stand-alone ops, and for Paddle's layers on the CPU, the 16-bit stock result is computed in fp32 and
  rounded. That is less rounding than the real thing, so a stricter bound.
"""

import re

import numpy as np

_MANTISSA_BITS = {"float32": 23, "float16": 10, "bfloat16": 7}
# In fp32 the stock error of a small tensor is one or two ulps by chance, and another order of a sum exceeds
# twice that. 32 ulps are at most 4e-6 of the largest value, while one TF32 product is off by 3e-4.
_ALLOWED_ULPS = {"float32": 32, "float16": 4, "bfloat16": 4}
# A narrower norm is ill-conditioned: its input's gradient is mostly, or wholly, rounding.
NARROWEST_NORM = 4

_QKV_BIAS = re.compile(r"\b(pos_)?(query|key|value|[qkv])(_lin|_proj|_norm)?(\.base_layer)?\.bias$")


def ulp(value, dtype):
    smallest_normal = 2.0**-14 if dtype == "float16" else 2.0**-126
    return 2.0 ** (np.floor(np.log2(max(value, smallest_normal))) - _MANTISSA_BITS[dtype])


def assert_accurate(ours, stock, exact, dtype):
    """Applies the rule to each array of `ours`. All three are dicts of arrays, and `exact` is float64's."""
    assert ours.keys() == exact.keys(), f"got {list(ours)}, expected {list(exact)}"
    failures = []
    for name, truth in exact.items():
        assert ours[name].shape == truth.shape, f"{name} has shape {ours[name].shape}, expected {truth.shape}"
        error, stock_error = (np.abs(result[name] - truth).max() for result in (ours, stock))
        allowed = 2 * stock_error + _ALLOWED_ULPS[dtype] * ulp(np.abs(truth).max(), dtype)
        if not error <= allowed:  # NaN anywhere fails
            failures.append(f"{name}: error {error:.3g}, allowed {allowed:.3g}, stock's {stock_error:.3g}")
    assert not failures, f"in {dtype}: " + "; ".join(failures)


def with_alphas_joined(found):
    """An alpha's gradient is one sum whose terms cancel, so its own size says nothing of its rounding."""
    alphas = [found.pop(name) for name in sorted(found) if ".alpha_" in name]
    return found | ({"alphas": np.concatenate(alphas)} if alphas else {})


def with_qkv_biases_joined(found):
    """Softmax ignores the key bias, so on its own that gradient is rounding noise around zero."""
    joined = {}
    for name, values in found.items():
        name = _QKV_BIAS.sub("qkv.bias", name)
        joined[name] = np.concatenate([joined[name], values]) if name in joined else values
    return joined
