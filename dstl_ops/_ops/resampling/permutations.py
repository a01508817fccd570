"""A permutation test that moves bins of rows, and so needs only the block sums of K.

This follows Domingo-Enrich, Dwivedi and Mackey, "Cheap Permutation Testing", arXiv:2502.07672.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# The smaller sample is cut into about this many bins, which costs next to none of the power.
SMALLER_BINS, MOST_BINS = 32, 128
PERMUTATIONS_AT_A_TIME = 4096
# The end of one bin of a series is like the start of the next, which would favour the real
# labelling. So a block's length over this is left out between them, as a gap.
BLOCK_PER_GAP = 3


class Bins(NamedTuple):
    """The bins that move have one size, and come first.

    The rows left over stay put, as a bin for each sample. So do those of the gaps, which come last.
    """

    order: Tensor  # the stacked rows, bin by bin
    starts: Tensor  # of each bin in that order, and then the end
    is_source: Tensor  # for each bin
    moving: int
    gaps: int = 0

    def without_gaps(self) -> "Bins":
        if not self.gaps:
            return self
        starts = self.starts[: -self.gaps]
        return Bins(self.order[: starts[-1]], starts, self.is_source[: -self.gaps], self.moving)

    def sizes(self) -> NDArray[np.int64]:
        return np.diff(self.starts.numpy())

    def rows(self) -> tuple[int, int]:
        """Of the source and of the target."""
        n = int(self.sizes() @ self.is_source.numpy())
        return n, len(self.order) - n


def cut_into_bins(n: int, m: int, block: int, generator: np.random.Generator) -> Bins:
    """A bin is whole blocks of consecutive rows, less a gap. Independent rows are shuffled first.

    The bins are then laid out at random. So rounding, which depends on where a row lies, cannot
    tell the real samples from permuted ones.
    """
    size = block * max(1, min(n, m) // block // SMALLER_BINS)
    most, kept = MOST_BINS - min(n, m) // size, size - block // BLOCK_PER_GAP
    moving, resting, gaps = [], [], []
    for first, count in (0, n), (n, m):
        rows = first + (generator.permutation(count) if block == 1 else np.arange(count))
        end = min(count // size, most) * size
        whole = rows[:end].reshape(-1, size)
        moving.append(whole[:, :kept])
        resting += [rows[end:]] * (end < count)
        gaps += [whole[:, kept:].ravel()] * (kept < size)
    pooled = generator.permutation(np.concatenate(moving))
    order = np.concatenate([pooled.ravel(), *resting, *gaps])
    starts = np.cumsum([0, *[kept] * len(pooled), *map(len, resting + gaps)])
    is_source = torch.from_numpy(order[starts[:-1]] < n)
    return Bins(
        torch.from_numpy(order), torch.from_numpy(starts), is_source, len(pooled), len(gaps)
    )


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


def as_if_rows_moved(
    permuted: Tensor, sums: Tensor, bins: Bins, is_source: Tensor, shares: NDArray[np.float64]
) -> Tensor:
    """One kernel's `permuted` statistics, as they would be had single rows been dealt out.

    Whole bins deal the real source out far less evenly than rows would. If the samples differ, that
    unevenness is most of a permuted statistic. So each labelling's marks are moved along the real
    labelling, until the source keeps a share of its own rows from `shares`. The statistic is
    quadratic in the marks, so that takes only its slope and its curvature in this direction.
    """
    (n, m), sizes, real = bins.rows(), bins.sizes(), bins.is_source.numpy()
    within, others, between = 1 / (n * (n - 1)), 1 / (m * (m - 1)), -1 / (n * m)
    square, both_ways = within + others - 2 * between, (sums + sums.T).numpy()
    # A step along it gives the source one more of its own rows, and one less of the others.
    direction = np.where(real, 1 / n, -1 / m)
    pull = both_ways @ direction
    # A mark that is a fraction is not its own square. So each row's pair with itself is put in, at
    # the mean K within its sample, and taken out again in proportion to the mark.
    of_source, of_target = real @ both_ways @ real * within, ~real @ both_ways @ ~real * others
    curvature = square * (pull + sizes * direction * np.where(real, of_source, of_target))
    slopes, own_rows = np.stack([2 * curvature, sizes * real]) @ is_source.numpy().T.astype(float)
    slopes += 2 * (between - others) * pull.sum() - square * (of_source - of_target)
    steps = shares * n - own_rows
    return permuted + torch.from_numpy(steps * (slopes + steps * (curvature @ direction)))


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
