"""The gradient through a live bandwidth: see radial_part in csrc/common/calibration.h."""

import triton.language as tl

from ..language import kernel, stacked_rows
from .calibration import CORAL_LOSS, SCALE, SCATTER, is_idle

MAX_PROGRAMS = tl.constexpr(512)


@kernel
def radial_part(
    only_if: tl.tensor,
    totals: tl.tensor,
    constants: tl.tensor,
    z: tl.tensor,
    dots: tl.tensor,
    source_gradient: tl.tensor,
    target_gradient: tl.tensor,
    n: tl.int32,
    m: tl.int32,
    width: tl.tensor,
    pitch: tl.tensor,
    removes: tl.constexpr,
    tile: tl.constexpr,
    features: tl.constexpr,
) -> None:
    """Launched twice: to sum gradient · z into `dots`, and to take that part along z away."""
    if is_idle(only_if):
        return
    if removes:
        programs = tl.arange(0, MAX_PROGRAMS)
        along_z = tl.sum(tl.load(dots + programs, programs < tl.num_programs(0), 0.0), 0)
        along_z -= 4 * tl.load(totals + CORAL_LOSS) * tl.load(constants + SCALE).to(tl.float64)
        scatter = tl.load(constants + SCATTER)
        radial = tl.where(scatter > 0, along_z / scatter.to(tl.float64), 0.0).to(scatter.dtype)

    sums = tl.full((tile, features), 0, tl.float64)
    for first_row in range(tl.program_id(0) * tile, n + m, tl.num_programs(0) * tile):
        i = (first_row + tl.arange(0, tile)).to(tl.int64)
        rows = stacked_rows(source_gradient, target_gradient, i, n, width)
        for first in range(0, pitch, features):
            k = first + tl.arange(0, features)[None, :]
            is_real = (i < n + m)[:, None] & (k < width)
            gradient, own_z = tl.load(rows + k, is_real, 0.0), tl.load(z + i[:, None] * pitch + k)
            if removes:
                tl.store(rows + k, gradient - radial * own_z, is_real)
            else:
                sums += gradient.to(tl.float64) * own_z.to(tl.float64)
    if not removes:
        tl.store(dots + tl.program_id(0), tl.sum(sums))
