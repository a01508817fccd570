"""The sum over all pairs, with its gradient, in 3N²d operations.

The matrix of slopes G is symmetric. Its upper triangle is visited one bounded panel at a time:
pair_forward writes the panel's tiles, and pair_gradient multiplies them, and their mirror images,
into the gradient. csrc/common/pair.h explains the terms.

A panel is `down` × `across` tiles, whose rows begin at the tiles `top` and `left`. It is stored in
a square of `edge` tiles for each layer, and one more square holds the product of JMMD's kernels.
"""

import triton.language as tl

from ... import constants as shared
from ..language import SLAB, block_range, dot, inline, kernel, multiply, stacked_rows
from .calibration import (
    CORAL_SLOPE,
    NARROWEST,
    SCALE,
    add_sum,
    evaluate_kernel,
    gradient_unit,
    is_idle,
    write_loss,
)
from .differences import difference, exact_distance
from .pack import FRACTION, GAP_PROJECTION, NORM, ROW_CONSTANTS, WEIGHT

CLOSE, NARROW_CLOSE, NARROW_RATIO = map(
    tl.constexpr,
    (shared.CLOSE_FRACTION, shared.NARROW_CLOSE_FRACTION, shared.NARROW_KERNEL_RATIO),
)


@inline
def next_close(is_close: tl.tensor, before: tl.tensor) -> tl.tensor:
    """Each row's last close column before the given one, or −1.

    All rows take their next close partner together, so a tile costs what its busiest row needs.
    """
    columns = tl.arange(0, is_close.shape[1])[None, :]
    return tl.max(tl.where(is_close & (columns < before[:, None]), columns, -1), 1)


