"""The sums of a permutation test, aᵀKa and aᵀK1 for many columns a of 0 and 1, over one panel."""

import triton.language as tl

from ...language import add_to, block_range, kernel, rows_of
from ..products import product_with_marks, split_rows
from .panels import in_panel


@kernel
def sum_panel_columns(
    panel: tl.tensor,
    members: tl.tensor,
    marks: tl.tensor,
    sums: tl.tensor,
    rows: tl.int32,
    columns: tl.int32,
    first_column: tl.int32,
    marks_pitch: tl.tensor,
    sums_pitch: tl.tensor,
    top: tl.int32,
    left: tl.int32,
    across: tl.int32,
    edge: tl.int32,
    tile: tl.constexpr,
    slab: tl.constexpr,
    features: tl.constexpr,
) -> None:
    """A program owns a tile's rows and a block of columns, and multiplies the panel into those.

    `marks` is the part of `members` that this launch multiplies, padded and in the products' dtype.
    The panel holds a matrix U of upper tiles, for which K = (U + Uᵀ) / 2. So aᵀKa = aᵀUa, and
    aᵀK1 = (aᵀU1 + 1ᵀUa) / 2. Each row of programs has its own pair of rows in `sums`.
    """
    dtype: tl.constexpr = panel.dtype.element_ty
    own = top + tl.program_id(1)
    i, c = block_range(own, tile), block_range(tl.program_id(0), features)
    total, row_sums = tl.full((tile, features), 0, dtype), tl.full((tile,), 0, dtype)
    for step in range(tl.maximum(left, own) * (tile // slab), (left + across) * (tile // slab)):
        j = block_range(step, slab)
        terms = tl.load(panel + in_panel(i[:, None], j[None, :], top, left, edge, tile))
        high, low, unit = split_rows(terms, marks.dtype.element_ty)
        theirs = tl.load(rows_of(marks, j - left * tile, marks_pitch) + c[None, :])
        total += unit * product_with_marks(high, low, theirs)
        row_sums += tl.sum(terms, 1)

    c += first_column
    is_real = (i < rows)[:, None] & (c < columns)[None, :]
    is_member = tl.load(rows_of(members, i, columns) + c[None, :], is_real, 0) != 0
    wide = total.to(tl.float64)
    both_ways = wide + tl.where(is_member, row_sums.to(tl.float64)[:, None], 0.0)
    own_sums = sums + 2 * tl.program_id(1) * sums_pitch + c
    add_to(own_sums, tl.sum(tl.where(is_member, wide, 0.0), 0))
    add_to(own_sums + sums_pitch, 0.5 * tl.sum(both_ways, 0))
