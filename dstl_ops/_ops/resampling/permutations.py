"""A permutation test that moves bins of rows, and so needs only the block sums of K.

This follows Domingo-Enrich, Dwivedi and Mackey, "Cheap Permutation Testing", arXiv:2502.07672. It
is in NumPy, whose small operations take a fraction of the time of torch's. The larger products
use `einsum`: `@` would wake the threads of NumPy's BLAS, which then compete with torch's.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...backends.constants import MOST_MOVING_BINS
from ...backends.reference.labellings import Floats as Floats
from ...backends.reference.labellings import Labellings

Integers = NDArray[np.int64]

# The smaller sample is cut into about this many bins, which costs next to none of the power.
SMALLER_BINS = 32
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
    most, kept = MOST_MOVING_BINS - min(n, m) // size, size - block // BLOCK_PER_GAP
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
) -> Iterator[Labellings]:
    """Some at a time. The real one comes first."""
    for first in range(0, 1 + permutations, PERMUTATIONS_AT_A_TIME):
        size = min(PERMUTATIONS_AT_A_TIME, 1 + permutations - first) * bins.moving
        keys = generator.bit_generator.random_raw(size // 2 + 1).view(np.uint32)[:size]
        if first == 0:
            keys[: bins.moving] = ~bins.is_source[: bins.moving] * 2**31
        yield Labellings(keys.reshape(-1, bins.moving), bins.is_source)


def _pair_weights(n: int, m: int) -> tuple[float, float, float]:
    """In the unbiased MMD², of two rows of the source, of two of the target, and of one of each."""
    return 1 / (n * (n - 1)), 1 / (m * (m - 1)), -1 / (n * m)


class QuadraticForm(NamedTuple):
    """The unbiased MMD² of marks m is factor · uᵀSu + of_total · ΣS, where u = m − centre.

    S holds the sums of K between bins, on and above the diagonal.
    """

    centre: float
    factor: float
    of_total: float

    @classmethod
    def of(cls, n: int, m: int) -> "QuadraticForm":
        within, others, between = _pair_weights(n, m)
        square = within + others - 2 * between
        return cls(
            (others - between) / square, 2 * square, 2 * (within * others - between**2) / square
        )


class RowMoves:
    """Gives one kernel's permuted statistics as they would be had single rows been dealt out.

    Whole bins deal the real source out far less evenly than rows would. If the samples differ, that
    unevenness is most of a permuted statistic. So each labelling's marks are moved along the real
    labelling, until the source keeps a given share of its own rows. The statistic is quadratic in
    the marks, so that takes only its slope and its curvature in this direction.
    """

    def __init__(self, sums: Floats, bins: Bins) -> None:
        (n, m), real = bins.rows(), bins.is_source
        within, others, between = _pair_weights(n, m)
        square, samples = within + others - 2 * between, np.array([real, ~real], float)
        with_samples = samples @ (sums + sums.T)
        (in_source, across), (_, in_target) = (with_samples @ samples.T).tolist()
        of_source, of_target = within * in_source, others * in_target
        # A step gives the source one more of its own rows, and one less of the others.
        pull = with_samples[0] / n - with_samples[1] / m
        # A mark that is a fraction is not its own square. So each row's pair with itself is put in,
        # at the mean K within its sample, and taken out again in proportion to the mark.
        own_pairs = bins.sizes * np.where(real, of_source / n, -of_target / m)
        # A labelling's slope, less a constant, and the source's own rows are linear in its marks.
        self.linear = np.array([2 * square * (pull + own_pairs), bins.sizes * real])
        pulls = in_source / n - across / m, across / n - in_target / m  # on each sample
        self.slope = 2 * (between - others) * sum(pulls) - square * (of_source - of_target)
        self.curvature = square * ((pulls[0] + of_source) / n - (pulls[1] - of_target) / m)
        self.source_rows = n

    def apply(self, permuted: Floats, linear_forms: Floats, shares: Floats) -> Floats:
        steps = shares * self.source_rows - linear_forms[1]
        return np.asarray(
            permuted + steps * (linear_forms[0] + self.slope + steps * self.curvature)
        )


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
    return float(np.count_nonzero(totals >= totals[0]) / count)
