"""The pair weights: pair (i, j) weighs Σ_c W_ic W_jc. See csrc/common/weights.h."""

import triton.language as tl

from .... import constants as shared
from ...language import block_range, inline, load_wide, rows_of
from ..layout import require
from ..products import operand_rows, store_operand

PROBABILITY_TOLERANCE = tl.constexpr(shared.PROBABILITY_TOLERANCE)
BY_PREDICTED_CLASS = tl.constexpr(shared.BY_PREDICTED_CLASS)

# LMMD's `tally` is float64, starts as zeros, and has a row for each class: its number of source
# rows, its probability summed over the target, and whether it is the likeliest of any target row.
LABELLED, MASS, PREDICTED, TALLY_COLUMNS = map(tl.constexpr, range(4))
TALLY_ROWS, TALLY_CLASSES = tl.constexpr(64), tl.constexpr(16)  # a program's block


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
        i = first + tl.arange(0, TALLY_ROWS)
        labelled += (tl.load(labels + i, i < n, -1)[:, None] == c[None, :]).to(tl.int32)
        is_real = (i < m)[:, None] & (c < classes)[None, :]
        mass += load_wide(rows_of(probabilities, i, classes) + c[None, :], is_real).to(tl.float64)
    tl.store(tally + TALLY_COLUMNS * c + LABELLED, tl.sum(labelled, 0), c < classes)
    tl.store(tally + TALLY_COLUMNS * c + MASS, tl.sum(mass, 0), c < classes)


@inline
def check_probabilities(
    totals: tl.tensor, rows: tl.tensor, is_real: tl.tensor, classes: tl.tensor
) -> tl.tensor:
    """Returns each row's likeliest class: the first if several tie, and −1 for a row of zeros."""
    total = tl.full(is_real.shape, 0, tl.float64)
    least, most = total, total
    likeliest = tl.full(is_real.shape, -1, tl.int32)
    for first in range(0, classes, TALLY_CLASSES):
        c = first + tl.arange(0, TALLY_CLASSES)[None, :]
        entries = load_wide(rows + c, is_real[:, None] & (c < classes)).to(tl.float64)
        total += tl.sum(entries, 1)
        least = tl.minimum(least, tl.min(entries, 1))
        peak = tl.max(entries, 1)
        argmax = tl.min(tl.where(entries == peak[:, None], c, classes - 1), 1)
        likeliest = tl.where(peak > most, argmax, likeliest)
        most = tl.maximum(most, peak)
    require(totals, (least >= 0) & ((total == 0) | (tl.abs(total - 1) <= PROBABILITY_TOLERANCE)))
    return likeliest


@inline
def inspect_rows(
    totals: tl.tensor,
    tally: tl.tensor,
    labels: tl.tensor,
    probabilities: tl.tensor,
    n: tl.tensor,
    m: tl.tensor,
    classes: tl.tensor,
    block: tl.tensor,
) -> None:
    """Checks a block of labels and of probabilities, and marks the classes that those predict."""
    i = block_range(block, TALLY_ROWS)
    label = tl.load(labels + i, i < n, 0)
    require(totals, (label >= 0) & (label < classes))
    likeliest = check_probabilities(totals, rows_of(probabilities, i, classes), i < m, classes)
    tl.store(tally + TALLY_COLUMNS * likeliest + PREDICTED, 1.0, likeliest >= 0)


@inline
def read_tally(
    tally: tl.tensor, c: tl.tensor, classes: tl.tensor, weighting: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Whether each of these classes counts, its source rows, and its mass in the target."""
    own, is_real = tally + TALLY_COLUMNS * c, c < classes
    labelled, mass = tl.load(own + LABELLED, is_real, 0.0), tl.load(own + MASS, is_real, 0.0)
    predicted = tl.load(own + PREDICTED, is_real, 0.0)
    counts = (labelled > 0) & (tl.where(weighting == BY_PREDICTED_CLASS, predicted, mass) > 0)
    return counts, labelled, mass


@inline
def class_divisor(tally: tl.tensor, classes: tl.tensor, weighting: tl.tensor) -> tl.tensor:
    counted = tl.full((TALLY_CLASSES,), 0, tl.int32)
    for first in range(0, classes, TALLY_CLASSES):
        counts, _, _ = read_tally(tally, first + tl.arange(0, TALLY_CLASSES), classes, weighting)
        counted += counts.to(tl.int32)
    divisor = tl.where(weighting == BY_PREDICTED_CLASS, tl.maximum(tl.sum(counted, 0), 1), classes)
    return divisor.to(tl.float64)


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
    columns: tl.constexpr,
) -> None:
    """LMMD's W has a column for each class, and is an operand."""
    label = tl.load(labels + i, i < n, -1)[:, None]
    in_target = ((i >= n) & (i < n + m))[:, None]
    given, own = rows_of(probabilities, i - n, classes), operand_rows(weights, i, columns)[:, None]
    for first in range(0, columns, TALLY_CLASSES):
        c = first + tl.arange(0, TALLY_CLASSES)[None, :]
        counts, labelled, mass = read_tally(tally, c, classes, weighting)
        probability = load_wide(given + c, in_target & (c < classes)).to(tl.float64)
        weight = tl.where(label == c, 1 / labelled, -probability / mass)
        store_operand(own + c, tl.where(counts, weight, 0.0), columns)


@inline
def write_thin_weights(
    totals: tl.tensor,
    weights: tl.tensor,
    row_weights: tl.tensor,
    i: tl.tensor,
    n: tl.tensor,
    m: tl.tensor,
    columns: tl.constexpr,
) -> None:
    """Any other W has one or three columns. It is the caller's `row_weights`, or else MK-MMD's."""
    count = tl.where(i < n, n, m).to(tl.float64)
    for c in tl.static_range(columns):
        if row_weights is not None:
            weight = tl.load(row_weights + i * columns + c, i < n + m, 0.0)
            require(totals, weight * 0 == 0)
        elif c == 0:
            weight = tl.where(i < n, 1 / count, -1 / count)
        else:  # a column for each domain lifts its pairs' weight from 1/n² to 1/(n(n − 1))
            weight = tl.where((i < n) == (c == 1), 1 / (count * tl.sqrt(count - 1)), 0.0)
        tl.store(weights + i * columns + c, tl.where(i < n + m, weight, 0.0))


@inline
def covariance_weight(i: tl.tensor, n: tl.tensor, m: tl.tensor) -> tl.tensor:
    """In CORAL, a pair weighs the product of its rows' weights."""
    return tl.where(i < n + m, 1 / tl.where(i < n, n - 1, 1 - m).to(tl.float64), 0.0)
