"""Lets Triton's interpreter run the whole suite in the time that it has."""

import warnings
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
from triton.runtime import interpreter

from dstl_ops.backends.triton import TritonBackend, blocks, losses
from dstl_ops.backends.triton.losses import prepare

_patch_language, _patched_modules = interpreter._patch_lang, set()
_find_scalar_dtype = cache(interpreter._get_np_dtype)


def _patch_language_once(function):
    if function.__module__ not in _patched_modules:
        _patched_modules.add(function.__module__)
        _patch_language(function)
    return SimpleNamespace(restore=lambda: None)


def _numpy_dtype(dtype):
    return np.dtype(np.uint64) if dtype.scalar.is_ptr() else _find_scalar_dtype(dtype.scalar)


# The interpreter patches the language anew for each call of a function, even inside a kernel,
# rebuilds its table of dtypes for each operation, and repeats integer arithmetic in 64 bits for an
# assertion that is off. None of this affects a result.
interpreter._get_np_dtype = _numpy_dtype
interpreter._patch_lang = _patch_language_once
_builder = interpreter.interpreter_builder
_builder.options = replace(_builder.options, sanitize_overflow=False)


_exact_dot = _builder.create_dot


def _truncating_dot(left, right, total, *options):
    """A model of tensor cores: after every 16 of depth, the sum is cut to float32 toward zero."""
    if left.data.dtype != np.float16:
        return _exact_dot(left, right, total, *options)
    a, b, sums = (x.data.astype(np.float64) for x in (left, right, total))
    for k in range(0, len(b), 16):
        sums += a[:, k : k + 16] @ b[k : k + 16]
        sums.view(np.int64)[:] &= -1 << 29  # float32 has 29 bits fewer
    return interpreter.TensorHandle(sums.astype(np.float32), total.dtype.scalar)


_builder.create_dot = _truncating_dot


class InterpretedTritonBackend(TritonBackend):
    @contextmanager
    def _on_device(self):
        # A GPU computes with NaN and infinity in silence, where NumPy would warn.
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "All-NaN")
            yield


class CoarseTritonBackend(InterpretedTritonBackend):
    """The interpreter pays by the program, so these are few and large, in small panels.

    test_triton.py runs the blocks that a GPU gets.
    """

    def passes(self, key, trial):
        return True  # so that the suite never tests the reference in its place

    @contextmanager
    def _on_device(self):
        with super()._on_device(), ExitStack() as stack:
            sizes = {"TILE": 128, "SLAB": 128, "PANEL_ROWS": 512, "FINISHED_ROWS": 128}
            sizes |= {"BAND": 128, "PACKED_ROWS": 128}
            for module in blocks, losses, prepare:
                for name in sizes.keys() & vars(module):
                    stack.enter_context(patch.object(module, name, sizes[name]))
            yield
