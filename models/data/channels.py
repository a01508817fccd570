"""Choosing a recording's channels among the columns of its files, and checking their values."""

import re
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError, listing
from .formats.columns import Column

# Squares and their sums stay finite in float32 below this. Loggers write more to mark an overload.
MAX_MAGNITUDE = 1e15
_SHORTEST_SIGNAL = 64
_AXIS_NAME = re.compile(
    r"(t|time|timestamp|date|datetime|zeit|index|idx|sample|unnamed: 0)(_m?s|\s*[\[(/].*)?",
    re.IGNORECASE,
)
_CLOCK = re.compile(r"\d:\d\d|\d{4}-\d\d-\d\d|\d+[/.]\d+[/.]\d{4}$")


def named(columns: list[Column], name: str, path: Path) -> list[Column]:
    """The columns that a name stands for: in any case, with `*`, or as part of a dotted name."""
    wanted = name.casefold()
    if exact := [c for c in columns if name in (c.name, c.variable)]:
        return exact
    if same := [c for c in columns if wanted in (c.name.casefold(), c.variable.casefold())]:
        return same
    pattern = "*." + wanted.replace("[", "[[]") + ".*"
    found = [c for c in columns if fnmatchcase(f".{c.name.casefold()}.", pattern)]
    found = [c for c in found if len(c.values) >= _SHORTEST_SIGNAL] or found
    variables = dict.fromkeys(c.variable for c in found)
    if len(variables) > 1:
        raise InputError(f"{path}: the channel {name!r} could be any of {listing(variables)}")
    return found


def signals(columns: list[Column], path: Path) -> list[Column]:
    """The channels when none is named: all of a table, or the only signal among variables."""
    found = [c for c in columns if len(c.values) >= _SHORTEST_SIGNAL] or columns
    if len(found) > 1:
        found = [c for c in found if not _is_axis(c)] or found
    variables = dict.fromkeys(c.variable for c in found)
    if not variables:
        raise InputError(f"{path} holds no signal")
    if len(variables) > 1:
        raise InputError(
            f"{path} holds several signals: {listing(variables)}. "
            "Name the ones to use in the manifest's column 'channels', or with --channels"
        )
    return found


def _is_axis(column: Column) -> bool:
    """Whether a column tells the time or counts the rows. No vibration only ever rises."""
    values = column.values
    if _AXIS_NAME.fullmatch(column.name) or values.dtype.kind in "Mm":
        return True
    if values.dtype.kind in "iuf":
        never_falls = not (values[1:] < values[:-1]).any()
        return (
            len(values) > 1
            and never_falls
            and bool(np.fmax.reduce(values) > np.fmin.reduce(values))
        )
    return len(values) > 0 and bool(_CLOCK.search(str(values[0])))


def numbers(column: Column, path: Path) -> NDArray[np.float32]:
    values = column.values
    if values.dtype.kind == "O":
        bad = np.array([not isinstance(value, int | float) for value in values])
    else:
        bad = np.full(len(values), values.dtype.kind not in "iuf")
    if not bad.any():
        with np.errstate(over="ignore"):
            converted = values.astype(np.float32, copy=False)
        bad = ~(np.abs(converted) <= MAX_MAGNITUDE)
        if not bad.any():
            return converted
    at = int(bad.argmax())
    value = values[at]
    place = f"sample {at + 1}" if column.lines is None else f"line {column.lines[at]}"
    if value != value:
        cut = column.lines is not None and at == len(values) - 1
        cause = "the value is missing or NaN" + (". The file may be truncated" if cut else "")
    elif isinstance(value, float | np.floating):
        cause = f"{value:g} is beyond the limit of ±{MAX_MAGNITUDE:g}"
    else:
        cause = f"{str(value)[:40]!r} is not a number"
    raise InputError(f"{path}, {place}, channel {column.name}: {cause}")
