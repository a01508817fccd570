"""One tile of pairs, from the products r_i · r_j to its slopes G, and from those to the gradient.

The fused pass and the panels differ only in how they visit the tiles, and in where G lives.
"""

import triton.language as tl

from ...language import add_to, block_range, inline
from ..families import POLYNOMIAL
from ..layout import (
    CLOSE_LIMIT,
    CORAL_SLOPE,
    CORAL_WEIGHT,
    GROUP,
    GROUP_OFFSETS,
    GROUP_SUMS,
    GROUPS,
    MAX_GROUPS,
    NORM,
    ROUNDED_TERMS,
    field,
)
from ..products import MIN_DOT_SIZE, multiply, operand_rows, product_with_marks
from .close import is_marked, mark_slope, redo_close_distances


@inline
def of_both_rows(
    fields: tl.tensor, which: tl.constexpr, i: tl.tensor, j: tl.tensor, height: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    first = field(fields, which, 0, height)
    return tl.load(first + i)[:, None], tl.load(first + j)[None, :]


@inline
def off_diagonal(square: tl.tensor) -> tl.tensor:
    each = tl.arange(0, square.shape[0])
    return tl.where(each[:, None] != each[None, :], square, 0.0)


@inline
def tile_distances(
    dots: tl.tensor,
    constants: tl.tensor,
    given: tl.tensor,
    fields: tl.tensor,
    own: tl.tensor,
    other: tl.tensor,
    pitch: tl.tensor,
    height: tl.tensor,
    family: tl.constexpr,
    chunk: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """‖r_i − r_j + μ_g(i) − μ_g(j)‖², and whether any pair is close. If so, those are marked."""
    tile: tl.constexpr = dots.shape[0]
    distance, has_close = -2 * dots, tl.full((), 0, tl.int1)
    if family != POLYNOMIAL:
        i, j = block_range(own, tile), block_range(other, tile)
        norm_i, norm_j = of_both_rows(fields, NORM, i, j, height)
        distance += norm_i + norm_j
        if tl.load(constants + GROUPS) > 1:
            group_i, group_j = of_both_rows(fields, GROUP, i, j, height)
            offsets = field(fields, GROUP_OFFSETS, 0, height)
            distance += tl.load(field(offsets, group_j.to(tl.int32), i[:, None], height))
            distance += tl.load(field(offsets, group_i.to(tl.int32), j[None, :], height))

        limit_i, limit_j = of_both_rows(fields, CLOSE_LIMIT, i, j, height)
        margin = distance - (limit_i + limit_j)
        if own == other:
            distance, margin = off_diagonal(distance), off_diagonal(margin)
        has_close = tl.min(tl.min(margin, 1), 0) < 0
        if has_close:
            distance = redo_close_distances(
                distance, margin < 0, constants, given, i, other * tile, pitch, chunk
            )
    return distance, has_close


@inline
def pair_weights(
    weights: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    is_diagonal: tl.tensor,
    is_distinct: tl.constexpr,
    columns: tl.constexpr,
) -> tl.tensor:
    """(WWᵀ)_ij. A thin W takes a few multiplications, and LMMD's a matrix product."""
    if columns < MIN_DOT_SIZE:
        own, theirs = weights + i * columns, weights + j * columns
        weight = tl.load(own)[:, None] * tl.load(theirs)[None, :]
        for c in tl.static_range(1, columns):
            weight += tl.load(own + c)[:, None] * tl.load(theirs + c)[None, :]
    else:
        own, theirs = operand_rows(weights, i, columns), operand_rows(weights, j, columns)
        products: tl.constexpr = 3 if weights.dtype.element_ty == tl.float16 else 1
        weight = multiply(own, theirs, 1, columns, columns, products, MIN_DOT_SIZE)
    if is_diagonal & is_distinct:
        weight = off_diagonal(weight)
    return weight


@inline
def join_layers(
    value: tl.tensor,
    slope: tl.tensor,
    weight: tl.tensor,
    slots: tl.tensor,
    stride: tl.tensor,
    layer: tl.tensor,
    layers: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """JMMD multiplies the layers' kernels, so each slope takes the kernels of all the others.

    The layers run in order. Their slopes lie `stride` apart from `slots` on, and are followed by
    the product of the kernels so far. Returns that product, and this layer's slope.
    """
    factor = tl.where(layer == layers - 1, value * weight, value)
    for earlier in range(layer):
        theirs = tl.load(slots + earlier * stride)
        tl.store(slots + earlier * stride, mark_slope(theirs * factor, is_marked(theirs)))
    if layer > 0:
        so_far = tl.load(slots + layers * stride)
        value, slope = value * so_far, slope * so_far
    if layer < layers - 1:
        tl.debug_barrier()  # every thread has read the old product before any writes the new one
        tl.store(slots + layers * stride, value)
    else:
        slope *= weight
    return value, slope


@inline
def coral_terms(
    dots: tl.tensor,
    constants: tl.tensor,
    fields: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    height: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """CORAL's slopes, each row's sum of w_i w_j (r_i · r_j)², and that sum if nothing cancelled."""
    weight_i, weight_j = of_both_rows(fields, CORAL_WEIGHT, i, j, height)
    weighted = weight_i * weight_j * dots
    terms = weighted * dots
    return weighted * tl.load(constants + CORAL_SLOPE), tl.sum(terms, 1), tl.sum(tl.abs(terms), 1)


@inline
def sum_by_group(
    high: tl.tensor, low: tl.tensor, fields: tl.tensor, j: tl.tensor, height: tl.tensor
) -> tl.tensor:
    """Σ G_ij over the rows j of each group, for slopes from `split_rows`."""
    group = tl.load(field(fields, GROUP, j, height))
    is_member = group[:, None] == tl.arange(0, MAX_GROUPS)[None, :]
    return product_with_marks(high, low, tl.where(is_member, 1.0, 0.0).to(high.dtype))


@inline
def rounded_terms(
    slope: tl.tensor, fields: tl.tensor, j: tl.tensor, height: tl.tensor
) -> tl.tensor:
    return tl.sum(slope * slope * tl.load(field(fields, NORM, j, height))[None, :], 1)


@inline
def add_row_sums(
    fields: tl.tensor, i: tl.tensor, height: tl.tensor, group_sums: tl.tensor, rounded: tl.tensor
) -> None:
    h = tl.arange(0, MAX_GROUPS)[None, :]
    add_to(field(fields, GROUP_SUMS + h, i[:, None], height), group_sums)
    add_to(field(fields, ROUNDED_TERMS, i, height), rounded)
