"""Reading labels and conditions from file names: by a pattern, or as a public data set has them."""

import re
from pathlib import Path

from ..errors import InputError, listing
from .formats import read_columns
from .manifest import (
    Entry,
    positive_number,
    read_table,
    speed,
)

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


def by_pattern(root: Path, files: list[Path], pattern: str) -> list[Entry]:
    expression = _expression(pattern)
    recordings: dict[str, Entry] = {}
    for file in files:
        name = file.relative_to(root).as_posix()
        if not (match := expression.search(name)):
            continue
        found = match.groupdict()
        rate = found.get("sample_rate")
        # Files whose names differ only in {channel} are one recording.
        if "channel" in found:
            name = name[: match.start("channel")] + "/" + name[match.end("channel") :]
        earlier = recordings[name].paths if name in recordings else ()
        recordings[name] = Entry(
            paths=(*earlier, file),
            label=found.get("label"),
            condition=found.get("condition") or found["rpm"],
            sample_rate=positive_number(rate, f"{file}: sample_rate") if rate else None,
            rpm=speed(found.get("rpm", ""), f"{file}: rpm"),
        )
    return list(recordings.values())


def _expression(pattern: str) -> re.Pattern[str]:
    pieces, seen = [], set()
    for i, piece in enumerate(re.split(r"\{(\w*)\}", pattern.replace("\\", "/"))):
        if i % 2 == 0:
            pieces.append(re.escape(piece).replace(r"\*", "[^/]*"))
        elif piece not in _FIELDS:
            raise InputError(f"unknown field {{{piece}}} in the pattern; use {listing(_FIELDS)}")
        else:
            text = r"\d+(?:\.\d+)?" if piece in ("sample_rate", "rpm") else "[^/]+?"
            pieces.append(f"(?P={piece})" if piece in seen else f"(?P<{piece}>{text})")
            seen.add(piece)
    if not seen & {"condition", "rpm"}:
        raise InputError("the pattern needs a field {condition}, or {rpm} to serve as one")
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
    for place, row in read_table(path, "sample_number"):
        cells = row["sample_number"], row.get("faultcode") or row.get("fault_code", "")
        sample, code = (re.fullmatch(r"(?i)(?:sample|type)?[ _]?(\d+)", cell) for cell in cells)
        if not sample or not code:
            raise InputError(f"{place}: expected a Sample Number and a FaultCode, but got {cells}")
        codes[int(sample[1])] = f"TYPE{int(code[1])}"
    return codes
