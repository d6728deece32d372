"""Finds out what can run here, and turns on Triton's interpreter where there is no GPU."""

import dataclasses
import functools
import importlib.util
import os
import re
import subprocess
import sys
import unittest
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]


def installed(module):
    return importlib.util.find_spec(module) is not None


def _finds_gpu():
    if installed("torch"):
        import torch

        return torch.cuda.is_available()
    if installed("paddle"):
        import paddle

        return paddle.device.cuda.device_count() > 0
    return False


ON_GPU = os.environ.get("TRITON_INTERPRET") != "1" and _finds_gpu()
DTYPES = (
    ("float32", "float16", "bfloat16") if ON_GPU else ("float32", "float16")
)  # no bf16 in the interpreter
needs_gpu = unittest.skipUnless(ON_GPU, "needs a GPU")


def require(module):
    """Skip a suite if `module` is missing, unless FUSEDLAYERS_TEST_REQUIRE lists it."""
    if not installed(module):
        if module in os.environ.get("FUSEDLAYERS_TEST_REQUIRE", "").split(","):
            raise ImportError(f"FUSEDLAYERS_TEST_REQUIRE lists {module}, which is not installed")
        raise unittest.SkipTest(f"{module} is not installed")


def run_python(*arguments, **variables):
    """Run Python from the root as a user would, without this process's interpreter setting."""
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, cwd=ROOT, env=inherited | variables, capture_output=True, text=True, check=False
    )


def snippets(page, framework):
    """A page's Python examples that import `framework`, as one program each."""
    found = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return [snippet for snippet in found if f"import {framework}" in snippet]


def for_each(**variants):
    """Turn `check(self, value)` into one test for each named value."""

    class Expander:
        def __init__(self, check):
            self.check = check

        def __set_name__(self, owner, name):
            delattr(owner, name)
            for label, value in variants.items():
                setattr(
                    owner, f"{name}_{label}", lambda test, check=self.check, value=value: check(test, value)
                )

    return Expander


for_each_dtype = for_each(**{dtype: dtype for dtype in DTYPES})


def prepare():
    if not ON_GPU and "FUSEDLAYERS_TEST_COMPILE_ONLY" not in os.environ:
        os.environ["TRITON_INTERPRET"] = "1"
        if installed("triton"):
            _speed_up_interpreter()


def _speed_up_interpreter():
    """Much of its time goes to overflow checks that it discards, to patching `tl` again, and to types."""
    from triton.runtime import interpreter

    builder, launch, patched = interpreter.interpreter_builder, interpreter.GridExecutor.__call__, set()
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    def once_a_launch(patch, key):
        def patch_once(target, *arguments):
            if key(target) not in patched:
                patched.add(key(target))
                return patch(target, *arguments)

        return patch_once

    def launch_afresh(*arguments, **keywords):
        patched.clear()
        return launch(*arguments, **keywords)

    interpreter.GridExecutor.__call__ = launch_afresh
    interpreter._patch_builtin = once_a_launch(interpreter._patch_builtin, lambda namespace: namespace)
    interpreter._patch_lang = once_a_launch(interpreter._patch_lang, lambda function: function.__module__)
    numpy_dtype = functools.cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda kind: (
        np.dtype("uint64") if kind.scalar.is_ptr() else numpy_dtype(kind.scalar)
    )
