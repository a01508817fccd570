"""From the sums over pairs to the loss and the gradient. See csrc/common/calibration.h."""

import triton.language as tl

from ... import constants as shared
from ..language import block_range, inline, kernel, rows_of, stacked_rows
from .layout import (
    CORAL_LOSS,
    CORAL_UNIT,
    GROUP,
    GROUP_SUMS,
    GROUPS,
    LEAST_CORAL,
    MAX_GROUPS,
    MMD_UNIT,
    NARROWEST,
    NORM,
    ORIGIN,
    RADIAL_PART,
    ROUNDED_TERMS,
    SCALE,
    SUMS,
    TABLE_COLUMNS,
    TOTAL_SCATTER,
    ZERO_OR_NAN,
    field,
    gradient_unit,
    is_idle,
    sum_table,
)
from .pairs.close import NARROW_KERNEL_RATIO
from .prepare.groups import relative_centres
from .products import HALF_ROUNDING, dot, load_operand, operand_rows

PAIRS_CANCELLATION = tl.constexpr(shared.PAIRS_CANCELLATION)
HALF_PRODUCTS_TOLERANCE = tl.constexpr(shared.HALF_PRODUCTS_TOLERANCE)


@kernel
def finish_loss(
    only_if: tl.tensor,
    totals: tl.tensor,
    loss: tl.tensor,
    cancelled: tl.tensor,
    programs: tl.int32,
    is_a_norm: tl.int32,
) -> None:
    if is_idle(only_if):
        return
    mmd, coral, magnitude, _ = sum_table(totals + SUMS, programs)
    mmd = tl.where((is_a_norm != 0) & (mmd < 0), 0.0, mmd)
    coral_loss = tl.load(totals + CORAL_UNIT) * tl.where(coral < 0, 0.0, coral)
    tl.store(totals + CORAL_LOSS, coral_loss)
    tl.store(loss, tl.load(totals + MMD_UNIT) * mmd + coral_loss + tl.load(totals + ZERO_OR_NAN))
    if cancelled is not None:
        least = tl.maximum(tl.load(totals + LEAST_CORAL), magnitude * PAIRS_CANCELLATION)
        tl.store(cancelled, (coral < least).to(tl.int32))


@inline
def from_origin(
    constants: tl.tensor,
    moments: tl.tensor,
    given: tl.tensor,
    i: tl.tensor,
    k: tl.tensor,
    pitch: tl.tensor,
) -> tl.tensor:
    """z − origin, in float64."""
    x = tl.load(rows_of(given, i, pitch) + k).to(tl.float64)
    return (x - tl.load(moments + ORIGIN * pitch + k)) * tl.load(constants + SCALE)


