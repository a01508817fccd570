"""Whether a finished run was made from the recordings as they are now."""

import csv
import hashlib
import json
from collections.abc import Callable
from pathlib import Path

import torch

from ..data.task import Selection, Task
from ..data.windows import Windows, trained_tenths
from ..diagnosis.diagnoses import RECORDINGS_FILE
from ..diagnosis.model import Model
from ..features.matching import class_means
from ..features.prototypes import sample_windows
from ..settings import Settings

CHECKSUM_FILE = "recordings.sha256"
# The table has four decimals, and another machine rounds float32 sums differently.
_TOLERANCE = 5e-4


def _sha256(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def fingerprint(selection: Selection) -> str:
    """Changes with a task's rows of the manifest and its files' sizes, but not their folder."""
    rows = [
        [e.name, e.label, e.condition, e.sample_rate, e.channels, e.rpm]
        + [path.stat().st_size for path in e.paths if path.is_file()]
        for e in selection.source + selection.target
    ]
    return _sha256(rows)[:16]


def file_checksum(path: Path) -> str:
    """SHA-256, or "" for a file that is not there, whose runs will say so."""
    if not path.is_file():
        return ""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def checksum(selection: Selection, of_file: Callable[[Path], str]) -> str:
    """Changes with what the fingerprint leaves out: the files' contents, and the geometry."""
    entries = selection.source + selection.target
    return _sha256([[entry.geometry, *map(of_file, entry.paths)] for entry in entries])


def reproduces(run: Path, task: Task, settings: Settings) -> bool:
    """Whether a run that has no checksum, as those of version 0.1.0, fits these recordings.

    Its files' times cannot tell, since copying changes them. But its model holds the mean spectra
    of the source's classes, and its table the probabilities and distances of the target.
    """
    model = Model.load(run)
    reference, source = model.reference, task.source
    windows = sample_windows(source, reference.spectra, trained_tenths(settings))
    places = reference.place(reference.spectra.of(windows))
    means = class_means(places, windows.labels(task.classes), len(task.classes))
    if not torch.allclose(means, reference.centres[0], atol=_TOLERANCE):
        return False
    with (run / RECORDINGS_FILE).open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    for recording, row in zip(task.target, rows, strict=True):
        mean = model.probabilities(Windows.cut([recording], model.window, model.window)).mean(0)
        best, place = (
            mean.argmax(),
            reference.locate(sample_windows([recording], reference.spectra)),
        )
        distance = reference.distances(place)[0, best] / reference.limits[best]
        now = [*mean.tolist(), distance.item()]
        then = [float(row[f"p_{name}"]) for name in model.classes] + [float(row["distance"])]
        if max(abs(a - b) for a, b in zip(now, then, strict=True)) > _TOLERANCE:
            return False
    return True
