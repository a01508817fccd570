"""Checks the keywords of the losses, and turns them into a `Problem`."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..backends import constants
from ..backends.constants import MAX_COMPONENTS
from ..backends.interface import Kernel, Problem
from .checks import choice, count, finite, is_floats, not_floats, positive

# The widest bandwidth over the narrowest. Past this, the slopes would leave float32's range.
MAX_SPAN = 1e30
# Of kernel_mul, kernel_num, fix_sigma, detach_bandwidth and kernel_weights.
KEYWORD_DEFAULTS = 2.0, 5, None, True, None

# A problem, and each layer's bandwidth where that is a tensor. If none is, the tuple is empty.
Setting = tuple[Problem, tuple[Tensor | None, ...]]


class KernelChoice:
    """A kernel of `dstl_ops.kernels`."""

    def __post_init__(self) -> None:
        self.describe(1)  # so that a mistake raises where it is made

    def describe(self, width: int) -> Kernel:
        """The back ends' form, for rows of that many features."""
        raise TypeError("a kernel must be one of the classes in dstl_ops.kernels")


@lru_cache(maxsize=256, typed=True)
def _build_once(build: Callable[..., Setting], *options: Any) -> Setting:
    setting = build(*options)
    if setting[1]:
        raise TypeError("the cache would keep these tensors alive")
    return setting


def cached(build: Callable[..., Setting], *options: Any) -> Setting:
    """Returns build(*options), which takes as long as a small batch's arithmetic unless cached.

    The last option is kernel_weights, which may be changed in place and so is never cached.
    """
    if options[-1] is None and not torch.compiler.is_compiling():
        try:
            return _build_once(build, *options)
        except TypeError:  # an option cannot be cached, or is mistaken and building again says so
            pass
    return build(*options)


def setting(
    weighting: int,
    pairs: int,
    layers: Sequence[tuple[Kernel, Tensor | None]],
    mmd_weight: float = 1.0,
    coral_weight: float = 0.0,
) -> Setting:
    kernels, tensors = tuple([x for x, _ in layers]), tuple([x for _, x in layers])
    counts = [len(kernel.scales) for kernel in kernels]
    if sum(counts) > MAX_COMPONENTS:
        raise ValueError(f"kernel_num may total {MAX_COMPONENTS} over all layers, but got {counts}")
    problem = Problem(weighting, pairs, kernels, mmd_weight, coral_weight)
    return problem, tensors if any([x is not None for x in tensors]) else ()  # noqa: C419


def terms_of(problem: Problem) -> tuple[Problem, Problem]:
    """Its CORAL term and its MMD term, each as a problem of its own."""
    weighting, pairs, kernels, mmd_weight, coral_weight = problem
    return (
        Problem(weighting, pairs, (), mmd_weight, coral_weight),
        Problem(weighting, pairs, kernels, mmd_weight, 0.0),
    )


def pairs_of(estimator: str) -> int:
    pairs = constants.ALL_PAIRS, constants.DISTINCT_PAIRS, constants.RING_PAIRS
    return choice(
        "estimator", estimator, dict(zip(("biased", "unbiased", "linear"), pairs, strict=True))
    )


def layer_kernel(width: int, kernel: object, *keywords: Any) -> tuple[Kernel, Tensor | None]:
    """From `kernel=`, or else from the keywords of the papers' Gaussians."""
    if kernel is None:
        described, bandwidth = _gaussians(*keywords), keywords[2]
    elif not isinstance(kernel, KernelChoice):
        raise TypeError(
            f"kernel must be one of dstl_ops.kernels, as in Energy(), but got {kernel!r}"
        )
    elif not all([_is_default(*pair) for pair in zip(keywords, KEYWORD_DEFAULTS, strict=True)]):  # noqa: C419
        raise ValueError(
            "kernel= takes the place of kernel_mul, kernel_num, fix_sigma, detach_bandwidth and "
            "kernel_weights, but came with one of them"
        )
    else:
        described, bandwidth = kernel.describe(width), getattr(kernel, "bandwidth", None)
    return described, bandwidth if isinstance(bandwidth, Tensor) else None


def _is_default(value: object, default: object) -> bool:
    return (
        value is None if default is None else isinstance(value, (int, float)) and value == default
    )


def _gaussians(
    kernel_mul: float,
    kernel_num: int,
    fix_sigma: float | Tensor | None,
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
        constants.GAUSSIAN,
        geometric_scales(multiplier, kernel_num),
        _weights("kernel_weights", kernel_weights, kernel_num, f"kernel_num={kernel_num}"),
        constants.MEAN_BANDWIDTH if fix_sigma is None else _fixed_bandwidth("fix_sigma", fix_sigma),
        fix_sigma is None and not detach_bandwidth,
    )


def geometric_scales(multiplier: float, count: int) -> tuple[float, ...]:
    return tuple([multiplier ** (u - count // 2) for u in range(count)])


def bank(family: int, bandwidth: Any, scales: Any, weights: Any, power: float = 1.0) -> Kernel:
    """One function at several multiples of a bandwidth."""
    scales = tuple([positive("each of scales", x) for x in _numbers("scales", scales)])
    if not 1 <= len(scales) <= MAX_COMPONENTS or max(scales) > MAX_SPAN * min(scales):
        raise ValueError(
            f"scales must be 1 to {MAX_COMPONENTS} numbers that span at most a factor of "
            f"{MAX_SPAN:g}, but got {scales}"
        )
    if isinstance(bandwidth, str):
        named = {"mean": constants.MEAN_BANDWIDTH, "median": constants.MEDIAN_BANDWIDTH}
        code = choice("a bandwidth that is no number", bandwidth, named)
    else:
        code = _fixed_bandwidth("bandwidth", bandwidth)
    weights = _weights("weights", weights, len(scales), f"len(scales)={len(scales)}")
    return Kernel(family, scales, weights, code, False, power)


def _fixed_bandwidth(name: str, value: object) -> float:
    if not isinstance(value, Tensor):
        return positive(name, value)
    if not is_floats(value):
        raise not_floats(**{name: value})
    if value.shape not in ((), (1,)):  # FSDP2 takes no parameter without a dimension
        raise ValueError(
            f"{name} must be a number or a tensor of one, but got the shape "
            f"{list(value.shape)}. Several bandwidths go into a kernel's scales"
        )
    return constants.TENSOR_BANDWIDTH


def _numbers(name: str, given: Any) -> Sequence[Any]:
    if isinstance(given, Tensor) and given.requires_grad:
        raise TypeError(f"{name} get no gradient, but came as a tensor that requires one")
    values = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(values, (list, tuple, range)):
        raise TypeError(f"{name} must be a list of numbers, but got {type(given).__name__}")
    return values


def _weights(name: str, given: Any, length: int, expected: str) -> tuple[float, ...]:
    if given is None:
        return tuple([1.0 for _ in range(length)])  # torch.compile 2.5 cannot repeat a tuple
    values = _numbers(name, given)
    if len(values) != length:
        raise ValueError(f"{name} must have {expected} entries, but got {values}")
    weights = tuple([finite(f"each of {name}", value) for value in values])
    if min(weights) < 0 or max(weights) == 0:
        raise ValueError(f"{name} must be 0 or more and not all 0, but got {values}")
    return weights