@kernel
def finish_gradient(
    only_if: tl.tensor,
    totals: tl.tensor,
    moments: tl.tensor,
    centres: tl.tensor,
    constants: tl.tensor,
    residuals: tl.tensor,
    given: tl.tensor,
    fields: tl.tensor,
    partial: tl.tensor,
    measures: tl.tensor,
    source_gradient: tl.tensor,
    target_gradient: tl.tensor,
    n: tl.int32,
    m: tl.int32,
    width: tl.tensor,
    pitch: tl.tensor,
    height: tl.tensor,
    is_radial: tl.constexpr,
    rows: tl.constexpr,
    features: tl.constexpr,
) -> None:
    """Completes Σ_j G_ij (r_i − r_j + μ_g(i) − μ_g(j)), of which `partial` holds the term in r_j.

    A program owns a few rows. It also fills a row of `measures`, if `assess_gradient` will follow.
    """
    if is_idle(only_if):
        return
    i, h = block_range(tl.program_id(0), rows), tl.arange(0, MAX_GROUPS)[None, :]
    is_real = i < n + m
    scale, unit = tl.load(constants + SCALE), gradient_unit(totals, constants)
    has_groups = tl.load(constants + GROUPS) > 1

    # The slopes within a row's own group meet no offset, and must leave no rounding error in it.
    sums = -tl.load(field(fields, GROUP_SUMS + h, i[:, None], height))
    is_own = tl.load(field(fields, GROUP, i, height))[:, None] == h
    outside = tl.where(is_own, 0.0, sums)
    of_centres = tl.where(is_own, tl.sum(outside, 1)[:, None], -outside)
    of_residual = tl.sum(sums, 1)[:, None]

    gradient = stacked_rows(source_gradient, target_gradient, i, n, width)
    along_z = tl.full((rows,), 0, tl.float64)
    squares = along_z
    for first in range(0, pitch, features):
        k = first + tl.arange(0, features)[None, :]
        total = tl.load(rows_of(partial, i, pitch) + k)
        if is_radial:
            residual = load_operand(operand_rows(residuals, i, pitch)[:, None] + k, pitch)
            total += of_residual * residual
            if has_groups:
                total = dot(of_centres, relative_centres(centres, k, pitch, scale), total)
        tl.store(gradient + k, total * unit, is_real[:, None] & (k < width))
        if measures is not None:
            wide = total.to(tl.float64)
            along_z += tl.sum(wide * from_origin(constants, moments, given, i, k, pitch), 1)
            squares += tl.sum(wide * wide, 1)

    if measures is not None:
        own = measures + TABLE_COLUMNS * tl.program_id(0)
        tl.store(own, tl.sum(along_z, 0))
        tl.store(own + 1, tl.sum(squares, 0))
        tl.store(own + 2, tl.sum(tl.load(field(fields, ROUNDED_TERMS, i, height)), 0))
        tl.store(own + 3, tl.sum(tl.load(field(fields, NORM, i, height), is_real, 0.0), 0))


@kernel
def assess_gradient(
    only_if: tl.tensor,
    totals: tl.tensor,
    constants: tl.tensor,
    measures: tl.tensor,
    cancelled: tl.tensor,
    programs: tl.int32,
    rows: tl.int32,
    is_live: tl.int32,
) -> None:
    """One program finds `radial_part` and, given the flag, `needs_full_products`."""
    if is_idle(only_if):
        return
    along_z, square, rounded_terms, norms = sum_table(measures, programs)
    scatter = tl.load(constants + TOTAL_SCATTER)
    per_scatter = tl.where((is_live != 0) & (scatter > 0), 1 / scatter.to(tl.float64), 0.0)
    of_coral = 4 * tl.load(totals + CORAL_LOSS) * tl.load(constants + SCALE)
    radial = (along_z * gradient_unit(totals, constants) - of_coral) * per_scatter
    tl.store(constants + RADIAL_PART, radial)

    if cancelled is not None:
        # Both operands are rounded, and so are those of the distances that G comes from.
        error = 2 * tl.sqrt(rounded_terms) * HALF_ROUNDING
        final_norm = tl.sqrt(square - along_z * along_z * per_scatter)
        is_accurate = error <= final_norm * HALF_PRODUCTS_TOLERANCE
        is_wide = 2 * norms / rows <= tl.load(constants + NARROWEST) * NARROW_KERNEL_RATIO
        tl.store(cancelled, 1, (is_accurate & is_wide) == 0)


@kernel
def remove_radial_part(
    only_if: tl.tensor,
    moments: tl.tensor,
    constants: tl.tensor,
    given: tl.tensor,
    source_gradient: tl.tensor,
    target_gradient: tl.tensor,
    n: tl.int32,
    m: tl.int32,
    width: tl.tensor,
    pitch: tl.tensor,
    rows: tl.constexpr,
    features: tl.constexpr,
) -> None:
    """With a live bandwidth the MMD ignores the scale of z, so no gradient may lie along z."""
    if is_idle(only_if):
        return
    i = block_range(tl.program_id(0), rows)
    gradient = stacked_rows(source_gradient, target_gradient, i, n, width)
    for first in range(0, pitch, features):
        k = first + tl.arange(0, features)[None, :]
        is_real = (i < n + m)[:, None] & (k < width)
        part = tl.load(constants + RADIAL_PART) * from_origin(
            constants, moments, given, i, k, pitch
        )
        tl.store(gradient + k, tl.load(gradient + k, is_real) - part, is_real)
