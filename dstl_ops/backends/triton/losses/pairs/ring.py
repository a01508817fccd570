"""The linear estimator. A row meets the rows before and after its position in both domains.

Every pair is met from both ends, so each end takes half its weight and owns its gradient. The
slopes are stored as [layer, row, partner].
"""

import triton.language as tl

from ...language import block_range, inline, kernel
from ..families import POLYNOMIAL, evaluate_kernel
from ..layout import MMD_SUM, SHIFT, add_sum
from .differences import add_exact_gradient, exact_distance
from .tiles import join_layers

PARTNERS = tl.constexpr(4)


@inline
def ring_partner(i: tl.tensor, which: tl.tensor, n: tl.tensor) -> tl.tensor:
    """A row of padding is its own partner."""
    position = (i + n - 1 + which % 2 * 2) % n
    return tl.where(i < 2 * n, which // 2 * n + position, i)


@kernel
def ring_forward(
    totals: tl.tensor,
    constants: tl.tensor,
    given: tl.tensor,
    slopes: tl.tensor,
    n: tl.int32,
    pitch: tl.tensor,
    height: tl.tensor,
    layer: tl.int32,
    layers: tl.int32,
    family: tl.constexpr,
    rows: tl.constexpr,
    features: tl.constexpr,
) -> None:
    """A program owns all pairs of a few rows in one layer."""
    dtype: tl.constexpr = given.dtype.element_ty
    pair = block_range(tl.program_id(0), rows * PARTNERS)
    i = pair // PARTNERS
    partner = ring_partner(i, pair % PARTNERS, n)
    half = (0.5 / n.to(tl.float64)).to(dtype)
    weight = tl.where(i < 2 * n, tl.where((i < n) == (partner < n), half, -half), 0.0)

    distance = exact_distance(constants, given, i, partner, pitch, family != POLYNOMIAL, features)
    value, slope = evaluate_kernel(distance, constants, family)
    stride = height.to(tl.int64) * PARTNERS
    value, slope = join_layers(value, slope, weight, slopes + pair, stride, layer, layers)
    tl.store(slopes + layer * stride + pair, slope)
    if layer == layers - 1:
        shift = tl.load(totals + SHIFT).to(dtype)
        add_sum(totals, tl.program_id(0), MMD_SUM, weight * (value - shift))


@kernel
def ring_gradient(
    constants: tl.tensor,
    given: tl.tensor,
    partial: tl.tensor,
    slopes: tl.tensor,
    n: tl.int32,
    pitch: tl.tensor,
    height: tl.tensor,
    layer: tl.int32,
    family: tl.constexpr,
    rows: tl.constexpr,
    features: tl.constexpr,
) -> None:
    i = block_range(tl.program_id(0), rows)
    own_slopes = slopes + (layer * height.to(tl.int64) + i) * PARTNERS
    for which in range(PARTNERS):
        partner, slope = ring_partner(i, which, n), tl.load(own_slopes + which)
        add_exact_gradient(
            constants, given, partial, i, partner, slope,
            0, pitch, pitch, family != POLYNOMIAL, features,
        )  # fmt: skip
