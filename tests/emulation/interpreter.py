"""Lets Triton's interpreter run the whole suite in the time that it has."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
from triton.runtime import interpreter

from dstl_ops.backends.triton import TritonBackend, losses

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


class CoarseTritonBackend(TritonBackend):
    """The interpreter pays by the program, so these are few and large, in small panels.

    test_triton.py runs the blocks that a GPU gets.
    """

    cheap_float64_products = 2.0**16

    def _on_device(self):
        return np.errstate(all="ignore")  # as a GPU does

    def discrepancy(self, *arguments):
        with patch.multiple(losses, TILE=128, PANEL_ROWS=512):
            return super().discrepancy(*arguments)
