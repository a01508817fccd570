"""The third launch of a layer: everything that later kernels need of each row."""

import triton.language as tl

from ...language import block_range, inline, kernel, load_wide, rows_of, stacked_rows
from ..layout import (
    CENTRE_DISTANCES,
    CLOSE_LIMIT,
    CORAL_WEIGHT,
    GROUP,
    GROUP_OFFSETS,
    GROUP_SUMS,
    GROUPS,
    MAX_GROUPS,
    NORM,
    ROUNDED_TERMS,
    SCALE,
    field,
    is_idle,
)
from ..pairs.close import close_limit
from ..products import HALF_SCALE, dot, operand_rows, store_operand
from .groups import nearest_centre, relative_centres
from .weights import check_probabilities, covariance_weight, write_class_weights, write_thin_weights


@inline
def write_group_fields(
    fields: tl.tensor,
    constants: tl.tensor,
    i: tl.tensor,
    height: tl.tensor,
    group: tl.tensor,
    along_centres: tl.tensor,
) -> None:
    """`along_centres` is r_i · (μ_h − μ_0) for each group h."""
    h = tl.arange(0, MAX_GROUPS)[None, :]
    along_own = tl.sum(tl.where(h == group[:, None], along_centres, 0.0), 1)[:, None]
    between = tl.load(constants + CENTRE_DISTANCES + group[:, None] * MAX_GROUPS + h)
    offsets = 2 * (along_own - along_centres) + 0.5 * between
    tl.store(field(fields, GROUP, i, height), group)
    tl.store(field(fields, GROUP_OFFSETS + h, i[:, None], height), offsets)
    tl.store(field(fields, GROUP_SUMS + h, i[:, None], height), 0.0)


@kernel
def pack(
    only_if: tl.tensor,
    totals: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    centres: tl.tensor,
    constants: tl.tensor,
    residuals: tl.tensor,
    given: tl.tensor,
    fields: tl.tensor,
    partial: tl.tensor,
    weights: tl.tensor,
    row_weights: tl.tensor,
    tally: tl.tensor,
    labels: tl.tensor,
    probabilities: tl.tensor,
    n: tl.int32,
    m: tl.int32,
    width: tl.tensor,
    pitch: tl.tensor,
    height: tl.tensor,
    classes: tl.int32,
    weighting: tl.int32,
    has_coral: tl.constexpr,
    expects_probabilities: tl.constexpr,
    is_rounded: tl.constexpr,
    columns: tl.constexpr,
    rows: tl.constexpr,
    features: tl.constexpr,
) -> None:
    """A program owns a few rows. It reads them once to find their groups, and again to centre them.

    Its results are padded and have the dtype of the arithmetic, so the sums over pairs need no
    masks and are the same for every input. A buffer that the pass will not use is None.
    """
    if is_idle(only_if):
        return
    dtype: tl.constexpr = constants.dtype.element_ty
    scale, has_groups = tl.load(constants + SCALE), tl.load(constants + GROUPS) > 1
    i = block_range(tl.program_id(0), rows)
    own, is_real = stacked_rows(source, target, i, n, width), (i < n + m)[:, None]

    group = tl.full((rows,), 0, tl.int32)
    if has_coral:
        group = (i >= n).to(tl.int32)
    elif has_groups:
        group = nearest_centre(constants, centres, own, is_real, width, pitch, scale, features)

    # The norm is summed in float64, since its error would enter every distance of its row alike.
    norm = tl.full((rows,), 0, tl.float64)
    along_centres = tl.full((rows, MAX_GROUPS), 0, dtype)
    for first in range(0, pitch, features):
        k = first + tl.arange(0, features)[None, :]
        x = load_wide(own + k, is_real & (k < width))
        centre = tl.load(rows_of(centres, group, pitch) + k)
        residual = tl.where(is_real, (x.to(tl.float64) - centre) * scale, 0.0).to(dtype)
        store_operand(operand_rows(residuals, i, pitch)[:, None] + k, residual, pitch)
        if given is not None:
            tl.store(rows_of(given, i, pitch) + k, x)
        if partial is not None:
            tl.store(rows_of(partial, i, pitch) + k, 0.0)
        if is_rounded:  # a distance is then exactly that between two rounded rows
            residual = (residual * HALF_SCALE).to(tl.float16).to(dtype) * (1 / HALF_SCALE)
        wide = residual.to(tl.float64)
        norm += tl.sum(wide * wide, 1)
        if has_groups:
            relative = tl.trans(relative_centres(centres, k, pitch, scale))
            along_centres = dot(residual, relative, along_centres)

    if fields is not None:
        # A norm of 1 keeps the padding from being close to other rows.
        tl.store(field(fields, NORM, i, height), tl.where(i < n + m, norm, 1.0))
        if given is not None:
            limit = close_limit(norm, constants, pitch, residuals.dtype.element_ty == tl.float16)
            tl.store(field(fields, CLOSE_LIMIT, i, height), limit)
        tl.store(field(fields, ROUNDED_TERMS, i, height), 0.0)
        write_group_fields(fields, constants, i, height, group, along_centres)
        if has_coral:
            tl.store(field(fields, CORAL_WEIGHT, i, height), covariance_weight(i, n, m))
    if expects_probabilities:
        check_probabilities(totals, own, i < n + m, width)
    if tally is not None:
        write_class_weights(
            weights, tally, labels, probabilities, i, n, m, classes, weighting, columns
        )
    elif weights is not None:
        write_thin_weights(totals, weights, row_weights, i, n, m, columns)
