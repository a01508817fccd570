"""The sum over all pairs of rows of any width, with its gradient, in 3N²d operations.

The matrix of slopes G is symmetric. Its upper triangle is visited one bounded panel at a time:
`pair_forward` writes the panel's tiles, and `pair_gradient` multiplies them, and their mirror
images, into the gradient.

A panel is `down` × `across` tiles, whose rows begin at the tiles `top` and `left`. Each layer
stores it in a square of `edge` × `edge` tiles.
"""

import triton.language as tl

from ...language import add_to, block_range, inline, kernel, rows_of
from ..families import NO_FAMILY, evaluate_kernel
from ..layout import CORAL_MAGNITUDE, CORAL_SUM, MAX_GROUPS, MMD_SUM, SHIFT, add_sum, is_idle
from ..products import load_halves, multiply, operand_rows, product, split_rows
from .close import add_close_gradient, is_marked, mark_slope
from .tiles import (
    add_row_sums,
    coral_terms,
    join_layers,
    pair_weights,
    rounded_terms,
    sum_by_group,
    tile_distances,
)


@inline
def in_panel(
    i: tl.tensor, j: tl.tensor, top: tl.tensor, left: tl.tensor, edge: tl.tensor, tile: tl.constexpr
) -> tl.tensor:
    """The place of the pair (i, j) in its layer's square."""
    return (i - top * tile) * (edge * tile) + (j - left * tile)


@kernel
def pair_forward(
    only_if: tl.tensor,
    totals: tl.tensor,
    constants: tl.tensor,
    residuals: tl.tensor,
    given: tl.tensor,
    fields: tl.tensor,
    weights: tl.tensor,
    panel: tl.tensor,
    pitch: tl.tensor,
    height: tl.tensor,
    layer: tl.int32,
    layers: tl.int32,
    top: tl.int32,
    left: tl.int32,
    edge: tl.int32,
    is_joint: tl.constexpr,
    family: tl.constexpr,
    has_coral: tl.constexpr,
    is_distinct: tl.constexpr,
    columns: tl.constexpr,
    products: tl.constexpr,
    tile: tl.constexpr,
    chunk: tl.constexpr,
    slab: tl.constexpr,
) -> None:
    """A program owns one tile of pairs in one layer. It sums the terms and stores the slopes."""
    if is_idle(only_if):
        return
    own, other = top + tl.program_id(1), left + tl.program_id(0)
    if other < own:
        return
    i, j = block_range(own, tile), block_range(other, tile)
    copies = tl.where(own == other, 1.0, 2.0)  # a tile above the diagonal stands for its mirror too
    program = tl.program_id(1) * edge + tl.program_id(0)
    slots = panel + in_panel(i[:, None], j[None, :], top, left, edge, tile)
    square = edge * edge * (tile * tile)

    own_rows, their_rows = operand_rows(residuals, i, pitch), operand_rows(residuals, j, pitch)
    dots = multiply(own_rows, their_rows, 1, pitch, pitch, products, slab)
    if family == NO_FAMILY:
        slope, is_close = tl.full(dots.shape, 0, dots.dtype), tl.full(dots.shape, 0, tl.int1)
    else:
        distance, has_close = tile_distances(
            dots, constants, given, fields, own, other, pitch, height, family, chunk
        )
        is_close = is_marked(tl.where(has_close, distance, 0.0))
        value, slope = evaluate_kernel(distance, constants, family)
        weight = pair_weights(weights, i, j, own == other, is_distinct, columns)
        if is_joint:
            value, slope = join_layers(value, slope, weight, slots, square, layer, layers)
        else:
            slope *= weight
        terms = copies * weight * (value - tl.load(totals + SHIFT).to(dots.dtype))
        if layer == layers - 1:
            add_sum(totals, program, MMD_SUM, tl.sum(terms, 1))
    if has_coral:
        coral_slope, coral, magnitude = coral_terms(dots, constants, fields, i, j, height)
        slope += coral_slope
        add_sum(totals, program, CORAL_SUM, copies * coral)
        add_sum(totals, program, CORAL_MAGNITUDE, copies * magnitude)

    tl.store(slots + layer * square, mark_slope(slope, is_close))


