"""The two kernels that go over the pairs of rows, one bounded panel at a time.

The first sums the loss and writes each pair's slope G. The second multiplies those into the
gradient, which for row i is Σ_j G_ij (z_i − z_j).
"""

import triton.language as tl

from ..language import block_range, inline, kernel, row_at, rows_of
from .families import evaluate_kernel
from .prepare import INVERSE_BANDWIDTH, MEAN_DISTANCE, OPERAND_UNIT
from .products import load_split, multiply, split_rows, tile_distances


@inline
def pair_weights(
    weights: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    n: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    is_distinct: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """(WWᵀ)_ij. Without a matrix W, rows are weighted by their domain."""
    own, theirs = row_at(i, n, count), row_at(j, n, count)
    if weights is None:
        rows = tl.where(own < n, n, n - count).to(dtype)[:, None]
        their_rows = tl.where(theirs < n, n, n - count).to(dtype)[None, :]
        weight = 1 / rows * (1 / their_rows)
        if is_distinct:
            weight = tl.where(rows == their_rows, 1 / (tl.abs(rows) * (tl.abs(rows) - 1)), weight)
        weight = tl.where((i[:, None] < count) & (j[None, :] < count), weight, 0.0)
    else:
        weight = tl.full((i.shape[0], j.shape[0]), 0, dtype)
        for first in range(0, columns, 16):
            c = first + tl.arange(0, 16)[None, :]
            left = tl.load(
                rows_of(weights, own, columns) + c, (i[:, None] < count) & (c < columns), 0.0
            )
            right = tl.load(
                rows_of(weights, theirs, columns) + c, (j[:, None] < count) & (c < columns), 0.0
            )
            high, low, unit = split_rows(left.to(dtype))
            their_high, their_low, their_unit = split_rows(right.to(dtype))
            part = multiply(high, low, tl.trans(their_high), tl.trans(their_low))
            weight += part * unit[:, None] * their_unit[None, :]
    if is_distinct:
        weight = tl.where(i[:, None] == j[None, :], 0.0, weight)
    return weight


@kernel
def pair_forward(
    x: tl.tensor,
    z: tl.tensor,
    facts: tl.tensor,
    constants: tl.tensor,
    table: tl.tensor,
    weights: tl.tensor,
    panel: tl.tensor,
    exact_tiles: tl.tensor,
    sums: tl.tensor,
    pitch: tl.tensor,
    edge: tl.tensor,
    components: tl.int32,
    n: tl.int32,
    count: tl.int32,
    columns: tl.int32,
    top: tl.int32,
    left: tl.int32,
    layer: tl.constexpr,
    layers: tl.constexpr,
    family: tl.constexpr,
    is_distinct: tl.constexpr,
    tile: tl.constexpr,
    slab: tl.constexpr,
) -> None:
    """A program owns a tile of pairs in one layer. The panel has a plane of slopes per layer."""
    down, across = block_range(tl.program_id(1), tile), block_range(tl.program_id(0), tile)
    i, j = top + down, left + across
    dtype: tl.constexpr = x.dtype.element_ty
    unit = tl.load(constants + OPERAND_UNIT).to(dtype)
    inverse_bandwidth = tl.load(constants + INVERSE_BANDWIDTH)
    distance, is_exact = tile_distances(x, z, facts, unit, i, j, pitch, family, slab)
    number = tl.program_id(1) * (edge // tile) + tl.program_id(0)
    tl.store(exact_tiles + number, is_exact)
    value, slope = evaluate_kernel(distance, table, components, inverse_bandwidth, family)
    # Pair weights sum to 0, so a constant may be taken from K, and the sum then keeps more digits.
    # That is K(0). Without the diagonal all terms may be tiny, and it is K at the mean distance.
    typical = tl.full((1,), 0, dtype) + tl.load(constants + MEAN_DISTANCE).to(dtype) * is_distinct
    shift, _slope = evaluate_kernel(typical, table, components, inverse_bandwidth, family)
    excess = value - shift[:, None]

    # JMMD multiplies the layers' kernels, so each slope takes the kernels of all other layers. Two
    # more planes hold their product so far, and its excess over the product of their shifts.
    planes, plane = panel + down[:, None] * edge + across[None, :], edge * edge
    if layer > 0:
        so_far = tl.load(planes + layers * plane)
        excess = excess * so_far + shift[:, None] * tl.load(planes + (layers + 1) * plane)
        slope *= so_far
    else:
        so_far = 1.0
    if layer < layers - 1:
        tl.debug_barrier()  # several threads may hold an entry, and all must have read it
        tl.store(planes + layers * plane, value * so_far)
        tl.store(planes + (layers + 1) * plane, excess)
    else:
        weight = pair_weights(weights, i, j, n, count, columns, is_distinct, dtype)
        value, slope = value * weight, slope * weight
        tl.store(
            sums + number,
            tl.sum(tl.sum(weight * excess, 1).to(tl.float64)) + tl.load(sums + number),
        )
    for earlier in tl.static_range(layer):
        updated = tl.load(planes + earlier * plane) * value
        tl.debug_barrier()
        tl.store(planes + earlier * plane, updated)
    tl.store(planes + layer * plane, slope)


@kernel
def pair_gradient(
    x: tl.tensor,
    z: tl.tensor,
    constants: tl.tensor,
    slopes: tl.tensor,
    exact_tiles: tl.tensor,
    gradient: tl.tensor,
    pitch: tl.tensor,
    edge: tl.tensor,
    top: tl.int32,
    left: tl.int32,
    tiles: tl.int32,
    is_radial: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """A program owns a row of the panel's tiles, and a strip of those rows' features."""
    down, k = block_range(tl.program_id(1), tile), block_range(tl.program_id(0), tile)[None, :]
    own = rows_of(x, top + down, pitch) + k
    is_exact = exact_tiles + tl.program_id(1) * (edge // tile)
    total = tl.full((tile, tile), 0, x.dtype.element_ty)
    row_sums = tl.full((tile,), 0, tl.float64)
    for t in range(tiles):
        across = block_range(t, tile)
        block = tl.where(
            tl.load(is_exact + t), 0.0, tl.load(slopes + down[:, None] * edge + across[None, :])
        )
        high, low, unit = split_rows(block)
        their_high, their_low = load_split(rows_of(z, left + across, 2 * pitch) + k, pitch)
        total -= multiply(high, low, their_high, their_low) * unit[:, None]
        row_sums += tl.sum(block, 1)

    if is_radial:  # the polynomial's gradient has no term in the row itself
        high, low = load_split(rows_of(z, top + down, 2 * pitch) + k, pitch)
        stored = high if high.dtype == tl.float64 else high.to(tl.float32) + low.to(tl.float32)
        total += row_sums.to(total.dtype)[:, None] * stored
    total *= tl.load(constants + OPERAND_UNIT).to(total.dtype)
    values, lost = tl.load(own), tl.full((tile, tile), 0, total.dtype)
    for t in range(tiles):
        for column in range(t * tile, (t + tl.load(is_exact + t)) * tile):
            difference = values - tl.load(x + (left + column).to(tl.int64) * pitch + k)
            # Kahan's sum, since the terms of tight clusters can cancel almost wholly.
            lost += tl.load(slopes + down * edge + column)[:, None] * difference
            before, total = total, total + lost
            lost -= total - before
    out = rows_of(gradient, top + down, pitch) + k
    tl.store(out, tl.load(out) + total)
