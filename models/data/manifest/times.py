"""The manifest's column `time`, which holds dates or seconds."""

import math
import re
from collections.abc import Sequence
from datetime import datetime, timezone

from dateutil.parser import parse

from ..columns import MAYBE_THOUSANDS, number

Time = datetime | float

_YEAR_LAST = re.compile(r"(\d\d?)([./-])(\d\d?)\2\d{4}\b")


def times_of(cells: Sequence[str]) -> list[Time | None]:
    """None for an empty cell. A ValueError says why the column is neither dates nor seconds."""
    marked = [cell for cell in cells if MAYBE_THOUSANDS.fullmatch(cell)]
    if marked and any(re.fullmatch(r"\d{3}", cell) for cell in cells):
        raise ValueError(f"{marked[0]!r} may hold a thousands separator")
    if all(math.isfinite(number(cell)) for cell in cells if cell):
        return [number(cell) if cell else None for cell in cells]
    dates = [match for cell in cells if (match := _YEAR_LAST.match(cell))]
    is_day_first = any(x[2] == "." or int(x[1]) > 12 for x in dates)
    if dates and is_day_first == any(int(x[3]) > 12 for x in dates):
        raise ValueError(f"{dates[0][0]!r} may begin with the day or with the month")
    return [_date(cell, is_day_first) if cell else None for cell in cells]


def _date(cell: str, is_day_first: bool) -> datetime:
    if not re.search(r"\d{4}", cell):
        raise ValueError(f"{cell!r} has no year")
    date: datetime = parse(cell, dayfirst=is_day_first and bool(_YEAR_LAST.match(cell)))
    return date.astimezone(timezone.utc).replace(tzinfo=None) if date.tzinfo else date
