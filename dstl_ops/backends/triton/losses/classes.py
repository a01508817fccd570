"""LMMD's matrix W, and the check of its labels and of any probabilities."""

import torch
import triton.language as tl
from torch import Tensor

from ... import constants as shared
from ..language import block_range, ceil_div, kernel, load_wide, rows_of

# The rows and classes that a program of each kernel takes at a time.
INSPECTED_ROWS, INSPECTED_CLASSES, ROWS, CLASSES = 64, 16, 1024, 4
TOLERANCE = tl.constexpr(shared.PROBABILITY_TOLERANCE)
NO_CLASS, INVALID = tl.constexpr(-1), tl.constexpr(-2)


@kernel
def inspect_rows(
    probabilities: tl.tensor,
    likeliest: tl.tensor,
    count: tl.int32,
    classes: tl.int32,
    rows: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Each row's likeliest class, the first if they tie. A row of zeros has none."""
    i = block_range(tl.program_id(0), rows)
    total = tl.full((rows,), 0, tl.float64)
    least, most, best = total, total, tl.full((rows,), NO_CLASS, tl.int32)
    for first in range(0, classes, block):
        c = first + tl.arange(0, block)[None, :]
        values = load_wide(
            rows_of(probabilities, i, classes) + c, (i[:, None] < count) & (c < classes)
        )
        own = tl.max(values, 1)
        own_best = tl.min(tl.where(values == own[:, None], c, classes), 1)
        best, most = tl.where(own > most, own_best, best), tl.maximum(most, own.to(tl.float64))
        total += tl.sum(values, 1)
        least = tl.minimum(least, tl.min(values, 1).to(tl.float64))
    is_valid = (least == 0) & ((total == 0) | (tl.abs(total - 1) <= TOLERANCE))
    tl.store(likeliest + i, tl.where(is_valid, best, INVALID), i < count)


@kernel
def weigh_classes(
    labels: tl.tensor,
    probabilities: tl.tensor,
    likeliest: tl.tensor,
    weights: tl.tensor,
    counted: tl.tensor,
    n: tl.int32,
    m: tl.int32,
    classes: tl.int32,
    needs_prediction: tl.int32,
    rows: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """A program owns some classes. `counted` gets how many of them count, or NaN for bad input."""
    c = block_range(tl.program_id(0), block)[None, :]
    labelled = tl.full((rows, block), 0, tl.int32)
    predicted, bad, mass = labelled, tl.full((rows, 1), 0, tl.int1), labelled.to(tl.float64)
    for first in range(0, tl.maximum(n, m), rows):
        i = first + tl.arange(0, rows)[:, None]
        label, best = tl.load(labels + i, i < n, 0), tl.load(likeliest + i, i < m, NO_CLASS)
        labelled += ((label == c) & (i < n)).to(tl.int32)
        predicted += (best == c).to(tl.int32)
        mass += load_wide(probabilities + i.to(tl.int64) * classes + c, (i < m) & (c < classes))
        bad |= (label < 0) | (label >= classes) | (best == INVALID)

    source_rows, target_mass = tl.sum(labelled, 0)[None, :], tl.sum(mass, 0)[None, :]
    counts = (source_rows > 0) & (target_mass > 0)
    counts &= (tl.sum(predicted, 0)[None, :] > 0) | (needs_prediction == 0)
    is_bad = tl.max(bad.to(tl.int32)) > 0
    tl.store(
        counted + tl.program_id(0), tl.where(is_bad, float("nan"), tl.sum(counts.to(tl.float32)))
    )
    of_source = tl.where(counts, 1 / source_rows.to(tl.float64), 0.0)
    of_target = tl.where(counts, -1 / target_mass, 0.0)
    for first in range(0, n + m, rows):
        i = first + tl.arange(0, rows)[:, None].to(tl.int64)
        is_real = (i < n + m) & (c < classes)
        source = tl.where(tl.load(labels + i, i < n, -1) == c, of_source, 0.0)
        target = load_wide(probabilities + (i - n) * classes + c, is_real & (i >= n)) * of_target
        tl.store(weights + i * classes + c, tl.where(i < n, source, target), is_real)


def find_likeliest(probabilities: Tensor) -> Tensor:
    likeliest = probabilities.new_empty(len(probabilities), dtype=torch.int32)
    inspect_rows[ceil_div(len(likeliest), INSPECTED_ROWS),](
        probabilities, likeliest, *probabilities.shape, INSPECTED_ROWS, INSPECTED_CLASSES
    )
    return likeliest


def class_weights(
    labels: Tensor, probabilities: Tensor, weighting: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """W, and some numbers that add up to the classes that count, or to NaN."""
    n, (m, classes) = len(labels), probabilities.shape
    weights = labels.new_empty(n + m, classes, dtype=dtype)
    counted = labels.new_empty(ceil_div(classes, CLASSES), dtype=torch.float64)
    needs_prediction = int(weighting == shared.BY_PREDICTED_CLASS)
    weigh_classes[len(counted),](
        labels, probabilities, find_likeliest(probabilities), weights, counted,
        n, m, classes, needs_prediction, ROWS, CLASSES, num_warps=16,
    )  # fmt: skip
    return weights, counted
