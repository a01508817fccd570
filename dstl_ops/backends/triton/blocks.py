"""The block sums of K: see `Backend.sum_blocks`.

The distances come from differences of rows, so nothing cancels and no pair needs redoing. One
kernel writes a panel of them, a second sums each row over each bin, and torch adds up the rows.
"""

import torch
import triton.language as tl
from torch import Tensor, float64

from ..constants import FLOAT64
from ..interface import Features, Operands, Plan, Problem
from ..reference.losses import scale_rows
from .language import block_range, ceil_div, kernel
from .losses.families import POLYNOMIAL, evaluate_term

TILE, PANEL_ROWS = 64, 4096


@kernel
def write_distances(
    by_feature: tl.tensor,
    panel: tl.tensor,
    height: tl.int64,
    width: tl.int32,
    top: tl.int32,
    left: tl.int32,
    edge: tl.int32,
    family: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """A program owns a tile. `by_feature` is z transposed, and padded to whole tiles of rows."""
    if left + tl.program_id(0) * tile < top + tl.program_id(1) * tile:
        return
    down, across = block_range(tl.program_id(1), tile), block_range(tl.program_id(0), tile)
    distance = tl.full((tile, tile), 0, panel.dtype.element_ty)
    for _ in range(width):
        x, y = (
            tl.load(by_feature + top + down)[:, None],
            tl.load(by_feature + left + across)[None, :],
        )
        distance += -2 * x * y if family == POLYNOMIAL else (x - y) * (x - y)
        by_feature += height
    tl.store(panel + down[:, None] * edge + across[None, :], distance)


@kernel
def sum_rows_by_bin(
    panel: tl.tensor,
    starts: tl.tensor,
    table: tl.tensor,
    sums: tl.tensor,
    top: tl.int32,
    left: tl.int32,
    edge: tl.int32,
    first_bin: tl.int32,
    family: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """A program owns some rows, one bin of their partners, and one scale."""
    down, own_bin = block_range(tl.program_id(0), tile), first_bin + tl.program_id(1)
    constants = table + 4 * tl.program_id(2)
    rate, power, offset = tl.load(constants), tl.load(constants + 1), tl.load(constants + 2)
    typical, _ = evaluate_term(tl.load(constants + 3), rate, power, offset, family)
    begin = tl.maximum(tl.maximum(tl.load(starts + own_bin), left), top + tl.program_id(0) * tile)
    end = tl.minimum(tl.load(starts + own_bin + 1), left + edge)
    total = tl.full((tile,), 0, tl.float64)
    for first in range(begin, end, tile):
        j = first + tl.arange(0, tile)[None, :]
        counts = (j < end) & (j > top + down[:, None])
        distance = tl.load(panel + down[:, None] * edge + (j - left), counts, 0.0)
        term, _slope = evaluate_term(distance, rate, power, offset, family)
        total += tl.sum(tl.where(counts, term - typical, 0.0), 1).to(tl.float64)
    place = tl.program_id(2).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    tl.store(sums + place * tl.num_programs(0) * tile + down, total)


def sum_blocks(
    problem: Problem, plan: Plan, features: Features, operands: Operands, starts: Tensor
) -> Tensor:
    (spec,), dtype = problem.kernels, float64 if plan.precision == FLOAT64 else torch.float32
    z, bandwidth, factor, typical = scale_rows(
        torch.cat(list(features)).double(), spec, operands.bandwidths, 0
    )
    by_feature = torch.nn.functional.pad(z.to(dtype).T, (0, -len(z) % TILE)).contiguous()
    (width, height), scales = by_feature.shape, z.new_tensor(spec.scales)
    columns = (
        (1 / (bandwidth * scales)).clamp(max=torch.finfo(dtype).max / 2),
        *z.new_tensor([spec.power, spec.offset]),
        typical,
    )
    table = torch.stack(torch.broadcast_tensors(*columns), 1).to(dtype)

    bins = torch.arange(len(starts) - 1, device=z.device)
    bin_of_row = torch.bucketize(torch.arange(height, device=z.device), starts[1:-1], right=True)
    edge, on_host = min(height, PANEL_ROWS), bin_of_row.cpu()
    panel, sums = by_feature.new_empty(edge, edge), z.new_zeros(len(scales), len(bins), len(bins))
    corners = [(top, left) for top in range(0, height, edge) for left in range(top, height, edge)]
    for top, left in corners[plan.rank :: plan.ranks]:
        down, across = (ceil_div(min(edge, height - x), TILE) for x in (top, left))
        first, last = on_host[left : left + edge][[0, -1]].tolist()
        write_distances[across, down](
            by_feature, panel, height, width, top, left, edge, spec.family, TILE
        )
        of_rows = z.new_empty(len(scales), last + 1 - first, down * TILE)
        sum_rows_by_bin[down, last + 1 - first, len(scales)](
            panel, starts, table, of_rows, top, left, edge, first, spec.family, TILE
        )
        is_in_bin = bins[:, None] == bin_of_row[top : top + edge]
        sums[:, :, first : last + 1] += is_in_bin.double() @ of_rows.mT
    return sums * factor
