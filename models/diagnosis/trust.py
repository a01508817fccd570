"""When to rely on a diagnosis, judged without the target's labels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..data.recordings import Recording
from ..errors import listing
from ..features.prototypes import Reference, sample_windows

MIN_AGREEMENT = 2 / 3
# The odds that a match is right, where another class is as near, and their power of the margin.
_ODDS_AT_A_TIE, _STEEPNESS = 3.0, 8


def distances(reference: Reference, recording: Recording) -> Tensor | None:
    """From each class, over that class's limit. None if the recording cannot be placed."""
    if not reference.can_judge(recording):
        return None
    place = reference.locate(sample_windows([recording], reference.spectra))
    return reference.distances(place)[0] / reference.limits


def doubt(
    reference: Reference,
    recording: Recording,
    distances: Tensor | None,
    predicted: int,
    agreement: float,
) -> str | None:
    """The reasons, if any, not to rely on a recording's diagnosis."""
    dead = recording.flat & reference.live.numpy()
    if dead.any():
        names = (name for name, flat in zip(recording.channels, dead, strict=True) if flat)
        return f"the signal is flat in channel {listing(names, 5)}, as from a dead sensor"
    reasons = []
    if distances is not None and distances[predicted] > 1:
        like_another = bool((distances <= 1).any())
        reasons.append(
            "its spectra are more like those of another class"
            if like_another
            else "it is unlike every source class: a new fault, a bad sensor or a far condition"
        )
    if agreement < MIN_AGREEMENT:
        reasons.append(f"its windows disagree: only {agreement:.0%} give this class")
    return "; ".join(reasons) or None


def reliability(
    reference: Reference, places: Tensor, matched: Tensor, votes: Sequence[Tensor]
) -> float:
    """An estimate of the accuracy on the target, from 0 to 1.

    A window counts as right if its class is the one that its recording was matched to, and as far
    as that match is clear. A network's own confidence is no guide: adaptation trains it to be sure.

    Args:
        places, matched: of each recording, from `Reference.matched`.
        votes: the classes of each recording's windows.
    """
    apart = reference.distances(places).clamp_min(1e-6)
    own = apart.gather(1, matched[:, None])[:, 0]
    rival = apart.scatter(1, matched[:, None], torch.inf).amin(1)
    clear = 1 / (1 + (own / rival) ** _STEEPNESS / _ODDS_AT_A_TIE)
    # Beyond its class's limit a recording may be of no known class. A guess is the least.
    clear *= (reference.limits[matched] / own).clamp_max(1) ** 2
    clear = clear.clamp_min(1 / apart.shape[1])
    agreeing = torch.stack([(v == c).float().mean() for v, c in zip(votes, matched, strict=True)])
    by_chance = (1 - clear) * (1 - agreeing) / (apart.shape[1] - 1)
    return float((clear * agreeing + by_chance).mean())