@inline
def of_both_rows(
    row_constants: tl.tensor, i: tl.tensor, j: tl.tensor, field: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    at = row_constants + field
    return tl.load(at + ROW_CONSTANTS * i)[:, None], tl.load(at + ROW_CONSTANTS * j)[None, :]


@kernel
def pair_forward(
    only_if: tl.tensor,
    totals: tl.tensor,
    constants: tl.tensor,
    z: tl.tensor,
    given: tl.tensor,
    row_constants: tl.tensor,
    weights: tl.tensor,
    slopes: tl.tensor,
    close: tl.tensor,
    has_close: tl.tensor,
    width: tl.int64,
    pitch: tl.tensor,
    weight_pitch: tl.tensor,
    components: tl.int32,
    layer: tl.int32,
    layers: tl.int32,
    top: tl.int32,
    left: tl.int32,
    edge: tl.int32,
    has_coral: tl.constexpr,
    tile: tl.constexpr,
    features: tl.constexpr,
) -> None:
    """A program owns a tile of pairs in one layer. CORAL alone has no `given` or `weights`."""
    if is_idle(only_if):
        return
    own, other = top + tl.program_id(1), left + tl.program_id(0)
    if other < own:
        return
    i, j = block_range(own, tile), block_range(other, tile)
    copies = tl.where(own == other, 1.0, 2.0)
    program = tl.program_id(1) * edge + tl.program_id(0)
    columns = tl.arange(0, tile)[None, :]
    slot = block_range(program, tile)[:, None] * tile + columns
    square = edge.to(tl.int64) * edge * tile * tile

    products = multiply(z + i * pitch, 1, z + j * pitch, 1, (width + SLAB - 1) // SLAB * SLAB)
    slope = tl.full((tile, tile), 0, products.dtype)
    if has_coral:
        weight_i, weight_j = of_both_rows(row_constants, i, j, WEIGHT)
        fraction_i, fraction_j = of_both_rows(row_constants, i, j, FRACTION)
        projection_i, projection_j = of_both_rows(row_constants, i, j, GAP_PROJECTION)
        about_own_means = products - fraction_j * projection_i - fraction_i * projection_j
        weighted = weight_i * weight_j * about_own_means
        add_sum(totals, program, 1, copies * tl.sum(weighted * about_own_means))
        magnitude = tl.sum(tl.abs(weight_i * weight_j) * products * products)
        add_sum(totals, program, 2, copies * magnitude)
        slope = weighted * tl.load(constants + CORAL_SLOPE)

    is_apart = i[:, None] != j[None, :]
    if given is not None:
        norm_i, norm_j = of_both_rows(row_constants, i, j, NORM)
        norms = norm_i + norm_j
        distance = tl.where(is_apart, tl.maximum(norms - 2 * products, 0.0), 0.0)
        limit = norms * tl.where(
            norms > tl.load(constants + NARROWEST) * NARROW_RATIO, NARROW_CLOSE, CLOSE
        )
        is_close = is_apart & (distance < limit)
        column = next_close(is_close, tl.full((tile,), tile, tl.int32))
        is_any = tl.max(column, 0) >= 0
        tl.store(has_close + layer * edge * edge + program, tl.where(is_any, 1.0, 0.0))
        tl.store(close + layer * square + slot, tl.where(is_close, 1.0, 0.0), is_any)
        while tl.max(column, 0) >= 0:
            partner = tl.where(column < 0, i, other * tile + column)
            scale = tl.load(constants + SCALE)
            exact = exact_distance(
                given + i * pitch, given + partner * pitch, pitch, scale, features
            )
            distance = tl.where(columns == column[:, None], exact[:, None], distance)
            column = next_close(is_close, column)

        # JMMD multiplies the layers' kernels, so each slope takes the kernels of all the others.
        value, mmd_slope = evaluate_kernel(distance, constants, components)
        for_earlier = value
        if layer > 0:
            earlier = tl.load(slopes + layers * square + slot)
            value *= earlier
            mmd_slope *= earlier
        if layer < layers - 1:
            tl.store(slopes + layers * square + slot, value)
        else:
            weight = multiply(
                weights + i * weight_pitch, 1, weights + j * weight_pitch, 1, weight_pitch
            )
            add_sum(totals, program, 0, copies * tl.sum(weight * (value - 1)))
            mmd_slope *= weight
            for_earlier *= weight
        for before in range(layer):
            theirs = slopes + before * square + slot
            tl.store(theirs, tl.load(theirs) * for_earlier)
        slope += mmd_slope

    # z_i − z_i is 0, but the product would leave the rounding error of its large slope.
    tl.store(slopes + layer * square + slot, tl.where(is_apart, slope, 0.0))


@inline
def places(
    rows: tl.tensor, columns: tl.tensor, is_mirrored: tl.constexpr, tile: tl.constexpr
) -> tl.tensor:
    """Within a stored tile."""
    return columns * tile + rows if is_mirrored else rows * tile + columns


@inline
def far_pairs_gradient(
    slopes: tl.tensor,
    close: tl.tensor,
    has_close: tl.tensor,
    index: tl.tensor,
    is_mirrored: tl.constexpr,
    own_z: tl.tensor,
    first_partner: tl.tensor,
    pitch: tl.tensor,
) -> tl.tensor:
    """z_i Σ_j G_ij and Σ_j G_ij z_j nearly cancel, so they are subtracted tile by tile."""
    tile: tl.constexpr = own_z.shape[0]
    slab: tl.constexpr = tile // 4 if tile > 4 * SLAB else SLAB
    rows, columns = tl.arange(0, tile)[:, None], tl.arange(0, slab)
    at = index * tile * tile + places(rows, columns[None, :], is_mirrored, tile)
    partners = first_partner + columns[:, None].to(tl.int64) * pitch
    if close is not None:
        is_any = tl.load(has_close + index) != 0
    sums = tl.full((tile, slab), 0, own_z.dtype)
    product = tl.full(own_z.shape, 0, own_z.dtype)
    for _ in range(tile // slab):
        slope = tl.load(slopes + at)
        if close is not None:
            slope = tl.where(tl.load(close + at, is_any, 0.0) == 0, slope, 0.0)
        sums += slope
        product = dot(slope, tl.load(partners), product)
        at += slab * tile if is_mirrored else slab
        partners += slab * pitch
    return tl.sum(sums, 1)[:, None] * own_z - product


@inline
def close_pairs_gradient(
    total: tl.tensor,
    slopes: tl.tensor,
    close: tl.tensor,
    is_mirrored: tl.constexpr,
    own: tl.tensor,
    first_partner: tl.tensor,
    pitch: tl.tensor,
    k: tl.tensor,
    scale: tl.tensor,
) -> tl.tensor:
    tile: tl.constexpr = own.shape[0]
    rows = tl.arange(0, tile)
    is_close = tl.load(close + places(rows[:, None], rows[None, :], is_mirrored, tile)) != 0
    part = tl.full(total.shape, 0, total.dtype)
    column = next_close(is_close, tl.full((tile,), tile, tl.int32))
    while tl.max(column, 0) >= 0:
        slope = tl.load(slopes + places(rows, column, is_mirrored, tile), column >= 0, 0.0)
        partners = tl.where(column < 0, own, first_partner + column.to(tl.int64) * pitch)
        part += slope[:, None] * difference(own, partners, k, scale)
        column = next_close(is_close, column)
    return total + part


@kernel
def pair_gradient(
    only_if: tl.tensor,
    totals: tl.tensor,
    constants: tl.tensor,
    z: tl.tensor,
    given: tl.tensor,
    slopes: tl.tensor,
    close: tl.tensor,
    has_close: tl.tensor,
    source_gradient: tl.tensor,
    target_gradient: tl.tensor,
    value: tl.tensor,
    n: tl.int32,
    m: tl.int32,
    width: tl.tensor,
    pitch: tl.tensor,
    layer: tl.int32,
    top: tl.int32,
    left: tl.int32,
    down: tl.int32,
    across: tl.int32,
    edge: tl.int32,
    is_signed: tl.int32,
    is_last: tl.int32,
    tile: tl.constexpr,
    features: tl.constexpr,
) -> None:
    """A program owns a tile's rows in a block of features, and gathers Σ_j G_ij (z_i − z_j)."""
    if is_idle(only_if):
        return
    is_upper = tl.program_id(1) < down
    own = tl.program_id(1) + tl.where(is_upper, top, left - down)
    first = tl.where(is_upper, left, top)
    i, k = block_range(own, tile), block_range(tl.program_id(0), features)
    own_z = tl.load(z + i[:, None] * pitch + k[None, :])

    total = tl.full((tile, features), 0, own_z.dtype)
    end = first + tl.where(is_upper, across, down)
    # Tiles left of the diagonal are stored as their mirror images. The compiler must know which.
    for is_mirrored in tl.static_range(2):
        begin = first if is_mirrored else tl.maximum(first, own)
        for other in range(begin, tl.minimum(end, own) if is_mirrored else end):
            down_at, across_at = tl.minimum(own, other) - top, tl.maximum(own, other) - left
            index = ((layer * edge + down_at) * edge + across_at).to(tl.int64)
            partner = tl.full((), other, tl.int64) * tile * pitch
            total += far_pairs_gradient(
                slopes, close, has_close, index, is_mirrored, own_z, z + partner + k[None, :], pitch
            )
            if given is not None:  # noqa: SIM102, since this is known at compile time
                if tl.load(has_close + index) != 0:
                    stored, scale = index * tile * tile, tl.load(constants + SCALE)
                    total = close_pairs_gradient(
                        total, slopes + stored, close + stored, is_mirrored,
                        given + i * pitch, given + partner, pitch, k, scale,
                    )  # fmt: skip

    gradient = stacked_rows(source_gradient, target_gradient, i, n, width) + k[None, :]
    is_real = (i < n + m)[:, None] & (k < width)[None, :]
    # The gradient starts uninitialised. Each row is first met as a column of the top row of panels.
    so_far = tl.load(gradient, is_real & ((top > 0) | (own < left)), 0.0)
    tl.store(gradient, so_far + total * gradient_unit(totals, constants), is_real)

    if (is_last != 0) & (tl.program_id(0) == 0) & (tl.program_id(1) == 0):  # which saves a launch
        write_loss(value, totals, edge * edge, is_signed)
