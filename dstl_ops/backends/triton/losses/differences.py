"""Distances and gradients from the differences of the caller's own rows.

They do not cancel, but they reuse nothing, so they serve only close pairs and the linear estimator.
"""

import triton.language as tl

from ..language import block_range, inline, kernel, stacked_rows
from .calibration import SCALE, add_sum, evaluate_kernel, gradient_unit


@inline
def difference(own: tl.tensor, partners: tl.tensor, k: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """z_i − z_j in the features k, along a new last axis, from pointers to the given rows."""
    return (
        tl.load(tl.expand_dims(own, -1) + k) - tl.load(tl.expand_dims(partners, -1) + k)
    ) * scale


@inline
def exact_distance(
    own: tl.tensor, partners: tl.tensor, pitch: tl.tensor, scale: tl.tensor, features: tl.constexpr
) -> tl.tensor:
    distance = tl.full(partners.shape, 0, scale.dtype)
    for first in range(0, pitch, features):
        apart = difference(own, partners, first + tl.arange(0, features), scale)
        distance += tl.sum(apart * apart, -1)
    return distance


@kernel
def sum_ring(
    totals: tl.tensor,
    constants: tl.tensor,
    given: tl.tensor,
    source_gradient: tl.tensor,
    target_gradient: tl.tensor,
    n: tl.int32,
    width: tl.tensor,
    pitch: tl.tensor,
    components: tl.int32,
    tile: tl.constexpr,
    features: tl.constexpr,
) -> None:
    """The linear estimator. A row meets the rows before and after its position in both domains.

    Every pair is met from both ends, so each end takes half its weight and owns its gradient.
    """
    i = block_range(tl.program_id(0), tile)
    is_real = (i < 2 * n)[:, None]
    which = tl.arange(0, 4)[None, :]
    partner = which // 2 * n + (i[:, None] + tl.where(which % 2 == 0, 1, n - 1)) % n
    own, partners = (
        given + i[:, None] * pitch,
        given + tl.where(is_real, partner, i[:, None]) * pitch,
    )
    half = (0.5 / n.to(tl.float64)).to(given.dtype.element_ty)
    weight = tl.where((i[:, None] < n) == (partner < n), half, -half)

    scale = tl.load(constants + SCALE)
    distance = exact_distance(own, partners, pitch, scale, features)
    value, slope = evaluate_kernel(distance, constants, components)
    add_sum(totals, tl.program_id(0), 0, tl.sum((weight * (value - 1)).to(tl.float64)))

    if source_gradient is not None:
        gradient = stacked_rows(source_gradient, target_gradient, i, n, width)
        unit = gradient_unit(totals, constants)
        for first in range(0, pitch, features):
            k = first + tl.arange(0, features)
            total = tl.sum((weight * slope)[:, :, None] * difference(own, partners, k, scale), 1)
            tl.store(gradient + k[None, :], total * unit, is_real & (k < width)[None, :])
