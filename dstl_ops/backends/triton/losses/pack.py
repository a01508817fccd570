"""The second launch of a layer: its operands, and the constants of the later kernels.

A program owns a tile of rows. The operands are padded with zeros and have the dtype of the
arithmetic, so the later kernels are the same for every input.
"""

import triton.language as tl

from ..language import block_range, from_bits, kernel, load_wide, stacked_rows, sum_columns
from .calibration import (
    SCATTER,
    TRACES,
    ZERO_OR_NAN,
    build_components,
    find_units,
    is_idle,
    saturate,
    scale_for,
)
from .weights import BAD, write_class_weights, write_domain_weights

# A row's entries in `row_constants`: ‖z‖², and the CoralRow of csrc/common/pair.h.
NORM, WEIGHT, FRACTION, GAP_PROJECTION, ROW_CONSTANTS = map(tl.constexpr, range(5))


@kernel
def pack(
    only_if: tl.tensor,
    totals: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    means: tl.tensor,
    moments: tl.tensor,
    tally: tl.tensor,
    labels: tl.tensor,
    probabilities: tl.tensor,
    table: tl.tensor,
    z: tl.tensor,
    given: tl.tensor,
    row_constants: tl.tensor,
    weights: tl.tensor,
    constants: tl.tensor,
    n: tl.int32,
    m: tl.int32,
    width: tl.tensor,
    pitch: tl.tensor,
    classes: tl.int32,
    feature_blocks: tl.int32,
    weighting: tl.int32,
    pairs: tl.int32,
    components: tl.int32,
    first_scale: tl.int64,
    ratio: tl.int64,
    fixed_bandwidth: tl.int64,
    mmd_factor: tl.int64,
    coral_factor: tl.int64,
    tile: tl.constexpr,
    features: tl.constexpr,
) -> None:
    """`given` receives the caller's own rows, whose differences do not cancel."""
    if is_idle(only_if):
        return
    dtype: tl.constexpr = z.dtype.element_ty
    source_rows, target_rows = n.to(tl.float64), m.to(tl.float64)
    rows = source_rows + target_rows
    source_scatter, target_scatter, gap = sum_columns(moments, feature_blocks)
    # CORAL alone centres each domain on its own mean, which closes the gap.
    gap = tl.where(components > 0, gap, 0.0)
    scatter = source_scatter + target_scatter + gap * source_rows * target_rows / rows
    scale = scale_for(scatter / rows, dtype)
    square = scale * scale

    i = block_range(tl.program_id(0), tile)
    own = stacked_rows(source, target, i, n, width)
    norm = tl.full((tile,), 0, tl.float64)
    along_gap = norm
    for first in range(0, pitch, features):
        k = first + tl.arange(0, features)[None, :]
        is_real = (i < n + m)[:, None] & (k < width)
        x = load_wide(own + k, is_real)
        source_mean = tl.load(means + k, k < width, 0.0)
        target_mean = tl.load(means + width + k, k < width, 0.0)
        pooled = source_mean + (target_mean - source_mean) * (target_rows / rows)
        centre = tl.where(
            components > 0, pooled, tl.where((i < n)[:, None], source_mean, target_mean)
        )
        centred = tl.where(is_real, (x.to(tl.float64) - centre) * scale, 0.0).to(dtype)
        tl.store(z + i[:, None] * pitch + k, centred)
        if given is not None:
            tl.store(given + i[:, None] * pitch + k, x)
        # In float64, since an error in a norm would enter every distance of that row alike.
        wide = centred.to(tl.float64)
        norm += tl.sum(wide * wide, 1)
        along_gap += tl.sum(wide * (source_mean - target_mean), 1)

    weight = tl.where(i < n, 1 / (source_rows - 1), -1 / (target_rows - 1))
    fraction = tl.where(components > 0, tl.where(i < n, target_rows, -source_rows) / rows, 0.0)
    gap_projection = tl.where(components > 0, along_gap * scale - fraction * gap * square / 2, 0.0)
    own_constants = row_constants + ROW_CONSTANTS * i
    tl.store(own_constants + NORM, norm)
    tl.store(own_constants + WEIGHT, tl.where(i < n + m, weight, 0.0))
    tl.store(own_constants + FRACTION, fraction)
    tl.store(own_constants + GAP_PROJECTION, gap_projection)

    mmd_unit = from_bits(mmd_factor)
    zero_or_nan = scatter * 0
    if tally is not None:
        zero_or_nan += tl.load(tally + BAD)
        mmd_unit /= write_class_weights(
            weights, tally, labels, probabilities, i[:, None], n, m, classes, weighting
        )
    elif weights is not None:
        write_domain_weights(weights, i[:, None], n, m, pairs)

    if tl.program_id(0) == 0:
        tl.store(
            totals + ZERO_OR_NAN, zero_or_nan, zero_or_nan != 0
        )  # keeps an earlier layer's NaN
        tl.store(constants + SCATTER, scatter * square)
        source_trace = source_scatter * square / (source_rows - 1)
        target_trace = target_scatter * square / (target_rows - 1)
        tl.store(totals + TRACES, source_trace * source_trace + target_trace * target_trace)

        fixed = from_bits(fixed_bandwidth)
        bandwidth = tl.where(fixed > 0, fixed * square, 2 * scatter * square / (rows - 1))
        # When all rows are equal K is constant.
        inverse = tl.where(scatter > 0, saturate(1 / bandwidth, tl.float64), 0.0)
        mmd_slope = find_units(totals, constants, mmd_unit, from_bits(coral_factor), scale, inverse)
        build_components(
            constants,
            table,
            components,
            from_bits(first_scale),
            from_bits(ratio),
            inverse,
            mmd_slope,
        )
