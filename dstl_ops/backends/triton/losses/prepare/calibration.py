"""The second launch of a layer: its constants and units, as in csrc/common/calibration.h."""

import triton.language as tl

from .... import constants as shared
from ...language import add_to, from_bits, inline, kernel, saturate, stacked_rows
from ..families import ENERGY, NO_FAMILY, POLYNOMIAL, evaluate_kernel
from ..layout import (
    COMPONENT_TABLE,
    COMPONENTS,
    CORAL_SLOPE,
    CORAL_UNIT,
    COVARIANCE_UNIT,
    ENERGY_UNIT,
    GRADIENT_UNIT,
    GREATEST,
    KERNEL_AT_MEAN,
    KERNEL_AT_ZERO,
    LEAST,
    LEAST_CORAL,
    MAX_GROUPS,
    MEAN,
    MMD_UNIT,
    NARROWEST,
    OFFSET,
    ORIGIN,
    POWER,
    SCALE,
    SCATTER,
    SHIFT,
    TOTAL_SCATTER,
    ZERO_OR_NAN,
    is_idle,
)
from .groups import choose_pivots, write_centres
from .weights import class_divisor

MAX_COMPONENTS = tl.constexpr(shared.MAX_COMPONENTS)
MIN_SHIFTED_KERNEL = tl.constexpr(shared.MIN_SHIFTED_KERNEL)
MAX_CORAL_GAP = tl.constexpr(shared.MAX_CORAL_GAP)
COVARIANCES_CANCELLATION = tl.constexpr(shared.COVARIANCES_CANCELLATION)

# What the sums take from K. K(0) is exact for equal rows, but may bury the other pairs where the
# diagonal is left out. A permutation test takes K at the mean distance, which keeps its sums small.
SHIFT_BY_ZERO, SHIFT_UNLESS_NARROW = map(tl.constexpr, range(2))
COMPONENTS_PER_LAUNCH = tl.constexpr(8)


@kernel
def write_components(
    table: tl.tensor,
    first: tl.int32,
    s0: tl.int64, s1: tl.int64, s2: tl.int64, s3: tl.int64,
    s4: tl.int64, s5: tl.int64, s6: tl.int64, s7: tl.int64,
    w0: tl.int64, w1: tl.int64, w2: tl.int64, w3: tl.int64,
    w4: tl.int64, w5: tl.int64, w6: tl.int64, w7: tl.int64,
) -> None:  # fmt: skip
    """Scales and weights travel as arguments, since a copy from the host cannot be captured."""
    u = tl.arange(0, COMPONENTS_PER_LAUNCH)
    own = table + 2 * (first + u)
    tl.store(own, from_bits(select(u, s0, s1, s2, s3, s4, s5, s6, s7)))
    tl.store(own + 1, from_bits(select(u, w0, w1, w2, w3, w4, w5, w6, w7)))


@inline
def select(
    index: tl.tensor,
    a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor,
    e: tl.tensor, f: tl.tensor, g: tl.tensor, h: tl.tensor,
) -> tl.tensor:  # fmt: skip
    low = tl.where(index < 2, tl.where(index < 1, a, b), tl.where(index < 3, c, d))
    high = tl.where(index < 6, tl.where(index < 5, e, f), tl.where(index < 7, g, h))
    return tl.where(index < 4, low, high)


