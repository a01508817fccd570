"""Each recording's waveform and envelope spectrum, as coordinates for the page's SVG."""

import math
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import adaptive_max_pool1d

from ..data.recordings import Recording
from ..diagnosis.diagnoses import Diagnosis
from ..diagnosis.model import Model
from ..diagnosis.same_machine import SameMachine
from ..diagnosis.screening import statistics
from ..features.fault_lines import FAULTS, Evidence, FaultLines, fault_orders

WIDTH = 960
_WAVEFORM_HEIGHT, _SPECTRUM_HEIGHT = 90, 240
_STRIP_CELLS = 120
_Mark = tuple[float, str]


class Chart(NamedTuple):
    """x runs from 0 to `WIDTH`, and y from `height` at the bottom to 0 at the top."""

    title: str
    height: int
    outline: str
    """SVG points."""
    x_ticks: list[_Mark]
    y_ticks: list[_Mark]
    unit: str
    cursors: tuple[tuple[float, str, int], ...] = ()
    """x, the fault and the harmonic."""
    usual: str = ""
    """The points of the diagnosed class's mean in the source."""


@dataclass(frozen=True)
class Sheet:
    diagnosis: Diagnosis
    channel: int
    """The loudest, whose figures the diagnosis gives."""
    strip: list[tuple[str, int]]
    """The windows' classes along the recording, as runs of equal class."""
    charts: list[Chart]

    @classmethod
    def of(
        cls, model: Model, recording: Recording, evidence: Evidence | None, diagnosis: Diagnosis
    ) -> "Sheet":
        channel = int(statistics(recording)[:, 0].argmax())
        charts = [_waveform(recording.as_recorded, channel)]
        if evidence:
            charts.append(_fault_lines(model, recording.as_recorded, evidence))
        elif chart := _envelope(model, recording, diagnosis.prediction):
            charts.append(chart)
        windows = diagnosis.windows[:: math.ceil(len(diagnosis.windows) / _STRIP_CELLS)]
        strip = [(name, len(list(run))) for name, run in groupby(w.prediction for w in windows)]
        return cls(diagnosis, channel, strip, charts)


def _waveform(recording: Recording, channel: int) -> Chart:
    signal, height = torch.from_numpy(recording.signal[channel]), _WAVEFORM_HEIGHT
    upper, lower = _peaks(signal, WIDTH // 2), -_peaks(-signal, WIDTH // 2)
    low, high = float(lower.min()), float(upper.max())
    if low == high:
        low, high = low - 1, high + 1
    outline = _points(upper, low, high, height) + _points(lower, low, high, height)[::-1]
    rate = recording.sample_rate
    return Chart(
        "Waveform" + _channel_name(recording, channel),
        height,
        " ".join(outline),
        _ticks(0, recording.samples / (rate or 1), WIDTH, 10),
        _ticks(high, low, height, 3),
        "seconds" if rate else "samples",
    )


def _fault_lines(model: Model, recording: Recording, evidence: Evidence) -> Chart:
    constants, orders = model.checks.constants, fault_orders(recording)[0].tolist()
    axis, heights, channel = FaultLines(constants).spectrum(recording, evidence)
    end = min((constants.harmonics + 0.2) * max(orders), float(axis[-1]))
    # A shaft that hardly turns has its first bin beyond the end.
    heights = _peaks(heights[: max(int((axis <= end).sum()), 1)], WIDTH)
    # A fixed least scale keeps mere noise from filling the chart.
    top = max(1.1 * float(heights.max()), 3 * constants.strong_line)
    cursors = tuple(
        (round(WIDTH * harmonic * order / end, 1), fault, harmonic)
        for fault, order in zip(FAULTS, orders, strict=True)
        for harmonic in range(1, constants.harmonics + 1)
        if 0 < harmonic * order <= end
    )
    title = f"Envelope spectrum{_channel_name(recording, channel)}, in dB above the noise floor"
    return _spectrum(title, heights, top, end, "order")._replace(cursors=cursors)


def _envelope(model: Model, recording: Recording, prediction: str) -> Chart | None:
    assert isinstance(model.checks, SameMachine)
    windows, prototypes = model.checks.covering_windows(recording), model.checks.prototypes
    if windows is None:
        return None
    own = 100 * prototypes.spectra.envelope_spectrum(windows)
    usual = 100 * prototypes.envelopes[model.classes.index(prediction)]
    peaks = own.maximum(usual).amax(1)
    channel, top = int(peaks.argmax()), 1.1 * float(peaks.max())
    axis, unit = prototypes.spectra.axis(model.sample_rate)
    title = f"Envelope spectrum{_channel_name(recording, channel)}, in percent of modulation"
    chart = _spectrum(title, own[channel], top, float(axis[-1]), unit)
    return chart._replace(usual=" ".join(_points(usual[channel], 0, top, chart.height)))


def _spectrum(title: str, heights: Tensor, top: float, end: float, unit: str) -> Chart:
    height = _SPECTRUM_HEIGHT
    outline = " ".join([f"0,{height}", *_points(heights, 0, top, height), f"{WIDTH},{height}"])
    return Chart(title, height, outline, _ticks(0, end, WIDTH, 12), _ticks(top, 0, height, 5), unit)


def _channel_name(recording: Recording, channel: int) -> str:
    return f" of channel {recording.channels[channel]}" * (len(recording.channels) > 1)


def _peaks(values: Tensor, count: int) -> Tensor:
    """At most so many values, which keep every peak."""
    peaks: Tensor = adaptive_max_pool1d(values[None], min(count, len(values)))[0]
    return peaks


def _points(values: Tensor, low: float, high: float, height: int) -> list[str]:
    ys = (height * (high - values.double()) / (high - low)).tolist()
    return [f"{WIDTH * (i + 1) / len(ys):.0f},{y:.0f}" for i, y in enumerate(ys)]


def _ticks(start: float, end: float, length: int, most: int) -> list[_Mark]:
    """Round values on an axis whose value is `start` at 0 and `end` at `length`."""
    from matplotlib.ticker import MaxNLocator  # Slow to import, and only a report needs it.

    low, high = sorted([start, end])
    values = MaxNLocator(most, steps=[1, 2, 5, 10]).tick_values(low, high)
    inside = (float(value) for value in values if low <= value <= high)
    return [(round(length * (x - start) / (end - start), 1), f"{x:g}") for x in inside]
