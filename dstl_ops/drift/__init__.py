"""A drift monitor: one reference, many batches, and what changed in each.

The reference is split at random. Everything is fitted on its *anchors*, so its *held-out* rows are
as new to that fit as a batch is. One permutation test between those and the batch is then exact,
whatever was fitted, and it needs no pair of anchors.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._ops import checks
from .._ops.resampling import samples, series
from .._ops.resampling.kernel_sums import KernelSums
from .._ops.resampling.permutations import Bins, combined_p_value, cut_into_bins, draw_labellings
from ..backends.constants import NEIGHBOUR_ROWS
from ..backends.selection import select
from ..two_sample import Kernels, kernel_set
from .novelty import Neighbourhood
from .tables import Array, Encoding, Table, read_reference

MAX_PERMUTATIONS, LEAST_REFERENCE_ROWS = 100_000, 8
# At most half of the reference is held out, and of a large one these rows or these blocks.
HELD_OUT_ROWS, HELD_OUT_BLOCKS = 1024, 32
SHOWN = 5


@dataclass(frozen=True, eq=False)
class Drift:
    p_value: float
    """For a joint shift, any single column and new rows together."""
    columns: dict[Any, float]
    """Each column's p-value, adjusted for their number. The most drifted comes first."""
    rows: Tensor
    """A score for each row of the batch, higher where it is less like the reference."""
    left_out: dict[Any, str]
    """The columns that were not tested, and why."""
    block: int = 1
    """The number of rows that moved together."""

    def __str__(self) -> str:
        shown = [(str(name), p) for name, p in self.columns.items()][:SHOWN]
        width = max([len("column"), *[len(name) for name, _ in shown]])
        lines = [f"p-value of no drift: {self.p_value:.3g}"]
        lines += [f"tested as a series, in blocks of {self.block} rows"] * (self.block > 1)
        if shown:
            lines += [f"  {'column':{width}}  adjusted p-value"]
            lines += [f"  {name:{width}}  {p:.3g}" for name, p in shown]
        if len(self.columns) > SHOWN:
            lines += [f"  and {len(self.columns) - SHOWN} more"]
        newest = self.rows.argsort(descending=True, stable=True)[:SHOWN].tolist()
        lines += [f"rows least like the reference: {', '.join(map(str, newest))}"]
        lines += [f"left out: {name} ({reason})" for name, reason in self.left_out.items()]
        return "\n".join(lines)


class _Fit(NamedTuple):
    block: int
    encoding: Encoding
    held_out: Tensor
    near_anchors: Neighbourhood
    near_held_out: Neighbourhood
    held_out_scores: Tensor


