"""The first launch of a layer: the means and scatter of its features, and LMMD's classes."""

import triton.language as tl

from ..language import block_range, inline, kernel, load_wide
from .calibration import is_idle
from .weights import TALLY_CLASSES, inspect_rows, tally_classes


@inline
def find_moments(
    features: tl.tensor, rows: tl.tensor, width: tl.tensor, k: tl.tensor, step: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The mean of the features k, and their scatter. Equal rows give exactly 0."""
    origin = load_wide(features + k, k < width).to(tl.float64)
    sums = tl.full((step, k.shape[0]), 0, tl.float64)
    squares = sums
    for first in range(0, rows, step):
        i = (first + tl.arange(0, step)).to(tl.int64)[:, None]
        values = load_wide(features + i * width + k[None, :], (i < rows) & (k < width)[None, :])
        offsets = tl.where(i < rows, values.to(tl.float64) - origin[None, :], 0.0)
        sums += offsets
        squares += offsets * offsets
    total = tl.sum(sums, 0)
    shift = total / rows.to(tl.float64)
    return origin + shift, tl.sum(tl.sum(squares, 0) - total * shift, 0)


@kernel
def moments_and_classes(
    only_if: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    means: tl.tensor,
    moments: tl.tensor,
    tally: tl.tensor,
    labels: tl.tensor,
    probabilities: tl.tensor,
    n: tl.int32,
    m: tl.int32,
    width: tl.tensor,
    classes: tl.int32,
    rows: tl.constexpr,
    features: tl.constexpr,
) -> None:
    """A program owns a block of features in all rows. Further programs look at the classes."""
    if is_idle(only_if):
        return
    block = tl.program_id(0)
    past_features = block - (width + features - 1) // features
    if past_features < 0:
        k = block_range(block, features)
        source_mean, source_scatter = find_moments(source, n, width, k, rows)
        target_mean, target_scatter = find_moments(target, m, width, k, rows)
        tl.store(means + k, source_mean, k < width)
        tl.store(means + width + k, target_mean, k < width)
        gap = source_mean - target_mean
        tl.store(moments + 3 * block, source_scatter)
        tl.store(moments + 3 * block + 1, target_scatter)
        tl.store(moments + 3 * block + 2, tl.sum(gap * gap, 0))
    elif tally is not None:
        past_classes = past_features - (classes + TALLY_CLASSES - 1) // TALLY_CLASSES
        if past_classes < 0:
            tally_classes(tally, labels, probabilities, n, m, classes, past_features)
        else:
            inspect_rows(tally, labels, probabilities, n, m, classes, past_classes)
