"""A permutation test that moves bins of rows, and so needs only the block sums of K.

This follows Domingo-Enrich, Dwivedi and Mackey, "Cheap Permutation Testing", arXiv:2502.07672.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# The smaller sample is cut into about this many bins, which costs next to none of the power.
SMALLER_BINS, MOST_BINS = 32, 128
PERMUTATIONS_AT_A_TIME = 4096


class Bins(NamedTuple):
    """The bins that move have one size. The rows left over stay put, as a bin for each sample."""

    order: Tensor  # the stacked rows, bin by bin
    starts: Tensor  # of each bin in that order, and then the end
    is_source: Tensor  # for each bin
    moving: int  # so many come first


def cut_into_bins(n: int, m: int, block: int, generator: np.random.Generator) -> Bins:
    """A bin is whole blocks of consecutive rows. Independent rows are shuffled first.

    The bins are then laid out at random. So rounding, which depends on where a row lies, cannot
    tell the real samples from permuted ones.
    """
    size = block * max(1, min(n, m) // block // SMALLER_BINS)
    most = MOST_BINS - min(n, m) // size
    moving, resting = [], []
    for first, count in (0, n), (n, m):
        rows = first + (generator.permutation(count) if block == 1 else np.arange(count))
        end = min(count // size, most) * size
        moving.append(rows[:end].reshape(-1, size))
        resting.append(rows[end:])
    pooled = generator.permutation(np.concatenate(moving))
    bins = [*pooled, *[rows for rows in resting if len(rows)]]
    order, starts = np.concatenate(bins), np.cumsum([0, *map(len, bins)])
    rows_in_order, edges = torch.from_numpy(order), torch.from_numpy(starts)
    return Bins(rows_in_order, edges, rows_in_order[edges[:-1]] < n, len(pooled))


def draw_labellings(
    bins: Bins, permutations: int, generator: np.random.Generator
) -> Iterator[Tensor]:
    """Yields [some labellings, bins], true for the source's bins. The real one comes first."""
    chosen, count = int(bins.is_source[: bins.moving].sum()), 1 + permutations
    for first in range(0, count, PERMUTATIONS_AT_A_TIME):
        keys = generator.random((min(PERMUTATIONS_AT_A_TIME, count - first), bins.moving))
        is_source = bins.is_source.repeat(len(keys), 1)
        is_source[:, : bins.moving] = torch.from_numpy(keys < np.sort(keys)[:, chosen, None])
        if first == 0:
            is_source[0] = bins.is_source
        yield is_source


def sums_by_sample(
    sums: Tensor, is_source: Tensor, n: int, m: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The mean of K within each sample and between them, as [kernels, labellings].

    `sums` is [kernels, bins, bins], over the pairs above the diagonal.
    """
    # The smaller sample is the one that is marked, since the other's sums come by subtraction.
    marks = (is_source if n <= m else ~is_source).to(sums.dtype)
    n, m = sorted((n, m))
    within = torch.stack([torch.linalg.vecdot(marks @ x, marks) for x in sums])
    between = (sums.sum(1) + sums.sum(2)) @ marks.T - 2 * within
    others = sums.sum((1, 2))[:, None] - within - between
    return 2 * within / (n * (n - 1)), 2 * others / (m * (m - 1)), between / (n * m)


def statistics(sums: Tensor, is_source: Tensor, n: int, m: int) -> Tensor:
    """The unbiased MMD²."""
    within, others, between = sums_by_sample(sums, is_source, n, m)
    return within + others - 2 * between


def rounding_bounds(sums: Tensor, bins: Bins, n: int, m: int, dtype: torch.dtype) -> Tensor:
    """For each kernel, how far apart rounding in that dtype can put two equal statistics."""
    within, others, between = sums_by_sample(sums.abs(), bins.is_source[None], n, m)
    # In float64 the sums over the bins round more than the sums within them.
    return (within + others + 2 * between) * max(4 * torch.finfo(dtype).eps, 1e-13)


def combined_p_value(found: Tensor, bounds: Tensor, weights: Tensor) -> float:
    """From [kernels, 1 + permutations] statistics, of which the first are the real samples'.

    Each kernel's are standardised, the real ones among them. So all labellings are treated alike,
    and the level is exact. A labelling's score is a soft maximum over the kernels. A tie within
    `bounds` counts as reaching the real one.
    """
    centred = found - found.mean(1, keepdim=True)
    # Dividing by the largest first keeps the squares of a narrow kernel's tiny values in range.
    largest = torch.maximum(centred.abs().amax(1, keepdim=True), bounds).clamp(min=1e-300)
    spread = torch.maximum(
        largest * (centred / largest).square().mean(1, keepdim=True).sqrt(), bounds
    )
    centred[:, 1:] += bounds
    scores = (2 * centred / spread.clamp(min=1e-300) + weights.log()[:, None]).logsumexp(0)
    return int((scores >= scores[0]).sum()) / len(scores)
