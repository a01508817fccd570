"""The test of whole rows: for a joint shift, and for a minority of new rows.

The reference is split at random. Everything is fitted on its *anchors*, so its *held-out* rows are
as new to that fit as a batch is. One permutation test between those and the batch is then exact,
whatever was fitted. Each batch gets its own split, or an unlucky one would spoil every test.
"""

import numpy as np
import torch
from torch import Tensor

from .._ops.resampling import samples
from .._ops.resampling.kernel_sums import KernelSums
from .._ops.resampling.permutations import (
    Floats,
    Integers,
    combined_p_value,
    cut_into_bins,
    draw_labellings,
)
from ..backends.selection import select
from ..two_sample import Kernels, kernel_set
from .novelty import Neighbourhood
from .tables import Array, Table

# Further rows would add time and next to no power. A series gives at least so many blocks.
ANCHORS, HELD_OUT_ROWS, BATCH_ROWS, LEAST_BLOCKS = 4096, (512, 2048), 4096, 32


def p_value(
    pool: Array | Table,
    kernel: Kernels,
    permutations: int,
    block: int,
    generator: np.random.Generator,
) -> float:
    anchors, held_out, tested = _split(*pool.sizes, block, generator)
    encode = pool.encoder(anchors)
    pooled = encode(np.concatenate([held_out, tested]))
    both = pooled.tensor_split([len(held_out)])
    features = inspect(*both).widened_for_outliers(both)

    bins = cut_into_bins(len(held_out), len(tested), block, generator).without_gaps()
    kernels = kernel_set(kernel, pooled.shape[1])
    sums = KernelSums(select(pooled.device), *kernels[:2], features, bins)
    ranks = Neighbourhood.of(encode, anchors).tail_ranks(pooled, encode, anchors)
    of_bins = np.add.reduceat(ranks[bins.order], bins.sizes.cumsum() - bins.sizes)
    sums.require_finite()
    drawn = draw_labellings(bins, permutations, generator)
    statistics = np.hstack([np.vstack(sums.statistics(x, of_bins[None])) for x in drawn])
    statistics[-1] = of_bins.sum() - statistics[-1]  # the ranks of the batch's side
    rounding = np.vstack([sums.rounding_bounds(), [1e-12 * of_bins.sum()]])
    # The joint shift and the new rows get the same share of the level.
    return combined_p_value(statistics, rounding, np.append(kernels.shares, 1))


def inspect(first: Tensor, second: Tensor) -> samples.Findings:
    return samples.Findings.of(select(first.device).inspect_samples([first, second]).cpu())


def shifts(rows: Tensor, groups: Integers) -> Floats:
    """How far each group's mean lies from that of the other rows, from 0 to 1.

    It is the sine of the angle whose tangent is that distance over the spread within groups.
    """
    x, places = rows.cpu().double(), torch.from_numpy(groups)
    sizes = torch.bincount(places)[:, None]
    sums = x.new_zeros(len(sizes), x.shape[1]).index_add_(0, places, x)
    distances = (sums / sizes - (sums.sum(0) - sums) / (len(x) - sizes)).norm(dim=1)
    spread = (x - (sums / sizes)[places]).norm(dim=1).median()
    return torch.atan2(distances, spread).sin().numpy()


def _split(
    n: int, m: int, block: int, generator: np.random.Generator
) -> tuple[Integers, Integers, Integers]:
    """A series is split between blocks, or held-out rows would have anchors as neighbours."""

    def blocks(rows: int, most: int) -> int:
        return min(max(rows // block, LEAST_BLOCKS), most)

    def rows_of(chosen: Integers) -> Integers:
        return (chosen[:, None] * block + np.arange(block)).ravel()

    held = blocks(int(np.clip(4 * m, *HELD_OUT_ROWS)), n // block // 2)
    chosen = generator.choice(n // block, held + blocks(ANCHORS, n // block - held), replace=False)
    tested = generator.choice(m // block, blocks(BATCH_ROWS, m // block), replace=False)
    anchors = generator.permutation(rows_of(chosen[held:]))[:ANCHORS]
    return anchors, rows_of(chosen[:held]), n + rows_of(np.sort(tested))