@inline
def of_domains(at: tl.tensor, pitch: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(at, mask, 0.0), tl.load(at + pitch, mask, 0.0)


@inline
def sum_moments(
    moments: tl.tensor, pitch: tl.tensor, target_fraction: tl.tensor, family: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Each domain's scatter, the squared gap of their means, ‖mean‖², and the widest spread.

    No entry of a residual is larger than that spread. This also writes the origin.
    """
    zeros = tl.full((256,), 0, tl.float64)
    source_scatter, target_scatter, gap, mean_square, spread = zeros, zeros, zeros, zeros, zeros
    for first in range(0, pitch, 256):
        k = first + tl.arange(0, 256)
        own, is_real = moments + k, k < pitch
        in_source, in_target = of_domains(own + SCATTER * pitch, pitch, is_real)
        source_scatter += in_source
        target_scatter += in_target

        source_mean, target_mean = of_domains(own + MEAN * pitch, pitch, is_real)
        mean = source_mean + (target_mean - source_mean) * target_fraction
        gap += (target_mean - source_mean) * (target_mean - source_mean)
        mean_square += mean * mean
        tl.store(own + ORIGIN * pitch, zeros if family == POLYNOMIAL else mean, is_real)

        source_least, target_least = of_domains(own + LEAST * pitch, pitch, is_real)
        source_most, target_most = of_domains(own + GREATEST * pitch, pitch, is_real)
        least, most = tl.minimum(source_least, target_least), tl.maximum(source_most, target_most)
        if family == NO_FAMILY:
            widest = tl.maximum(source_most - source_least, target_most - target_least)
        elif family == POLYNOMIAL:
            widest = tl.maximum(most, -least)
        else:
            widest = most - least
        spread = tl.maximum(spread, widest)
    return (
        tl.sum(source_scatter, 0),
        tl.sum(target_scatter, 0),
        tl.sum(gap, 0),
        tl.sum(mean_square, 0),
        tl.max(spread, 0),
    )


@inline
def scale_for(spread: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The power of two that brings the spread below 1. Scaling by it rounds nothing."""
    limit: tl.constexpr = 500 if dtype == tl.float64 else 120
    exponent = (spread.to(tl.int64, bitcast=True) >> 52 & 2047) - 1022
    power = tl.where(spread > 0, tl.minimum(tl.maximum(-exponent, -500), limit), 0)
    return (power + 1023 << 52).to(tl.float64, bitcast=True)


@inline
def build_components(
    constants: tl.tensor,
    table: tl.tensor,
    count: tl.tensor,
    first_scale: tl.tensor,
    log2_ratio: tl.tensor,
    inverse: tl.tensor,
    slope_factor: tl.tensor,
) -> tl.tensor:
    """Returns the least scale. Without a table the scales are geometric, and equally weighted."""
    u = tl.arange(0, MAX_COMPONENTS)
    is_real = u < count
    if table is None:
        scale, weight = first_scale * tl.exp2(u * log2_ratio), 1 / count.to(tl.float64)
    else:
        scale, weight = tl.load(table + 2 * u, is_real), tl.load(table + 2 * u + 1, is_real)
    component = constants + COMPONENT_TABLE + 3 * u
    tl.store(component, saturate(inverse / scale, constants.dtype.element_ty), is_real)
    tl.store(component + 1, weight, is_real)
    tl.store(component + 2, weight / scale * slope_factor, is_real)
    tl.store(constants + COMPONENTS, count)
    return tl.min(tl.where(is_real, scale, float("inf")), 0)


@inline
def times_earlier_layers(total: tl.tensor, factor: tl.tensor, layer: tl.tensor) -> tl.tensor:
    """Keeps a product over the layers so far, and returns it."""
    so_far = factor * tl.where(layer > 0, tl.load(total), 1.0)
    tl.debug_barrier()  # every thread has read it before one writes
    tl.store(total, so_far)
    return so_far


@inline
def choose_shift(
    totals: tl.tensor,
    constants: tl.tensor,
    mean_distance: tl.tensor,
    layer: tl.tensor,
    rule: tl.tensor,
    family: tl.constexpr,
) -> None:
    """Pair weights sum to zero, so a constant may be taken from K. The last layer's stands."""
    own, _ = evaluate_kernel(mean_distance.to(constants.dtype.element_ty), constants, family)
    own_at_zero: tl.constexpr = 1.0 if family != ENERGY and family != POLYNOMIAL else 0.0
    at_mean = times_earlier_layers(totals + KERNEL_AT_MEAN, own, layer)
    at_zero = times_earlier_layers(totals + KERNEL_AT_ZERO, own_at_zero, layer)
    would_bury = (rule == SHIFT_UNLESS_NARROW) & (at_mean < MIN_SHIFTED_KERNEL)
    shift = tl.where(would_bury, 0.0, at_zero)
    tl.store(totals + SHIFT, shift)


@kernel
def calibrate(
    only_if: tl.tensor,
    totals: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    moments: tl.tensor,
    centres: tl.tensor,
    constants: tl.tensor,
    tally: tl.tensor,
    bandwidths: tl.tensor,
    table: tl.tensor,
    n: tl.int32,
    m: tl.int32,
    width: tl.tensor,
    pitch: tl.tensor,
    classes: tl.int32,
    weighting: tl.int32,
    layer: tl.int32,
    shift_rule: tl.int32,
    by_covariances: tl.int32,
    components: tl.int32,
    first_scale: tl.int64,
    log2_ratio: tl.int64,
    fixed_bandwidth: tl.int64,
    power: tl.int64,
    offset: tl.int64,
    mmd_factor: tl.int64,
    coral_factor: tl.int64,
    family: tl.constexpr,
    has_coral: tl.constexpr,
    features: tl.constexpr,
) -> None:
    """One program, which works in float64. The 64-bit arguments are the bits of such numbers."""
    if is_idle(only_if):
        return
    dtype: tl.constexpr = constants.dtype.element_ty
    source_rows, target_rows = n.to(tl.float64), m.to(tl.float64)
    rows = source_rows + target_rows
    source_scatter, target_scatter, gap, mean_square, spread = sum_moments(
        moments, pitch, target_rows / rows, family
    )
    scale = scale_for(spread, dtype)
    square = scale * scale
    within = (source_scatter + target_scatter) * square
    gap *= 0.0 if family == NO_FAMILY else square  # CORAL alone never sees the gap
    scatter = within + gap * source_rows * target_rows / rows
    mean_distance = 2 * scatter / (rows - 1)
    if family == POLYNOMIAL:
        scatter += rows * mean_square * square
        mean_distance = -2 * mean_square * square
    tl.store(constants + SCALE, scale)
    tl.store(constants + TOTAL_SCATTER, scatter)

    fixed = from_bits(fixed_bandwidth) if bandwidths is None else tl.load(bandwidths + layer)
    add_to(totals + ZERO_OR_NAN, tl.where(fixed < 0, float("nan"), scatter * 0 + fixed * 0))
    bandwidth = tl.where(fixed > 0, fixed * square, mean_distance)
    # When all rows are equal, K is constant.
    inverse = tl.where(scatter > 0, saturate(1 / bandwidth, tl.float64), 0.0)

    # −√D has no bandwidth. It is taken as √b · −√(D / b), which keeps it in range.
    root = tl.where(scatter > 0, tl.sqrt(bandwidth) / scale, 1.0) if family == ENERGY else 1.0
    energy_unit = times_earlier_layers(totals + ENERGY_UNIT, root, layer)
    mmd_unit = from_bits(mmd_factor) * energy_unit
    if tally is not None:
        mmd_unit /= class_divisor(tally, classes, weighting)
    tl.store(totals + MMD_UNIT, mmd_unit)

    # The two terms share one matrix of slopes, so they share a unit: the larger of theirs.
    mmd_gradient = saturate(-4 * mmd_unit * scale * inverse, tl.float64)
    coral_gradient = -4 * from_bits(coral_factor) / square / scale
    unit = tl.maximum(tl.abs(mmd_gradient), tl.abs(coral_gradient))
    # Later layers may add to the energy unit, so `gradient_unit` multiplies by its final value.
    tl.store(constants + GRADIENT_UNIT, saturate(unit / energy_unit, dtype))

    if has_coral:
        tl.store(totals + CORAL_UNIT, from_bits(coral_factor) / square / square)
        tl.store(constants + CORAL_SLOPE, tl.where(unit > 0, coral_gradient / unit, 0.0))
        source_trace = source_scatter * square / (source_rows - 1)
        target_trace = target_scatter * square / (target_rows - 1)
        traces = source_trace * source_trace + target_trace * target_trace
        tl.store(totals + COVARIANCE_UNIT, tl.where(traces > 0, tl.sqrt(traces), 1.0))
        least = tl.where(by_covariances != 0, traces * COVARIANCES_CANCELLATION, 0.0)
        is_too_far = gap > within / rows * MAX_CORAL_GAP
        tl.store(totals + LEAST_CORAL, tl.where(is_too_far, float("inf"), least))

    if family != NO_FAMILY:
        slope_factor = tl.where(unit > 0, mmd_gradient / unit, 0.0)
        least_scale = build_components(
            constants, table, components, from_bits(first_scale), from_bits(log2_ratio),
            inverse, slope_factor,
        )  # fmt: skip
        narrowest = float("inf") if family == ENERGY else least_scale / inverse
        tl.store(constants + NARROWEST, narrowest)
        tl.store(constants + POWER, from_bits(power))
        tl.store(constants + OFFSET, from_bits(offset))
        tl.debug_barrier()  # what follows reads the components and the origin
        choose_shift(totals, constants, mean_distance, layer, shift_rule, family)

    if has_coral:
        groups = tl.full((), 1 if family == NO_FAMILY else 2, tl.int32)
        write_centres(constants, centres, moments, None, groups, width, pitch, scale, features)
    else:
        if family == POLYNOMIAL:
            pivots, groups = tl.full((MAX_GROUPS,), 0, tl.int32), tl.full((), 1, tl.int32)
        else:
            pivots, groups = choose_pivots(source, target, moments, n, m, width, pitch, scale)
        chosen = stacked_rows(source, target, pivots, n, width)
        write_centres(constants, centres, moments, chosen, groups, width, pitch, scale, features)
