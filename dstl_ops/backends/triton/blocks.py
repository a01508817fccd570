"""The block sums of K: see `Backend.sum_blocks`.

The kernel sums each row over each bin of its partners, and torch adds up the rows of a bin.
"""

import torch
import triton.language as tl
from torch import Tensor, float64

from ..interface import Features, Operands, Plan, Problem
from .language import block_range, ceil_div, kernel
from .losses import PANEL_ROWS, SLAB
from .losses.families import evaluate_component
from .losses.prepare import (
    CONSTANTS,
    INVERSE_BANDWIDTH,
    KERNEL_UNIT,
    MEAN_DISTANCE,
    OPERAND_UNIT,
    TILE,
    prepare_layer,
)
from .losses.products import tile_distances

SCALES = 16  # that share a tile of distances


@kernel
def sum_rows_by_bin(
    x: tl.tensor,
    z: tl.tensor,
    facts: tl.tensor,
    constants: tl.tensor,
    table: tl.tensor,
    starts: tl.tensor,
    sums: tl.tensor,
    pitch: tl.tensor,
    top: tl.int32,
    components: tl.int32,
    family: tl.constexpr,
    tile: tl.constexpr,
    slab: tl.constexpr,
    scales: tl.constexpr,
) -> None:
    """A program owns a tile of rows, one bin of their partners, and a run of scales."""
    down, own = block_range(tl.program_id(0), tile), block_range(tl.program_id(2), scales)[None, :]
    dtype: tl.constexpr = x.dtype.element_ty
    unit, mean_distance = tl.load(constants + OPERAND_UNIT), tl.load(constants + MEAN_DISTANCE)
    inverse_bandwidth, i = tl.load(constants + INVERSE_BANDWIDTH), top + down
    begin, end = tl.load(starts + tl.program_id(1)), tl.load(starts + tl.program_id(1) + 1)
    total = tl.full((tile, scales), 0, tl.float64)
    for first in range(tl.maximum(begin, tl.min(i)), end, tile):
        j = first + tl.arange(0, tile)
        counts = (j[None, :] < end) & (j[None, :] > i[:, None])
        distance, _is_exact = tile_distances(
            x, z, facts, unit.to(dtype), i, tl.minimum(j, end - 1), pitch, family, slab
        )
        for u in range(tl.min(own), tl.minimum(tl.max(own) + 1, components)):
            row = table + 5 * u
            term, _slopes = evaluate_component(distance, row, inverse_bandwidth, family)
            typical, _ = evaluate_component(mean_distance.to(dtype), row, inverse_bandwidth, family)
            of_rows = tl.sum(tl.where(counts, term - typical, 0.0), 1)
            total += tl.where(own == u, of_rows[:, None], 0.0)
    place = (own.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0)
    tl.store(sums + place * tile + down[:, None], total, own < components)


def sum_blocks(
    problem: Problem, plan: Plan, features: Features, operands: Operands, starts: Tensor
) -> Tensor:
    (spec,), constants = problem.kernels, starts.new_empty(CONSTANTS.value, dtype=float64)
    source, target = features
    layer = prepare_layer(source, target, spec, operands.bandwidths, constants, for_loss=False)
    (height, pitch), scales, bins = layer.x.shape, len(spec.scales), len(starts) - 1
    sums = constants.new_zeros(scales, bins, bins)
    for top in range(0, height, PANEL_ROWS)[plan.rank :: plan.ranks]:
        rows = torch.arange(top, min(top + PANEL_ROWS, height), device=starts.device)
        of_rows = sums.new_empty(scales, bins, len(rows))
        sum_rows_by_bin[len(rows) // TILE, bins, ceil_div(scales, SCALES)](
            *layer[:5], starts, of_rows, pitch, top, scales, spec.family, TILE, SLAB, SCALES
        )
        is_in_bin = (starts[:-1, None] <= rows) & (rows < starts[1:, None])
        sums += is_in_bin.double() @ of_rows.mT
    return sums * constants[KERNEL_UNIT.value]
