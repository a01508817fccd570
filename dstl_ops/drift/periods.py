"""A batch ranked among the reference's own periods, such as days, which always differ somewhat.

The batch counts as one more period. Each period is measured against all the others in the same way,
so if the batch is an ordinary one, each rank is as likely as any other.
"""

from typing import Any

import numpy as np

from .._ops.resampling.permutations import Floats, Integers
from . import counts, joint
from .novelty import Neighbourhood
from .tables import Array, Table, table_of
from .values import Column

LEAST_PERIODS = 19  # with the batch, 1 in 20
QUANTILES, COMMON_CATEGORIES = np.arange(1, 64) / 64, 1024
# Whole rows are compared on about so many in all, and on at least and at most so many of a period.
DRAWN_ROWS, DRAWN_OF_A_PERIOD, ANCHORS = 16384, (64, 1024), 1024
# A score is 0 for the median period, and 1 for this quantile.
USUAL = 0.95
# A period that reaches this share of the batch's score counts as reaching it. A few dozen periods
# place the tail only roughly, and without this margin one monitor in eight doubles its level.
MARGIN = 0.8


def read_periods(marks: Column, rows: int) -> Integers:
    if len(marks.codes) != rows:
        raise ValueError(f"period has {len(marks.codes)} values, but the reference has {rows} rows")
    if missing := marks.counts()[-1]:
        raise ValueError(f"the period is missing in {missing} of the reference's rows")
    if marks.missing < LEAST_PERIODS:
        raise ValueError(
            f"a p-value of 0.05 takes {LEAST_PERIODS} periods, but the reference has "
            f"{marks.missing}"
        )
    if 2 * marks.missing > rows:
        raise ValueError(
            f"a period needs several rows, but the reference has {marks.missing} periods in {rows} "
            "rows. Round times down to the day or the hour"
        )
    return marks.codes


def rank_batch(
    pool: Array | Table, of_reference: Integers, generator: np.random.Generator
) -> tuple[float, dict[Any, float]]:
    """The p-value, and each column's: the share of periods that reach its score in any respect.

    The p-values are coarse, so the columns come in the order of their scores.
    """
    periods = np.append(of_reference, np.full(pool.sizes[1], of_reference.max() + 1))
    table = table_of(pool)
    scores = {x: _column_scores(y, table.is_ordered(x), periods) for x, y in table.columns.items()}
    for name, vectors in table.vectors.items():
        scores[name] = np.maximum(scores[name], _row_scores(vectors, periods, generator))
    highest = np.max([_row_scores(pool, periods, generator), *scores.values()], 0)

    def p_value(score: float) -> float:
        return float(np.mean(highest >= min(score, MARGIN * score)))

    ranked = sorted(scores, key=lambda name: -scores[name][-1])
    return p_value(highest[-1]), {name: p_value(scores[name][-1]) for name in ranked}


def _column_scores(column: Column, is_ordered: bool, periods: Integers) -> Floats:
    """By each period's effect, its missing values, and its values that no other period has."""
    pooled, count = column.counts(), len(column.numbers) * is_ordered
    # The table of periods by levels stays small, since numbers and rare categories share levels.
    coarse, kinds = np.zeros(len(pooled), np.int64), np.arange(len(pooled))
    ordered = 0
    if count:
        cuts = np.unique(counts.quantile_levels(pooled[:count], QUANTILES))
        cuts = np.union1d(cuts, cuts - 1)
        coarse[:count], ordered = cuts.searchsorted(np.arange(count)), len(cuts) + 1
        gaps = np.concatenate(counts.gaps(column.numbers, pooled[:count]))
        kinds[:count] = gaps.searchsorted(np.arange(count), "right")
    by_count = count + np.argsort(-pooled[count:], kind="stable")
    coarse[by_count] = ordered + np.arange(len(by_count)).clip(max=COMMON_CATEGORIES)
    sizes, width = np.bincount(periods), coarse.max() + 1
    table = np.bincount(periods * width + coarse[column.codes], minlength=len(sizes) * width)

    of_rows, holders = kinds[column.codes], np.empty(len(pooled), np.int64)
    holders[of_rows] = periods
    is_shared = np.bincount(of_rows, holders[of_rows] != periods) > 0
    flags = column.codes == column.missing, ~is_shared[of_rows]
    shares = [np.bincount(periods, x) / sizes for x in flags]
    return _scores([counts.effects(table.reshape(-1, width), ordered), *shares], sizes)


def _row_scores(pool: Array | Table, periods: Integers, generator: np.random.Generator) -> Floats:
    """By each period's shift of the mean, and by how far its rows lie from those of others."""
    sizes = np.bincount(periods)
    most = int(np.clip(DRAWN_ROWS // len(sizes), *DRAWN_OF_A_PERIOD))
    shuffled = generator.permutation(len(periods))
    by_period = shuffled[np.argsort(periods[shuffled], kind="stable")]
    places = np.arange(len(periods)) - (sizes.cumsum() - sizes)[periods[by_period]]
    drawn = by_period[places < most]

    fitted_on = generator.permutation(drawn)
    encode = pool.encoder(np.sort(fitted_on[: joint.ANCHORS]))
    rows, near, ranks = encode(drawn), Neighbourhood.of(encode, fitted_on), np.empty(len(drawn))
    # Half of the periods are scored against the other half, or rows would find their own period's.
    halves = generator.permutation(len(sizes)) % 2
    for half in 0, 1:
        is_in = halves[periods[drawn]] == half
        anchors = np.sort(fitted_on[halves[periods[fitted_on]] != half][:ANCHORS])
        ranks[is_in] = near.tail_ranks(rows[is_in], encode, anchors)
    sizes = sizes.clip(max=most)
    novelty = np.bincount(periods[drawn], ranks - ranks.mean()) / sizes
    return _scores([joint.shifts(rows, periods[drawn]), novelty], sizes)


def _scores(statistics: list[Floats], sizes: Integers) -> Floats:
    """Each period's most unusual statistic. Less than one row in a period is no difference."""
    usual_size = np.median(sizes)
    # Chance alone puts a small period further out.
    found = np.array(statistics) * np.sqrt(np.minimum(sizes / usual_size, 1))
    median, usual = np.quantile(found, [0.5, USUAL], axis=1, method="lower", keepdims=True)
    return np.asarray(((found - median) / (usual - median + 1 / usual_size)).max(0))
