"""Centring by group.

Training collapses each class to a tight cluster, and distances within a cluster would cancel in
‖a‖² + ‖b‖² − 2a·b. So each row joins the nearest of a few centres, and the products act on its
residual from there. Centre 0 is the mean of all rows, and the others are *pivots*: rows that lie in
dense places. With a CORAL term the centres are the two domains' means instead, which makes the
product of two residuals CORAL's own.
"""

import triton.language as tl

from .... import constants as shared
from ...language import inline, load_wide, stacked_rows
from ..layout import CENTRE_DISTANCES, CENTRE_NORMS, GROUPS, MAX_GROUPS, MEAN, ORIGIN
from ..products import MIN_DOT_SIZE, dot

SAMPLE_ROWS = tl.constexpr(shared.GROUP_SAMPLE_ROWS)
SAMPLE_RUNS = tl.constexpr(shared.GROUP_SAMPLE_FEATURES // MIN_DOT_SIZE.value)
MIN_NEIGHBOURS = tl.constexpr(shared.GROUP_MIN_NEIGHBOURS)
RADIUS, SEPARATION = map(tl.constexpr, (shared.GROUP_RADIUS, shared.GROUP_SEPARATION))


@inline
def choose_pivots(
    source: tl.tensor,
    target: tl.tensor,
    moments: tl.tensor,
    n: tl.tensor,
    m: tl.tensor,
    width: tl.tensor,
    pitch: tl.tensor,
    scale: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The row of each group's pivot, and the number of groups.

    Evenly spaced rows are compared in a few runs of features. The row with the densest neighbours
    becomes a pivot, they all leave the contest, and so on. A poor choice costs only time.
    """
    sample, size = tl.arange(0, SAMPLE_ROWS), tl.minimum(n + m, SAMPLE_ROWS)
    rows = (sample.to(tl.int64) * (n + m) // size).to(tl.int32)
    pointers = stacked_rows(source, target, rows, n, width)
    products = tl.full((SAMPLE_ROWS, SAMPLE_ROWS), 0, tl.float32)
    norm = tl.full((SAMPLE_ROWS,), 0, tl.float32)
    for first in range(0, width, tl.maximum((width - 1) // SAMPLE_RUNS + 1, MIN_DOT_SIZE)):
        k = first + tl.arange(0, MIN_DOT_SIZE)[None, :]
        is_real = (sample < size)[:, None] & (k < width)
        origin = tl.load(moments + ORIGIN * pitch + k, k < width, 0.0)
        z = (load_wide(pointers + k, is_real).to(tl.float64) - origin) * scale
        z = tl.where(is_real, z, 0.0).to(tl.float32)
        products = dot(z, tl.trans(z), products)
        norm += tl.sum(z * z, 1)

    norms = norm[:, None] + norm[None, :]
    radius = norms * (RADIUS / 2)
    margin = radius - (norms - 2 * products)
    is_near = margin > 0
    has_neighbours = tl.sum(is_near.to(tl.int32), 1) > MIN_NEIGHBOURS  # it is near itself too
    density = tl.where(has_neighbours, tl.sum(tl.where(is_near, margin / radius, 0.0), 1), 0.0)

    pivots, groups = tl.full((MAX_GROUPS,), 0, tl.int32), tl.full((), 1, tl.int32)
    densest = tl.max(density, 0)
    while (densest > 0) & (groups < MAX_GROUPS):
        row = tl.max(tl.where(density == densest, rows, 0), 0)
        pivots = tl.where(tl.arange(0, MAX_GROUPS) == groups, row, pivots)
        is_covered = tl.max((is_near & (rows == row)[None, :]).to(tl.int32), 1) > 0
        density = tl.where(is_covered, 0.0, density)
        densest = tl.max(density, 0)
        groups += 1
    return pivots, groups


@inline
def write_centres(
    constants: tl.tensor,
    centres: tl.tensor,
    moments: tl.tensor,
    pivot_rows: tl.tensor,
    groups: tl.tensor,
    width: tl.tensor,
    pitch: tl.tensor,
    scale: tl.tensor,
    features: tl.constexpr,
) -> None:
    """Also their distances, from differences. Without `pivot_rows` they are the domains' means."""
    dtype: tl.constexpr = constants.dtype.element_ty
    g, h = tl.arange(0, MAX_GROUPS)[:, None], tl.arange(0, MAX_GROUPS)[None, :]
    distances = tl.full((MAX_GROUPS, MAX_GROUPS), 0, dtype)
    for first in range(0, pitch, features):
        k = first + tl.arange(0, features)[None, :]
        if pivot_rows is None:
            origin = tl.load(moments + MEAN * pitch + k)
            others = tl.load(moments + (MEAN + 1) * pitch + k)
        else:
            origin = tl.load(moments + ORIGIN * pitch + k)
            others = load_wide(pivot_rows + k, k < width).to(tl.float64)
        centre = tl.where(g == 0, origin, others)
        tl.store(centres + g * pitch + k, centre)
        if groups > 1:
            relative = ((centre - origin) * scale).to(dtype)
            apart = relative[:, None, :] - relative[None, :, :]
            distances += tl.sum(apart * apart, 2)

    # The sample's features may have told two pivots apart that lie together in the full width.
    norm = tl.sum(tl.where(h == 0, distances, 0.0), 1)
    is_crowded = (h < g) & (distances < (norm[:, None] + norm[None, :]) * SEPARATION)
    each = tl.arange(0, MAX_GROUPS)
    is_open = (each < groups) & (tl.max(is_crowded.to(tl.int32), 1) == 0)
    tl.store(constants + CENTRE_NORMS + each, tl.where(is_open, norm, float("inf")))
    tl.store(constants + CENTRE_DISTANCES + g * MAX_GROUPS + h, distances)
    tl.store(constants + GROUPS, groups)


@inline
def relative_centres(
    centres: tl.tensor, k: tl.tensor, pitch: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    """μ_h − μ_0 for all groups h, in a row of features k and in the dtype of the scale."""
    centre = tl.load(centres + tl.arange(0, MAX_GROUPS)[:, None] * pitch + k)
    return ((centre - tl.load(centres + k)) * scale).to(scale.dtype)


@inline
def nearest_centre(
    constants: tl.tensor,
    centres: tl.tensor,
    rows: tl.tensor,
    is_real: tl.tensor,
    width: tl.tensor,
    pitch: tl.tensor,
    scale: tl.tensor,
    features: tl.constexpr,
) -> tl.tensor:
    """For a column of pointers to the caller's rows. A row with a NaN joins group 0."""
    products = tl.full((rows.shape[0], MAX_GROUPS), 0, scale.dtype)
    for first in range(0, pitch, features):
        k = first + tl.arange(0, features)[None, :]
        x, origin = load_wide(rows + k, is_real & (k < width)), tl.load(centres + k)
        z = tl.where(is_real, (x - origin.to(scale.dtype)) * scale, 0.0).to(scale.dtype)
        products = dot(z, tl.trans(relative_centres(centres, k, pitch, scale)), products)
    h = tl.arange(0, MAX_GROUPS)[None, :]
    distances = tl.load(constants + CENTRE_NORMS + h) - 2 * products  # less ‖z‖², which all share
    return tl.max(tl.where(distances == tl.min(distances, 1)[:, None], h, 0), 1)
