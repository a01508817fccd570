"""The families of kernels, as in csrc/common/kernels.h.

A family gives f and −f′ at u = distance · rate. Those two come apart so that constant factors can
go into the scalar. To add a family, define its function and name it in `evaluate_term`.
"""

import math
from functools import cache

import torch
import triton.language as tl
from torch import Tensor

from ... import constants as shared
from ...interface import Kernel
from ..language import inline, saturate

GAUSSIAN, LAPLACE = map(tl.constexpr, (shared.GAUSSIAN, shared.LAPLACE))
RATIONAL_QUADRATIC = tl.constexpr(shared.RATIONAL_QUADRATIC)
ENERGY, POLYNOMIAL = map(tl.constexpr, (shared.ENERGY, shared.POLYNOMIAL))
LOG2_E = tl.constexpr(math.log2(math.e))


@inline
def gaussian(distance: tl.tensor, rate: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """exp(−u)"""
    value = tl.exp2(distance * (rate * tl.full((), -LOG2_E, rate.dtype)))
    return value, value


@inline
def energy(distance: tl.tensor, rate: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """−√u. Rows that coincide get the slope 0 in place of an infinite one."""
    most = tl.full((), 1e307 if rate.dtype == tl.float64 else 1e37, rate.dtype)
    u = tl.minimum(distance * rate, most)
    inverse_root = tl.where(u > 1 / most, tl.rsqrt(u), 0.0)
    return -u * inverse_root, 0.5 * inverse_root


@inline
def laplace(distance: tl.tensor, rate: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """exp(−√u)"""
    exponent, slope = energy(distance, rate)
    value = tl.exp(exponent)
    return value, value * slope


@inline
def rational_quadratic(
    distance: tl.tensor, rate: tl.tensor, power: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """(1 + u / power)^−power"""
    most = tl.full((), 1e307 if rate.dtype == tl.float64 else 1e37, rate.dtype)
    x = tl.minimum(distance * rate * (1 / power), most)
    base = 1 + x
    inverse = 1 / base
    value = inverse
    if power != 1:
        # A large power magnifies the rounding of 1 + x, so the second term puts that back.
        value = tl.exp(-power * (tl.log(base) + (x - (base - 1)) * inverse))
    return value, value * inverse


@inline
def polynomial(
    distance: tl.tensor, rate: tl.tensor, power: tl.tensor, offset: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """(x · y / bandwidth + offset)^power. It is not radial, and its "distance" is −2 x · y."""
    base = distance * (-0.5 * rate) + offset
    lower = tl.full(base.shape, 1, base.dtype)
    for _ in range(1, power.to(tl.int32)):
        lower *= base
    return lower * base, lower * (0.5 * power)


@inline
def evaluate_term(
    distance: tl.tensor, rate: tl.tensor, power: tl.tensor, offset: tl.tensor, family: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if family == GAUSSIAN:
        term, term_slope = gaussian(distance, rate)
    elif family == LAPLACE:
        term, term_slope = laplace(distance, rate)
    elif family == RATIONAL_QUADRATIC:
        term, term_slope = rational_quadratic(distance, rate, power)
    elif family == ENERGY:
        term, term_slope = energy(distance, rate)
    else:
        term, term_slope = polynomial(distance, rate, power, offset)
    return term, term_slope


@inline
def evaluate_component(
    distance: tl.tensor, component: tl.tensor, inverse_bandwidth: tl.tensor, family: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """f and −f′ for one row of `component_table`."""
    rate = saturate(tl.load(component) * inverse_bandwidth, distance.dtype)
    power, offset = tl.load(component + 3).to(rate.dtype), tl.load(component + 4).to(rate.dtype)
    return evaluate_term(distance, rate, power, offset, family)


@inline
def evaluate_kernel(
    distance: tl.tensor,
    table: tl.tensor,
    components: tl.tensor,
    inverse_bandwidth: tl.tensor,
    family: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """One layer's K, and its slope in multiples of the inverse bandwidth."""
    value = tl.full(distance.shape, 0, distance.dtype)
    slope = value
    for u in range(components):
        term, term_slope = evaluate_component(distance, table + 5 * u, inverse_bandwidth, family)
        value += term * tl.load(table + 5 * u + 1).to(value.dtype)
        slope += term_slope * tl.load(table + 5 * u + 2).to(value.dtype)
    if family != POLYNOMIAL:
        # Equal rows add only rounding to the gradient, and their slope could dwarf all others.
        slope = tl.where(distance == 0, 0.0, slope)
    return value, slope


def component_table(spec: Kernel, device: torch.device) -> Tensor:
    """A row for each scale, copied in each call.

    Under mode="reduce-overhead", torch raises if a call keeps memory that it took on the device.
    """
    table = _table_on_host(
        spec.scales, spec.weights, spec.power, spec.offset, device.type == "cuda"
    )
    return table.to(device, non_blocking=True)


@cache
def _table_on_host(
    scales: tuple[float, ...],
    weights: tuple[float, ...],
    power: float,
    offset: float,
    is_pinned: bool,
) -> Tensor:
    """It is kept for good, since a CUDA graph may hold its address. A graph copies only from pinned
    memory.
    """
    shares = [weight / sum(weights) for weight in weights]
    rows = [
        (1 / x, share, share / x, power, offset) for x, share in zip(scales, shares, strict=True)
    ]
    return torch.tensor(rows, dtype=torch.float64, device="cpu", pin_memory=is_pinned)
