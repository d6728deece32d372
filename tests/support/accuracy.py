"""The accuracy rule, on NumPy arrays."""

import numpy as np

_MANTISSA_BITS = {"float32": 23, "float16": 10, "bfloat16": 7}


def ulp(value, dtype):
    smallest_normal = 2.0**-14 if dtype == "float16" else 2.0**-126
    return 2.0 ** (np.floor(np.log2(max(value, smallest_normal))) - _MANTISSA_BITS[dtype])


def assert_accurate(ours, stock, exact, dtype):
    """Each of our results is within twice the stock error of float64's, plus 4 ulps of its largest value."""
    assert ours.keys() == exact.keys(), f"got {list(ours)}, expected {list(exact)}"
    failures = []
    for name, truth in exact.items():
        assert ours[name].shape == truth.shape, f"{name} has shape {ours[name].shape}, expected {truth.shape}"
        error, stock_error = (np.abs(result[name] - truth).max() for result in (ours, stock))
        allowed = 2 * stock_error + 4 * ulp(np.abs(truth).max(), dtype)
        if not error <= allowed:  # NaN anywhere fails
            failures.append(f"{name}: error {error:.3g}, allowed {allowed:.3g}, stock's {stock_error:.3g}")
    assert not failures, f"in {dtype}: " + "; ".join(failures)


def with_alphas_joined(found):
    """mHC's alphas as one vector: which of two errors of a lone number is larger is chance."""
    alphas = [found.pop(name) for name in sorted(found) if ".alpha_" in name]
    return found | ({"alphas": np.concatenate(alphas)} if alphas else {})
