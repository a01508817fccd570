"""A monitor's input, as an array or a frame, and how each becomes rows for a kernel."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._ops.resampling import samples
from ..backends.interface import accumulation_dtype

Indices = NDArray[np.integer[Any]]
# Numbers are float64, with NaN if missing. Categories are strings as objects, with None if missing.
Column = NDArray[Any]

QUANTILES, RANK_STEPS, COMMON_CATEGORIES = 1024, 16, 32
FLAG = 0.25  # two categories then lie about as far apart as two random ranks
IDENTIFIER_NAME = re.compile(r"(^|[\W_])(?i:id|uuid|key|timestamp|date)$|[a-z](Id|ID)$")
ISO_DATE = re.compile(r"\d{4}[-/]\d\d[-/]\d\d")


class Encoding:
    """An array's rows stay as they are, and have no columns to name."""

    def encode(self, values: Any) -> Tensor:
        rows: Tensor = values.rows
        return rows

    def indicators(self, rows: Tensor) -> Iterator[tuple[Any, Tensor]]:
        """For each column, some facts that are true or false of each of these encoded rows."""
        yield from ()


@dataclass
class Array:
    rows: Tensor
    left_out: dict[Any, str] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return len(self.rows)

    def head(self, count: int) -> "Array":
        return Array(self.rows[:count])

    def read_batch(self, batch: Any) -> "Array":
        if samples.is_frame(batch):
            raise TypeError("the batch is a frame, but the reference was not")
        rows = _finite_rows("the batch", batch)
        if rows.shape[1] != self.rows.shape[1]:
            raise ValueError(
                f"the batch has {rows.shape[1]} values in a row, but the reference has "
                f"{self.rows.shape[1]}"
            )
        converted = rows.to(self.rows.device, self.rows.dtype)
        if rows.is_complex() or (rows.dtype is torch.float64 and converted.isinf().any()):
            raise ValueError(f"the batch has values that the reference's {self.rows.dtype} lacks")
        return Array(converted)

    def fit(self, anchors: Indices, held_out: Indices) -> tuple[Encoding, Tensor, Tensor]:
        return Encoding(), self.rows[anchors], self.rows[held_out]


class _Ranks:
    """A number becomes its rank among the anchors, from 0 to 1, and a flag for a missing one."""

    width = 2

    def __init__(self, anchors: Column) -> None:
        known = np.sort(anchors[~np.isnan(anchors)])
        self.quantiles = known[
            np.linspace(0, len(known) - 1, min(len(known), QUANTILES), dtype=int)
        ]

    def encode(self, values: Column) -> Column:
        twice = self.quantiles.searchsorted(values) + self.quantiles.searchsorted(values, "right")
        ranks = np.where(np.isnan(values), 0.5, twice / max(2 * len(self.quantiles), 1))
        return np.stack([ranks, FLAG * np.isnan(values)], 1).astype(np.float32)

    def indicators(self, encoded: Tensor) -> Tensor:
        ranks, is_missing = encoded[:, :1], encoded[:, 1:] > 0
        steps = torch.linspace(0, 1, RANK_STEPS + 1, device="cpu").clamp(1e-4, 1 - 1e-4)
        return torch.cat([ranks < steps, is_missing], 1)


class _OneHot:
    """A place for each common category, then for rare ones, new ones and missing values."""

    def __init__(self, anchors: Column) -> None:
        seen = [name for name, _ in Counter(anchors).most_common() if name is not None]
        self.width = min(len(seen), COMMON_CATEGORIES) + 3
        self.places: dict[str | None, int] = {
            x: min(i, COMMON_CATEGORIES) for i, x in enumerate(seen)
        }
        self.places[None] = self.width - 1

    def encode(self, values: Column) -> Column:
        places = [self.places.get(x, self.width - 2) for x in values]
        return np.eye(self.width, dtype=np.float32)[places] * FLAG

    def indicators(self, encoded: Tensor) -> Tensor:
        return encoded > 0


class _FrameEncoding(Encoding):
    def __init__(self, anchors: "Table") -> None:
        self.coders: dict[Any, _Ranks | _OneHot] = {
            name: _OneHot(x) if x.dtype == object else _Ranks(x)
            for name, x in anchors.columns.items()
        }

    def encode(self, values: Any) -> Tensor:
        parts = [coder.encode(values.columns[name]) for name, coder in self.coders.items()]
        return torch.from_numpy(np.concatenate(parts, 1))

    def indicators(self, rows: Tensor) -> Iterator[tuple[Any, Tensor]]:
        parts = rows.split([coder.width for coder in self.coders.values()], 1)
        for (name, coder), part in zip(self.coders.items(), parts, strict=True):
            yield name, coder.indicators(part)


