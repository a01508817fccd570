"""The manifest: a table with one row per recording."""

import csv
import io
import math
import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError, listing
from ..files import PathLike, csv_bytes, unguarded, write_file


class Geometry(NamedTuple):
    """A bearing's fault frequencies in orders, that is, per revolution of the shaft."""

    bpfo: float
    """Ball pass frequency of the outer race."""
    bpfi: float
    """Ball pass frequency of the inner race."""
    bsf: float | None = None
    """Ball spin frequency. A fault on a rolling element strikes twice in each of its turns."""


COLUMNS = ("path", "label", "condition", "sample_rate", "channels", "rpm", *Geometry._fields)
MAX_ORDER = 100
MAX_MANIFEST_BYTES = 64 * 2**20
_LINES_TO_HEADER = 100
_Lines = list[tuple[str, list[str]]]


@dataclass(frozen=True)
class Entry:
    """One recording, as the manifest describes it."""

    paths: tuple[Path, ...]
    label: str | None = None
    condition: str = ""
    sample_rate: float | None = None
    channels: tuple[str, ...] = ()
    rpm: float | str | None = None
    name: str = ""
    """The path as the user wrote it, for messages and results."""
    geometry: Geometry | None = None


def read_table(path: Path, key: str) -> list[tuple[str, dict[str, str]]]:
    """The rows below the header that has the column `key`, each with its place for messages.

    Column names come back in lower case, with underscores for spaces.
    """
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    if path.stat().st_size > MAX_MANIFEST_BYTES:
        raise InputError(f"{path} is over {MAX_MANIFEST_BYTES >> 20} MiB, too large for a manifest")
    try:
        rows = _below_header(path.read_text(encoding="utf-8-sig"), key, str(path))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'") from None
    except csv.Error as error:
        raise InputError(f"{path} is not a readable table: {error}") from None
    if rows is None:
        raise InputError(f"{path} has no header row with a column {key!r}")
    return _rows(*rows)


def is_manifest(path: Path) -> bool:
    """Whether a file has a manifest's header, which tells it from a recording in text."""
    if not path.is_file():
        return False
    with path.open(encoding="utf-8-sig", errors="replace") as file, suppress(csv.Error):
        return _below_header(file.read(2**16), "path", "") is not None
    return False


def _below_header(text: str, key: str, name: str) -> tuple[list[str], _Lines] | None:
    for separator in ",;\t":
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        for cells in islice(reader, _LINES_TO_HEADER):
            header = [re.sub(r"[\s-]+", "_", cell.strip().casefold()) for cell in cells]
            if key in header:
                return header, [(f"{name}, line {reader.line_num}", cells) for cells in reader]
    return None


def _rows(header: list[str], lines: _Lines) -> list[tuple[str, dict[str, str]]]:
    rows = []
    for place, raw in lines:
        cells = [unguarded(cell.strip()) for cell in raw]
        if any(cells[len(header) :]):
            raise InputError(
                f"{place} has {len(cells)} cells under {len(header)} column names. "
                "Put quotes around a value that holds the separator"
            )
        if twice := [name for name in COLUMNS if header.count(name) > 1]:
            raise InputError(f"{place}: the header has the column {twice[0]!r} twice")
        if any(cells):
            rows.append((place, dict(zip(header, cells + [""] * len(header), strict=False))))
    return rows


def read_manifest(path: Path) -> list[Entry]:
    entries = [_entry(path.parent, place, row) for place, row in read_table(path, "path")]
    if not entries:
        raise InputError(f"{path} lists no recordings")
    return entries


def read_manifests(paths: PathLike | Sequence[PathLike]) -> list[Entry]:
    several = paths if isinstance(paths, list | tuple) else [paths]
    return [entry for path in several for entry in read_manifest(Path(str(path)))]


def _entry(folder: Path, place: str, row: dict[str, str]) -> Entry:
    paths = names(row["path"])
    if not paths:
        raise InputError(f"{place} has no path")
    rate = row.get("sample_rate")
    return Entry(
        paths=tuple((folder / path.replace("\\", "/")).absolute() for path in paths),
        label=_text(row.get("label", "")) or None,
        condition=_text(row.get("condition", "")),
        sample_rate=positive_number(rate, f"{place}: sample_rate") if rate else None,
        channels=names(row.get("channels", "")),
        rpm=speed(row.get("rpm", ""), f"{place}: rpm"),
        name=row["path"],
        geometry=_geometry([row.get(name, "") for name in Geometry._fields], f"{place}: "),
    )


def described(
    sample_rate: float | None = None,
    channels: str | Sequence[str] = (),
    rpm: float | str | None = None,
    bpfo: float | None = None,
    bpfi: float | None = None,
    bsf: float | None = None,
) -> dict[str, Any]:
    """The fields of an entry that are given by options, in place of a manifest's columns."""
    if sample_rate is not None:
        sample_rate = positive_number(f"{sample_rate:f}", "--sample-rate")
    orders = ["" if order is None else str(order) for order in (bpfo, bpfi, bsf)]
    given = {
        "sample_rate": sample_rate,
        "channels": names(channels if isinstance(channels, str) else "|".join(channels)),
        "rpm": None if rpm is None else speed(rpm if isinstance(rpm, str) else f"{rpm:f}", "--rpm"),
        "geometry": _geometry(orders, "--"),
    }
    return {field: value for field, value in given.items() if value}


