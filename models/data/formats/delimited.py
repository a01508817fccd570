"""Recordings in delimited text, as acquisition software and spreadsheets save them.

The first lines settle the separator, the decimal mark and where the numbers start. pandas then
reads the rest.
"""

import csv
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ...errors import InputError
from .columns import MAX_CHANNELS, Column

_HEAD_LINES = 400
_SAMPLE_LINES = 50
_CHUNK_ROWS = 2**16
_WHITESPACE = r"\s+"
_MISSING = re.compile(r"[+-]?(nan|inf|infinity)|n/?a|null|#\S+[!?a]", re.IGNORECASE)
_UNIT = re.compile(r"|-|[\[(].*[\])]|[mµuk]?(s|g|v|a|n|nm|pa|hz)|sec|rpm|.*/.*", re.IGNORECASE)


@dataclass(frozen=True)
class _Dialect:
    separator: str
    decimal: str

    def split(self, line: str) -> list[str]:
        if self.separator == _WHITESPACE:
            return line.split()
        cells = next(csv.reader([line], delimiter=self.separator, skipinitialspace=True), [])
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        return cells

    def is_number(self, cell: str) -> bool:
        mark = re.escape(self.decimal)
        return bool(re.fullmatch(rf"[+-]?(\d+{mark}?\d*|{mark}\d+)([eE][+-]?\d+)?", cell))

    def shape(self, cells: list[str]) -> tuple[bool, ...]:
        """Which cells stand where a number would."""
        return tuple(self.is_number(cell) or bool(_MISSING.fullmatch(cell)) for cell in cells)

    def fit(self, lines: list[str]) -> float:
        numeric = [flag for line in lines for flag in self.shape(self.split(line))]
        return sum(numeric) / max(len(numeric), 1)


# In order of preference, where several fit equally well.
_DIALECTS = [_Dialect(s, d) for d in ".," for s in (",", ";", "\t", "|", _WHITESPACE)]


def read_delimited(path: Path) -> list[Column]:
    # Only a title or a unit can hold a byte that is not UTF-8, and neither affects the numbers.
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        head = [line.rstrip("\n") for line in islice(file, _HEAD_LINES)]
        dialect, start, width, header = _layout(head)
        file.seek(0)
        for _ in range(start):
            file.readline()
        chunks = pd.read_csv(
            file,
            sep=dialect.separator,
            decimal=dialect.decimal,
            # One column more, for a separator at the end of each line.
            names=range(max(width, head[start].count(dialect.separator)) + 1),
            index_col=False,
            skipinitialspace=True,
            skip_blank_lines=False,
            keep_default_na=False,
            na_values=[""],
            low_memory=False,
            chunksize=_CHUNK_ROWS,
        )
        pieces: dict[int, list[NDArray[Any]]] = defaultdict(list)
        numbers = []
        for chunk in (chunk.dropna(how="all") for chunk in chunks):
            numbers.append(chunk.index.to_numpy() + start + 1)
            for i, (_, cells) in enumerate(chunk.items()):
                pieces[i].append(_values(cells, dialect))
    lines, columns = np.concatenate(numbers), []
    for i in list(pieces):
        name, values = header[i] if i < len(header) else "", pieces.pop(i)
        if name or not all(pd.isna(piece).all() for piece in values):
            columns.append(Column(name or str(i + 1), np.concatenate(values), lines=lines))
    return columns


def _values(cells: pd.Series, dialect: _Dialect) -> NDArray[Any]:
    if cells.isna().all():
        return np.broadcast_to(np.nan, len(cells))
    if not pd.api.types.is_numeric_dtype(cells):
        cells = cells.astype(object).map(lambda cell: _parsed(cell, dialect))
    return np.array(cells)


def _parsed(cell: object, dialect: _Dialect) -> object:
    """The number in a cell of a column that also has text, so that the text alone gets blamed."""
    is_number = isinstance(cell, str) and dialect.is_number(cell.strip())
    return float(str(cell).replace(",", ".")) if is_number else cell


def _layout(head: list[str]) -> tuple[_Dialect, int, int, list[str]]:
    """The dialect, the index of the first line of numbers, its width, and the column names."""
    if any("\0" in line for line in head):
        raise InputError("it is not UTF-8 text, but UTF-16 or binary. Save it as 'CSV UTF-8'")
    sample = [line for line in head if re.search(r"\d", line)][-_SAMPLE_LINES:]
    dialect = max(_DIALECTS, key=lambda dialect: dialect.fit(sample))
    if not dialect.fit(sample):
        example = f", only lines such as {sample[-1][:60]!r}" if sample else ""
        raise InputError(f"its first {_HEAD_LINES} lines hold no row of numbers{example}")
    start, width, header = _find_header(head, sample, dialect)
    if dialect.separator == "," and len(header) != 2 and _may_be_decimal_commas(sample):
        if not header and not any(line.strip() for line in head[:start]):
            raise InputError(
                f"{sample[0]!r} may be two whole numbers, or one with a decimal comma. "
                "Add a header row that names the columns"
            )
        dialect = _Dialect(";", ",")
        start, width, header = _find_header(head, sample, dialect)
    if width > MAX_CHANNELS:
        raise InputError(
            f"it has {width} columns and the limit is {MAX_CHANNELS}. "
            "Each row must be one moment, and each column one channel"
        )
    return dialect, start, width, header


def _may_be_decimal_commas(sample: list[str]) -> bool:
    one_column = all(re.fullmatch(r"\s*[+-]?\d+(,\d+([eE][+-]?\d+)?)?\s*", s) for s in sample)
    return one_column and any("," in line for line in sample)


def _find_header(
    head: list[str], sample: list[str], dialect: _Dialect
) -> tuple[int, int, list[str]]:
    shapes = Counter(dialect.shape(dialect.split(line)) for line in sample)
    usual = next(shape for shape, _ in shapes.most_common() if any(shape))
    rows = [(i, cells) for i, line in enumerate(head) if (cells := dialect.split(line))]
    first = next(k for k, (_, cells) in enumerate(rows) if dialect.shape(cells) == usual)
    if first == 0 and _counts_columns(rows[0][1], dialect) and len(rows) > 1:
        first = 1
    # A row just above with numbers in it is a damaged row of data, to be reported and not skipped.
    while first and _is_damaged(rows[first - 1][1], len(usual), dialect):
        first -= 1
    above = [cells for _, cells in rows[max(first - 2, 0) : first] if len(cells) >= len(usual)]
    if first > 1 and all(_UNIT.fullmatch(cell) for cell in rows[first - 1][1]):
        above = above[:1]
    elif first and len(rows[first - 1][1]) != len(usual):
        above = [cells for cells in above[-1:] if not any(dialect.shape(cells))]
    return rows[first][0], len(usual), above[-1] if above else []


def _counts_columns(cells: list[str], dialect: _Dialect) -> bool:
    """Whether a row is a header that numbers its columns, as `0,1,2` or `time,1,2` do."""
    numbers = [cell for cell in cells if dialect.is_number(cell)]
    counts = ([str(i + base) for i in range(len(numbers))] for base in (0, 1))
    return (len(numbers) > 1 or cells == ["", "0"]) and numbers in counts


def _is_damaged(cells: list[str], width: int, dialect: _Dialect) -> bool:
    shape = dialect.shape(cells)
    fits = len(cells) == width or (len(cells) < width and all(shape) and len(cells) > 1)
    return fits and any(shape) and not _counts_columns(cells, dialect)
