"""The diagnosis of whole recordings, from the class probabilities of their windows."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..data.recordings import Recording
from ..data.windows import Windows
from ..errors import InputError
from ..files import csv_bytes
from . import trust
from .model import Model

RECORDINGS_FILE, WINDOWS_FILE = "predictions.csv", "windows.csv"


@dataclass(frozen=True)
class WindowDiagnosis:
    start: int
    """The window's first sample, at the model's sample rate."""
    prediction: str
    confidence: float


@dataclass(frozen=True)
class Diagnosis:
    path: str
    condition: str
    label: str | None
    rpm: float | None
    prediction: str
    confidence: float
    """The predicted class's probability, averaged over the windows."""
    agreement: float
    """The share of windows that give the same class."""
    distance: float | None
    """How far its spectra lie from the predicted class's. Beyond 1 it is unlike that class."""
    uncertain: str | None
    """Why not to rely on the prediction, if there is a reason."""
    probabilities: dict[str, float]
    windows: list[WindowDiagnosis]


def diagnose(model: Model, recording: Recording) -> Diagnosis:
    """Diagnoses a recording over its whole length, in windows that do not overlap."""
    windows, classes = Windows.cut([recording], model.window, model.window), model.classes
    probabilities = model.probabilities(windows)
    if not probabilities.isfinite().all():
        raise InputError(f"{recording.name} overflows the model. Is it in the source's units?")
    mean = probabilities.mean(0)
    best = int(mean.argmax())
    confidences, votes = probabilities.max(1)
    agreement = (votes == best).float().mean().item()
    distances = trust.distances(model.reference, recording)
    uncertain = trust.doubt(model.reference, recording, distances, best, agreement)
    per_window = zip(windows.starts.tolist(), votes.tolist(), confidences.tolist(), strict=True)
    return Diagnosis(
        path=recording.name,
        condition=recording.entry.condition,
        label=recording.entry.label,
        rpm=None if recording.rpm is None else round(float(recording.rpm.mean()), 1),
        prediction=classes[best],
        confidence=mean[best].item(),
        agreement=agreement,
        distance=None if distances is None else float(distances[best]),
        uncertain=uncertain,
        probabilities=dict(zip(classes, mean.tolist(), strict=True)),
        windows=[WindowDiagnosis(start, classes[vote], p) for start, vote, p in per_window],
    )


def diagnosis_files(model: Model, diagnoses: Sequence[Diagnosis]) -> dict[str, bytes]:
    """A table with a row per window, and one with a row per recording."""
    rate = model.sample_rate
    windows: list[Sequence[object]] = [
        ["path", "condition", "start_sample", "start_seconds", "prediction", "confidence"]
    ]
    columns = ["path", "condition", "rpm", "prediction", "confidence", "agreement"]
    columns += ["distance", "uncertain"]
    recordings: list[Sequence[object]] = [
        [*columns, "label", "windows", *(f"p_{name}" for name in model.classes)]
    ]
    for d in diagnoses:
        row = [*(getattr(d, name) for name in columns), d.label, len(d.windows)]
        row += d.probabilities.values()
        recordings.append([round(x, 4) if isinstance(x, float) else x for x in row])
        for w in d.windows:
            seconds = round(w.start / rate, 6) if rate else None
            windows.append(
                [d.path, d.condition, w.start, seconds, w.prediction, round(w.confidence, 4)]
            )
    return {WINDOWS_FILE: csv_bytes(windows), RECORDINGS_FILE: csv_bytes(recordings)}
