"""The memory through which one kernel of a loss hands its findings to the next.

The kernels work on z = scale · x, where the scale is the power of two that brings the spread of
every feature below 1, and on kernels whose weights sum to 1. The real magnitude of the input stays
in "units" that multiply the results at the end.

A layer has these buffers. Their rows are padded to `height`, and their features to `pitch`.

    moments     float64 statistics of each feature
    centres     float64, the centre of each group of rows
    constants   the scalars of the inner loops
    residuals   r = scale · (x − the centre of its group), as an operand of products.py
    given       the caller's own rows x, whose differences do not cancel
    fields      a few numbers for each row
    partial     the gradient so far: −Σ G_ij r_j over most pairs, Σ G_ij (z_i − z_j) over close ones
"""

import triton.language as tl

from ... import constants as shared
from ..language import add_to, inline, saturate

MAX_GROUPS = tl.constexpr(shared.MAX_GROUPS)

# `totals`, which the layers share, is float64 and starts as zeros.
ZERO_OR_NAN = tl.constexpr(0)  # NaN if the input is unusable. Raising would make the host wait
MMD_UNIT, CORAL_UNIT = map(tl.constexpr, (1, 2))
ENERGY_UNIT = tl.constexpr(3)  # the factor in MMD_UNIT that comes from layers with an energy kernel
KERNEL_AT_ZERO, KERNEL_AT_MEAN, SHIFT = map(tl.constexpr, (4, 5, 6))  # the sums take K − SHIFT
CORAL_LOSS = tl.constexpr(7)
LEAST_CORAL = tl.constexpr(8)  # below this, CORAL's sum has cancelled
COVARIANCE_UNIT = tl.constexpr(9)  # no entry of the covariances' difference is larger
SUMS = tl.constexpr(10)  # from here on, a table with a row for each program that sums pairs
MMD_SUM, CORAL_SUM, CORAL_MAGNITUDE = map(tl.constexpr, range(3))
TABLE_COLUMNS = tl.constexpr(4)

# The rows of `moments`. Each of the first four has the source's row, and then the target's.
MEAN, SCATTER, LEAST, GREATEST, ORIGIN = map(tl.constexpr, range(0, 10, 2))
MOMENTS = ORIGIN.value + 1  # the origin is the mean of all rows, or 0 for a polynomial

# `constants`, in the dtype of the arithmetic.
SCALE, GRADIENT_UNIT, CORAL_SLOPE, POWER, OFFSET, GROUPS, COMPONENTS = map(tl.constexpr, range(7))
TOTAL_SCATTER = tl.constexpr(7)  # Σ‖z − origin‖²
NARROWEST = tl.constexpr(8)  # the least bandwidth, as a distance between rows of z
RADIAL_PART = tl.constexpr(9)  # the multiple of z − origin that a live bandwidth takes away
CENTRE_NORMS = tl.constexpr(16)  # ‖μ_h − μ_0‖², or infinity for a centre that no row may join
CENTRE_DISTANCES = tl.constexpr(CENTRE_NORMS.value + shared.MAX_GROUPS)  # ‖μ_g − μ_h‖²
# Each component has a rate, a factor in K, and a factor in the slope G.
COMPONENT_TABLE = tl.constexpr(CENTRE_DISTANCES.value + shared.MAX_GROUPS**2)

# The rows of `fields`, each with an entry for every row i of the batch.
NORM, GROUP, CORAL_WEIGHT = map(tl.constexpr, range(3))
CLOSE_LIMIT = tl.constexpr(
    3
)  # a pair is close if its distance is below the sum of its rows' limits
ROUNDED_TERMS = tl.constexpr(4)  # Σ_j G_ij² ‖r_j‖², which estimates the error of single products
GROUP_OFFSETS = tl.constexpr(5)  # for each group h, with δ = μ_g(i) − μ_h: 2 δ·r_i + ‖δ‖² / 2
GROUP_SUMS = tl.constexpr(GROUP_OFFSETS.value + shared.MAX_GROUPS)  # −Σ G_ij over each group
FIELDS = GROUP_SUMS.value + shared.MAX_GROUPS


@inline
def field(fields: tl.tensor, which: tl.tensor, rows: tl.tensor, height: tl.tensor) -> tl.tensor:
    return fields + height.to(tl.int64) * which + rows


@inline
def is_idle(only_if: tl.tensor) -> tl.tensor:
    """Whether this is a retry, and the first pass did not cancel."""
    idle = tl.full((), 0, tl.int1)
    if only_if is not None:
        idle = tl.load(only_if) == 0
    return idle


@inline
def require(totals: tl.tensor, is_valid: tl.tensor) -> None:
    """Turns all results NaN unless the whole vector is true. Programs that race write the same."""
    tl.store(totals + ZERO_OR_NAN, float("nan"), tl.min(is_valid.to(tl.int32), 0) == 0)


@inline
def gradient_unit(totals: tl.tensor, constants: tl.tensor) -> tl.tensor:
    dtype: tl.constexpr = constants.dtype.element_ty
    unit = tl.load(constants + GRADIENT_UNIT).to(tl.float64) * tl.load(totals + ENERGY_UNIT)
    return saturate(unit, dtype) + tl.load(totals + ZERO_OR_NAN).to(dtype)


@inline
def add_sum(totals: tl.tensor, program: tl.tensor, column: tl.constexpr, terms: tl.tensor) -> None:
    """Adds a vector of terms to a program's row in the table of sums."""
    add_to(totals + SUMS + TABLE_COLUMNS * program + column, tl.sum(terms.to(tl.float64), 0))


@inline
def sum_table(
    table: tl.tensor, rows: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Adds up each column of a float64 table that other programs wrote, in a fixed order."""
    columns = tl.arange(0, TABLE_COLUMNS)
    sums = tl.full((256, TABLE_COLUMNS), 0, tl.float64)
    for first in range(0, rows, 256):
        row = first + tl.arange(0, 256)[:, None]
        sums += tl.load(table + row * TABLE_COLUMNS + columns[None, :], row < rows, 0.0)
    total = tl.sum(sums, 0)
    return (
        tl.sum(tl.where(columns == 0, total, 0.0), 0),
        tl.sum(tl.where(columns == 1, total, 0.0), 0),
        tl.sum(tl.where(columns == 2, total, 0.0), 0),
        tl.sum(tl.where(columns == 3, total, 0.0), 0),
    )
