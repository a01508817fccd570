"""The constants of the inner loops, and the way back from sums to the loss.

This is csrc/common/calibration.h in Triton. The kernels work on z = scale · (x − centre), whose
rows have a norm near 1, and on kernels that are 1 at distance 0. The real magnitude of the input
stays in float64 units that multiply the results at the end.
"""

import triton.language as tl

from ...constants import COVARIANCES_CANCELLATION, PAIRS_CANCELLATION
from ..language import inline, kernel, sum_columns

_PAIRS_LIMIT, _COVARIANCES_LIMIT = map(tl.constexpr, (PAIRS_CANCELLATION, COVARIANCES_CANCELLATION))

# A pass's `totals`, float64 and zeroed. The first is NaN if the input is unusable. From SUMS on,
# each program that sums pairs has a row of three: MMD, CORAL, and CORAL if nothing cancelled.
ZERO_OR_NAN, MMD_UNIT, CORAL_UNIT, TRACES, CORAL_LOSS, CANCELLED, SUMS = map(tl.constexpr, range(7))

# A layer's `constants`, in the dtype of the arithmetic. From COMPONENTS on, each component has a
# row of three: its rate, its factor in K, and its factor in the slope G.
SCALE, SCATTER, NARROWEST, GRADIENT_UNIT, CORAL_SLOPE, COMPONENTS = map(tl.constexpr, range(6))


@inline
def is_idle(only_if: tl.tensor) -> tl.tensor:
    """Whether this is a retry, and the first pass did not cancel."""
    idle = tl.full((), 0, tl.int1)
    if only_if is not None:
        idle = tl.load(only_if) == 0
    return idle


@inline
def saturate(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """An infinite factor would turn an exact zero into NaN."""
    limit = tl.full((), 1.79e308 if dtype == tl.float64 else 3.4e38, tl.float64)
    return tl.minimum(tl.maximum(value, -limit), limit).to(dtype)


@inline
def scale_for(mean_square: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A power of two, so that scaling rounds nothing."""
    limit: tl.constexpr = 500 if dtype == tl.float64 else 120
    exponent = (mean_square.to(tl.int64, bitcast=True) >> 52 & 2047) - 1022
    power = tl.where(mean_square > 0, tl.minimum(tl.maximum(-exponent // 2, -limit), limit), 0)
    return (power + 1023 << 52).to(tl.float64, bitcast=True)


@inline
def build_components(
    constants: tl.tensor,
    table: tl.tensor,
    count: tl.tensor,
    first_scale: tl.tensor,
    ratio: tl.tensor,
    inverse: tl.tensor,
    slope_factor: tl.tensor,
) -> None:
    """`inverse` is 1 / bandwidth for rows of z. See `Components` for the other arguments."""
    dtype: tl.constexpr = constants.dtype.element_ty
    scale, least, weight = first_scale, first_scale, 1 / count.to(tl.float64)
    for u in range(count):
        if table is not None:
            scale, weight = tl.load(table + 2 * u), tl.load(table + 2 * u + 1)
        component = constants + COMPONENTS + 3 * u
        tl.store(component, saturate(inverse / scale, dtype))
        tl.store(component + 1, weight)
        tl.store(component + 2, weight / scale * slope_factor)
        least = tl.minimum(least, scale)
        scale *= ratio
    tl.store(constants + NARROWEST, saturate(least / inverse, dtype))


@inline
def find_units(
    totals: tl.tensor,
    constants: tl.tensor,
    mmd_unit: tl.tensor,
    coral_factor: tl.tensor,
    scale: tl.tensor,
    inverse: tl.tensor,
) -> tl.tensor:
    """MMD and CORAL add into one matrix of slopes, in the larger unit. Returns the MMD's factor."""
    square = scale * scale
    coral_gradient = -4 * coral_factor / square / scale
    mmd_gradient = saturate(-4 * mmd_unit * scale * inverse, tl.float64)
    unit = tl.maximum(tl.abs(mmd_gradient), tl.abs(coral_gradient))
    tl.store(totals + MMD_UNIT, mmd_unit)
    tl.store(totals + CORAL_UNIT, coral_factor / square / square)
    tl.store(constants + SCALE, scale)
    tl.store(constants + GRADIENT_UNIT, saturate(unit, constants.dtype.element_ty))
    tl.store(constants + CORAL_SLOPE, tl.where(unit > 0, coral_gradient / unit, 0.0))
    return tl.where(unit > 0, mmd_gradient / unit, 0.0)


@inline
def gaussian(u: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A family of kernels: f(u) and −f′(u), where u is squared distance over bandwidth."""
    value = tl.exp(-u)
    return value, value


@inline
def evaluate_kernel(
    distance: tl.tensor, constants: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """K and ∂K/∂D. K(0) is exactly 1, so that equal rows give a loss of exactly 0."""
    value = tl.full(distance.shape, 0, distance.dtype)
    slope = value
    for u in range(count):
        component = constants + COMPONENTS + 3 * u
        term, term_slope = gaussian(distance * tl.load(component))
        value += term * tl.load(component + 1)
        slope += term_slope * tl.load(component + 2)
    return tl.where(distance == 0, 1.0, value), slope


@inline
def gradient_unit(totals: tl.tensor, constants: tl.tensor) -> tl.tensor:
    """Raising would make the host wait, so bad input turns this unit, and all gradients, NaN."""
    return tl.load(constants + GRADIENT_UNIT) + tl.load(totals + ZERO_OR_NAN).to(
        constants.dtype.element_ty
    )


@inline
def add_sum(totals: tl.tensor, program: tl.tensor, column: tl.constexpr, value: tl.tensor) -> None:
    own = totals + SUMS + 3 * program + column
    tl.store(own, tl.load(own) + value.to(tl.float64))


@inline
def write_loss(value: tl.tensor, totals: tl.tensor, sums: tl.tensor, is_signed: tl.tensor) -> None:
    mmd, coral, magnitude = sum_columns(totals + SUMS, sums)
    mmd = tl.where(is_signed != 0, mmd, tl.maximum(mmd, 0.0))
    coral_loss = tl.load(totals + CORAL_UNIT) * tl.maximum(coral, 0.0)
    tl.store(totals + CORAL_LOSS, coral_loss)
    tl.store(value, tl.load(totals + MMD_UNIT) * mmd + coral_loss + tl.load(totals + ZERO_OR_NAN))
    # Only the sum over pairs finds a magnitude.
    least = tl.where(
        magnitude > 0, magnitude * _PAIRS_LIMIT, tl.load(totals + TRACES) * _COVARIANCES_LIMIT
    )
    tl.store(totals + CANCELLED, tl.where(coral < least, 1.0, 0.0))


@kernel
def finish_loss(
    only_if: tl.tensor,
    totals: tl.tensor,
    value: tl.tensor,
    sums: tl.int32,
    is_signed: tl.int32,
) -> None:
    if is_idle(only_if):
        return
    write_loss(value, totals, sums, is_signed)
