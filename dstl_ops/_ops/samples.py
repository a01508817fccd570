"""The samples of a two-sample test: from what users hold to rows that can be trusted."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backends.interface import Features, accumulation_dtype

# The typical spread is judged from this many evenly spaced rows.
SAMPLED_ROWS = 64
# A value this many times as far out leaves the others too few of float32's digits.
MAX_FLOAT32_OUTLIER = 1e3
# Neighbours are compared in the first so many rows. By chance they pass this score once in 4,000.
NEIGHBOUR_ROWS, MAX_NEIGHBOUR_SCORE = 1024, 3.5


def as_rows(name: str, values: Any) -> Tensor:
    """At least two dimensions of finite floats. Integers and booleans become float64."""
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
    rows = rows[:, None] if rows.ndim == 1 else rows
    # The sum is the quickest thing that every such value spoils. It can also overflow.
    if rows.ndim > 1 and not rows.sum().isfinite() and not rows.isfinite().all():
        row, column = (~rows.flatten(1).isfinite()).nonzero()[0].tolist()
        raise ValueError(
            f"{name} has a NaN, an infinity or a masked value in row {row}, column {column}"
        )
    return rows


def widened_for_outliers(features: Features) -> Features:
    """In float64 if a few values lie so far out that float32 would lose the others' differences."""
    if features[0].dtype is torch.float64:
        return features
    drawn = torch.cat([x[:: max(1, 2 * len(x) // SAMPLED_ROWS)] for x in features]).float()
    steps = drawn.diff(dim=0).abs_().amax(1)
    # An outlier spoils two steps, hence the quartile. It is NaN if the sampled rows are all equal.
    typical = steps.where(steps > 0, torch.nan).nanquantile(0.25, interpolation="lower")
    ends = torch.stack([end(x, 0) for x in features for end in (torch.amin, torch.amax)])
    farthest = (ends - drawn[0]).abs_().max()
    if farthest <= MAX_FLOAT32_OUTLIER * typical:
        return features
    return [x.double() for x in features]


def neighbours_are_alike(rows: Tensor) -> bool:
    """The score is the autocovariance at lag 1 over its own standard error, whatever the tails."""
    z = rows[:NEIGHBOUR_ROWS].to(accumulation_dtype(rows.dtype))
    z = z - z[0]  # so that a constant column gives exactly 0
    z -= z.mean(0)
    products = torch.linalg.vecdot(z[:-1], z[1:]).double()
    return bool(products.sum() > MAX_NEIGHBOUR_SCORE * products.norm())


def warn_of_alike_neighbours(name: str) -> None:
    warnings.warn(
        f"neighbouring rows of {name} are more alike than chance would make them. If they are "
        "only sorted, that is harmless: pass block=1 to say that they are independent. If they "
        "are a series, the p-value is too small: pass block=, a number of rows many times as "
        "long as their dependence lasts",
        RuntimeWarning,
        stacklevel=4,
    )
