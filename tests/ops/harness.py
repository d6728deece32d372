"""What the op suites ask of a framework, and how they compare an op with its plain formula."""

import contextlib
from typing import NamedTuple

import numpy as np

from fusedlayers import trace, use_backend
from tests.support.accuracy import assert_accurate
from tests.support.bounds import checked_addresses
from tests.support.seeds import rng


class Given(NamedTuple):
    """A floating-point argument."""

    values: np.ndarray
    dtype: str
    trainable: bool = True


class Draws:
    """Distinct random arguments."""

    def __init__(self, dtype="float32", seed=0):
        self.dtype, self.generator = dtype, rng(seed)

    def __call__(self, *shape, scale=1.0, mean=0.0, dtype=None):
        return Given(np.asarray(self.generator.normal(mean, scale, shape)), dtype or self.dtype)

    def labels(self, classes, *shape, ignored=0.0, ignore_index=-100):
        labels = self.generator.integers(0, classes, shape)
        return np.where(self.generator.random(shape) < ignored, ignore_index, labels)


class OpSuite:
    """Mixed with a framework's test class, such as `tests.pytorch.op_support.TorchOps`."""

    backend = "triton"

    @contextlib.contextmanager
    def served_by(self, backend=None):
        """Name a back end, by default the suite's, and require that it served every op."""
        backend = backend or self.backend
        with use_backend(backend), trace() as calls, self.poisoned_buffers(), checked_addresses():
            yield calls
        self.assertEqual({call.backend for call in calls}, {backend})

    def tensors(self, arguments, widen_to=None):
        """`Given`s and integer arrays as tensors. Values are rounded to their dtype before any widening."""

        def convert(value):
            if isinstance(value, Given):
                rounded = self.array(self.tensor(value.values, value.dtype))
                return self.tensor(rounded, widen_to or value.dtype, value.trainable)
            return self.tensor(value, value.dtype.name) if isinstance(value, np.ndarray) else value

        return {name: convert(value) for name, value in arguments.items()}

    def dtype_of(self, tensor):
        return str(tensor.dtype).rpartition(".")[2]

    def results(self, function, arguments, widen_to=None):
        """Each output and each gradient, as tensors."""
        tensors = self.tensors(arguments, widen_to)
        outputs = function(**tensors)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        found = {f"output {index}": output for index, output in enumerate(outputs)}
        names = [name for name, value in arguments.items() if isinstance(value, Given) and value.trainable]
        if names:
            generator = rng(7)
            upstreams = [  # exact in every dtype, and never zero
                self.tensor((generator.integers(-24, 24, output.shape) + 0.5) / 16, self.dtype_of(output))
                for output in outputs
            ]
            grads = self.gradients(outputs, upstreams, [tensors[name] for name in names])
            found |= dict(zip(names, grads, strict=True))
            for name in names:
                self.assertEqual(found[name].dtype, tensors[name].dtype, name)
        return found

    def arrays(self, tensors):
        return {name: self.array(tensor) for name, tensor in tensors.items()}

    def measure(self, function, formula, stock, arguments, backend=None):
        """The tensors from `function`, then as arrays: those, the stock results, and `formula` in float64.

        `stock` runs in float32 and is rounded once. A 16-bit stock op rounds more often, so this makes the
        stricter bound.
        """
        with self.served_by(backend):
            found = self.results(function, arguments)
        exact = self.arrays(self.results(formula, arguments, "float64"))
        plain = self.results(stock, arguments, "float32")
        rounded = {name: self.cast(value, self.dtype_of(found[name])) for name, value in plain.items()}
        return found, self.arrays(found), self.arrays(rounded), exact

    def assert_matches(self, function, formula, arguments, dtype="float32", backend=None, stock=None):
        """Applies the accuracy rule. Returns the tensors from `function`, and the exact arrays."""
        found, *sides = self.measure(function, formula, stock or formula, arguments, backend)
        assert_accurate(*sides, dtype)
        return found, sides[-1]

    def assert_refused(self, function, arguments, cases):
        """Each case is changed arguments and the start of the message. No op may run."""
        for changes, message in cases:
            with self.subTest(message), use_backend(self.backend), trace() as calls:
                with self.assertRaisesRegex((ValueError, TypeError), f"^{message}"):
                    function(**self.tensors(arguments | changes))
                self.assertEqual(calls, [])
