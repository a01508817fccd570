"""The source's classes as spectra: a yardstick for any diagnosis that needs no target label."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from ..data.recordings import Recording
from ..data.windows import Windows
from .matching import class_means, common_shift, is_typical, match
from .spectra import Spectra

_NUISANCES = 32
_SHIFT_DIRECTIONS = 200
"""A new condition is taken to move a class by the classes' spacing, over so many directions."""
_USUAL_MISFIT, _LEAST_MISFIT, _MOST_MISFIT = 0.45, 0.25, 0.6
_TOLERANCE = 1.05
_STRAY = 0.9
_UNRECOGNISED = 1.5
"""So many limits from its class, a recording's match is not worth learning from."""
_WINDOWS, _WINDOWS_EACH = 2048, 32


@dataclass(frozen=True)
class Reference:
    spectra: Spectra
    origin: Tensor
    nuisances: Tensor
    """[directions, features]: how windows of one class differ, which `place` plays down."""
    spacing: Tensor
    centres: Tensor
    """[conditions, classes, features]: the classes in the source, then in each target."""
    limits: Tensor
    """[classes]: the distance beyond which a recording is unlike the class."""
    envelopes: Tensor
    """[classes, channels, bins]"""
    live: Tensor
    """[channels]: those that no source recording has flat."""

    @classmethod
    def of(cls, spectra: Spectra, windows: Windows, classes: Sequence[str]) -> "Reference":
        """From the source's windows alone."""
        features, labels = spectra.of(windows).flatten(1), windows.labels(classes)
        means = class_means(features, labels, len(classes))
        residuals = features - means[labels]
        spreads, directions = _principal(residuals)
        expected = rms_distance(means) ** 2 / _SHIFT_DIRECTIONS
        nuisances = directions * (1 - (1 + spreads**2 / expected).rsqrt()).sqrt()[:, None]
        origin = means.mean(0)
        centres = _damped(means - origin, nuisances)
        spacing = rms_distance(centres)
        by_class = (windows.subset(labels == c) for c in range(len(classes)))
        envelopes = torch.stack([spectra.envelope_spectrum(some) for some in by_class])
        flat = torch.stack([torch.from_numpy(r.flat) for r in windows.recordings]).any(0)
        centres /= spacing
        limits = _limits(centres, torch.tensor(_USUAL_MISFIT))
        return cls(spectra, origin, nuisances, spacing, centres[None], limits, envelopes, ~flat)

    def tensors(self) -> dict[str, Tensor]:
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name != "spectra"}

    def place(self, features: Tensor) -> Tensor:
        """Coordinates in which the source's classes lie around 0, about 1 apart."""
        return self.scaled(features.flatten(1) - self.origin)

    def scaled(self, differences: Tensor) -> Tensor:
        return _damped(differences, self.nuisances) / self.spacing

    def locate(self, windows: Windows) -> Tensor:
        """The place of each recording of these windows."""
        places = self.place(self.spectra.of(windows))
        return class_means(places, windows.owners, len(windows.recordings))

    def can_judge(self, recording: Recording) -> bool:
        has_speed = bool(recording.revolution) or not self.spectra.tracked
        return has_speed and recording.samples >= self.spectra.window

    def distances(self, places: Tensor) -> Tensor:
        """[places, classes]: to each class, in whichever condition is nearest."""
        return torch.cdist(places[None], self.centres).amin(0)

    def matched(self, windows: Windows) -> tuple["Reference", Tensor, Tensor]:
        """This reference with the target's conditions, and its recordings' places and classes."""
        places, means = self.locate(windows), self.centres[0]
        classes = torch.empty(len(places), dtype=torch.long)
        centres, limits = [means], []
        conditions = [recording.entry.condition for recording in windows.recordings]
        for condition in dict.fromkeys(conditions):
            members = torch.tensor([other == condition for other in conditions])
            classes[members] = match(means, places[members])
            moved, limit = _moved(means, places[members], classes[members])
            centres.append(moved)
            limits.append(limit)
        adapted = replace(self, centres=torch.stack(centres), limits=torch.stack(limits).amax(0))
        return adapted, places, classes

    def guesses(self, features: Tensor, homes: Tensor, matched: Tensor) -> Tensor:
        """A class to train each window on, or −1, from its recording's place and matched class."""
        places = self.place(features)
        distances, nearest = self.distances(places).min(1)
        # A recording may change its state on the way, which training must not paper over.
        strays = distances < _STRAY * (places - homes).norm(dim=1)
        remoteness = (self.distances(homes) / self.limits).gather(1, matched[:, None])[:, 0]
        return nearest.where(strays, matched.where(remoteness < _UNRECOGNISED, -1))


def sample_windows(
    recordings: Sequence[Recording], spectra: Spectra, tenths: Sequence[int] = (0, 10)
) -> Windows:
    """Enough windows to place each recording."""
    each = min(max(_WINDOWS // len(recordings), 2), _WINDOWS_EACH)
    return Windows.cut(recordings, spectra.window, spectra.window // 2, tenths).thinned(each)


def rms_distance(rows: Tensor) -> Tensor:
    return (2 * rows.var(0).sum()).sqrt().clamp_min(1e-6)


def _damped(differences: Tensor, nuisances: Tensor) -> Tensor:
    return differences - differences @ nuisances.T @ nuisances


def _principal(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The spreads along the main directions and those directions, by the rows' Gram matrix."""
    values, vectors = torch.linalg.eigh((rows @ rows.T).double())
    directions = vectors[:, -_NUISANCES:].T.float() @ rows
    spreads = (values[-_NUISANCES:].clamp_min(0) / len(rows)).sqrt().float()
    return spreads, torch.nn.functional.normalize(directions, dim=1)


def _moved(means: Tensor, places: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    """Each class's centre and limit in a condition, judged by the other classes' recordings.

    Were its own to count, a new fault would pull the class along and so vouch for itself.
    """
    residuals, typical = places - means[classes], is_typical(means, places)
    # Two classes say little about spacing, and a third would lie as far from both.
    usual = _USUAL_MISFIT if len(means) > 2 else _MOST_MISFIT
    centres, misfits = [], []
    for c, mean in enumerate(means):
        others = typical & (classes != c)
        shift = common_shift(residuals[others])
        centres.append(mean + shift)
        misfit = (residuals[others] - shift).norm(dim=1).median()
        misfits.append(misfit if len(classes[others].unique()) > 1 else usual)
    return torch.stack(centres), _limits(means, torch.tensor(misfits))


def _limits(means: Tensor, misfits: Tensor) -> Tensor:
    """Halfway, on a log scale, from the misfit of known recordings to the classes' spacing.

    A class that lies farther than that from all others has room in proportion.
    """
    apart = torch.cdist(means, means).fill_diagonal_(torch.inf).amin(1).clamp_min(1)
    return _TOLERANCE * misfits.clamp(_LEAST_MISFIT, _MOST_MISFIT).sqrt() * apart
