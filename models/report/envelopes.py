"""Each recording's envelope spectrum above that of its diagnosed class, as points for the page."""

from dataclasses import dataclass

from matplotlib.ticker import MaxNLocator
from torch import Tensor

from ..data.recordings import Recording
from ..diagnosis.model import Model
from ..features.prototypes import sample_windows

_HEIGHT = 50


@dataclass(frozen=True)
class Envelopes:
    channel: str
    recording: str
    source: str
    """SVG points, with x in bins. The recording rises above 0 and the class hangs below it."""
    depth: float
    """The depth of modulation at full height."""


def envelopes(model: Model, recording: Recording, prediction: str) -> Envelopes:
    spectra = model.reference.spectra
    own = spectra.envelope_spectrum(sample_windows([recording], spectra))
    usual = model.reference.envelopes[model.classes.index(prediction)]
    peaks = own.maximum(usual).amax(1)
    channel, depth = int(peaks.argmax()), float(peaks.max())
    return Envelopes(
        recording.channels[channel],
        _points(-own[channel] / depth),
        _points(usual[channel] / depth),
        depth,
    )


def ticks(model: Model) -> tuple[list[tuple[float, float]], str]:
    """Each tick's place in bins and its value, and the unit."""
    axis, unit = model.reference.spectra.axis(model.sample_rate)
    step, end = float(axis[0]), float(axis[-1])
    return [(x / step, x) for x in MaxNLocator(8).tick_values(0, end) if x <= end], unit


def _points(heights: Tensor) -> str:
    points = (f"{x},{_HEIGHT * y:.1f}" for x, y in enumerate(heights.tolist(), 1))
    return f"0,0 {' '.join(points)} {len(heights)},0"
