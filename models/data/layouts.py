"""Reading labels and conditions from file names: by a pattern, or as a public data set has them."""

import re
from collections.abc import Iterable
from itertools import product
from pathlib import Path

from ..errors import InputError, listing
from .formats import read_columns
from .manifest import Entry, natural_order, positive_number, speed
from .tables import read_table

# The four files of a PHM-Beijing 2024 recording, and the channels in each.
PHM_FILES = {
    "data_motor.csv": range(1, 10),
    "data_gearbox.csv": range(10, 16),
    "data_leftaxlebox.csv": range(16, 19),
    "data_rightaxlebox.csv": range(19, 22),
}
PHM_RATE = 64_000

# The file numbers of CWRU's baseline and 12 kHz drive-end recordings, at 0 to 3 hp.
_CWRU_NUMBERS = {
    "normal": range(97, 101),
    "IR007": range(105, 109),
    "B007": range(118, 122),
    "OR007": range(130, 134),
    "IR014": range(169, 173),
    "B014": range(185, 189),
    "OR014": range(197, 201),
    "IR021": range(209, 213),
    "B021": range(222, 226),
    "OR021": range(234, 238),
}
_CWRU_RPM = (1797, 1772, 1750, 1730)
_FIELDS = ("label", "condition", "sample_rate", "rpm", "channel")
_WORD = r"[^\W_]+"


def by_pattern(root: Path, files: list[Path], pattern: str) -> list[Entry]:
    """The recordings whose paths end as the pattern says, with what its fields hold."""
    expressions = [_expression(pattern, *lazy) for lazy in product(("?", ""), repeat=2)]
    groups: dict[str, list[tuple[Path, dict[str, str]]]] = {}
    for file in files:
        name = file.relative_to(root).as_posix()
        if not (matches := [match for e in expressions if (match := e.search(name))]):
            continue
        match = matches[0]
        if other := next((m for m in matches if m.groupdict() != match.groupdict()), None):
            raise InputError(
                f"the pattern {pattern!r} is ambiguous: {name} can be read as {_reading(match)}, "
                f"or as {_reading(other)}. Write out more of the name, or mark a part that has "
                "only letters and digits, as {label:word} or {:word}"
            )
        # Files whose names differ only in {channel} are one recording.
        if "channel" in match.groupdict():
            name = name[: match.start("channel")] + "/" + name[match.end("channel") :]
        groups.setdefault(name, []).append((file, match.groupdict()))
    for group in groups.values():
        group.sort(key=lambda member: natural_order(member[1].get("channel", "").casefold()))
    _check_same_channels(groups.values())
    return [_entry(tuple(file for file, _ in group), group[0][1]) for group in groups.values()]


def _reading(match: re.Match[str]) -> str:
    return " and ".join(f"{field} {text!r}" for field, text in match.groupdict().items())


def _check_same_channels(groups: Iterable[list[tuple[Path, dict[str, str]]]]) -> None:
    """Such files count by their position, so one that is missing would shift the others."""
    kinds = {tuple(f.get("channel", "").casefold() for _, f in g): g[0][0] for g in groups}
    if len(kinds) > 1:
        examples = (f"{listing(channels)} with {file.name}" for channels, file in kinds.items())
        raise InputError(f"the recordings have different channels: {listing(examples, 3, '; ')}")


def _entry(paths: tuple[Path, ...], fields: dict[str, str]) -> Entry:
    rate = fields.get("sample_rate")
    return Entry(
        paths=paths,
        label=fields.get("label"),
        condition=fields.get("condition") or fields.get("rpm", ""),
        sample_rate=positive_number(rate, f"{paths[0]}: sample_rate") if rate else None,
        rpm=speed(fields.get("rpm", ""), f"{paths[0]}: rpm"),
    )


def _expression(pattern: str, lazy_fields: str, lazy_stars: str) -> re.Pattern[str]:
    """The pattern as a regular expression. Given "?", its fields or stars take the least text."""
    pieces, seen = [], set()
    parts = re.split(r"(\{[\w:]*\}|\*)", pattern.replace("\\", "/"))
    for i, part in enumerate(parts):
        field, _, kind = part.strip("{}").partition(":")
        if i % 2 == 0:
            pieces.append(re.escape(part))
        elif part == "*":
            pieces.append(f"[^/]*{lazy_stars}")
        elif part == "{:word}":
            pieces.append(_WORD + lazy_stars)
        elif field not in _FIELDS or kind not in ("", "word"):
            raise InputError(f"unknown field {part} in the pattern; use {listing(_FIELDS)}")
        elif field in seen:
            pieces.append(f"(?P={field})")
        else:
            text = (_WORD if kind else "[^/]+") + lazy_fields
            if field in ("sample_rate", "rpm"):
                # Right after another field, a number takes all its digits: ib600 is not ib60 and 0.
                text = r"(?<!\d)(?<!\d\.)" * (not parts[i - 1]) + r"\d+(?:\.\d+)?"
            pieces.append(f"(?P<{field}>{text})")
            seen.add(field)
    return re.compile(f"(?:^|/){''.join(pieces)}$", re.IGNORECASE)


def cwru(files: list[Path]) -> list[Entry]:
    known = {n: (label, load) for label, ns in _CWRU_NUMBERS.items() for load, n in enumerate(ns)}
    entries = []
    for file in (file for file in files if file.suffix.lower() == ".mat"):
        # The variables keep the number when a file is renamed. 99.mat also holds recording 98.
        matches = (re.fullmatch(r"X(\d+)_DE_time", column.name) for column in read_columns(file))
        variables = {int(match[1]): match[0] for match in matches if match}
        number = int(file.stem) if file.stem.isdecimal() else max(variables, default=0)
        if number in known and number in variables:
            label, load = known[number]
            rate = 48_000 if label == "normal" else 12_000
            entries.append(
                Entry((file,), label, str(load), rate, (variables[number],), _CWRU_RPM[load])
            )
    return entries


def phm2024(root: Path, files: list[Path], labels: Path | None) -> list[Entry]:
    codes = _phm_codes(labels) if labels else {}
    entries = []
    for folder in dict.fromkeys(file.parent for file in files if file.name in PHM_FILES):
        sample = re.fullmatch(r"sample[ _]?(\d+)", folder.name, re.IGNORECASE)
        if not sample:
            continue
        if missing := [name for name in PHM_FILES if not (folder / name).is_file()]:
            raise InputError(f"{folder} lacks {listing(missing)}")
        paths = tuple(folder / name for name in PHM_FILES)
        if kind := re.fullmatch(r"type(\d+)", folder.parent.name, re.IGNORECASE):
            entries.append(Entry(paths, f"TYPE{int(kind[1])}", "train", PHM_RATE))
        elif labels and int(sample[1]) not in codes:
            raise InputError(f"{labels} has no label for {folder.relative_to(root)}")
        else:
            entries.append(Entry(paths, codes.get(int(sample[1])), "test", PHM_RATE))
    return entries


def _phm_codes(path: Path) -> dict[int, str]:
    codes = {}
    for place, row in read_table(path, "sample_number").rows():
        cells = row["sample_number"], row.get("faultcode") or row.get("fault_code", "")
        sample, code = (re.fullmatch(r"(?i)(?:sample|type)?[ _]?(\d+)", cell) for cell in cells)
        if not sample or not code:
            raise InputError(f"{place}: expected a Sample Number and a FaultCode, but got {cells}")
        codes[int(sample[1])] = f"TYPE{int(code[1])}"
    return codes
