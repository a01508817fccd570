"""A task cut into windows: what training may see of it, and what only scores."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from ..data.task import Task
from ..data.windows import Split, Windows, split, trained_tenths
from ..features.prototypes import Reference, sample_windows
from ..features.spectra import LEAST_WINDOW, Spectra
from ..networks import NETWORKS, Network
from ..settings import Settings
from .loop import Fitted, Observer, Point, TrainingData
from .scoring import Examples, accuracy_of

_CURVE_WINDOWS = 128


@dataclass(frozen=True)
class Study:
    kind: type[Network]
    window: int
    source: Split
    target: Split
    examples: dict[Windows, Examples]
    """By part. A protocol may use one part in several roles."""
    reference: Reference
    places: Tensor
    matched: Tensor
    """Where the reference places each target recording, and the class that it gives it."""

    @classmethod
    def of(cls, task: Task, settings: Settings) -> "Study":
        kind, recordings = NETWORKS[settings.network], task.source + task.target
        least = min(settings.window or LEAST_WINDOW, LEAST_WINDOW)
        spectra = Spectra.suited_to(
            recordings, settings.window if kind.takes_spectra else None, least
        )
        window = settings.window or spectra.window
        source = split(task.source, window, settings, is_source=True)
        target = split(task.target, window, settings, is_source=False)
        examples = {
            part: Examples(kind.inputs(part, spectra), part.labels(task.labels))
            for part in {*source, *target}
        }
        seen = partial(sample_windows, spectra=spectra, tenths=trained_tenths(settings))
        reference = Reference.of(spectra, seen(task.source), task.classes)
        return cls(kind, window, source, target, examples, *reference.matched(seen(task.target)))

    def training_data(self) -> TrainingData:
        source, target = self.examples[self.source.train], self.examples[self.target.train]
        owners = self.target.train.owners
        guesses = self.matched[owners]
        if self.kind.takes_spectra:
            guesses = self.reference.guesses(target.inputs[:], self.places[owners], guesses)
        return TrainingData(source.inputs, source.labels, target.inputs, guesses, self.reference)

    def observer(self) -> Observer:
        """Gives the points of the report's curves, on which training does not act."""
        watched = {
            f"{name}_validation_accuracy": self.examples[parts.validation].sample(_CURVE_WINDOWS)
            for name, parts in self._domains().items()
        }

        def observe(network: Network) -> Point:
            return {name: some.accuracy(network) for name, some in watched.items()}

        return observe

    def scores(self, fitted: Fitted) -> dict[str, Any]:
        network, examples = fitted.network, self.examples
        confusion = examples[self.target.test].confusion(network)
        return {
            "target_test_accuracy": accuracy_of(confusion),
            "target_validation_accuracy": examples[self.target.validation].accuracy(network),
            "source_test_accuracy": examples[self.source.test].accuracy(network),
            "target_test_confusion": None if confusion is None else confusion.tolist(),
            "history": fitted.history,
        }

    def sizes(self) -> dict[str, Any]:
        scored = self.target.test.subset(self.examples[self.target.test].labels >= 0)
        return {
            "target_test_recordings": len(scored.owners.unique()),
            "target_test_windows": len(scored),
            "target_test_disjoint_windows": scored.count_disjoint(),
            "windows": {
                name: {role: len(part) for role, part in parts._asdict().items()}
                for name, parts in self._domains().items()
            },
        }

    def _domains(self) -> dict[str, Split]:
        return {"source": self.source, "target": self.target}
