"""One run of a sweep: where it goes, whether it is done, and doing it in a worker."""

import hashlib
import json
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ..data.task import Selection, Task
from ..errors import InputError
from ..settings import Settings, flag
from ..training.run import METRICS_FILE, execute


def fingerprint(selection: Selection) -> str:
    """Changes with a task's rows of the manifest and its files' sizes, but not with their place."""
    rows = [
        [e.name, e.label, e.condition, e.sample_rate, e.channels, e.rpm]
        + [path.stat().st_size for path in e.paths if path.is_file()]
        for e in selection.source + selection.target
    ]
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:16]


def _folder_name(conditions: str) -> str:
    # With a checksum unless it is plain, since file systems limit length and may ignore case.
    plain = quote(conditions, safe=",")
    if len(plain) <= 40 and plain == plain.lower() and "_to_" not in plain:
        return plain
    return f"{plain[:40]}-{hashlib.sha256(conditions.encode()).hexdigest()[:6]}"


@dataclass(frozen=True)
class Job:
    selection: Selection
    data: str
    """The selection's fingerprint."""
    settings: Settings

    @property
    def pair(self) -> tuple[str, str]:
        source, target = self.selection.conditions()
        return ",".join(source), ",".join(target)

    @property
    def folder(self) -> Path:
        settings = self.settings
        pair = "_to_".join(map(_folder_name, self.pair))
        return Path(pair, f"{settings.method}_on_{settings.network}", f"seed_{settings.seed}")

    def finished(self, out: Path) -> dict[str, Any] | None:
        """The metrics of this run, if an earlier sweep into `out` completed it."""
        path = out / self.folder / METRICS_FILE
        try:
            metrics: dict[str, Any] = json.loads(path.read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        then, now = metrics.get("settings", {}), asdict(self.settings)
        changed = [flag(k) for k in now if k != "device" and then.get(k) != now[k]]
        if changed or metrics.get("data") != self.data:
            what = f"another {changed[0]}" if changed else "other recordings"
            raise InputError(f"{path.parent} was run with {what}. Choose another --out")
        return metrics


@lru_cache(maxsize=1)
def _task(selection: Selection, stamps: tuple[int, ...], sample_rate: float | None) -> Task:
    """Jobs come task by task. The stamps tell a long-lived worker that a file has changed."""
    return Task.load(selection, sample_rate)


def perform(job: Job) -> dict[str, bytes]:
    """Returns the run's files, so that a worker needs no access to the sweep's folder."""
    paths = (path for e in job.selection.source + job.selection.target for path in e.paths)
    stamps = tuple(path.stat().st_mtime_ns for path in paths if path.is_file())
    task = _task(job.selection, stamps, job.settings.sample_rate)
    run = execute(task, job.settings, baseline=False, progress=False)
    run.metrics["data"] = job.data
    return run.files()
