"""What a change of speed leaves of a window: its resonances in Hz, and its rhythms in orders.

A structure rings at the same frequencies however fast the shaft turns, and a fault strikes the
same number of times in each revolution. So each channel gives:

- the log spectrum in Hz, with its broad contour played down, since that tilts with speed;
- the ratios between the envelope spectrum's lines, and their heights in order of size;
- where the speed is known, the order spectra of the envelope and of the signal. They are blurred,
  since a nominal speed is often a few percent off.

None depends on the signal's level. They are weighted so that a plain Euclidean distance compares
two windows. Every step has an ONNX form.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d, conv1d, pad

from ..data.recordings import Recording
from ..data.windows import Windows, batches, evenly, longest_window
from ..errors import InputError
from ..settings import MAX_WINDOW

BINS = 256
_TURNS = 8
"""Revolutions in a segment, which resolve an eighth of an order."""
_SEGMENTS = 3
_BLUR = 0.04
_READ_WINDOWS = 8
_WINDOW_TURNS = 12
LEAST_WINDOW, _STEADY_WINDOW, _WINDOW_WITHOUT_SPEED = 2048, 8192, 16384


@dataclass(frozen=True)
class Spectra:
    window: int
    tracked: bool
    """Whether the shaft's speed is known. If not, a window stands in for `turns` revolutions."""
    turns: float
    frame: int
    """The length of the filters that give the envelope."""

    @classmethod
    def suited_to(
        cls, recordings: Sequence[Recording], window: int | None = None, least: int = LEAST_WINDOW
    ) -> "Spectra":
        """Sizes for these recordings' speeds, as far down to `least` as their lengths demand."""
        revolutions = [r.revolution for r in recordings if r.revolution]
        tracked = len(revolutions) == len(recordings)
        if window is None:
            wanted = _WINDOW_WITHOUT_SPEED
            if tracked:
                wanted = max(round(_WINDOW_TURNS * max(revolutions)), _STEADY_WINDOW)
            window = max(min(wanted, longest_window(recordings), MAX_WINDOW), least)
        if not tracked:
            revolutions = [window / _TURNS]
        # A filter passes a rhythm only if it is shorter than the beat, up to order 32.
        frame = 2 ** min(max(round(math.log2(min(revolutions) / 32)), 4), 6)
        return cls(window, tracked, min(_TURNS, window / max(revolutions)), frame)

    def of(self, windows: Windows) -> Tensor:
        """[windows, channels, features]"""
        parts = (windows.subset(batch) for batch in batches(windows))
        return torch.cat([self(part[:], self.speeds(part)) for part in parts])

    def speeds(self, windows: Windows) -> Tensor | None:
        if not self.tracked:
            return None
        if lacking := [r.name for r in windows.recordings if not r.revolution]:
            raise InputError(
                f"{lacking[0]} has no shaft speed, and the model follows the shaft. Give it in "
                "the manifest's column 'rpm', or to `dstl predict` with --rpm"
            )
        return windows.speeds()

    def __call__(self, samples: Tensor, speeds: Tensor | None) -> Tensor:
        """From [windows, channels, length], and revolutions per sample along each window."""
        signal = standardise(samples)
        frame = min(2 * BINS, 2 ** int(math.log2(self.window)))
        resonances = _centred(_power(signal.unfold(-1, frame, frame // 2)).mean(-2).log())
        moments = self._moments(speeds)
        envelope = _order_power(self._envelope(signal), moments)
        weighted = [
            (1.0, _smooth(resonances, 3) - 0.5 * _smooth(resonances, 65)),
            (3.0, _pattern(envelope)),
            (0.4, envelope.log().topk(BINS).values),
        ]
        if speeds is not None:
            shaft = _order_power(signal, moments)
            weighted += [
                (0.8, _centred(_blurred(envelope).log())),
                (0.3, (1 + _blurred(shaft / _floor(shaft))).log()),
            ]
        channels = samples.shape[1]
        return torch.cat([x * (w / math.sqrt(x.shape[-1] * channels)) for w, x in weighted], -1)

    def envelope_spectrum(self, windows: Windows) -> Tensor:
        """[channels, BINS]: the depth of modulation, for people to read."""
        windows = windows.subset(evenly(len(windows), _READ_WINDOWS))
        moments = self._moments(self.speeds(windows))
        return 2 * _order_power(self._envelope(standardise(windows[:])), moments).mean(0).sqrt()

    def axis(self, sample_rate: float | None) -> tuple[Tensor, str]:
        """Where the bins of the envelope spectrum lie, and in what unit."""
        bins = torch.arange(1, BINS + 1)
        if self.tracked:
            return bins / self.turns, "order"
        if sample_rate:
            return bins * sample_rate / self.window, "Hz"
        return bins * 1000 / self.window, "cycles in 1000 samples"

    def _envelope(self, signal: Tensor) -> Tensor:
        """The mean of many narrow bands' envelopes, each relative to its own level.

        No band has to be chosen, and a loud tone counts no more than a quiet resonance.
        """
        bands = torch.arange(self.frame // 16 + 1, self.frame // 2)
        phase = 2 * math.pi / self.frame * bands[:, None] * torch.arange(self.frame)
        filters = torch.cat([phase.cos(), phase.sin()]) * _hann(self.frame)
        parts = conv1d(signal.flatten(0, 1)[:, None], filters[:, None], stride=self.frame // 4)
        real, imaginary = parts.square().chunk(2, 1)
        levels = (real + imaginary).sqrt()
        envelope: Tensor = (levels / levels.mean(-1, keepdim=True).clamp_min(1e-6)).mean(1)
        return torch.unflatten(envelope, 0, (-1, signal.shape[1]))

    def _moments(self, speeds: Tensor | None) -> Tensor:
        """When the shaft passes evenly spaced angles, as shares of the window.

        Each segment spans `turns` revolutions, so that its lines are as sharp at every speed.
        """
        steps = torch.arange(2 * BINS + 1) / (2 * BINS)
        if speeds is None:
            return steps.view(1, 1, 1, -1)
        # The revolutions within each stretch of the window, and before it.
        within = (speeds * (self.window / speeds.shape[1])).clamp_min(1e-6)
        before = within.cumsum(1) - within
        spare = within.sum(1)[:, None, None] - self.turns
        angles = spare * torch.linspace(0, 1, _SEGMENTS)[:, None] + self.turns * steps
        passed = (angles[..., None] - before[:, None, None]).div_(within[:, None, None])
        return passed.clamp_(0, 1).mean(-1)[:, None]


def standardise(windows: Tensor) -> Tensor:
    # Subtracting a sample first makes a constant window exactly 0, whatever its mean rounds to.
    shifted = windows - windows[..., :1]
    shifted -= shifted.mean(-1, keepdim=True)
    spread = torch.linalg.vector_norm(shifted, dim=-1, keepdim=True) / windows.shape[-1] ** 0.5
    return shifted.div_(spread.clamp_min(1e-30))


def _order_power(signal: Tensor, moments: Tensor) -> Tensor:
    """Resamples by angle and takes the power. Each new sample is the mean over its interval."""
    length = signal.shape[-1]
    centred = _centred(signal)
    places = (moments * length).flatten(2).expand(*signal.shape[:2], -1)
    whole = places.floor().clamp_max(length - 1)
    area = pad(centred.cumsum(-1), (1, 0)).gather(-1, whole.long())
    area = area + centred.gather(-1, whole.long()) * (places - whole)
    area, places = (x.unflatten(-1, (-1, 2 * BINS + 1)) for x in (area, places))
    widths = (places[..., 1:] - places[..., :-1]).clamp_min(1e-3)
    return _power((area[..., 1:] - area[..., :-1]) / widths).mean(-2)


def _pattern(power: Tensor) -> Tensor:
    """The ratios between a spectrum's lines, whatever the speed: a Mellin transform's magnitude.

    On a logarithmic axis speed only shifts the lines, and a shift changes only a transform's phase.
    """
    edges = _logarithmic(BINS, BINS // 2 + 1)
    bins = torch.arange(1, BINS + 1)[:, None]
    overlaps = ((bins + 0.5).minimum(edges[1:]) - (bins - 0.5).maximum(edges[:-1])).clamp_min(0)
    lines = (power - 3 * _floor(power)).clamp_min(0)
    pattern = _squared_transform(pad((lines @ overlaps).sqrt(), (0, BINS // 2))).sqrt()
    # Noise has only weak lines, which must not be blown up to a pattern.
    size = 1 + pattern.square().sum(-1, keepdim=True).sqrt()
    return pattern * (math.sqrt(BINS // 2) / size)


def _blurred(power: Tensor) -> Tensor:
    """On a logarithmic axis, with each line spread over a fixed share of its order."""
    centres = _logarithmic(BINS - 16, BINS // 2)
    offsets = (torch.arange(1, BINS + 1)[:, None] - centres) / (_BLUR * centres).clamp_min(0.5)
    return power @ (-offsets.square() / 2).softmax(0)


def _logarithmic(last: int, count: int) -> Tensor:
    """Places among the bins, from the first that the taper leaves clear of the mean."""
    return 3 * torch.exp(math.log(last / 3) * torch.linspace(0, 1, count))


def _floor(power: Tensor) -> Tensor:
    return _smooth(power.log(), 33).exp()


def _centred(values: Tensor) -> Tensor:
    return values - values.mean(-1, keepdim=True)


def _power(frames: Tensor) -> Tensor:
    """[..., length] → [..., length / 2]: without the mean, and above a floor for the logarithm."""
    length = frames.shape[-1]
    tapered = _centred(frames) * (_hann(length) * (2 / length))
    return _squared_transform(tapered) + 1e-10


def _squared_transform(frames: Tensor) -> Tensor:
    parts = torch.view_as_real(torch.fft.rfft(frames)).square()
    return (parts[..., 0] + parts[..., 1])[..., 1:]


def _hann(length: int) -> Tensor:
    return torch.sin(math.pi / length * torch.arange(length)).square()


def _smooth(spectrum: Tensor, width: int) -> Tensor:
    return avg_pool1d(spectrum, width, 1, width // 2, count_include_pad=False)
