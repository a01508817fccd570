"""Matrix products at float32's accuracy on float16 tensor cores, and the distances that they give.

A float32 is split into its rounded float16 and what the rounding lost. Three products of these
halves stand for one, since the fourth is below 2⁻²² of the result. Float64 is multiplied as it is.
"""

import triton.language as tl

from ..language import inline, rows_of
from .families import POLYNOMIAL

# Operands are scaled by powers of two, so that their largest is just below 2 · 2¹⁴.
TOP_EXPONENT = tl.constexpr(14)


@inline
def unit_for(largest: tl.tensor) -> tl.tensor:
    """The power of two that values of up to this size are divided by, to become an operand."""
    if largest.dtype == tl.float64:
        unit = tl.full(largest.shape, 1, tl.float64)
    else:
        exponent = largest.to(tl.int32, bitcast=True) >> 23 & 0xFF
        unit = (tl.maximum(exponent - TOP_EXPONENT, 1) << 23).to(tl.float32, bitcast=True)
    return unit


@inline
def split(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    if values.dtype == tl.float64:
        high, low = values, values
    else:
        high = values.to(tl.float16)
        low = (values - high.to(tl.float32)).to(tl.float16)
    return high, low


@inline
def split_rows(values: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For values that have no bound in advance. Each row gets a unit of its own."""
    unit = unit_for(tl.max(tl.abs(values), 1))
    high, low = split(values * (1 / unit)[:, None])
    return high, low, unit


@inline
def load_split(pointers: tl.tensor, pitch: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """From a matrix whose rows hold their `pitch` high halves, and then their low ones."""
    high = tl.load(pointers)
    low = high if high.dtype == tl.float64 else tl.load(pointers + pitch)
    return high, low


@inline
def multiply(
    high: tl.tensor, low: tl.tensor, right_high: tl.tensor, right_low: tl.tensor
) -> tl.tensor:
    """Tensor cores truncate sums, so the small products come first, and callers add the results."""
    if high.dtype == tl.float64:
        total = tl.dot(high, right_high, input_precision="ieee", out_dtype=tl.float64)
    else:
        total = tl.dot(high, right_high, tl.dot(high, right_low, tl.dot(low, right_high)))
    return total


@inline
def tile_distances(
    x: tl.tensor,
    z: tl.tensor,
    facts: tl.tensor,
    unit: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    pitch: tl.tensor,
    family: tl.constexpr,
    slab: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The squared distances between these positions, and whether they came from differences.

    ‖a‖² + ‖b‖² − 2a·b loses its digits for a *close* pair. A tile that has one is redone from the
    differences of its rows, which takes a few times as long and needs no list of such pairs.
    """
    products = tl.full((i.shape[0], j.shape[0]), 0, x.dtype.element_ty)
    for first in range(0, pitch, slab):
        k = first + tl.arange(0, slab)[None, :]
        high, low = load_split(rows_of(z, i, 2 * pitch) + k, pitch)
        their_high, their_low = load_split(rows_of(z, j, 2 * pitch) + k, pitch)
        products += multiply(high, low, tl.trans(their_high), tl.trans(their_low))
    distance, is_exact = -2 * unit * unit * products, False
    if family != POLYNOMIAL:
        is_diagonal = i[:, None] == j[None, :]
        distance += tl.load(facts + 2 * i)[:, None] + tl.load(facts + 2 * j)[None, :]
        is_close = (distance < tl.load(facts + 2 * i + 1)[:, None]) & (is_diagonal == 0)
        is_exact = tl.max(is_close.to(tl.int32)) > 0
        distance = tl.where(is_diagonal | is_exact, 0.0, distance)
        for feature in range(pitch * is_exact):
            difference = (
                tl.load(rows_of(x, i, pitch) + feature)
                - tl.load(x + j.to(tl.int64) * pitch + feature)[None, :]
            )
            distance += difference * difference
    return distance, is_exact
