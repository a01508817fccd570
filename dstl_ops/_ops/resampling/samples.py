"""The samples of a two-sample test: from what users hold to rows that can be trusted."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...backends.interface import Features
from ...backends.torch_compat import concatenate

# The typical spread is judged from this many evenly spaced rows.
SAMPLED_ROWS = 64
# A value this many times as far out leaves the others too few of float32's digits.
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
    drawn = concatenate([x[:: max(1, 2 * len(x) // SAMPLED_ROWS)] for x in features]).float()
    steps = drawn.diff(dim=0).abs_().amax(1)
    # An outlier spoils two steps, hence the quartile. It is NaN if the sampled rows are all equal.
    typical = steps.where(steps > 0, torch.nan).nanquantile(0.25, interpolation="lower")
    ends = concatenate([end(x, 0, True) for x in features for end in (torch.amin, torch.amax)])
    farthest = (ends - drawn[0]).abs_().max()
    if farthest <= MAX_FLOAT32_OUTLIER * typical:
        return features
    return [x.double() for x in features]
