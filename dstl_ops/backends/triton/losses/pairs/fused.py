"""The sum over all pairs of narrow rows, with its gradient, in one launch that never stores G."""

import triton.language as tl

from ...language import add_to, block_range, kernel, rows_of
from ..families import NO_FAMILY, evaluate_kernel
from ..layout import CORAL_MAGNITUDE, CORAL_SUM, MAX_GROUPS, MMD_SUM, SHIFT, add_sum, is_idle
from ..products import load_halves, operand_rows, product, split_rows
from .close import add_close_gradient, is_marked, mark_slope
from .tiles import (
    add_row_sums,
    coral_terms,
    pair_weights,
    rounded_terms,
    sum_by_group,
    tile_distances,
)


@kernel
def sum_pairs_fused(
    only_if: tl.tensor,
    totals: tl.tensor,
    constants: tl.tensor,
    residuals: tl.tensor,
    given: tl.tensor,
    fields: tl.tensor,
    partial: tl.tensor,
    weights: tl.tensor,
    height: tl.tensor,
    stride: tl.int32,
    rank: tl.int32,
    ranks: tl.int32,
    with_gradient: tl.int32,
    family: tl.constexpr,
    has_coral: tl.constexpr,
    is_distinct: tl.constexpr,
    columns: tl.constexpr,
    products: tl.constexpr,
    tile: tl.constexpr,
    chunk: tl.constexpr,
    head: tl.constexpr,
    tail: tl.constexpr,
) -> None:
    """As in flash attention, a program keeps a tile's rows and gradient on chip and meets all rows.

    That computes each pair from both ends, but needs no memory for G and no sums across programs.
    A block's size must be a power of two, so a row is a `head` and a `tail`: 80 is 64 + 16.

    The source's pairs and the target's nearly cancel. Visiting the tiles `stride` apart mixes the
    two, which keeps the running sums small, and so their rounding errors too.

    `with_gradient` is no constant, so that the loss has the same bits with and without it.
    """
    if is_idle(only_if):
        return
    pitch: tl.constexpr = head + tail
    own, tiles = rank + tl.program_id(0) * ranks, height // tile
    i, shift = block_range(own, tile), tl.load(totals + SHIFT).to(tl.float32)

    in_head = tl.arange(0, head)[None, :]
    own_rows = operand_rows(residuals, i, pitch)[:, None]
    own_head, own_head_low = load_halves(own_rows + in_head, None, pitch, products)
    head_total = tl.full((tile, head), 0, tl.float32)
    if tail > 0:
        in_tail = head + tl.arange(0, tail)[None, :]
        own_tail, own_tail_low = load_halves(own_rows + in_tail, None, pitch, products)
        tail_total = tl.full((tile, tail), 0, tl.float32)
    group_sums = tl.full((tile, MAX_GROUPS), 0, tl.float32)
    rounded = tl.full((tile,), 0, tl.float32)
    mmd = tl.full((tile,), 0, tl.float64)
    coral, magnitude = mmd, mmd

    other = tl.full((), 0, tl.int32)
    for _ in range(tiles):
        j = block_range(other, tile)
        their_rows = operand_rows(residuals, j, pitch)[:, None]
        head_j, head_j_low = load_halves(their_rows + in_head, None, pitch, products)
        dots = product(own_head, own_head_low, tl.trans(head_j), tl.trans(head_j_low), products)
        if tail > 0:
            tail_j, tail_j_low = load_halves(their_rows + in_tail, None, pitch, products)
            dots += product(
                own_tail, own_tail_low, tl.trans(tail_j), tl.trans(tail_j_low), products
            )

        if family == NO_FAMILY:
            slope = tl.full((tile, tile), 0, tl.float32)
        else:
            distance, has_close = tile_distances(
                dots, constants, given, fields, own, other, pitch, height, family, chunk
            )
            value, slope = evaluate_kernel(distance, constants, family)
            weight = pair_weights(weights, i, j, own == other, is_distinct, columns)
            mmd += tl.sum(weight * (value - shift), 1)
            slope *= weight
        if has_coral:
            coral_slope, terms, uncancelled = coral_terms(dots, constants, fields, i, j, height)
            slope, coral, magnitude = slope + coral_slope, coral + terms, magnitude + uncancelled

        if with_gradient:
            if family != NO_FAMILY:  # noqa: SIM102, since this is known at compile time
                if has_close:
                    slope = mark_slope(slope, is_marked(distance))
                    slope = add_close_gradient(
                        slope, constants, given, partial, i, other * tile, 0, pitch, pitch, chunk
                    )
            high, low, unit = split_rows(slope, tl.float16)
            head_total -= unit * product(high, low, head_j, head_j_low, products)
            if tail > 0:
                tail_total -= unit * product(high, low, tail_j, tail_j_low, products)
            group_sums -= unit * sum_by_group(high, low, fields, j, height)
            if products == 1:
                rounded += rounded_terms(slope, fields, j, height)
        other = (other + stride) % tiles

    add_sum(totals, own, MMD_SUM, mmd)
    if has_coral:
        add_sum(totals, own, CORAL_SUM, coral)
        add_sum(totals, own, CORAL_MAGNITUDE, magnitude)
    if with_gradient:
        tl.debug_barrier()  # other threads may have added close pairs to these rows
        add_to(rows_of(partial, i, pitch) + in_head, head_total)
        if tail > 0:
            add_to(rows_of(partial, i, pitch) + in_tail, tail_total)
        add_row_sums(fields, i, height, group_sums, rounded)
