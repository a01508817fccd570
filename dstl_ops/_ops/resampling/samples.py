"""The samples of a two-sample test: from what users hold to rows that can be trusted."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...backends.constants import SAMPLED_STEPS
from ...backends.facts import SHARED_FACTS
from ...backends.interface import Features
from . import series

# A value this many times as far out as is typical leaves the others too few of float32's digits.
MAX_FLOAT32_OUTLIER = 1e3


def is_frame(values: Any) -> bool:
    return hasattr(values, "columns")


def matched_by_name(source: Any, target: Any) -> tuple[Any, Any]:
    """Two data frames, with the target's columns in the order of the source's."""
    if not (is_frame(source) and is_frame(target)):
        return source, target
    # An Arrow table's `columns` are the values themselves.
    names, others = (
        list(x.column_names if hasattr(type(x), "column_names") else x.columns)
        for x in (source, target)
    )
    if names == others:
        return source, target
    places = {name: i for i, name in enumerate(others)}
    if len(places) < len(others) or len(set(names)) < len(names):
        raise ValueError("the frames' columns cannot be matched by name, since a name comes twice")
    if places.keys() != set(names):
        raise ValueError(
            "the frames must have the same columns, but only source has "
            f"{[x for x in names if x not in places]} and only target has "
            f"{[x for x in others if x not in set(names)]}. To match by position, pass arrays"
        )
    return source, np.asarray(target)[:, [places[name] for name in names]]


def as_rows(name: str, values: Any) -> Tensor:
    """At least two dimensions of floats. Integers and booleans become float64."""
    if isinstance(values, Tensor) and values.is_mps:
        values = values.cpu()  # as a loss does
    elif not isinstance(values, Tensor):
        array = np.asanyarray(values)
        if array.dtype.kind not in "biuf" or array.ndim == 0:
            found = f"values of {array.dtype}" if array.ndim else type(values).__name__
            raise TypeError(
                f"{name} must be a tensor, an array or a list of numbers, but got {found}"
            )
        if np.ma.is_masked(array):
            array = np.ma.filled(array.astype(np.float64), np.nan)
        # Torch takes no negative strides or foreign byte order, and warns of a read-only array.
        values = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W", "E"]))
    rows: Tensor = (
        values.detach() if values.is_floating_point() or values.is_complex() else values.double()
    )
    return rows[:, None] if rows.ndim == 1 else rows


def require_finite(name: str, rows: Tensor) -> Tensor:
    # The sum is the quickest thing that every such value spoils. It can also overflow.
    if not math.isfinite(abs(rows.sum().item())) and not rows.isfinite().all():
        row, column = (~rows.isfinite()).nonzero()[0].tolist()
        raise ValueError(
            f"{name} has a NaN, an infinity or a masked value in row {row}, column {column}"
        )
    return rows


class Findings(NamedTuple):
    """What follows from the facts of `Backend.inspect_samples`."""

    extent: float  # which is not finite if a value is not
    typical_step: float
    neighbour_scores: list[float]

    @classmethod
    def of(cls, on_host: Tensor) -> "Findings":
        facts = on_host.numpy()
        largest = facts[:, :, : 1 + SAMPLED_STEPS].max(1)
        # An outlier spoils two steps, hence the quartile. Equal rows show no spread at all.
        steps = sorted([x for x in largest[:, 1:].ravel().tolist() if x > 0]) or [0.0]
        columns = facts[:, :, SHARED_FACTS:].reshape(2, facts.shape[1], 2, -1)
        with np.errstate(all="ignore"):
            of_rows = facts[:, :, 1 + SAMPLED_STEPS : SHARED_FACTS].sum(1, dtype=np.float64)
        scores = [series.score_of(of_rows[i], columns[i, :, 0], columns[i, :, 1]) for i in range(2)]
        return cls(float(largest[:, 0].max()), steps[(len(steps) - 1) // 4], scores)

    def widened_for_outliers(self, features: Features) -> Features:
        """In float64 if a few values lie so far out that float32 would lose the others."""
        is_narrow = self.extent <= MAX_FLOAT32_OUTLIER * self.typical_step
        is_fine = is_narrow or features[0].dtype is torch.float64
        return features if is_fine else [x.double() for x in features]
