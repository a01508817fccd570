"""The rows of a table in text, read block by block once `header` has found its layout.

Arrow parses a block of regular rows quickly. A block with anything else in it, such as a short
row or a word among numbers, goes to pandas, which keeps enough to name the fault.
"""

import io
import re
from array import array
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from ...errors import InputError, listing
from ..columns import MAX_CHANNELS, Column, Lines, is_word
from .header import LONGEST_LINE, NUMBER, Layout

# Larger blocks make the allocator fetch fresh pages for each, which costs more than it saves.
_BLOCK_CHARACTERS = 2**18
_MOST_THREADS = 4
_TIME_OF_DAY = r"(?P<h>\d+):(?P<m>\d\d):(?P<s>\d\d)(?:[.,](?P<f>\d+))?"
# Columns that may have a name and stay empty, as LabVIEW's do, without being a lost channel.
_OPTIONAL = re.compile(r"x_value|comments?|remarks?|notes?", re.IGNORECASE)
# So many empty rows together are taken for spacing, and more for lost samples.
_SPACER_ROWS = 2


@dataclass
class _Cells:
    """Cells of one column. One that is empty or holds no number has the value NaN."""

    values: NDArray[Any]
    filled: NDArray[np.bool_] | bool
    """Which cells hold anything, or one value for them all."""
    text: tuple[int, str] | None = None
    """The first cell that holds no number, and its row."""