@kernel
def pair_gradient(
    only_if: tl.tensor,
    constants: tl.tensor,
    residuals: tl.tensor,
    given: tl.tensor,
    fields: tl.tensor,
    partial: tl.tensor,
    panel: tl.tensor,
    pitch: tl.tensor,
    height: tl.tensor,
    layer: tl.int32,
    top: tl.int32,
    left: tl.int32,
    down: tl.int32,
    across: tl.int32,
    edge: tl.int32,
    is_rounded: tl.constexpr,
    products: tl.constexpr,
    tile: tl.constexpr,
    chunk: tl.constexpr,
    slab: tl.constexpr,
    features: tl.constexpr,
) -> None:
    """A program owns a tile's rows in a block of features, and meets their partners in the panel.

    The main loop leaves out close pairs. If it saw any, a second loop goes back for them.
    """
    if is_idle(only_if):
        return
    dtype: tl.constexpr = partial.dtype.element_ty
    is_upper = tl.program_id(1) < down
    own = tl.program_id(1) + tl.where(is_upper, top, left - down)
    first = tl.where(is_upper, left, top)
    end = first + tl.where(is_upper, across, down)
    i, k = block_range(own, tile), block_range(tl.program_id(0), features)[None, :]
    slopes = panel + layer * edge * edge * (tile * tile)

    total = tl.full((tile, features), 0, dtype)
    group_sums = tl.full((tile, MAX_GROUPS), 0, dtype)
    rounded = tl.full((tile,), 0, dtype)
    has_close = tl.full((tile,), 0, tl.int32)
    # Tiles left of the diagonal are stored as their mirror images. The compiler must know which,
    # to load them as vectors.
    for is_mirrored in tl.static_range(2):
        begin = first if is_mirrored else tl.maximum(first, own)
        stop = tl.minimum(end, own) if is_mirrored else end
        for step in range(begin * (tile // slab), stop * (tile // slab)):
            j = block_range(step, slab)
            if is_mirrored:
                at = in_panel(j[None, :], i[:, None], top, left, edge, tile)
            else:
                at = in_panel(i[:, None], j[None, :], top, left, edge, tile)
            slope = tl.load(slopes + at)
            is_close = is_marked(slope)
            has_close |= tl.max(is_close.to(tl.int32), 1)
            slope = tl.where(is_close, 0.0, slope)
            high, low, unit = split_rows(slope, residuals.dtype.element_ty)
            their_rows = operand_rows(residuals, j, pitch)[:, None]
            theirs, theirs_low = load_halves(their_rows + k, None, pitch, products)
            total -= unit * product(high, low, theirs, theirs_low, products)
            group_sums -= unit * sum_by_group(high, low, fields, j, height)
            if is_rounded:
                rounded += rounded_terms(slope, fields, j, height)
    add_to(rows_of(partial, i, pitch) + k, total)
    if tl.program_id(0) == 0:
        add_row_sums(fields, i, height, group_sums, rounded)

    if given is not None:  # noqa: SIM102, since this is known at compile time
        if tl.max(has_close, 0) > 0:
            first_feature = tl.program_id(0) * features
            for step in range(first * (tile // slab), end * (tile // slab)):
                partners = block_range(step, slab)[None, :]
                direct = in_panel(i[:, None], partners, top, left, edge, tile)
                mirrored = in_panel(partners, i[:, None], top, left, edge, tile)
                stored = tl.load(slopes + tl.where(step * slab < own * tile, mirrored, direct))
                add_close_gradient(
                    stored, constants, given, partial,
                    i, step * slab, first_feature, first_feature + features, pitch, chunk,
                )  # fmt: skip
