"""CORAL through the d × d matrix M = C_source − C_target, for more rows than features."""

import triton.language as tl

from ..language import block_range, inline, kernel, rows_of, stacked_rows
from .layout import CORAL_SLOPE, CORAL_SUM, COVARIANCE_UNIT, add_sum, gradient_unit, is_idle
from .prepare.weights import covariance_weight
from .products import multiply, operand_rows, row_step, store_operand

SLABS_PER_RUN = tl.constexpr(8)  # that are summed before float64 takes over


@inline
def partial_covariance(
    residuals: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    count: tl.tensor,
    pitch: tl.tensor,
    products: tl.constexpr,
    slab: tl.constexpr,
) -> tl.tensor:
    """This program's runs of rows, in one domain."""
    run: tl.constexpr = SLABS_PER_RUN * slab
    step = row_step(residuals, pitch)
    total = tl.full((down.shape[0], across.shape[0]), 0, tl.float64)
    for first in range(tl.program_id(2) * run, count, tl.num_programs(2) * run):
        start, depth = residuals + step.to(tl.int64) * first, tl.minimum(count - first, run)
        total += multiply(start + down, start + across, step, depth, pitch, products, slab)
    return total / (count - 1).to(tl.float64)


@kernel
def sum_covariances(
    only_if: tl.tensor,
    residuals: tl.tensor,
    partials: tl.tensor,
    n: tl.int32,
    m: tl.int32,
    pitch: tl.tensor,
    products: tl.constexpr,
    slab: tl.constexpr,
    features: tl.constexpr,
) -> None:
    """A program sums one upper tile of M over some of the rows, and stores it and its mirror."""
    if is_idle(only_if):
        return
    if tl.program_id(0) < tl.program_id(1):
        return
    down, across = block_range(tl.program_id(1), features), block_range(tl.program_id(0), features)
    target = operand_rows(residuals, n, pitch)
    tile = partial_covariance(residuals, down, across, n, pitch, products, slab)
    tile -= partial_covariance(target, down, across, m, pitch, products, slab)
    own = partials + tl.program_id(2).to(tl.int64) * pitch * pitch
    tl.store(rows_of(own, down, pitch) + across[None, :], tile)
    if tl.program_id(0) != tl.program_id(1):
        tl.store(rows_of(own, across, pitch) + down[None, :], tl.trans(tile))


@kernel
def add_partials(
    only_if: tl.tensor,
    totals: tl.tensor,
    partials: tl.tensor,
    matrix: tl.tensor,
    count: tl.int32,
    pitch: tl.tensor,
    features: tl.constexpr,
) -> None:
    """A program adds up one tile of M, sums its squares, and stores it as an operand."""
    if is_idle(only_if):
        return
    down, across = block_range(tl.program_id(1), features), block_range(tl.program_id(0), features)
    tile = tl.full((features, features), 0, tl.float64)
    for split in range(count):
        tile += tl.load(rows_of(partials, split * pitch + down, pitch) + across[None, :])
    program = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    add_sum(totals, program, CORAL_SUM, tl.sum(tile * tile, 1))
    scaled = tile * (1 / tl.load(totals + COVARIANCE_UNIT))
    store_operand(operand_rows(matrix, down, pitch)[:, None] + across[None, :], scaled, pitch)


@kernel
def covariance_gradient(
    only_if: tl.tensor,
    totals: tl.tensor,
    constants: tl.tensor,
    residuals: tl.tensor,
    matrix: tl.tensor,
    source_gradient: tl.tensor,
    target_gradient: tl.tensor,
    n: tl.int32,
    m: tl.int32,
    width: tl.tensor,
    pitch: tl.tensor,
    products: tl.constexpr,
    tile: tl.constexpr,
    slab: tl.constexpr,
    features: tl.constexpr,
) -> None:
    """The gradient of a row is r · M times its weight. A program owns a tile of it."""
    if is_idle(only_if):
        return
    i, k = block_range(tl.program_id(0), tile), block_range(tl.program_id(1), features)
    own, theirs = operand_rows(residuals, i, pitch), operand_rows(matrix, k, pitch)  # M = Mᵀ
    total = multiply(own, theirs, 1, pitch, pitch, products, slab)
    # The unit is that of the sum over pairs, in which r_j is subtracted: hence the sign.
    factor = -tl.load(constants + CORAL_SLOPE) * tl.load(totals + COVARIANCE_UNIT)
    total *= (factor * covariance_weight(i, n, m)).to(total.dtype)[:, None]
    tl.store(
        stacked_rows(source_gradient, target_gradient, i, n, width) + k[None, :],
        total * gradient_unit(totals, constants),
        (i < n + m)[:, None] & (k < width)[None, :],
    )
