"""`dstl scan`: a manifest from the names of the files in a folder."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..data import layouts
from ..data.formats import READERS
from ..data.manifest import (
    described,
    natural_order,
    write_manifest,
)
from ..errors import InputError, listing
from ..files import PathLike, claim

_log = logging.getLogger(__name__)


def scan(
    folder: PathLike,
    *,
    pattern: str | None = None,
    layout: str | None = None,
    labels: PathLike | None = None,
    sample_rate: float | None = None,
    channels: str | Sequence[str] = (),
    rpm: float | str | None = None,
    bpfo: float | None = None,
    bpfi: float | None = None,
    bsf: float | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> Path:
    """Writes a manifest of the recordings below a folder, and returns its path.

    Args:
        pattern: how the paths end, such as `{label}_{condition}.mat`. The fields are label,
            condition, sample_rate, rpm and channel, and `*` stands for any text in a name.
        layout: `cwru` or `phm2024`. With neither this nor a pattern, both are tried.
        labels: PHM-2024's table of test labels, with `Sample Number` and `FaultCode`.
        sample_rate, channels, rpm, bpfo, bpfi, bsf: for every row.
        out: the manifest, by default `manifest.csv` in the folder.
    """
    root, path = Path(folder), Path(out or Path(folder, "manifest.csv"))
    if not root.is_dir():
        raise InputError(f"{root}: no such folder")
    if layout not in (None, "cwru", "phm2024") or (layout and pattern):
        raise InputError("give --pattern, or --layout cwru, or --layout phm2024")
    claim([path], overwrite)
    given = described(sample_rate, channels, rpm, bpfo, bpfi, bsf)
    files = sorted((f for f in root.rglob("*") if _may_be_recording(f, root)), key=natural_order)
    files = [file for file in files if file.resolve() != path.resolve()]

    entries = layouts.by_pattern(root, files, pattern) if pattern else []
    if not pattern and layout != "cwru":
        entries = layouts.phm2024(root, files, Path(labels) if labels else None)
    if not pattern and not entries and layout != "phm2024":
        entries = layouts.cwru(files)
    if not entries:
        wanted = (
            f"match {pattern!r}" if pattern else f"are in the layout {layout or 'cwru or phm2024'}"
        )
        raise InputError(
            f"none of the {len(files)} recordings in {root} {wanted}. Give a --pattern like "
            f"'{{label}}_{{condition}}.csv' that fits {listing((f.name for f in files), 3)}"
        )
    used = {file for entry in entries for file in entry.paths}
    if left := [f.relative_to(root) for f in files if f not in used]:
        _log.warning("Left out, as their names do not fit: %s", listing(left, 5))
    write_manifest(path, (replace(entry, **given) for entry in entries))
    return path


def _may_be_recording(file: Path, root: Path) -> bool:
    hidden = any(part.startswith((".", "__MACOSX")) for part in file.relative_to(root).parts)
    return file.suffix.lower() in READERS and not hidden and file.is_file()
