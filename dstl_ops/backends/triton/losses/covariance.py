"""CORAL through the d × d matrix M = C_source − C_target, for more rows than features."""

import triton.language as tl

from ..language import block_range, inline, kernel, multiply, stacked_rows
from .calibration import CORAL_SLOPE, add_sum, gradient_unit, is_idle
from .pack import ROW_CONSTANTS, WEIGHT

RUN = tl.constexpr(128)  # rows that are summed before float64 takes over
ADDED_ENTRIES = tl.constexpr(2048)


@inline
def partial_covariance(
    down: tl.tensor, across: tl.tensor, rows: tl.tensor, pitch: tl.tensor
) -> tl.tensor:
    total = tl.full((down.shape[0], across.shape[0]), 0, tl.float64)
    for first in range(tl.program_id(2) * RUN, rows, tl.num_programs(2) * RUN):
        start = tl.full((), first, tl.int64) * pitch
        run = multiply(down + start, pitch, across + start, pitch, tl.minimum(rows - first, RUN))
        total += run.to(tl.float64)
    return total / (rows - 1).to(tl.float64)


@kernel
def sum_covariances(
    only_if: tl.tensor,
    z: tl.tensor,
    partials: tl.tensor,
    n: tl.int32,
    m: tl.int32,
    pitch: tl.tensor,
    features: tl.constexpr,
) -> None:
    """A program sums one upper tile of M over some of the rows, and mirrors it."""
    if is_idle(only_if):
        return
    if tl.program_id(0) < tl.program_id(1):
        return
    down, across = block_range(tl.program_id(1), features), block_range(tl.program_id(0), features)
    target = z + n.to(tl.int64) * pitch
    partial = partial_covariance(z + down, z + across, n, pitch)
    partial -= partial_covariance(target + down, target + across, m, pitch)
    own = partials + tl.program_id(2).to(tl.int64) * pitch * pitch
    tl.store(own + down[:, None] * pitch + across[None, :], partial)
    if tl.program_id(0) != tl.program_id(1):
        tl.store(own + across[None, :] * pitch + down[:, None], partial)


@kernel
def add_partials(
    only_if: tl.tensor,
    totals: tl.tensor,
    partials: tl.tensor,
    matrix: tl.tensor,
    count: tl.int32,
    pitch: tl.tensor,
) -> None:
    if is_idle(only_if):
        return
    at, size = block_range(tl.program_id(0), ADDED_ENTRIES), pitch.to(tl.int64) * pitch
    entries = tl.full((ADDED_ENTRIES,), 0, tl.float64)
    for partial in range(count):
        entries += tl.load(partials + partial * size + at, at < size, 0.0)
    tl.store(matrix + at, entries, at < size)
    add_sum(totals, tl.program_id(0), 1, tl.sum(entries * entries, 0))


@kernel
def covariance_gradient(
    only_if: tl.tensor,
    totals: tl.tensor,
    constants: tl.tensor,
    z: tl.tensor,
    row_constants: tl.tensor,
    matrix: tl.tensor,
    source_gradient: tl.tensor,
    target_gradient: tl.tensor,
    n: tl.int32,
    m: tl.int32,
    width: tl.tensor,
    pitch: tl.tensor,
    tile: tl.constexpr,
    features: tl.constexpr,
) -> None:
    """The gradient of a row is z · M times its weight. The unit is that of z_i − z_j: hence −."""
    if is_idle(only_if):
        return
    i, k = block_range(tl.program_id(0), tile), block_range(tl.program_id(1), features)
    product = multiply(z + i * pitch, 1, matrix + k, pitch, width)
    factor = -tl.load(constants + CORAL_SLOPE) * tl.load(row_constants + ROW_CONSTANTS * i + WEIGHT)
    tl.store(
        stacked_rows(source_gradient, target_gradient, i, n, width) + k[None, :],
        product * factor[:, None] * gradient_unit(totals, constants),
        (i < n + m)[:, None] & (k < width)[None, :],
    )
