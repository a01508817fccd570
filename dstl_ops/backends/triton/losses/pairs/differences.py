"""Distances and gradients from the differences of the caller's own rows.

They do not cancel, but they reuse nothing, so they serve only close pairs and the linear estimator.
Each function takes a vector of rows i, and a vector with one partner for each.
"""

import triton.language as tl

from ...language import add_to, inline
from ..layout import SCALE


@inline
def row_offsets(rows: tl.tensor, pitch: tl.tensor) -> tl.tensor:
    """Not pointers, which Triton 3.1 cannot move out of the layout of an sm_90 product."""
    return rows.to(tl.int64)[:, None] * pitch


@inline
def exact_distance(
    constants: tl.tensor,
    given: tl.tensor,
    i: tl.tensor,
    partner: tl.tensor,
    pitch: tl.tensor,
    is_radial: tl.constexpr,
    chunk: tl.constexpr,
) -> tl.tensor:
    scale = tl.load(constants + SCALE)
    own, theirs = row_offsets(i, pitch), row_offsets(partner, pitch)
    terms = tl.full((i.shape[0], chunk), 0, scale.dtype)
    for first in range(0, pitch, chunk):
        k = first + tl.arange(0, chunk)[None, :]
        x, y = tl.load(given + (own + k)), tl.load(given + (theirs + k))
        if is_radial:
            apart = (x - y) * scale
            terms += apart * apart
        else:
            terms -= 2 * (x * scale) * (y * scale)
    return tl.sum(terms, 1)


@inline
def add_exact_gradient(
    constants: tl.tensor,
    given: tl.tensor,
    partial: tl.tensor,
    i: tl.tensor,
    partner: tl.tensor,
    slope: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    pitch: tl.tensor,
    is_radial: tl.constexpr,
    chunk: tl.constexpr,
) -> None:
    """Adds slope · (z_i − z_partner) to the features from `begin` to `end`.

    This goes through memory a chunk at a time, which leaves the registers to the common case.
    """
    scale = tl.load(constants + SCALE)
    own, theirs = row_offsets(i, pitch), row_offsets(partner, pitch)
    tl.debug_barrier()  # other threads may have been the last to add to these entries
    for first in range(begin, end, chunk):
        k = first + tl.arange(0, chunk)[None, :]
        x = tl.load(given + (own + k)) if is_radial else 0.0
        apart = (x - tl.load(given + (theirs + k))) * scale
        add_to(partial + (own + k), slope[:, None] * apart)
