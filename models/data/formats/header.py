"""The layout of a table in text: its separator, its first row of numbers, and its column names.

The rows of numbers decide. They give the separator and the width, and a line above them is the
header only if it has a name for each column. Names are never shifted or guessed to fit.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import dropwhile, pairwise

from ...errors import InputError
from ..channels.names import is_unit
from ..columns import MAX_CHANNELS

LONGEST_LINE = 2**16
ONE_ROW_PER_SAMPLE = "Each row must be one moment, and each column one channel"
NUMBER = re.compile(r"[+-]?(\d+(\.\d*|,\d+)?|[.,]\d+)([eE][+-]?\d+)?")
_MISSING = re.compile(r"[+-]?(nan|inf|infinity)|n/?a|null|#\S+[!?a]", re.IGNORECASE)
_DATE = r"(\d{1,4}[-/.]\d\d?[-/.]|\d\d?[- ][a-z]{3,9}[- ]|[a-z]{3,9} \d\d?,? )\d{2,4}"
_CLOCK = re.compile(
    rf"{_DATE}|({_DATE}[ T_]+)?\d+:\d\d(:\d\d)?([.,:]\d+)?( ?[ap]m)?( ?(z|utc|[+-]\d\d:?\d\d))?",
    re.IGNORECASE,
)
_COMMENT = re.compile(r"\s*(#+|%+|//)\s*")
_NAME_AND_UNIT = re.compile(r'"[^"]*"|\S+(?:\s*[\[(][^\])]*[\])])?')
# In order of preference. A comma comes last because it may be a decimal mark. " " is any spacing.
_SEPARATORS = ";\t| ,"
_SAMPLE_LINES = 50


@dataclass(frozen=True)
class Layout:
    separator: str
    start: int
    """The index of the first line of numbers."""
    kinds: str
    """For each cell of a usual row: n for a number, c for a clock, t for text, - for nothing."""
    names: list[str]
    units: list[str]


def split(line: str, separator: str) -> list[str]:
    """The cells of a line, without the empty ones at its end."""
    if separator == " ":
        line = " ".join(line.split())
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _kinds(cells: list[str]) -> str:
    def kind(cell: str) -> str:
        if NUMBER.fullmatch(cell) or _MISSING.fullmatch(cell):
            return "n"
        return "c" if _CLOCK.fullmatch(cell) else "t" if cell else "-"

    return "".join(map(kind, cells))


def find_layout(head: list[str]) -> Layout:
    """From the first lines of a file."""
    sample = [line for line in head if re.search(r"\d", line)][-_SAMPLE_LINES:]
    fits = {separator: _fit(sample, separator) for separator in _SEPARATORS}
    separator = max(fits, key=fits.__getitem__)
    if not fits[separator]:
        example = f", only lines such as {sample[-1][:60]!r}" if sample else ""
        raise InputError(f"its first {len(head)} lines hold no row of numbers{example}")
    layout = _layout(head, sample, separator)
    if separator == ",":
        _check_commas_separate(layout, head, sample)
    elif len(layout.kinds) == 1 and fits[","] == fits[separator]:
        layout = _one_column_or_two(layout, head, sample)
    if len(layout.kinds) > MAX_CHANNELS:
        raise InputError(
            f"it has {len(layout.kinds)} columns and the limit is {MAX_CHANNELS}. "
            + ONE_ROW_PER_SAMPLE
        )
    return layout


def _fit(sample: list[str], separator: str) -> float:
    """The share of cells that are numbers or times, if this is the separator."""
    kinds = Counter(kind for line in sample for kind in _kinds(split(line, separator)))
    return (kinds["n"] + kinds["c"]) / (kinds.total() - kinds["-"]) if kinds["n"] else 0


def _has_split_decimals(sample: list[str]) -> bool:
    """Whether a comma stands where only a decimal mark would: in -0,5 or 1,05."""
    text = "\n".join(sample)
    # Points and quotes settle it otherwise, and whole numbers padded with zeros prove nothing.
    is_settled = re.search(r'[."]|^0\d', text, re.MULTILINE)
    return not is_settled and bool(re.search(r"-0,\d|\d,0\d", text))


def _check_commas_separate(layout: Layout, head: list[str], sample: list[str]) -> None:
    """Refuses rows such as `0,125,-0,388`, where every second comma may be a decimal mark."""
    above = [line for line in head[: layout.start] if line.strip()]
    has_half_the_names = above and 2 * len(split(above[-1], ",")) == len(layout.kinds) > 2
    is_paired = all(re.fullmatch(r"([+-]?\d+,\d+(, ?|$))+", line) for line in sample[1:])
    if not layout.names and (_has_split_decimals(sample) or (has_half_the_names and is_paired)):
        raise InputError(
            f"in {sample[-1][:60]!r} the comma seems to be both the separator and the decimal "
            "mark, which is ambiguous. Save it with semicolons, or name every column in a header"
        )


def _one_column_or_two(one: Layout, head: list[str], sample: list[str]) -> Layout:
    """Decides whether `1,25` is one number or two."""
    if not any("," in line for line in sample):
        return one
    two = _layout(head, sample, ",")
    if len(two.names) == 2 == len(two.kinds) and not _has_split_decimals(sample):
        return two
    if one.names or _has_split_decimals(sample):
        return one
    raise InputError(
        f"{sample[-1]!r} is ambiguous: it may be two whole numbers, or one with a decimal comma. "
        "Add a header row that names the columns"
    )


def _layout(head: list[str], sample: list[str], separator: str) -> Layout:
    shapes = Counter(_kinds(split(line, separator)) for line in sample)
    usual = next(kinds for kinds, _ in shapes.most_common() if "n" in kinds)
    # The indices of the lines that are not empty, and their cells.
    indices = [i for i, line in enumerate(head) if split(line, separator)]
    rows = [split(head[i], separator) for i in indices]
    # Only some rows may have a remark at their end.
    first = [_kinds(row).rstrip("t-") for row in rows].index(usual.rstrip("t-"))
    if first + 1 < len(rows) and _counts_columns(rows[first]):
        first += 1
    # A row of data with a fault in it must be reported, and not skipped like a title.
    while first and _is_damaged(head[indices[first - 1]], separator, usual):
        first -= 1
    # Nor does a title repeat, as a logger's OVERLOAD does.
    last = rows[first - 1]
    if first > 2 and rows[first - 3 : first] == [last] * 3 and last[-1][0].isalpha():
        while first and rows[first - 1] == last:
            first -= 1

    start, following = indices[first], indices[first + 1 :]
    above = [i for i in reversed(indices[:first]) if re.search(r"\w", head[i])]
    # Some writers put an empty line after every row.
    spacing = following[0] - start if following else 1
    names, units = _header(head, above, spacing, separator, usual)
    if not names and "".join(row[0] for row in rows[first : first + 3]) in ("012", "123"):
        # R writes no name over its row numbers.
        names, _ = _header(head, above[:1], spacing, separator, usual[1:])
        names = ["", *names] if names else []
    return Layout(separator, start, usual, names, units)


def _header(
    head: list[str], above: list[int], spacing: int, separator: str, usual: str
) -> tuple[list[str], list[str]]:
    """The names and the units, from the lines with the indices `above`, which run upwards."""

    def is_remark(i: int) -> bool:
        return bool(_COMMENT.match(head[i])) and len(split(head[i], separator)) < len(usual)

    # A comment may stand between the names and the numbers, but may also be the names.
    rest = list(dropwhile(is_remark, above))
    if rest and not _COMMENT.match(head[rest[0]]) and _names(head[rest[0]], separator, usual):
        above = rest
    names = _names(head[above[0]], separator, usual) if above else []
    units: list[str] = []
    for lower, upper in pairwise(above):
        cells = names or split(head[lower], separator)
        candidate = _names(head[upper], separator, usual)
        if lower - upper > spacing or not _describes(cells, candidate):
            break
        names, units = candidate, cells
    return names, units


def _counts_columns(cells: list[str]) -> bool:
    """Whether a row is a header that numbers its columns, as `0,1,2` or `time,1,2` do."""
    numbers = [cell for cell in cells if NUMBER.fullmatch(cell)]
    counts = ([str(i + base) for i in range(len(numbers))] for base in (0, 1))
    return (len(numbers) > 1 or cells == ["", "0"]) and numbers in counts


def _is_damaged(line: str, separator: str, usual: str) -> bool:
    """Whether a line is a row of data with a cell missing or spoilt, and no title or setting."""
    cells = split(line, separator)
    kinds = _kinds(cells)
    is_setting = cells[0].endswith((":", "=")) or _COMMENT.match(cells[0])
    if "n" not in kinds or is_setting or _counts_columns(cells):
        return False
    return len(kinds) == len(usual) or ("t" not in kinds and separator in line.strip(" "))


def _names(line: str, separator: str, usual: str) -> list[str]:
    """The names in a line, one for each column, or none if the line is no such header."""
    for cells in _readings(line, separator):
        # Only a separator that marks each cell allows names for columns that stay empty.
        fits = len(cells) == len(usual) or (len(cells) > len(usual) and separator != " ")
        if fits and ("n" not in _kinds(cells) or _counts_columns(cells)):
            return cells
    return []


def _readings(line: str, separator: str) -> Iterator[list[str]]:
    """The ways to split a header, the likeliest first.

    numpy.savetxt writes a header as a comment, spaced as its author liked and not as the rows are.
    """
    comment = _COMMENT.match(line)
    text = line[comment.end() :] if comment else line
    if separator != " ":
        yield split(text, separator)
        # A lone # may also name the column that counts the rows.
        yield split(line, separator)
    if separator == " " or comment:
        # In `t [s]  ax [g]` a unit belongs to the name before it.
        yield [name.strip('",;') for name in _NAME_AND_UNIT.findall(text)]
        yield text.split()
        yield re.split(r"\s{2,}|\s*[,;\t]\s*", text.strip())


def _describes(lower: list[str], upper: list[str]) -> bool:
    """Whether a row gives the units or types of the names above it, and is not itself the names."""
    cells = [cell for cell in lower if cell]
    units = sum(is_unit(cell) or cell[0] + cell[-1] in ("[]", "()") for cell in cells)
    # Names never repeat. Of two cells, one unit is too few, since `x,g` may be names.
    enough = max(len(cells) / 2, min(len(cells), 2))
    return (len(set(cells)) < len(cells) or units >= enough) and bool(upper) and all(upper[1:])
