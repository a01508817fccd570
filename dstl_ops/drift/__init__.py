"""A drift monitor: one reference, many batches, and what changed in each.

A batch gets a test of its whole rows (joint.py), and a frame's columns get one each (counts.py).
With `period=`, its rank among the reference's periods takes the place of both (periods.py).
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._ops import checks
from .._ops.resampling import samples, series
from .._ops.resampling.permutations import Floats, Integers
from ..backends.constants import NEIGHBOUR_ROWS
from ..two_sample import Kernels, kernel_set
from . import counts, joint, periods
from .novelty import Neighbourhood
from .result import Drift
from .roles import Role
from .tables import Array, Table, row_names, table_of
from .values import read_column

__all__ = ["Drift", "DriftMonitor"]

MAX_PERMUTATIONS = 100_000
# A frame's test of whole rows gets one of so many parts of the level, and its columns the others.
LEVEL_PARTS = 3


class DriftMonitor:
    """Tests batches against one reference, in time that is linear in both.

    Args:
        reference: a tensor, an array, or a pandas or Polars frame. It is copied.
        kernel: for the joint shift, as in `mmd_test`.
        permutations: the least p-value is 1 / (1 + permutations).
        seed: with the batch, fixes what is drawn. Without one it follows `torch.manual_seed`.
        period: a column whose equal values mark one period, such as a day, or those values
            themselves. A batch is then one period, and is ranked among the reference's.
        ignore: columns that are not read at all.
        categories: columns that are tested as categories, whatever they hold.
    """

    def __init__(
        self,
        reference: Any,
        kernel: Kernels = None,
        permutations: int = 999,
        seed: int | None = None,
        *,
        period: Any = None,
        ignore: Any = None,
        categories: Any = None,
    ) -> None:
        self.permutations = checks.count("permutations", permutations, MAX_PERMUTATIONS)
        self.kernel, self.seed = kernel, checks.seed(seed)
        kernel_set(kernel, 1)  # so that a mistake raises where it is made
        if kernel is not None and period is not None:
            raise ValueError("periods are compared without a kernel, so give only one of the two")
        names_period = period is not None and np.ndim(period) == 0
        given = _given_roles(ignore, categories) | ({period: Role.PERIODS} if names_period else {})
        self._reference: Array | Table
        if samples.is_frame(reference):
            self._reference = Table.of(reference, given)
        elif given:
            raise TypeError(
                f"the reference is no frame, so it has no column {next(iter(given))!r}. "
                "For an array, period takes a value for each row"
            )
        else:
            self._reference = Array.of(reference)

        count = self._reference.sizes[0]
        self._shuffled = np.random.default_rng(self.seed).permutation(count)
        encode = self._reference.encoder(self._fitted_on)
        self._near = Neighbourhood.of(encode, self._fitted_on)
        self._periods: Integers | None = None
        if period is not None:
            columns = table_of(self._reference).columns
            marks = columns[period] if names_period else read_column(_as_marks(period))
            self._periods = periods.read_periods(marks, count)
            return
        score = _neighbour_score(encode(np.arange(min(count, NEIGHBOUR_ROWS))))
        self._order = series.Order(score)
        if score > series.FADED_SCORE:  # which spares most references a whole encoding
            self._order = series.order_of(encode(np.arange(count)), score)

    @property
    def _fitted_on(self) -> Integers:
        """The rows that fix how all batches' rows are scored."""
        return self._shuffled[: joint.ANCHORS]

    @torch.no_grad()
    def test(self, batch: Any, *, block: int | None = None) -> Drift:
        """Whether a batch of two rows or more has drifted. `block` is as in `mmd_test`."""
        size = 1 if block is None else checks.count("block", block)
        if size > 1 and self._periods is not None:
            raise ValueError("periods are compared whole, so a monitor with them takes no block")
        pool = self._reference.with_batch(batch)
        n, m = pool.sizes
        if m < 2 * size or n < 4 * size:
            raise ValueError(
                f"the batch needs {2 * size} rows and the reference {4 * size}, but they have "
                f"{m} and {n}"
            )
        encode = pool.encoder(self._fitted_on)
        rows = encode(np.arange(n, n + m))
        if block is None and self._periods is None:
            size = self._choose_block(rows)
        scores = self._near.scores_against_reference(rows, encode, self._shuffled)
        generator = np.random.default_rng([self.seed, pool.batch_hash()])

        table = table_of(pool)
        counted = {
            name: counts.ColumnCounts(column, n, table.is_ordered(name), size)
            for name, column in table.columns.items()
        }
        of_facts = counts.adjusted_p_values(counted)
        if self._periods is None:
            p_value, columns = self._test_rows(pool, of_facts, size, generator)
        else:
            p_value, columns = periods.rank_batch(pool, self._periods, generator)
            # What is usual between periods does not stand out.
            of_facts = {name: x.clip(min=columns[name]) for name, x in of_facts.items()}

        effects, changes, lifts = {}, {}, np.zeros(m, np.int64)
        for name, own in counted.items():
            effects[name], changes[name] = own.effect(), own.change(of_facts[name])
            lifts = np.maximum(lifts, own.lifts(of_facts[name]))
        for name, vectors in table.vectors.items():
            drawn = np.concatenate([self._fitted_on, np.arange(n, n + m)])
            shift = float(joint.shifts(vectors.take(drawn), (drawn >= n).astype(np.int64))[1])
            effects[name] = max(effects[name], shift)
            distance = torch.dist(vectors.reference.mean(0), vectors.batch.mean(0))
            changes[name] = f"mean moved by {distance:.3g}; length: {changes[name]}"
        if self._periods is None:
            columns = dict(sorted(columns.items(), key=lambda x: (x[1], -effects[x[0]])))
        return Drift(
            p_value=p_value,
            columns=columns,
            effects={name: effects[name] for name in columns},
            changes={name: changes[name] for name in columns},
            rows=torch.from_numpy(scores + lifts * (1 + np.ptp(scores))),
            index=row_names(batch, m),
            left_out=table.left_out,
            block=size,
            periods=0 if self._periods is None else int(self._periods.max()) + 1,
        )

    def _test_rows(
        self,
        pool: Array | Table,
        of_facts: dict[Any, Floats],
        block: int,
        generator: np.random.Generator,
    ) -> tuple[float, dict[Any, float]]:
        """The p-value and each column's, from the columns' counts and the tests of whole rows."""
        vectors = table_of(pool).vectors
        parts = (LEVEL_PARTS if of_facts else 1) * (1 + len(vectors))

        def adjusted(rows: Array | Table) -> float:
            # With a part of the level, the least p-value takes so many times the permutations.
            permutations = parts * (1 + self.permutations) - 1
            return parts * joint.p_value(rows, self.kernel, permutations, block, generator)

        def bounded(p_value: float) -> float:
            return min(max(p_value, 1 / (1 + self.permutations)), 1.0)

        columns = {name: float(x.min()) for name, x in of_facts.items()}
        of_vectors = {name: adjusted(x) for name, x in vectors.items()}
        of_counts = min(columns.values(), default=1) * LEVEL_PARTS / (LEVEL_PARTS - 1)
        columns |= {name: min(x, columns[name]) for name, x in of_vectors.items()}
        p_value = min(adjusted(pool), of_counts, *of_vectors.values())
        return bounded(p_value), {name: bounded(x) for name, x in columns.items()}

    def _choose_block(self, rows: Tensor) -> int:
        score = _neighbour_score(rows[:NEIGHBOUR_ROWS])
        if not series.are_alike(self._order.score, score):
            return 1
        least_rows = min(len(rows), self._reference.sizes[0] // 2)
        block = series.choose_block(self._order, series.order_of(rows, score), least_rows)
        series.announce(block, least_rows, stacklevel=4)
        return block


def _neighbour_score(rows: Tensor) -> float:
    return joint.inspect(rows, rows).neighbour_scores[0]


def _given_roles(ignore: Any, categories: Any) -> dict[Any, Role]:
    """Each is one name or several."""
    given: dict[Any, Role] = {}
    for role, names in (Role.IGNORED, ignore), (Role.CATEGORIES, categories):
        is_one = isinstance(names, str) or not isinstance(names, Iterable)
        for name in [] if names is None else [names] if is_one else names:
            if given.setdefault(name, role) is not role:
                raise ValueError(f"the column {name!r} is in both ignore and categories")
    return given


def _as_marks(period: Any) -> Any:
    marks = np.asarray(period.cpu() if isinstance(period, Tensor) else period)
    if marks.ndim != 1:
        raise ValueError(f"period needs one value for each row, but has the shape {marks.shape}")
    return marks