@dataclass
class Table:
    columns: dict[Any, Column]
    left_out: dict[Any, str] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return len(next(iter(self.columns.values())))

    def _take(self, rows: Indices | slice) -> "Table":
        return Table({name: x[rows] for name, x in self.columns.items()})

    def head(self, count: int) -> "Table":
        return self._take(slice(count))

    def read_batch(self, batch: Any) -> "Table":
        if not samples.is_frame(batch):
            raise TypeError(f"the reference was a frame, but the batch is a {type(batch).__name__}")
        found, columns = _series_of(batch), {}
        for name, like in self.columns.items():
            if name not in found:
                raise ValueError(f"the batch has no column {name!r}")
            values = _read_column(found[name])
            # A column without values has no type worth the name.
            if found[name].is_null().all():
                values = np.full(len(values), None, like.dtype)
            elif values.dtype != like.dtype:
                kind = "categories" if like.dtype == object else "numbers"
                raise TypeError(
                    f"the column {name!r} holds {kind} in the reference, but "
                    f"{found[name].dtype} in the batch"
                )
            columns[name] = values
        return Table(columns)

    def fit(self, anchors: Indices, held_out: Indices) -> tuple[Encoding, Tensor, Tensor]:
        fitted = self._take(anchors)
        encoding = _FrameEncoding(fitted)
        return encoding, encoding.encode(fitted), encoding.encode(self._take(held_out))


def _finite_rows(name: str, values: Any) -> Tensor:
    return samples.require_finite(name, samples.as_rows(name, values).flatten(1))


def read_reference(values: Any, least_rows: int) -> Array | Table:
    rows = None if samples.is_frame(values) else _finite_rows("the reference", values)
    if (count := len(values if rows is None else rows)) < least_rows:
        raise ValueError(f"the reference needs at least {least_rows} rows, but has {count}")
    if rows is not None:
        if rows.is_complex() or rows.shape[1] == 0:
            found = f"{rows.dtype} of the shape {list(rows.shape)}"
            raise ValueError(f"the reference needs real numbers in each row, but got {found}")
        return Array(rows.to(accumulation_dtype(rows.dtype), copy=True))
    table = Table({})
    for name, series in _series_of(values).items():
        column = _read_column(series)
        if reason := _reason_to_leave_out(name, series.dtype, column):
            table.left_out[name] = reason
        else:
            table.columns[name] = column
    if not table.columns:
        raise ValueError(f"the reference has no column to test. Left out: {table.left_out}")
    return table


def _series_of(frame: Any) -> dict[Any, Any]:
    try:
        import narwhals
    except ImportError:
        raise ImportError("frames need narwhals: pip install 'dstl_ops[frames]'") from None
    wrapped = narwhals.from_native(frame, eager_only=True)
    return {name: wrapped.get_column(name) for name in wrapped.columns}


def _read_column(series: Any) -> Column:
    import narwhals

    if series.dtype == narwhals.Duration:
        series = series.dt.total_microseconds()
    if series.dtype.is_numeric():
        return np.array(series.cast(narwhals.Float64).to_numpy(), np.float64)
    pairs = zip(series.to_list(), series.is_null().to_list(), strict=True)
    return np.array([None if is_missing else str(x) for x, is_missing in pairs], object)


def _reason_to_leave_out(name: Any, dtype: Any, column: Column) -> str | None:
    """Timestamps and identifiers differ in every batch, and would always raise the alarm."""
    is_text = column.dtype == object
    known = column[np.not_equal(column, None) if is_text else ~np.isnan(column)]  # type: ignore[call-overload]
    if len(known) == 0:
        return "no values"
    if is_text and (dtype.is_temporal() or all(map(ISO_DATE.match, known[:100]))):
        return "timestamps"
    distinct = len(set(known)) / len(known)
    if is_text:
        return "nearly all values differ" if distinct > 0.9 else None
    if distinct > 0.5 and IDENTIFIER_NAME.search(str(name)):
        return "named as an identifier or a timestamp"
    is_counter = (
        distinct == 1
        and dtype.is_integer()
        and (np.ptp(known) < 2 * len(known) or all(np.diff(known) > 0))
    )
    return "counts the rows" if is_counter else None
