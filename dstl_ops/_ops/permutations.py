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
        resting += [rows[end:]] * (end < count)
    pooled = generator.permutation(np.concatenate(moving))
    order = np.concatenate([pooled.ravel(), *resting])
    starts = np.cumsum([0, *[size] * len(pooled), *map(len, resting)])
    is_source = torch.from_numpy(order[starts[:-1]] < n)
    return Bins(torch.from_numpy(order), torch.from_numpy(starts), is_source, len(pooled))


def draw_labellings(
    bins: Bins, permutations: int, generator: np.random.Generator
) -> Iterator[Tensor]:
    """Yields [some labellings, bins], true for the source's bins. The real one comes first."""
    real, count = bins.is_source.numpy(), 1 + permutations
    chosen = np.count_nonzero(real[: bins.moving])
    for first in range(0, count, PERMUTATIONS_AT_A_TIME):
        is_source = np.tile(real, (min(PERMUTATIONS_AT_A_TIME, count - first), 1))
        drawn = is_source[1 if first == 0 else 0 :, : bins.moving]
        keys = generator.random(drawn.shape)
        np.less(keys, np.sort(keys)[:, chosen, None], out=drawn)
        yield torch.from_numpy(is_source)


def statistics(sums: Tensor, is_source: Tensor, n: int, m: int) -> Tensor:
    """The unbiased MMD² as [kernels, labellings], from [kernels, bins, bins] above the diagonal.

    For the marks a of the smaller sample's bins, the pairs within it sum to aᵀSa. The other pairs
    follow by subtraction from each bin's own sum, so the whole is one quadratic form in a.
    """
    marks = (is_source if n <= m else ~is_source).T.to(sums.dtype).contiguous()
    n, m = sorted((n, m))
    within, others, between = 2 / (n * (n - 1)), 2 / (m * (m - 1)), -2 / (n * m)
    of_bins = sums.sum(1) + sums.sum(2)
    forms = sums * (within + others - 2 * between)
    forms.diagonal(0, 1, 2).add_(of_bins, alpha=between - others)  # a mark is its own square
    found = torch.stack([(form @ marks).mul_(marks).sum(0) for form in forms])
    return found.add_(of_bins.sum(1, keepdim=True), alpha=others / 2)


def rounding_bounds(sums: Tensor, bins: Bins, n: int, m: int, dtype: torch.dtype) -> Tensor:
    """For each kernel, how far apart rounding in that dtype can put two equal statistics."""
    of_bins = np.where(bins.is_source.numpy(), 1 / (n - 1), 1 / (m - 1))
    magnitudes = 2 * np.einsum("kpq,pq->k", np.abs(sums.numpy()), np.outer(of_bins, of_bins))
    # In float64 the sums over the bins round more than the sums within them.
    return torch.from_numpy(magnitudes[:, None] * max(4 * torch.finfo(dtype).eps, 1e-13))


def combined_p_value(statistics: Tensor, rounding: Tensor, weights: Tensor) -> float:
    """From [kernels, 1 + permutations] statistics, of which the first are the real samples'.

    Each kernel's are standardised, the real ones among them. So all labellings are treated alike,
    and the level is exact. A labelling's score is a soft maximum over the kernels. A tie within
    the bounds on `rounding` counts as reaching the real one.
    """
    found, bounds = statistics.numpy(), np.maximum(rounding.numpy(), 1e-300)
    centred = found - found.mean(1, keepdims=True)
    # Dividing by the largest first keeps the squares of a narrow kernel's tiny values in range.
    largest = np.maximum(np.abs(centred).max(1, keepdims=True), bounds)
    spread = largest * np.sqrt(np.square(centred / largest).mean(1, keepdims=True))
    centred[:, 1:] += rounding.numpy()
    exponents = centred * (2 / np.maximum(spread, bounds)) + np.log(weights.numpy())[:, None]
    peak = exponents.max(0)
    scores = peak + np.log(np.exp(exponents - peak).sum(0))
    return int(np.count_nonzero(scores >= scores[0])) / len(scores)
