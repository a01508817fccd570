"""A transfer task: labelled recordings from the source conditions, and those of the target."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np

from ..errors import InputError, listing
from .manifest import Entry, check_spelling, find_conditions
from .recordings import Recording, at_one_rate, load_alike

# A copy saved as text is rounded. This is the largest difference, as a share of the signal's range.
_COPY_TOLERANCE = 1e-4
_COMPARED_FIRST = 64


@dataclass(frozen=True)
class Selection:
    """A task's rows of the manifest."""

    source: tuple[Entry, ...]
    target: tuple[Entry, ...]

    @classmethod
    def of(
        cls, entries: Sequence[Entry], source: str | Sequence[str], target: str | Sequence[str]
    ) -> "Selection":
        sources, targets = find_conditions(entries, source), find_conditions(entries, target)
        if both := [condition for condition in sources if condition in targets]:
            raise InputError(f"condition {listing(both)} is in both the source and the target")
        return cls(*(tuple(e for e in entries if e.condition in c) for c in (sources, targets)))

    def conditions(self) -> tuple[list[str], list[str]]:
        source, target = ({e.condition: None for e in side} for side in (self.source, self.target))
        return list(source), list(target)

    def classes(self) -> tuple[str, ...]:
        if unlabelled := [entry.name for entry in self.source if entry.label is None]:
            raise InputError(f"every source recording needs a 'label': {listing(unlabelled, 5)}")
        check_spelling("labels", (e.label for e in self.source + self.target if e.label))
        classes = tuple(sorted({entry.label for entry in self.source if entry.label}))
        if len(classes) < 2:
            raise InputError(f"the source needs two labels or more, but has only {classes[0]!r}")
        return classes


@dataclass(frozen=True)
class Task:
    selection: Selection
    classes: tuple[str, ...]
    source: list[Recording]
    target: list[Recording]
    left_out: dict[Recording, str] = field(default_factory=dict)
    """The odd recordings that training does without, and what is odd about each."""

    @classmethod
    def load(cls, selection: Selection, sample_rate: float | None) -> "Task":
        classes = selection.classes()
        count = len(selection.source)
        recordings = load_alike(selection.source + selection.target)
        if flat := [r.name for r in recordings[:count] if r.flat.all()]:
            raise InputError(f"a source recording never changes its value: {listing(flat, 5)}")
        source, target = recordings[:count], recordings[count:]
        _check_disjoint(source, target)
        recordings = at_one_rate(source, target, sample_rate)
        task = cls(selection, classes, recordings[:count], recordings[count:])
        return task.without(
            (r, f"its rate is only {own:g} Hz, and --sample-rate {own:g} would take it in")
            for r in task.source
            if not sample_rate and (own := r.as_recorded.sample_rate or 0) < (r.sample_rate or 0)
        )

    def without(self, odd: Iterable[tuple[Recording, str]]) -> "Task":
        """Refuses if a class of the source, or the target, has nothing but odd recordings."""
        left_out = self.left_out | dict(odd)
        source, target = ([r for r in x if r not in left_out] for x in (self.source, self.target))
        labels = {recording.entry.label for recording in source}
        needed = [r for r in self.source if r.entry.label not in labels]
        if needed := needed or ([] if target else self.target):
            reasons = (f"{r.name} is needed for training, but {left_out[r]}" for r in needed)
            raise InputError(listing(reasons, 5, "\n"))
        return replace(self, source=source, target=target, left_out=left_out)

    @property
    def labels(self) -> tuple[str, ...]:
        return self.classes + self.unseen_labels

    @property
    def unseen_labels(self) -> tuple[str, ...]:
        """The target's labels that the source lacks, and no model can therefore answer."""
        labels = {entry.label for entry in self.selection.target if entry.label}
        return tuple(sorted(labels.difference(self.classes)))


def _check_disjoint(source: Sequence[Recording], target: Sequence[Recording]) -> None:
    """Refuses a target recording that is in the source too, under any name or in any format."""
    copies = []
    for shape in {r.signal.shape for r in source} & {r.signal.shape for r in target}:
        originals, others = (
            [r for r in side if r.signal.shape == shape] for side in (source, target)
        )
        stride = max(shape[1] // _COMPARED_FIRST, 1)
        probes = np.stack([other.signal[:, ::stride] for other in others])
        for original in originals:
            tolerance = _COPY_TOLERANCE * np.ptp(original.signal, axis=1, keepdims=True)
            close = (np.abs(probes - original.signal[:, ::stride]) <= tolerance).all((1, 2))
            copies += [
                original.name + f" and {other.name}" * (other.name != original.name)
                for other in compress(others, close)
                if (np.abs(other.signal - original.signal) <= tolerance).all()
            ]
    if copies:
        raise InputError(
            "the same recording is in the source and in the target, where the model would only "
            f"recognise what it was trained on: {listing(sorted(copies), 5, '; ')}"
        )
