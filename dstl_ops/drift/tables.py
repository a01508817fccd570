"""A monitor's input, as an array or a frame. Its rows are the reference's, and then a batch's."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._ops.resampling import samples
from .._ops.resampling.permutations import Integers
from ..backends.interface import accumulation_dtype
from . import encoding
from .roles import Role, role_of
from .values import Column, read_column, read_vectors, values_of, vector_width

# Gives the rows with these numbers, of which the reference's come first, as a kernel sees them.
Encoder = Callable[[Integers], Tensor]

LEAST_REFERENCE_ROWS, HASHED_ROWS, MANY_VALUES = 8, 256, 1000


@dataclass(frozen=True)
class Array:
    reference: Tensor
    batch: Tensor

    @classmethod
    def of(cls, values: Any) -> "Array":
        rows = _finite_rows("the reference", values)
        _require_rows(len(rows))
        if rows.is_complex() or rows.shape[1] == 0:
            found = f"{rows.dtype} of the shape {list(rows.shape)}"
            raise ValueError(f"the reference needs real numbers in each row, but got {found}")
        rows = rows.new_empty(rows.shape, dtype=accumulation_dtype(rows.dtype)).copy_(rows)
        return cls(rows, rows[:0])

    @property
    def sizes(self) -> tuple[int, int]:
        return len(self.reference), len(self.batch)

    def with_batch(self, batch: Any) -> "Array":
        if samples.is_frame(batch):
            raise TypeError("the batch is a frame, but the reference was not")
        rows, like = _finite_rows("the batch", batch), self.reference
        if rows.shape[1] != like.shape[1]:
            raise ValueError(
                f"the batch has {rows.shape[1]} values in a row, but the reference has "
                f"{like.shape[1]}"
            )
        converted = rows.to(like.device, like.dtype)
        if rows.is_complex() or (rows.dtype is torch.float64 and converted.isinf().any()):
            raise ValueError(f"the batch has values that the reference's {like.dtype} lacks")
        return Array(like, converted.contiguous())

    def batch_hash(self) -> int:
        drawn = self.batch[:: len(self.batch) // HASHED_ROWS + 1]
        return zlib.crc32(drawn.cpu().numpy().tobytes())

    def take(self, rows: Integers) -> Tensor:
        """The result may be a view."""
        count = len(self.reference)
        first, second = np.split(rows, [np.count_nonzero(rows < count)])
        sides = (self.reference, first), (self.batch, second - count)
        parts = [_select_rows(x, own) for x, own in sides if len(own)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def encoder(self, fitted_on: Integers) -> Encoder:
        return self.take


@dataclass(frozen=True)
class Table:
    sizes: tuple[int, int]
    roles: dict[Any, Role]
    columns: dict[Any, Column]  # which for vectors hold their lengths
    vectors: dict[Any, Array]

    @classmethod
    def of(cls, frame: Any, given: dict[Any, Role]) -> "Table":
        found = _series_of(frame)
        _require_rows(len(frame))
        if unknown := [name for name in given if name not in found]:
            raise ValueError(f"the reference has no column {unknown[0]!r}, but {list(found)}")
        table = cls((len(frame), 0), {}, {}, {})
        for name, series in found.items():
            if (role := given.get(name)) is not Role.IGNORED:
                values = values_of(series)
                if not role and (width := vector_width(values)):
                    vectors, column = read_vectors(values, width)
                    rows = _filled(vectors, vectors)
                    table.vectors[name], role = Array(rows, rows[:0]), Role.NUMBERS
                else:
                    column = read_column(values)
                table.columns[name], role = column, role or role_of(column, series.dtype)
            table.roles[name] = role
        if len(table.left_out) == len(found):
            raise ValueError(f"the reference has no column to test. Left out: {table.left_out}")
        return table

    @property
    def left_out(self) -> dict[Any, str]:
        return {name: role.value for name, role in self.roles.items() if role.is_left_out}

    def with_batch(self, batch: Any) -> "Table":
        """Of the columns that are left out, it keeps those with missing or stuck values."""
        if not samples.is_frame(batch):
            raise TypeError(f"the reference was a frame, but the batch is a {type(batch).__name__}")
        found, columns, vectors = _series_of(batch), {}, {}
        for name, before in self.columns.items():
            if name not in found:
                if self.roles[name].is_left_out:
                    continue
                raise ValueError(f"the batch has no column {name!r}")
            values = values_of(found[name])
            if name in self.vectors:
                like = self.vectors[name].reference
                rows, after = read_vectors(values, like.shape[1])
                vectors[name] = Array(like, _filled(rows, like.numpy()))
            else:
                after = read_column(values)
            if not self.roles[name].is_left_out:
                columns[name] = before.joined(after)
            elif np.ptp((states := _states(before, after)).codes):
                columns[name] = states
        return replace(self, sizes=(self.sizes[0], len(batch)), columns=columns, vectors=vectors)

    def is_ordered(self, name: Any) -> bool:
        return self.roles[name] is Role.NUMBERS

    def batch_hash(self) -> int:
        levels = [x.codes[self.sizes[0] :] for x in self._tested().values()]
        return zlib.crc32(np.concatenate(levels).tobytes())

    def encoder(self, fitted_on: Integers) -> Encoder:
        parts = [self._encoding(name, fitted_on) for name in self._tested()]
        return lambda rows: torch.from_numpy(np.concatenate([part(rows) for part in parts], 1))

    def _tested(self) -> dict[Any, Column]:
        return {name: x for name, x in self.columns.items() if not self.roles[name].is_left_out}

    def _encoding(self, name: Any, fitted_on: Integers) -> encoding.Encoding:
        if name in self.vectors:
            return encoding.scaled(lambda rows: self.vectors[name].take(rows).numpy(), fitted_on)
        encode = encoding.ranks if self.is_ordered(name) else encoding.one_hot
        return encode(self.columns[name], fitted_on)


def table_of(pool: Array | Table) -> Table:
    """An array is a table without columns."""
    return pool if isinstance(pool, Table) else Table(pool.sizes, {}, {}, {})


def _select_rows(x: Tensor, rows: Integers) -> Tensor:
    if (np.diff(rows) == 1).all():
        return x[rows[0] : rows[-1] + 1]
    return x.index_select(0, torch.from_numpy(rows).to(x.device, non_blocking=True))


def _series_of(frame: Any) -> dict[Any, Any]:
    try:
        import narwhals
    except ImportError:
        raise ImportError("frames need narwhals: pip install 'dstl_ops[frames]'") from None
    wrapped = narwhals.from_native(frame, eager_only=True)
    return {name: wrapped.get_column(name) for name in wrapped.columns}


def row_names(batch: Any, count: int) -> Sequence[Any]:
    """Only pandas names its rows."""
    names: Sequence[Any] = batch.index if hasattr(type(batch), "iloc") else range(count)
    return names


def _states(before: Column, after: Column) -> Column:
    """What can be tested of a column that is left out: is a row's value missing, or stuck?

    A batch of one day rightly has one date. So a column can be stuck only if the reference's values
    mostly differ, or are very many.
    """
    usual, counts = before.counts()[:-1], after.counts()[:-1]
    is_stuck = counts > max(counts.sum() / 2, 2 * usual.max(initial=0))
    is_stuck &= len(usual) > min(usual.sum() / 2, MANY_VALUES)
    codes = [2 * (before.codes == before.missing), np.append(is_stuck, 2)[after.codes]]
    return Column(np.empty(0), ["a value", "one constant"], np.concatenate(codes))


def _filled(vectors: encoding.Coordinates, reference: encoding.Coordinates) -> Tensor:
    """Puts the reference's mean in place of each vector that is not finite."""
    if (is_faulty := ~np.isfinite(vectors).all(1)).any():
        known = reference[np.isfinite(reference).all(1)]
        vectors[is_faulty] = known.sum(0, dtype=np.float64) / max(len(known), 1)
    return torch.from_numpy(vectors)


def _finite_rows(name: str, values: Any) -> Tensor:
    return samples.require_finite(name, samples.as_rows(name, values).flatten(1))


def _require_rows(count: int) -> None:
    if count < LEAST_REFERENCE_ROWS:
        raise ValueError(
            f"the reference needs at least {LEAST_REFERENCE_ROWS} rows, but has {count}"
        )