class DriftMonitor:
    """Tests batches against one reference, in time that is linear in the reference.

    Args:
        reference: a tensor, an array, or a pandas or Polars frame. It is copied.
        kernel: for the joint shift, as in `mmd_test`.
        permutations: the least p-value is 1 / (1 + permutations).
        seed: fixes the split and the permutations. Without one they follow `torch.manual_seed`.
    """

    def __init__(
        self,
        reference: Any,
        kernel: Kernels = None,
        permutations: int = 999,
        seed: int | None = None,
    ) -> None:
        self.permutations = checks.count("permutations", permutations, MAX_PERMUTATIONS)
        self.kernel, self.seed = kernel, checks.seed(seed)
        kernel_set(kernel, 1)  # so that a mistake raises where it is made
        self._reference: Array | Table = read_reference(reference, LEAST_REFERENCE_ROWS)
        self._fit = self._fit_in_blocks(1)
        encode = self._fit.encoding.encode
        head = encode(self._reference.head(NEIGHBOUR_ROWS))
        score = _inspect(head, head).neighbour_scores[0]
        self._order = series.Order(score)
        if score > series.FADED_SCORE:  # which spares most references a second encoding
            self._order = series.order_of(encode(self._reference), score)

    @torch.no_grad()
    def _fit_in_blocks(self, block: int) -> _Fit:
        """A series is split between blocks, or held-out rows would have anchors as neighbours."""
        blocks = self._reference.count // block
        order = np.random.default_rng([self.seed, block]).permutation(blocks)
        rows = (order[:, None] * block + np.arange(block)).ravel()
        split = block * min(blocks // 2, max(HELD_OUT_ROWS // block, HELD_OUT_BLOCKS))
        encoding, anchors, held_out = self._reference.fit(rows[split:], rows[:split])
        near = Neighbourhood.around(anchors)
        return _Fit(block, encoding, held_out, near, near.moved_to(held_out), near.scores(held_out))

    @torch.no_grad()
    def test(self, batch: Any, *, block: int | None = None) -> Drift:
        """Whether a batch of two rows or more has drifted. `block` is as in `mmd_test`."""
        size = 1 if block is None else checks.count("block", block)
        values = self._reference.read_batch(batch)
        if values.count < 2 * size or self._reference.count < 4 * size:
            raise ValueError(
                f"the batch needs {2 * size} rows and the reference {4 * size}, but they have "
                f"{values.count} and {self._reference.count}"
            )
        fit = self._fit  # read once, since another thread may replace it
        rows = fit.encoding.encode(values)
        findings = _inspect(fit.held_out, rows)
        if block is None:
            size = self._choose_block(rows, findings.neighbour_scores[1])
        if fit.block != size:
            self._fit = fit = self._fit_in_blocks(size)
            rows = fit.encoding.encode(values)
            findings = _inspect(fit.held_out, rows)

        generator = np.random.default_rng(self.seed)
        # Beside a small batch, further rows would add time and next to no power.
        used = size * max(HELD_OUT_ROWS // 2 // size, HELD_OUT_BLOCKS, 4 * len(rows) // size)
        held_out = fit.held_out[:used]
        bins = cut_into_bins(len(held_out), len(rows), size, generator).without_gaps()
        labellings = list(draw_labellings(bins, self.permutations, generator))
        in_batch, pooled = (
            torch.from_numpy(1 - np.concatenate(labellings)),
            torch.cat([held_out, rows]),
        )
        kernels = kernel_set(self.kernel, rows.shape[1])
        features = findings.widened_for_outliers([held_out, rows.contiguous()])
        sums = KernelSums(select(rows.device), *kernels[:2], features, bins)
        shifts = np.concatenate([sums.statistics(x) for x in labellings], 1)
        sums.require_finite()

        scores = fit.near_anchors.scores(rows)
        ranks = fit.near_anchors.tail_ranks(pooled, torch.cat([fit.held_out_scores[:used], scores]))
        novelty = (in_batch @ _sum_bins(ranks[:, None], bins)).T
        by_column = {
            name: _largest_deviation(in_batch @ _sum_bins(indicators, bins))
            for name, indicators in fit.encoding.indicators(pooled)
        }

        # The joint shift, the new rows and the columns each get the same share of the level.
        others = torch.cat([novelty, *[x[None] for x in by_column.values()]]).numpy()
        p_value = combined_p_value(
            np.concatenate([shifts, others]),
            np.concatenate([sums.rounding_bounds(), 1e-12 * others.max(1, keepdims=True)]),
            np.array([*kernels.shares, 1, *[1 / len(by_column) for _ in by_column]]),
        )
        in_all = -torch.logaddexp(-scores, -fit.near_held_out.scores(rows))
        return Drift(p_value, _adjusted_p_values(by_column), in_all, self._reference.left_out, size)

    def _choose_block(self, rows: Tensor, score: float) -> int:
        if not series.are_alike(self._order.score, score):
            return 1
        least_rows = min(len(rows), self._reference.count // 2)
        block = series.choose_block(self._order, series.order_of(rows, score), least_rows)
        series.announce(block, least_rows, stacklevel=4)
        return block


def _inspect(first: Tensor, second: Tensor) -> samples.Findings:
    facts = select(first.device).inspect_samples([first.contiguous(), second.contiguous()])
    return samples.Findings.of(facts.cpu())


def _sum_bins(values: Tensor, bins: Bins) -> Tensor:
    bin_of_row = torch.repeat_interleave(torch.from_numpy(bins.sizes))
    in_order = values[torch.from_numpy(bins.order)].double()
    return in_order.new_zeros(len(bins.sizes), values.shape[1]).index_add(0, bin_of_row, in_order)


def _largest_deviation(counts: Tensor) -> Tensor:
    """From [labellings, indicators], each one's most unusual count, in standard deviations."""
    return ((counts - counts.mean(0)).abs() / counts.std(0).clamp(min=1e-6)).amax(1)


def _adjusted_p_values(deviations: dict[Any, Tensor]) -> dict[Any, float]:
    """Westfall and Young's: how often any column deviates as much under a permutation."""
    if not deviations:
        return {}
    largest = torch.stack(list(deviations.values())).amax(0)
    ranked = sorted(deviations.items(), key=lambda item: -float(item[1][0]))
    return {name: float((largest >= x[0] - 1e-9).double().mean()) for name, x in ranked}
