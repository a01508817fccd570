"""Whether samples are series, and how many of their rows must then move together.

Neighbouring rows of a series are alike. So are the means of neighbouring runs of rows, until the
runs outlast the dependence. In sorted rows they stay alike however long the runs are.

A *score* here is a sum of products of centred rows over its own standard error.
"""

import math
import warnings
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Rows = NDArray[np.floating[Any]]

# By chance, neighbouring rows pass this score once in 2,000 tests.
MAX_NEIGHBOUR_SCORE = 3.5
# Runs whose neighbours score less than this have outlasted the dependence.
FADED_SCORE = 2.0
# A sample's course is the means of so many runs. If it is sorted, their neighbours keep this share
# of the correlation of neighbouring rows.
COURSE_RUNS, SORTED_CORRELATION = 16, 0.9
# Two independent series seldom take one course. The most that 16 runs can score is 4.
SAME_COURSE_SCORE = 3.3
# The gap that a block leaves to the next is a third of it, and so outlasts the dependence.
RUNS_IN_A_BLOCK = 3
# A p-value of 0.05 takes so many blocks in each sample.
USEFUL_BLOCKS = 4


class Order(NamedTuple):
    """What the order of a sample's rows shows."""

    score: float  # of neighbouring rows
    run: int = 1  # the least power of two of rows that outlasts their dependence
    is_sorted: bool = False
    course: Rows | None = None


def are_alike(first_score: float, second_score: float) -> bool:
    """Two short series may show it only together."""
    together = (first_score + second_score) / math.sqrt(2)
    return max(first_score, second_score, together) > MAX_NEIGHBOUR_SCORE


def order_of(rows: Tensor, score: float) -> Order:
    if score < FADED_SCORE or len(rows) < COURSE_RUNS:
        return Order(score)
    z = rows.cpu().double().numpy()
    z = z - z.mean(0)
    course = np.stack([run.mean(0) for run in np.array_split(z, COURSE_RUNS)])
    keeps_its_course = _score(course[:-1] * course[1:]) > FADED_SCORE and (
        _correlation(course) > SORTED_CORRELATION * _correlation(z)
    )
    # A heavy tail hides the course of sorted values.
    if keeps_its_course or ((z[1:] > z[:-1]).any(0) != (z[1:] < z[:-1]).any(0)).any():
        return Order(score, 1, True, course)
    run = 1
    while len(z) >= 4 and _score(z[:-1] * z[1:]) > FADED_SCORE:
        z, run = (z[:-1:2] + z[1::2]) / 2, 2 * run
    return Order(score, run, False, course)


def choose_block(first: Order, second: Order, least_rows: int) -> int:
    """For samples whose neighbours `are_alike`. It is 1 if they are only sorted."""
    if not are_alike(*[0 if x.is_sorted else x.score for x in (first, second)]):
        return 1
    # Rows in the order of many classes look like a series, but both samples then have that order.
    courses = [x.course for x in (first, second) if x.course is not None]
    if len(courses) == 2 and _score(courses[0] * courses[1]) > SAME_COURSE_SCORE:
        return 1
    run, useful = max(first.run, second.run), least_rows // USEFUL_BLOCKS
    # The run is mostly longer than it need be. So two will do, if that leaves blocks enough.
    return min(RUNS_IN_A_BLOCK * run, useful if useful >= 2 * run else least_rows // 2)


def announce(block: int, least_rows: int, stacklevel: int) -> None:
    """Only the user knows for sure what the order of the rows means."""
    if block == 1:
        finding = (
            "stay alike over a whole sample, so they count as sorted and the test chose block=1. "
            "If they are a series that wanders so slowly, the p-value is too small"
        )
    else:
        finding = f"are alike as in a series, so the test chose block={block}"
        if least_rows < USEFUL_BLOCKS * block:
            finding += f", and {least_rows} rows hold too few of those to show much"
        finding += ". If the rows are only sorted, pass block=1"
    message = f"neighbouring rows {finding}. Giving a block silences this"
    warnings.warn(message, RuntimeWarning, stacklevel=stacklevel + 1)


def score_of(of_rows: Rows, sums: Rows, squares: Rows) -> float:
    """Of all columns together, or of the highest alone, less what so many reach by chance.

    It takes the products summed over each row, and each column's sum of them and of their squares.
    """
    with np.errstate(all="ignore"):
        together, of_columns = of_rows.sum() / np.sqrt(of_rows @ of_rows), sums / np.sqrt(squares)
    of_columns = of_columns[np.isfinite(of_columns)]
    excess = float(of_columns.max(initial=0)) ** 2 - 2 * math.log(max(len(of_columns), 1))
    return max(float(together) if math.isfinite(together) else 0, math.sqrt(max(excess, 0)))


def _score(products: Rows) -> float:
    return score_of(products.sum(1), products.sum(0), np.einsum("ik,ik->k", products, products))


def _correlation(z: Rows) -> float:
    """Of neighbours, by von Neumann's ratio, which a trend does not bias."""
    return float(1 - np.square(np.diff(z, axis=0)).sum() / (2 * np.square(z).sum()))
