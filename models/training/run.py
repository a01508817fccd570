"""One run: training on a task, then diagnosing and scoring its target."""

import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from typing import Any

import torch

from ..data.recordings import Recording
from ..data.task import Task
from ..diagnosis.diagnoses import (
    Diagnosis,
    diagnose,
    diagnosis_files,
)
from ..diagnosis.model import FILE_NAME, FORMAT_VERSION, Model
from ..diagnosis.trust import reliability
from ..errors import listing
from ..features.spectra import Spectra
from ..files import json_bytes
from ..networks import NETWORKS, Network
from ..settings import Settings
from .loop import find_device, fit
from .scoring import Examples, count_recordings, healthy_label
from .study import Study

METRICS_FILE = "metrics.json"
_FEW_TURNS = 4


@dataclass(frozen=True)
class Run:
    model: Model
    metrics: dict[str, Any]
    recordings: list[Recording]
    """The target's."""
    diagnoses: list[Diagnosis]
    source_only: Network | None
    source_test: Examples
    target_test: Examples

    def files(self) -> dict[str, bytes]:
        """The run's folder. metrics.json is last, so that it marks a finished run."""
        files = {FILE_NAME: self.model.to_bytes()}
        files |= diagnosis_files(self.model, self.diagnoses)
        return files | {METRICS_FILE: json_bytes(self.metrics)}


def execute(task: Task, settings: Settings, *, baseline: bool, progress: bool) -> Run:
    started = time.perf_counter()
    healthy = healthy_label(task.classes, settings.healthy)
    study = Study.of(task, settings)
    data, observe = study.training_data(), study.observer()
    plain = None
    if baseline and settings.adapts:
        plain = fit(data, replace(settings, method="source-only"), observe, progress=progress)
    fitted = fit(data, settings, observe, progress=progress, source_only=plain)

    first, window = task.source[0], study.window
    model = Model(
        fitted.network, study.reference, task.classes, first.channels, window, first.sample_rate
    )
    diagnoses = [diagnose(model, recording) for recording in task.target]
    votes = [torch.tensor([task.classes.index(w.prediction) for w in d.windows]) for d in diagnoses]
    sources, targets = task.selection.conditions()
    metrics = {
        "format_version": FORMAT_VERSION,
        "method": settings.method,
        "source": sources,
        "target": targets,
        "classes": task.classes,
        "labels": task.labels,
        "healthy": healthy,
        "estimated_reliability": reliability(study.reference, study.places, study.matched, votes),
        "target_recordings": count_recordings(diagnoses, healthy),
        **study.sizes(),
        **study.scores(fitted),
        "source_only": study.scores(plain) if plain else None,
        "settings": asdict(settings),
        "window": window,
        "stride": settings.stride_for(window),
        "spectra": asdict(study.reference.spectra),
        "network": fitted.network.options,
        "sample_rate": model.sample_rate,
        "channels": model.channels,
        "device": str(find_device(settings.device)),
        "threads": torch.get_num_threads(),
        "versions": {name: version(name) for name in ("dstl_ops", "torch")},
        "seconds": round(time.perf_counter() - started, 1),
    }
    metrics["warnings"] = list(_warnings(task, settings, model.reference.spectra, metrics))
    tests = study.examples[study.source.test], study.examples[study.target.test]
    return Run(model, metrics, task.target, diagnoses, plain.network if plain else None, *tests)


def _warnings(
    task: Task, settings: Settings, spectra: Spectra, metrics: dict[str, Any]
) -> Iterator[str]:
    if (accuracy := metrics["source_test_accuracy"]) < 0.9:
        yield (
            f"The model gets only {accuracy:.0%} of held-out source windows right, so do not rely "
            "on its diagnosis. More --steps or a longer --window may help."
        )
    if task.unseen_labels:
        yield (
            f"The source has no {listing(task.unseen_labels)}, so those recordings of the target "
            "can only be misdiagnosed."
        )
    if settings.protocol != "time":
        yield (
            f"Under --protocol {settings.protocol}, training sees the signal that is later scored, "
            "which inflates accuracy."
        )
    if not NETWORKS[settings.network].takes_spectra:
        return
    recordings = task.source + task.target
    if not spectra.tracked and any(recording.rpm is not None for recording in recordings):
        lacking = listing((r.name for r in recordings if not r.revolution), 3)
        yield f"The shaft's speed is not used, for want of an rpm or a sample_rate in {lacking}."
    if spectra.turns < _FEW_TURNS:
        shortest = min(recordings, key=lambda recording: recording.samples)
        yield (
            f"A window holds only {spectra.turns:.1f} revolutions, which blurs the fault lines. "
            f"It can be a fifth as long as the shortest recording, {shortest.name}."
        )
