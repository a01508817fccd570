"""The block sums of K: see `Backend.sum_blocks`.

One kernel writes a panel of distances, a second sums each row over each bin, and torch adds rows.
"""

import torch
import triton.language as tl
from torch import Tensor, float64

from ..interface import Features, Operands, Plan, Problem
from .language import block_range, kernel
from .losses import SLAB, panel_corners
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


@kernel
def write_distances(
    x: tl.tensor,
    z: tl.tensor,
    facts: tl.tensor,
    constants: tl.tensor,
    panel: tl.tensor,
    pitch: tl.tensor,
    edge: tl.tensor,
    top: tl.int32,
    left: tl.int32,
    family: tl.constexpr,
    tile: tl.constexpr,
    slab: tl.constexpr,
) -> None:
    """A program owns a tile, unless that is below the diagonal."""
    if left + tl.program_id(0) * tile >= top + tl.program_id(1) * tile:
        down, across = block_range(tl.program_id(1), tile), block_range(tl.program_id(0), tile)
        unit = tl.load(constants + OPERAND_UNIT).to(x.dtype.element_ty)
        distance, _is_exact = tile_distances(
            x, z, facts, unit, top + down, left + across, pitch, family, slab
        )
        tl.store(panel + down[:, None] * edge + across[None, :], distance)


@kernel
def sum_rows_by_bin(
    panel: tl.tensor,
    starts: tl.tensor,
    constants: tl.tensor,
    table: tl.tensor,
    sums: tl.tensor,
    edge: tl.tensor,
    top: tl.int32,
    left: tl.int32,
    first_bin: tl.int32,
    family: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """A program owns some rows, one bin of their partners, and one scale."""
    down, own_bin = block_range(tl.program_id(0), tile), first_bin + tl.program_id(1)
    component, inverse = table + 5 * tl.program_id(2), tl.load(constants + INVERSE_BANDWIDTH)
    mean_distance = tl.load(constants + MEAN_DISTANCE).to(panel.dtype.element_ty)
    typical, _slope = evaluate_component(mean_distance, component, inverse, family)
    begin = tl.maximum(tl.maximum(tl.load(starts + own_bin), left), top + tl.program_id(0) * tile)
    end = tl.minimum(tl.load(starts + own_bin + 1), left + edge)
    total = tl.full((tile,), 0, tl.float64)
    for first in range(begin, end, tile):
        j = first + tl.arange(0, tile)[None, :]
        counts = (j < end) & (j > top + down[:, None])
        distance = tl.load(panel + down[:, None] * edge + (j - left), counts, 0.0)
        term, _slopes = evaluate_component(distance, component, inverse, family)
        total += tl.sum(tl.where(counts, term - typical, 0.0), 1).to(tl.float64)
    place = tl.program_id(2).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    tl.store(sums + place * tl.num_programs(0) * tile + down, total)


def sum_blocks(
    problem: Problem, plan: Plan, features: Features, operands: Operands, starts: Tensor
) -> Tensor:
    (spec,), constants = problem.kernels, starts.new_empty(CONSTANTS.value, dtype=float64)
    source, target = features
    layer = prepare_layer(source, target, spec, operands.bandwidths, constants, for_loss=False)
    (height, pitch), scales = layer.x.shape, len(spec.scales)
    bins = torch.arange(len(starts) - 1, device=starts.device)
    bin_of_row = torch.bucketize(
        torch.arange(height, device=starts.device), starts[1:-1], right=True
    )
    (edge, corners), on_host = panel_corners(height, 1, plan), bin_of_row.cpu()
    panel, sums = layer.x.new_empty(edge, edge), constants.new_zeros(scales, len(bins), len(bins))
    for top, left in [(top, left) for top, left in corners if left >= top]:
        down, across = (min(edge, height - first) // TILE for first in (top, left))
        first, last = on_host[left : left + edge][[0, -1]].tolist()
        write_distances[across, down](
            *layer[:4], panel, pitch, edge, top, left, spec.family, TILE, SLAB
        )
        of_rows = sums.new_empty(scales, last + 1 - first, down * TILE)
        sum_rows_by_bin[down, last + 1 - first, scales](
            panel, starts, constants, layer.table, of_rows, edge, top, left, first,
            spec.family, TILE,
        )  # fmt: skip
        is_in_bin = bins[:, None] == bin_of_row[top : top + edge]
        sums[:, :, first : last + 1] += is_in_bin.double() @ of_rows.mT
    return sums * constants[KERNEL_UNIT.value]
