"""A permutation test that moves bins of rows, and so needs only the block sums of K.

This follows Domingo-Enrich, Dwivedi and Mackey, "Cheap Permutation Testing", arXiv:2502.07672. It
is in NumPy, whose small operations take a fraction of the time of torch's. The larger products
use `einsum`: `@` would wake the threads of NumPy's BLAS, which then compete with torch's.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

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

    order: Integers  # the stacked rows, bin by bin
    sizes: Integers
    is_source: NDArray[np.bool_]
    moving: int
    gaps: int = 0

    def without_gaps(self) -> "Bins":
        if not self.gaps:
            return self
        sizes = self.sizes[: -self.gaps]
        return Bins(self.order[: sizes.sum()], sizes, self.is_source[: -self.gaps], self.moving)

    def rows(self) -> tuple[int, int]:
        """Of the source and of the target."""
        n = int(self.sizes @ self.is_source)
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
    pooled = np.concatenate(moving)[generator.permutation(sum(map(len, moving)))]
    order = np.concatenate([pooled.ravel(), *resting, *gaps])
    sizes = np.array([kept] * len(pooled) + [len(x) for x in resting + gaps])
    return Bins(order, sizes, order[sizes.cumsum() - 1] < n, len(pooled), len(gaps))


def draw_labellings(
    bins: Bins, permutations: int, generator: np.random.Generator
) -> Iterator[Floats]:
    """Yields [some labellings, bins], with 1 for the source's bins. The real one comes first."""
    count, chosen = 1 + permutations, np.count_nonzero(bins.is_source[: bins.moving])
    for first in range(0, count, PERMUTATIONS_AT_A_TIME):
        marks = np.empty((min(PERMUTATIONS_AT_A_TIME, count - first), len(bins.sizes)))
        size = len(marks) * bins.moving
        keys = generator.bit_generator.random_raw(size // 2 + 1).view(np.uint32)[:size]
        keys = keys.reshape(-1, bins.moving)
        # Each key ends in its bin's number, so that no two are equal.
        keys &= np.uint32(2**32 - MOST_BINS)
        keys |= np.arange(bins.moving, dtype=np.uint32)
        marks[:, : bins.moving] = keys < np.sort(keys)[:, chosen, None]
        marks[:, bins.moving :] = bins.is_source[bins.moving :]
        if first == 0:
            marks[0] = bins.is_source
        yield marks


def _pair_weights(n: int, m: int) -> tuple[float, float, float]:
    """In the unbiased MMD², of two rows of the source, of two of the target, and of one of each."""
    return 1 / (n * (n - 1)), 1 / (m * (m - 1)), -1 / (n * m)


def centred(marks: Floats, n: int, m: int) -> Floats:
    """The marks less the constant with which the MMD² has no term that is linear in them."""
    within, others, between = _pair_weights(n, m)
    return marks - (others - between) / (within + others - 2 * between)


def statistics(forms: Floats, sums: Floats, n: int, m: int) -> Floats:
    """The unbiased MMD² as [kernels, labellings].

    `sums` is [kernels, bins, bins] above the diagonal, and `forms` is uᵀSu for `centred` marks u.
    """
    within, others, between = _pair_weights(n, m)
    square = within + others - 2 * between
    rest = (within * others - between**2) / square * sums.sum((1, 2))
    return np.asarray(2 * square * forms + 2 * rest[:, None])


def as_if_rows_moved(
    permuted: Floats, sums: Floats, bins: Bins, marks: Floats, shares: Floats
) -> Floats:
    """One kernel's `permuted` statistics, as they would be had single rows been dealt out.

    Whole bins deal the real source out far less evenly than rows would. If the samples differ, that
    unevenness is most of a permuted statistic. So each labelling's marks are moved along the real
    labelling, until the source keeps a share of its own rows from `shares`. The statistic is
    quadratic in the marks, so that takes only its slope and its curvature in this direction.
    """
    (n, m), real = bins.rows(), bins.is_source
    within, others, between = _pair_weights(n, m)
    square, samples = within + others - 2 * between, np.array([real, ~real], float)
    with_samples = samples @ (sums + sums.T)
    of_source, of_target = (with_samples * samples).sum(1) * (within, others)
    # A step gives the source one more of its own rows, and one less of the others.
    step = np.array([1 / n, -1 / m])
    pull = step @ with_samples
    # A mark that is a fraction is not its own square. So each row's pair with itself is put in, at
    # the mean K within its sample, and taken out again in proportion to the mark.
    curvature = square * (pull + bins.sizes * ((step * (of_source, of_target)) @ samples))
    slopes = np.einsum("pb,b->p", marks, 2 * curvature)
    slopes += 2 * (between - others) * pull.sum() - square * (of_source - of_target)
    steps = shares * n - np.einsum("pb,b->p", marks, bins.sizes * samples[0])
    return np.asarray(permuted + steps * (slopes + steps * (step @ samples @ curvature)))


def rounding_bounds(sums: Floats, bins: Bins, epsilon: float) -> Floats:
    """For each kernel, how far apart rounding of that size can put two equal statistics."""
    n, m = bins.rows()
    of_bins = np.where(bins.is_source, 1 / (n - 1), 1 / (m - 1))
    # In float64 the sums over the bins round more than the sums within them.
    size = np.einsum("kab,b->ka", np.abs(sums), of_bins) @ of_bins
    return np.asarray(size * (2 * max(4 * epsilon, 1e-13)))[:, None]


def combined_p_value(statistics: Floats, rounding: Floats, weights: Floats) -> float:
    """From [kernels, 1 + permutations] statistics, of which the first are the real samples'.

    Each kernel's are standardised, the real ones among them. So all labellings are treated alike,
    and the level is exact. A labelling's score is a soft maximum over the kernels. A tie within
    the bounds on `rounding` counts as reaching the real one.
    """
    count, bounds = statistics.shape[1], np.maximum(rounding, 1e-300)
    scores = statistics - statistics.sum(1, keepdims=True) / count
    # Dividing by the largest first keeps the squares of a narrow kernel's tiny values in range.
    largest = np.maximum(np.abs(scores).max(1, keepdims=True), bounds)
    scores /= largest
    spread = np.sqrt(np.einsum("kp,kp->k", scores, scores) / count)[:, None]
    scores[:, 1:] += rounding / largest
    scores *= 2 / np.maximum(spread, bounds / largest)
    # Only the order matters, and a score that overflows or vanishes is far from the real one.
    scores -= scores[:, 0].max()
    np.exp(np.minimum(scores, 500, out=scores), out=scores)
    # A kernel that is 0 for all pairs, as a narrow one is with many features, ranks no labelling.
    totals = np.einsum("k,kp->p", weights * (rounding[:, 0] > 0), scores)
    return float(np.mean(totals >= totals[0]))
