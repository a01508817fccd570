"""The first launch of a layer: statistics of each feature, and of LMMD's classes."""

import triton.language as tl

from ...language import block_range, inline, kernel, load_wide, rows_of
from ..layout import GREATEST, LEAST, MEAN, SCATTER, is_idle
from .weights import TALLY_CLASSES, inspect_rows, tally_classes


@inline
def describe_features(
    moments: tl.tensor,
    domain: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    pitch: tl.tensor,
    k: tl.tensor,
    rows: tl.constexpr,
) -> None:
    """The sums are of offsets from the first row, so that equal rows give exactly 0."""
    first_row = load_wide(domain + k, k < width).to(tl.float64)
    sums = tl.full((rows, k.shape[0]), 0, tl.float64)
    squares = sums
    least, greatest = sums, sums
    for first in range(0, count, rows):
        i = first + tl.arange(0, rows)
        is_real = (i < count)[:, None] & (k < width)[None, :]
        values = load_wide(rows_of(domain, i, width) + k[None, :], is_real)
        offsets = tl.where(is_real, values.to(tl.float64) - first_row[None, :], 0.0)
        sums += offsets
        squares += offsets * offsets
        least, greatest = tl.minimum(least, offsets), tl.maximum(greatest, offsets)
    total = tl.sum(sums, 0)
    shift = total / count.to(tl.float64)
    tl.store(moments + MEAN * pitch + k, first_row + shift)
    tl.store(moments + SCATTER * pitch + k, tl.sum(squares, 0) - total * shift)
    tl.store(moments + LEAST * pitch + k, first_row + tl.min(least, 0))
    tl.store(moments + GREATEST * pitch + k, first_row + tl.max(greatest, 0))


@kernel
def find_moments(
    only_if: tl.tensor,
    totals: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    moments: tl.tensor,
    tally: tl.tensor,
    labels: tl.tensor,
    probabilities: tl.tensor,
    n: tl.int32,
    m: tl.int32,
    width: tl.tensor,
    pitch: tl.tensor,
    classes: tl.int32,
    rows: tl.constexpr,
    features: tl.constexpr,
) -> None:
    """A program owns a block of features in all rows of one domain.

    For LMMD, further programs each tally a block of classes, and the last each check some rows.
    """
    if is_idle(only_if):
        return
    program = tl.program_id(0)
    past_features = program - 2 * (pitch // features)
    if past_features < 0:
        k, is_target = block_range(program // 2, features), program % 2
        domain, count = target if is_target else source, m if is_target else n
        describe_features(moments + is_target * pitch, domain, count, width, pitch, k, rows)
    elif tally is not None:
        past_classes = past_features - (classes + TALLY_CLASSES - 1) // TALLY_CLASSES
        if past_classes < 0:
            tally_classes(tally, labels, probabilities, n, m, classes, past_features)
        else:
            inspect_rows(totals, tally, labels, probabilities, n, m, classes, past_classes)
