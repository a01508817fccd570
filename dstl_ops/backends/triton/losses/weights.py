"""The pair weights: pair (i, j) weighs Σ_c W_ic W_jc. See csrc/common/weights.h."""

import triton.language as tl

from ... import constants
from ..language import SLAB, block_range, inline, load_wide

# LMMD's `tally`, float64 and zeroed: whether any label or probability is bad, then a row per class.
BAD, LABELLED, MASS, PREDICTED = map(tl.constexpr, range(4))
TALLY_ROWS, TALLY_CLASSES = tl.constexpr(64), tl.constexpr(32)
TOLERANCE, BY_PREDICTED_CLASS, DISTINCT_PAIRS = map(
    tl.constexpr,
    (constants.PROBABILITY_TOLERANCE, constants.BY_PREDICTED_CLASS, constants.DISTINCT_PAIRS),
)


@inline
def tally_classes(
    tally: tl.tensor,
    labels: tl.tensor,
    probabilities: tl.tensor,
    n: tl.tensor,
    m: tl.tensor,
    classes: tl.tensor,
    block: tl.tensor,
) -> None:
    """Counts the labels and sums the probabilities of a block of classes."""
    c = block_range(block, TALLY_CLASSES)
    labelled = tl.full((TALLY_ROWS, TALLY_CLASSES), 0, tl.int32)
    mass = tl.full((TALLY_ROWS, TALLY_CLASSES), 0, tl.float64)
    for first in range(0, tl.maximum(n, m), TALLY_ROWS):
        i = (first + tl.arange(0, TALLY_ROWS)).to(tl.int64)[:, None]
        labelled += (tl.load(labels + i, i < n, -1) == c[None, :]).to(tl.int32)
        is_real = (i < m) & (c < classes)[None, :]
        mass += load_wide(probabilities + i * classes + c[None, :], is_real).to(tl.float64)
    tl.store(tally + LABELLED + 3 * c, tl.sum(labelled, 0), c < classes)
    tl.store(tally + MASS + 3 * c, tl.sum(mass, 0), c < classes)


@inline
def inspect_rows(
    tally: tl.tensor,
    labels: tl.tensor,
    probabilities: tl.tensor,
    n: tl.tensor,
    m: tl.tensor,
    classes: tl.tensor,
    block: tl.tensor,
) -> None:
    """Checks a block of rows, and marks each one's likeliest class, the first if they tie."""
    i = block_range(block, TALLY_ROWS)
    total = tl.full((TALLY_ROWS,), 0, tl.float64)
    least, most = total, total
    likeliest = tl.full((TALLY_ROWS,), 0, tl.int32)
    for first in range(0, classes, TALLY_CLASSES):
        c = first + tl.arange(0, TALLY_CLASSES)[None, :]
        is_real = (i < m)[:, None] & (c < classes)
        entries = load_wide(probabilities + i[:, None] * classes + c, is_real).to(tl.float64)
        total += tl.sum(entries, 1)
        least = tl.minimum(least, tl.min(entries, 1))
        peak = tl.max(entries, 1)
        argmax = tl.min(tl.where(entries == peak[:, None], c, classes - 1), 1)
        likeliest = tl.where(peak > most, argmax, likeliest)
        most = tl.maximum(most, peak)
    label = tl.load(labels + i, i < n, 0)
    is_valid = (i >= m) | ((least >= 0) & (tl.abs(total - 1) <= TOLERANCE))
    is_valid &= (label >= 0) & (label < classes)
    # Several programs may write to one place here, but then they write the same value.
    tl.store(tally + PREDICTED + 3 * likeliest, 1.0, i < m)
    tl.store(tally + BAD, float("nan"), tl.min(is_valid.to(tl.int32), 0) == 0)


@inline
def write_class_weights(
    weights: tl.tensor,
    tally: tl.tensor,
    labels: tl.tensor,
    probabilities: tl.tensor,
    i: tl.tensor,
    n: tl.tensor,
    m: tl.tensor,
    classes: tl.tensor,
    weighting: tl.tensor,
) -> tl.tensor:
    """LMMD's W for a column of rows. Returns the divisor of its sum over classes."""
    pitch = (classes + SLAB - 1) // SLAB * SLAB
    label = tl.load(labels + i, i < n, -1)
    counted = tl.full((1, SLAB), 0, tl.int32)
    for first in range(0, classes, SLAB):
        c = first + tl.arange(0, SLAB)[None, :]
        labelled = tl.load(tally + LABELLED + 3 * c, c < classes, 0.0)
        mass = tl.load(tally + MASS + 3 * c, c < classes, 0.0)
        predicted = tl.load(tally + PREDICTED + 3 * c, c < classes, 0.0)
        counts = (labelled > 0) & (tl.where(weighting == BY_PREDICTED_CLASS, predicted, mass) > 0)
        counted += counts.to(tl.int32)
        in_target = (i >= n) & (i < n + m) & (c < classes)
        entry = load_wide(probabilities + (i - n) * classes + c, in_target).to(tl.float64)
        weight = tl.where(label == c, 1 / labelled, -entry / mass)
        tl.store(weights + i * pitch + c, tl.where(counts, weight, 0.0))
    divisor = tl.where(weighting == BY_PREDICTED_CLASS, tl.maximum(tl.sum(counted), 1), classes)
    return divisor.to(tl.float64)


@inline
def write_domain_weights(
    weights: tl.tensor, i: tl.tensor, n: tl.tensor, m: tl.tensor, pairs: tl.tensor
) -> None:
    """MK-MMD's W. A column per domain lifts the unbiased weight from 1/n² to 1/(n(n − 1))."""
    c = tl.arange(0, SLAB)[None, :]
    rows = tl.where(i < n, n, m).to(tl.float64)
    is_lift = (pairs == DISTINCT_PAIRS) & (c == tl.where(i < n, 1, 2))
    lift = tl.where(is_lift, 1 / (rows * tl.sqrt(rows - 1)), 0.0)
    weight = tl.where(c == 0, tl.where(i < n, 1 / rows, -1 / rows), lift)
    tl.store(weights + i * SLAB + c, tl.where(i < n + m, weight, 0.0))
