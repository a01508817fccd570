"""Checks the keyword arguments of the losses, and turns them into a `Problem`."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch

from ..backends.constants import GAUSSIAN, MAX_COMPONENTS
from ..backends.interface import Kernel, Problem
from .checks import count, finite, positive

# The widest bandwidth over the narrowest. Past this, the slopes would leave float32's range.
MAX_SPAN = 1e30


@lru_cache(maxsize=256, typed=True)
def _build_once(build: Callable[..., Problem], *options: Any) -> Problem:
    return build(*options)


def cached(build: Callable[..., Problem], *options: Any) -> Problem:
    """Returns build(*options), which takes as long as a small batch's arithmetic unless cached.

    The last option is kernel_weights, which may be changed in place and so is never cached.
    """
    if options[-1] is None and not torch.compiler.is_compiling():
        try:
            return _build_once(build, *options)
        except TypeError:  # an option is unhashable or mistaken, and building again says which
            pass
    return build(*options)


def gaussians(
    kernel_mul: float,
    kernel_num: int,
    fix_sigma: float | None,
    detach_bandwidth: bool,
    kernel_weights: Sequence[float] | None,
) -> Kernel:
    multiplier = positive("kernel_mul", kernel_mul)
    kernel_num = count("kernel_num", kernel_num, MAX_COMPONENTS)
    if (kernel_num - 1) * abs(math.log(multiplier)) > math.log(MAX_SPAN):
        raise ValueError(
            f"the bandwidths may span a factor of {MAX_SPAN:g}, but kernel_mul={kernel_mul} and "
            f"kernel_num={kernel_num} span more"
        )
    if not isinstance(detach_bandwidth, bool):
        raise TypeError(f"detach_bandwidth must be True or False, but got {detach_bandwidth!r}")
    return Kernel(
        GAUSSIAN,
        geometric_scales(multiplier, kernel_num),
        _weights(kernel_weights, kernel_num),
        0.0 if fix_sigma is None else positive("fix_sigma", fix_sigma),
        fix_sigma is None and not detach_bandwidth,
    )


def geometric_scales(multiplier: float, count: int) -> tuple[float, ...]:
    return tuple([multiplier ** (u - count // 2) for u in range(count)])


def _weights(given: Any, kernel_num: int) -> tuple[float, ...]:
    if given is None:
        return tuple([1.0 for _ in range(kernel_num)])  # torch.compile 2.5 cannot repeat a tuple
    if isinstance(given, torch.Tensor) and given.requires_grad:
        raise TypeError("kernel_weights get no gradient, but came as a tensor that requires one")
    values = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(values, (list, tuple, range)):
        raise TypeError(f"kernel_weights must be a list of numbers, but got {type(given).__name__}")
    if len(values) != kernel_num:
        raise ValueError(
            f"kernel_weights must have kernel_num={kernel_num} entries, but got {values}"
        )
    weights = tuple([finite("each of kernel_weights", value) for value in values])
    if min(weights) < 0 or max(weights) == 0:
        raise ValueError(f"kernel_weights must be 0 or more and not all 0, but got {values}")
    return weights
