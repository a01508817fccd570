"""Close pairs, whose distance would cancel in the product and is taken from a difference instead.

Centring by group leaves few of them: duplicates, and neighbours far from any centre. All rows of a
tile take their next close partner together, so the tile costs what its busiest row needs.
"""

import triton.language as tl

from .... import constants as shared
from ...language import inline
from ..layout import NARROWEST
from ..products import HALF_SCALE
from .differences import add_exact_gradient, exact_distance

CLOSE_FRACTION = tl.constexpr(shared.CLOSE_FRACTION)
NARROW_CLOSE_FRACTION = tl.constexpr(shared.NARROW_CLOSE_FRACTION)
NARROW_KERNEL_RATIO = tl.constexpr(shared.NARROW_KERNEL_RATIO)
# Two halves resolve nothing below 2^−24, so a difference of this size is left with about 20 bits.
LEAST_HALVED_DIFFERENCE = tl.constexpr(2.0**-5 / HALF_SCALE.value)


@inline
def close_limit(
    norm: tl.tensor, constants: tl.tensor, pitch: tl.tensor, is_halved: tl.constexpr
) -> tl.tensor:
    """As in csrc/common/pair.h, but for one row. A pair's limit is the sum of its two rows'."""
    is_narrow = 2 * norm > tl.load(constants + NARROWEST) * NARROW_KERNEL_RATIO
    limit = norm * tl.where(is_narrow, NARROW_CLOSE_FRACTION, CLOSE_FRACTION)
    if is_halved:  # rows that equal their centre are exact, and need no such floor
        least = pitch * (LEAST_HALVED_DIFFERENCE * LEAST_HALVED_DIFFERENCE)
        limit = tl.where(norm > 0, tl.maximum(limit, least), 0.0)
    return limit


@inline
def bits_of(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int64 if x.dtype == tl.float64 else tl.int32, bitcast=True)


@inline
def mark(x: tl.tensor, is_close: tl.tensor) -> tl.tensor:
    """A distance or a slope says in its last bit whether its pair is close, which saves a mask."""
    return (bits_of(x) & -2 | is_close.to(tl.int32)).to(x.dtype, bitcast=True)


@inline
def mark_slope(slope: tl.tensor, is_close: tl.tensor) -> tl.tensor:
    """A slope of 0 stays 0, and its pair costs the gradient nothing."""
    return mark(slope, is_close & (slope != 0))


@inline
def is_marked(x: tl.tensor) -> tl.tensor:
    return bits_of(x) & 1 != 0


@inline
def next_close(marked: tl.tensor, before: tl.tensor) -> tl.tensor:
    """Each row's last close column before the given one, or −1."""
    columns = tl.arange(0, marked.shape[1])[None, :]
    return tl.max(tl.where(is_marked(marked) & (columns < before[:, None]), columns, -1), 1)


@inline
def redo_close_distances(
    distance: tl.tensor,
    is_close: tl.tensor,
    constants: tl.tensor,
    given: tl.tensor,
    i: tl.tensor,
    first_partner: tl.tensor,
    pitch: tl.tensor,
    chunk: tl.constexpr,
) -> tl.tensor:
    """Returns the distances marked. Rows that coincide have no gradient, and so get no mark."""
    columns = tl.arange(0, is_close.shape[1])[None, :]
    distance = mark(distance, is_close)
    column = next_close(distance, tl.full(i.shape, is_close.shape[1], tl.int32))
    while tl.max(column, 0) >= 0:
        partner = tl.where(column < 0, i, first_partner + column)
        exact = exact_distance(constants, given, i, partner, pitch, True, chunk)
        distance = tl.where(columns == column[:, None], mark(exact, exact > 0)[:, None], distance)
        column = next_close(distance, column)
    return distance


@inline
def add_close_gradient(
    slope: tl.tensor,
    constants: tl.tensor,
    given: tl.tensor,
    partial: tl.tensor,
    i: tl.tensor,
    first_partner: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    pitch: tl.tensor,
    chunk: tl.constexpr,
) -> tl.tensor:
    """Adds the gradient of the marked slopes, and returns the others."""
    columns = tl.arange(0, slope.shape[1])[None, :]
    column = next_close(slope, tl.full(i.shape, slope.shape[1], tl.int32))
    while tl.max(column, 0) >= 0:
        partner = tl.where(column < 0, i, first_partner + column)
        own = tl.sum(tl.where(columns == column[:, None], slope, 0.0), 1)
        add_exact_gradient(
            constants, given, partial, i, partner, own, begin, end, pitch, True, chunk
        )
        column = next_close(slope, column)
    return tl.where(is_marked(slope), 0.0, slope)