@dataclass
class _Table:
    """The blocks read so far, without their empty rows."""

    layout: Layout
    samples: int = 0
    longest_row: int = 0
    """In cells, including empty ones."""
    values: dict[int, "array[float]"] = field(default_factory=dict)
    """By column. These grow in place, so that a large file is not copied to join its blocks."""
    used: set[int] = field(default_factory=set)
    """The columns that hold anything."""
    texts: dict[int, tuple[int, str]] = field(default_factory=dict)
    empty: list[int] = field(default_factory=list)
    """For each empty line, the number of samples before it."""
    blank: list[bool] = field(default_factory=list)
    """For each empty line, whether it lacks even separators."""

    @property
    def width(self) -> int:
        return max(len(self.layout.kinds), len(self.layout.names))

    def lines(self, hole: int | None = None) -> Lines:
        return Lines(self.layout.start + 1, np.array(self.empty, np.int64), hole)

    def add(self, block: bytes, columns: list[_Cells]) -> None:
        kept = np.ones(len(columns[0].values), bool)
        if not any(cells.filled is True for cells in columns):
            kept = np.logical_or.reduce([~kept | cells.filled for cells in columns])
            lines, rows = block.splitlines(), np.flatnonzero(~kept)
            self.empty += (self.samples + rows - np.arange(len(rows))).tolist()
            self.blank += [not lines[row].strip(b" ") for row in rows]
        count, self.longest_row = int(kept.sum()), max(self.longest_row, len(columns))
        for i, cells in enumerate(columns[: self.width]):
            if np.any(cells.filled):
                self.used.add(i)
            if cells.text:
                row, text = cells.text
                self.texts.setdefault(i, (self.samples + int(kept[:row].sum()), text))
            values = cells.values if count == len(kept) else cells.values[kept]
            self._append(i, values)
        for i in range(len(columns), self.width):
            self._append(i, np.full(count, np.nan))
        for cells in columns[self.width :]:
            self._check_unused(np.broadcast_to(cells.filled, len(kept))[kept])
        self.samples += count

    def _append(self, column: int, values: NDArray[np.float64]) -> None:
        if column not in self.values:
            # Float32 will do for a signal, but times need every digit.
            may_be_time = (values[1:] < values[:-1]).sum() <= len(values) // 50
            self.values[column] = array("d" if may_be_time else "f")
        stored = self.values[column]
        with np.errstate(over="ignore"):
            stored.frombytes(np.ascontiguousarray(values, stored.typecode).view(np.uint8).data)

    def _check_unused(self, filled: NDArray[np.bool_]) -> None:
        # Some instruments append a summary to the first row.
        samples = self.samples + np.flatnonzero(filled)
        if samples.any():
            raise InputError(
                f"line {self.lines().of(int(samples[samples > 0][0]))} has more than the "
                f"{self.width} cells of the rows above, so its values may be in the wrong columns"
                + ". Is one written with a comma?"
                * (self.layout.separator == ",")
            )

    def hole(self) -> int | None:
        """The line of the first empty row that looks like lost samples and not like spacing."""
        empty, lines = (
            np.array(self.empty, np.int64),
            self.layout.start + 1 + np.arange(len(self.empty)),
        )
        # A blank line is a row of empty cells only where there is one column.
        suspect = ~np.array(self.blank, bool) | (self.width == 1)
        suspect &= (empty > 0) & (empty < self.samples)
        places, first, runs = np.unique(empty[suspect], return_index=True, return_counts=True)
        is_double_spaced = len(places) == self.samples - 1
        is_scattered = len(places) > max(self.samples // 100, _SPACER_ROWS) and not is_double_spaced
        lost = first[(runs > _SPACER_ROWS) | is_scattered]
        return int((empty + lines)[suspect][lost[0]]) if len(lost) else None


def read_rows(head: str, file: TextIO, layout: Layout) -> list[Column]:
    """The columns of the lines in `head`, which were read already, and of the rest of the file."""
    table = _Table(layout)
    for block, columns in _parsed(_blocks(head, file, layout.separator), layout):
        table.add(block, columns)
    if any(name and not _OPTIONAL.fullmatch(name) for name in layout.names[table.longest_row :]):
        raise InputError(
            f"its header has {len(layout.names)} names ({listing(layout.names, 5)}) for "
            f"{table.longest_row} columns, so it is unclear which name belongs to which"
        )
    lines = table.lines(table.hole())
    return [column for i in range(table.width) if (column := _column(table, i, lines))]


def _column(table: _Table, i: int, lines: Lines) -> Column | None:
    layout, values = table.layout, np.asarray(table.values[i])
    name, unit, kind = (
        "".join(row[i : i + 1]) for row in (layout.names, layout.units, layout.kinds)
    )
    if (_OPTIONAL.fullmatch(name) and kind not in ("n", "c")) or not (name or i in table.used):
        return None
    column = Column(name or str(i + 1), values, unit=unit.strip("[]()"), lines=lines)
    if kind == "c":
        return replace(column, values=_clock(values))
    if i in table.texts:
        sample, text = table.texts[i]
        is_text = kind != "n" and is_word(text) and bool(np.isnan(values).all())
        fault = column.blame(sample, f"{text[:40]!r} is not a number")
        return replace(column, fault=fault, is_text=is_text)
    if not name and _starts_with_a_setting(values):
        cause = (
            f"{values[0]:g} is far beyond all samples. If it is a rate or a count, delete the line"
        )
        return replace(column, fault=column.blame(0, cause))
    if (sample := _find_thousands(values)) >= 0:
        cause = (
            f"{values[sample]:.3f} is ambiguous among whole numbers in the hundreds. "
            "Save the file without thousands separators"
        )
        return replace(column, fault=column.blame(sample, cause))
    return column


def _blocks(head: str, file: TextIO, separator: str) -> Iterator[bytes]:
    """Whole lines as UTF-8, with single separators and, where that is safe, decimal points."""
    # The first lines go alone, so that an odd first row does not slow a whole block down.
    text = head
    while text:
        following = file.read(_BLOCK_CHARACTERS) + file.readline()
        block = (text if following else _without_footer(text)).encode()
        if separator != ",":
            block = block.replace(b",", b".")
        if block:
            yield _single_spaced(block) if separator == " " else block
        text = following


def _without_footer(text: str) -> str:
    """Without the comments and the padding that some programs put at the end of a file."""
    lines = text.rstrip("\0\x1a").splitlines(keepends=True)
    while lines and (lines[-1].startswith("# ") or lines[-1].isspace()):
        lines.pop()
    return "".join(lines)


def _single_spaced(block: bytes) -> bytes:
    codes = np.frombuffer(block.replace(b"\t", b" "), np.uint8)
    follows_a_cell = np.concatenate([[False], codes[:-1] > ord(" ")])
    return bytes(codes[(codes != ord(" ")) | follows_a_cell].tobytes())


def _parsed(blocks: Iterator[bytes], layout: Layout) -> Iterator[tuple[bytes, list[_Cells]]]:
    """Each block with its cells. Arrow releases the GIL, so threads parse a few blocks ahead."""

    def parse(block: bytes) -> tuple[bytes, list[_Cells]]:
        return block, _parse_regular(block, layout) or _parse_irregular(block, layout)

    with ThreadPoolExecutor(min(pa.cpu_count(), _MOST_THREADS)) as pool:
        pending = deque(pool.submit(parse, block) for block in islice(blocks, 2 * _MOST_THREADS))
        while pending:
            yield pending.popleft().result()
            pending.extend(pool.submit(parse, block) for block in islice(blocks, 1))


def _parse_regular(block: bytes, layout: Layout) -> list[_Cells] | None:
    """None unless the rows are equally long, with numbers wherever the layout has no text."""
    count = (
        re.split(rb"[\r\n]", block[:LONGEST_LINE], maxsplit=1)[0].count(layout.separator.encode())
        + 1
    )
    kinds = dict(enumerate(layout.kinds))
    types = {
        str(i): pa.string() if kinds.get(i, "t") != "n" else pa.float64() for i in range(count)
    }
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(block),
            pyarrow.csv.ReadOptions(
                column_names=list(types), use_threads=False, block_size=len(block) + 1
            ),
            pyarrow.csv.ParseOptions(delimiter=layout.separator, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(
                column_types=types, null_values=[""], strings_can_be_null=True
            ),
        )
    except pa.ArrowInvalid:
        return None
    return [_cells(column.chunk(0), kinds.get(i)) for i, column in enumerate(table.columns)]


def _parse_irregular(block: bytes, layout: Layout) -> list[_Cells]:
    import pandas as pd

    count = max(line.count(layout.separator.encode()) for line in block.splitlines()) + 1
    frame = pd.read_csv(
        io.BytesIO(block),
        sep=layout.separator,
        names=range(min(count, 4 * MAX_CHANNELS)),
        index_col=False,
        dtype=object,
        skipinitialspace=True,
        skip_blank_lines=False,
        keep_default_na=False,
        na_values=[""],
    )
    kinds = dict(enumerate(layout.kinds))
    return [_cells(pa.array(cells, pa.string()), kinds.get(i)) for i, cells in frame.items()]


def _cells(cells: Any, kind: str | None) -> _Cells:
    """From an Arrow array of numbers or of text."""
    filled = cells.is_valid().to_numpy(False) if cells.null_count else True
    if cells.type != pa.string():
        return _Cells(cells.to_numpy(False), filled)
    if kind == "c":
        parts = pc.extract_regex(cells, _TIME_OF_DAY)
        h, m, s, fraction = (pc.struct_field(parts, name) for name in "hmsf")
        s = pc.binary_join_element_wise(s, fraction, ".")
        h, m, s = (part.cast(pa.float64()).to_numpy(False) for part in (h, m, s))
        return _Cells(3600 * h + 60 * m + s, filled)
    cells = pc.utf8_trim_whitespace(cells)
    is_number = pc.match_substring_regex(cells, f"^(?:{NUMBER.pattern}|(?i:nan))$")
    numbers = pc.replace_substring(pc.if_else(is_number, cells, None), ",", ".").cast(pa.float64())
    row = pc.index(is_number, False).as_py()
    return _Cells(numbers.to_numpy(False), filled, (row, cells[row].as_py()) if row >= 0 else None)


def _clock(seconds: NDArray[np.float64]) -> NDArray[np.timedelta64]:
    """Times of day as durations that run on past noon and midnight. Dates alone become NaT."""
    if (seconds[1:] < seconds[:-1]).any():
        seconds = np.unwrap(seconds, period=12 * 3600)
    return np.round(seconds * 1e9).astype("timedelta64[ns]")


def _starts_with_a_setting(values: NDArray[Any]) -> bool:
    """Up to three lone numbers may stand above the samples."""
    is_whole = len(values) > 64 and values[0] >= 100 and values[0] % 1 == 0
    return bool(is_whole and values[0] > 20 * max(values[3:].max(), -values[3:].min()) > 0)


def _find_thousands(values: NDArray[Any]) -> int:
    """The first value that, like 1.024 after 987, may have had a thousands separator, or -1.

    A signal with true decimals has them at every size, and not only from 1 to 100.
    """
    some = values[:: max(len(values) // 10_000, 1)]
    if not ((some == np.round(some)) & (np.abs(some) >= 100)).mean() > 0.01:
        return -1
    sizes, has_decimals = np.abs(values), np.abs(values - np.round(values)) > 0
    if has_decimals.any() and ((sizes > 1) & (sizes < 100))[has_decimals].all():
        return int(has_decimals.argmax())
    return -1
