"""The families of kernels, as in csrc/common/kernels.h.

A family gives f and −f′ at u = distance · rate. Those two come apart so that constant factors can
go into the scalar. To add a family, define its function and name it in `evaluate_term`.
"""

import math

import triton.language as tl

from ... import constants as shared
from ..language import inline
from .layout import COMPONENT_TABLE, COMPONENTS, OFFSET, POWER

GAUSSIAN, LAPLACE = map(tl.constexpr, (shared.GAUSSIAN, shared.LAPLACE))
RATIONAL_QUADRATIC = tl.constexpr(shared.RATIONAL_QUADRATIC)
ENERGY, POLYNOMIAL = map(tl.constexpr, (shared.ENERGY, shared.POLYNOMIAL))
NO_FAMILY = tl.constexpr(-1)  # for CORAL alone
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
def evaluate_kernel(
    distance: tl.tensor, constants: tl.tensor, family: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """One layer's K, and its slope in the layer's gradient unit."""
    power, offset = tl.load(constants + POWER), tl.load(constants + OFFSET)
    value = tl.full(distance.shape, 0, distance.dtype)
    slope = value
    component = constants + COMPONENT_TABLE
    for _ in range(tl.load(constants + COMPONENTS).to(tl.int32)):
        rate = tl.load(component)
        term, term_slope = evaluate_term(distance, rate, power, offset, family)
        value += term * tl.load(component + 1)
        slope += term_slope * tl.load(component + 2)
        component += 3
    if family != ENERGY and family != POLYNOMIAL:
        # Equal rows must add exactly nothing. The rounded weights may miss a sum of 1, and a large
        # slope would leave its rounding error in the gradient, although r_i − r_j is 0.
        value, slope = tl.where(distance == 0, 1.0, value), tl.where(distance == 0, 0.0, slope)
    return value, slope
