"""Whether a finished run was made from the recordings as they are now."""

import csv
import hashlib
import json
from collections.abc import Callable
from pathlib import Path

import torch

from ..data.task import Selection, Task
from ..data.windows import Windows, trained_tenths
from ..diagnosis import tensor_file
from ..diagnosis.diagnoses import RECORDINGS_FILE
from ..diagnosis.model import FILE_NAME, Model
from ..diagnosis.same_machine import SameMachine
from ..features.prototypes import group_means, sample_windows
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
    model, (tensors, saved) = Model.load(run), tensor_file.read(run / FILE_NAME)
    if saved["format_version"] != 1 or not isinstance(model.checks, SameMachine):
        return False
    prototypes = model.checks.prototypes
    windows = sample_windows(task.source, prototypes.spectra, trained_tenths(settings))
    positions = prototypes.embed(prototypes.spectra.of(windows))
    means = group_means(positions, windows.labels(task.classes), len(task.classes))
    if not torch.allclose(means, prototypes.centres, atol=_TOLERANCE):
        return False
    # That version measured a distance from the class in the nearest condition, over a limit.
    centres, limits = tensors["reference/centres"], tensors["reference/limits"]
    with (run / RECORDINGS_FILE).open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    for recording, row in zip(task.target, rows, strict=True):
        mean = model.probabilities(Windows.cut([recording], model.window, model.window)).mean(0)
        features = prototypes.spectra.of(sample_windows([recording], prototypes.spectra))
        best, position = mean.argmax(), prototypes.embed(features).mean(0)
        distance = (position - centres[:, best]).norm(dim=1).min() / limits[best]
        now = [*mean.tolist(), distance.item()]
        then = [float(row[f"p_{name}"]) for name in model.classes] + [float(row["distance"])]
        if max(abs(a - b) for a, b in zip(now, then, strict=True)) > _TOLERANCE:
            return False
    return True