def entries_of(
    files: PathLike | Sequence[PathLike], given: dict[str, Any], condition: str | Sequence[str] = ()
) -> list[Entry]:
    """The entries of recordings and manifests, with the fields that `described` gives."""
    several = files if isinstance(files, list | tuple) else [files]
    entries = [entry for name in several for entry in _entries_in(str(name), given)]
    wanted = find_conditions(entries, condition) if condition else None
    return [entry for entry in entries if wanted is None or entry.condition in wanted]


def _entries_in(name: str, given: dict[str, Any]) -> list[Entry]:
    if not is_manifest(Path(name)):
        paths = (name,) if Path(name).is_file() else names(name)
        return [Entry(tuple(map(Path, paths or [name])), name=name, **given)]
    entries = read_manifest(Path(name))
    for field, value in given.items():
        if other := [e.name for e in entries if getattr(e, field) not in (value, None, ())]:
            raise InputError(
                f"{name} gives {listing(other, 3)} another {field} than the option does. "
                "Keep one of the two"
            )
    return [replace(entry, **given) for entry in entries]


def _geometry(cells: Sequence[str], prefix: str) -> Geometry | None:
    if not any(cells):
        return None
    orders = {}
    for name, cell in zip(Geometry._fields, cells, strict=True):
        if not cell and name != "bsf":
            raise InputError(f"{prefix}{name} is missing: a geometry needs both bpfo and bpfi")
        if cell:
            orders[name] = _float(cell)
            if not 0 < orders[name] <= MAX_ORDER:
                raise InputError(
                    f"{prefix}{name} must be an order above 0 and at most {MAX_ORDER}, but is "
                    f"{cell!r}. Divide a frequency in Hz by the shaft's revolutions per second"
                )
    if orders["bpfo"] > orders["bpfi"]:
        raise InputError(f"{prefix}bpfo is above bpfi, as in no bearing. Are the two swapped?")
    return Geometry(**orders)


def _float(cell: str) -> float:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan


def _text(cell: str) -> str:
    return unicodedata.normalize("NFC", cell)


def names(cell: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in cell.split("|") if name.strip())


def positive_number(cell: str, what: str) -> float:
    if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", cell):
        raise InputError(
            f"{what} {cell!r} may hold a thousands separator or a decimal mark. "
            f"Write {re.sub('[.,]', '', cell)}, or {cell.replace(',', '.')}0"
        )
    number = _float(cell)
    if not 0 < number < math.inf:
        raise InputError(f"{what} must be a positive number without a unit, but is {cell!r}")
    return number


def speed(cell: str, what: str) -> float | str | None:
    """A shaft speed: a number, or the name of the channel that holds it."""
    return positive_number(cell, what) if re.match(r"[+-]?[\d.,]", cell) else cell or None


def conditions_of(entries: Sequence[Entry]) -> list[str]:
    if lacking := [entry.name for entry in entries if not entry.condition]:
        raise InputError(
            f"the manifest's column 'condition' has no value for {listing(lacking, 5)}"
        )
    check_spelling("conditions", (entry.condition for entry in entries))
    return sorted(dict.fromkeys(entry.condition for entry in entries), key=natural_order)


def check_spelling(what: str, values: Iterable[str]) -> None:
    """Two spellings of one name would split a class, or leave recordings out of a condition."""
    spellings: dict[str, str] = {}
    for value in values:
        if (other := spellings.setdefault(value.casefold(), value)) != value:
            raise InputError(f"the {what} {other!r} and {value!r} differ only in letter case")


def natural_order(name: str | Path) -> list[str | int]:
    """A key that sorts 900 before 1200."""
    return [int(x) if i % 2 else x for i, x in enumerate(re.split(r"(\d+)", str(name)))]


def find_conditions(entries: Sequence[Entry], wanted: str | Sequence[str]) -> tuple[str, ...]:
    """The conditions that a --source or --target names: one, a list, or several with commas."""
    known = conditions_of(entries)
    found = []
    for name in (_text(str(w)) for w in (wanted if isinstance(wanted, list | tuple) else [wanted])):
        for part in [name] if name in known else [part.strip() for part in name.split(",")]:
            if part not in known:
                raise InputError(f"unknown condition {part!r}; the manifest has {listing(known)}")
            found.append(part)
    if not found:
        raise InputError(f"no condition is named; the manifest has {listing(known)}")
    return tuple(dict.fromkeys(found))


def write_manifest(path: Path, entries: Iterable[Entry]) -> None:
    folder = path.resolve().parent
    rows = [
        [
            "|".join(Path(os.path.relpath(p.resolve(), folder)).as_posix() for p in entry.paths),
            entry.label,
            entry.condition,
            _cell(entry.sample_rate),
            "|".join(entry.channels),
            _cell(entry.rpm),
            *(entry.geometry or [None] * len(Geometry._fields)),
        ]
        for entry in entries
    ]
    width = None if any(row[-3] for row in rows) else -len(Geometry._fields)
    write_file(path, csv_bytes(row[:width] for row in (COLUMNS, *rows)))


def _cell(value: float | str | None) -> str | None:
    if value is None or isinstance(value, str):
        return value
    # Never three decimals, which `positive_number` would find ambiguous.
    return f"{value:.0f}" if value == round(value) else f"{value:.6f}"
