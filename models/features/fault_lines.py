"""Evidence of bearing faults that means the same on every machine.

A damaged race or rolling element strikes at an order that the bearing's geometry fixes, so the
envelope spectrum has lines at that order's harmonics. For each window:

1. Whiten the signal, by giving every bin of its spectrum the same magnitude. That removes the
   machine's resonances and tones, and keeps the timing of the strikes.
2. Take the envelope's order spectrum in each of 15 bands, in dB above the noise floor. Strikes
   without any slip have a spectrum of pure lines, which whitening would remove with the tones. So
   three more bands keep their lines, up to a cap.
3. Average the first harmonics of each fault's order. Such a set of harmonics is called a comb.
   Subtract what a comb at an arbitrary order reaches in the same band, so that a spectrum full of
   lines is evidence of nothing.
4. A comb seldom lies where the given speed puts it. Charge it for the cheapest explanation: some
   slip, and a speed that the shaft's own lines support.

The evidence is that of the best band and channel. Every step has an ONNX form.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..data.recordings import Recording
from ..errors import InputError
from .constants import Constants
from .orders import OVERSAMPLING, POINTS, Tracker, as_window, hann, local_floor, part, standardise

FAULTS = ("outer", "inner", "ball")
FAULT_NAMES = ("the outer race", "the inner race", "a rolling element")
_SHORTEST, _LONGEST = 512, 2**22
"""Samples in a window. Beyond the longest, float32 cannot tell their times apart."""
_LEVELS_WITH_LINES = 2
# The searches take steps finer than a line's width at the highest harmonic.
_SPEED_STEPS, _SHIFT_STEPS, _DECOY_GROUPS, _DECOYS_EACH = 401, 601, 21, 64
_PEAK_WIDTH = 0.02
"""Speeds that differ by less than this rest on the same lines of the shaft."""
_SHAFT_WEIGHT = 1 / 2
"""Against a fault's comb, which has more lines and so is the better witness of the speed."""


class Evidence(NamedTuple):
    """One row per window. Heights are in dB."""

    faults: Tensor
    """[windows, 3]: for each of `FAULTS`."""
    order: Tensor
    """Where the strongest fault's comb was found, at the refined speed."""
    band: Tensor
    """Where it shows best, as channel × bands + band."""
    speed: Tensor
    """The refined speed over the given one."""
    shaft: Tensor
    """The second strongest of the shaft's lines. A single line could be mains hum."""
    stray: Tensor
    """The strongest comb that neither the shaft nor the strongest fault explains."""
    stray_order: Tensor


class Envelope(NamedTuple):
    """An envelope spectrum for people to read."""

    orders: Tensor
    heights: Tensor
    channel: int
    band: int
    bands: int
    """Of equal width, up to half the sample rate."""
    plain_line: tuple[float, float] | None = None
    """If it is not whitened, the order and height of its line near one of the bearing's orders."""


def has_geometry(recording: Recording) -> bool:
    """Whether the recording has all that its fault lines need."""
    is_long_enough = recording.as_recorded.samples >= _SHORTEST
    return bool(recording.entry.geometry and recording.revolution and is_long_enough)


def fault_orders(recording: Recording) -> Tensor:
    """[1, 3]: the strikes per revolution of each of `FAULTS`, and 0 where that is unknown."""
    geometry = recording.entry.geometry
    needs = {
        "sample_rate": recording.sample_rate,
        "rpm": recording.rpm is not None,
        "bpfo": geometry,
        "bpfi": geometry,
    }
    if lacking := [name for name, known in needs.items() if not known]:
        options = " ".join("--" + name.replace("_", "-") for name in lacking)
        raise InputError(
            f"{recording.name} has no {' or '.join(lacking)}, so its fault lines cannot be found. "
            f"Use the manifest's columns of these names, or the options {options}"
        )
    assert geometry
    return torch.tensor([[geometry.bpfo, geometry.bpfi, 2 * (geometry.bsf or 0.0)]])


@dataclass(frozen=True)
class FaultLines:
    constants: Constants

    def windows(self, recording: Recording) -> tuple[list[int], int]:
        """The starts and the length of windows that cover the recording, overlapping if need be."""
        highest = (self.constants.harmonics + 1) * float(fault_orders(recording).max())
        assert recording.revolution
        if recording.samples < _SHORTEST:
            raise InputError(f"{recording.name} is too short to have a spectrum")
        turns = min(self.constants.line_turns, POINTS / 2 / highest)
        length = min(
            max(round(turns * recording.revolution), _SHORTEST), recording.samples, _LONGEST
        )
        count = math.ceil(recording.samples / length)
        spare = recording.samples - length
        return [spare * i // max(count - 1, 1) for i in range(count)], length

    def of(self, recording: Recording) -> Evidence:
        starts, length = self.windows(recording)
        orders = fault_orders(recording)
        rows = [self(*as_window(part(recording, s, s + length)), orders) for s in starts]
        return Evidence(*map(torch.cat, zip(*rows, strict=True)))

    def spectrum(self, recording: Recording, evidence: Evidence) -> Envelope:
        """That of the window with most evidence, or else a plain one with a strong line."""
        starts, length = self.windows(recording)
        constants, best = self.constants, int(evidence.faults.amax(1).argmax())
        samples, speeds = as_window(part(recording, starts[best], starts[best] + length))
        signal, tracker = standardise(samples), Tracker(speeds, length)
        orders = torch.arange(1, POINTS + 1) / (OVERSAMPLING * tracker.turns * evidence.speed[best])
        if evidence.faults.mean(0).max() <= constants.clear_fault:
            # Whitening flattens a narrow resonance, and the strikes that ring only there. A plain
            # envelope shows those, but the beats of tones too, so its lines name no fault.
            level, own = constants.band_levels - 1, fault_orders(recording)[0]
            apart = (orders[:, None] / torch.cat([own, own[2:] / 2]) - 1).abs().amin(1)
            is_near = (apart < constants.slip) & ~_is_whole(
                orders, torch.ones(1), tracker.turns / 2
            )
            plain = _envelopes(_transform(signal), level, length, tracker)[0]
            lines = plain * is_near
            channel, band, place = map(int, torch.unravel_index(lines.argmax(), lines.shape))
            if (height := float(lines.max())) > constants.strong_line + constants.clear_fault:
                line = float(orders[place]), height
                return Envelope(orders, plain[channel, band], channel, band, 2**level, line)
        levels = *range(constants.band_levels), *range(_LEVELS_WITH_LINES)
        bands = [(band, 2**level) for level in levels for band in range(2**level)]
        channel, band = divmod(int(evidence.band[best]), len(bands))
        heights = self._band_spectra(signal[:, channel, None], tracker)[0, band]
        return Envelope(orders, heights, channel, *bands[band])

    def __call__(self, samples: Tensor, speeds: Tensor, orders: Tensor) -> Evidence:
        """From [windows, channels, length], revolutions per sample, and `fault_orders`."""
        signal, tracker = standardise(samples), Tracker(speeds, samples.shape[-1])
        constants, raw = self.constants, tracker.prominence(signal)
        spectra = self._band_spectra(signal, tracker)
        factors = 1 + constants.speed_error * torch.linspace(-1, 1, _SPEED_STEPS)
        shaft_speed, costs = self._speeds(raw, spectra, factors, tracker)

        # Decoys are combs at all orders around the bearing's. Few of them meet a real line.
        low = (orders[:, :1] / 2).clamp_min(1e-3)
        high = orders.amax(1, keepdim=True) * (1 + constants.speed_error)
        decoys = low * (high / low) ** torch.linspace(0, 1, _DECOY_GROUPS * _DECOYS_EACH)
        decoy_lines = self._lines(spectra, decoys, shaft_speed, tracker)
        groups = decoy_lines.mean(-1).unflatten(-1, (_DECOY_GROUPS, -1)).amax(-1)
        background = groups.topk(_DECOY_GROUPS // 2 + 1).values[..., -1:]  # their median
        background = background + self._handicaps.repeat(samples.shape[1])[:, None]

        shifts = 1 + (constants.speed_error + constants.slip) * torch.linspace(-1, 1, _SHIFT_STEPS)
        slips = (shifts[:, None] / factors - 1) / constants.slip
        charges, explanations = (costs[:, None] + constants.clear_fault * slips.square()).min(-1)
        candidates = orders[..., None] * shifts
        # A comb that the shaft explains is no reason to doubt the shaft's speed. That speed comes
        # from low harmonics, and so places a high one only roughly.
        turns = tracker.turns[:, None]
        slip = (shifts / shaft_speed[:, None, None] - 1) / constants.slip
        is_whole = _is_whole(
            candidates, shaft_speed[:, None, None], turns[..., None] / candidates.clamp_min(1)
        )
        strict = (constants.clear_fault * slip.square()).where(is_whole, charges[:, None])
        combs = self._lines(spectra, candidates.flatten(1), shaft_speed, tracker).mean(-1)
        combs, bands = (combs - background).unflatten(-1, (len(FAULTS), -1)).max(1)
        faults, best = (combs - strict).max(-1)
        height, fault = (faults.clamp_min(0) * (orders > 0)).max(1, keepdim=True)
        # Such a comb still contests the strongest fault, so that two readings are never sure.
        rivals = (combs - charges[:, None]).amax(-1).minimum(height - 0.1)
        faults = faults.maximum(rivals).clamp_min(0) * (orders > 0)

        own, is_clear = best.gather(1, fault), height > constants.clear_fault
        speed = factors[explanations.gather(1, own)]
        is_other = is_clear & ((speed - shaft_speed[:, None]).abs() > _PEAK_WIDTH)
        speed = speed.where(is_other, shaft_speed[:, None])
        band = bands.flatten(1).gather(1, fault * _SHIFT_STEPS + own)
        order, decoys = orders.gather(1, fault) * shifts[own] / speed, decoys / speed
        explained = self._is_sideband(decoys, order, fault, orders, tracker)
        explained = explained | ((decoys / order - 1).abs() < constants.slip)[..., None]
        # A comb that meets only every second harmonic of a much stronger one explains nothing.
        strongest = (decoy_lines.mean(-1) - background).amax((1, 2))[:, None]
        uncharged = height + costs.gather(1, explanations.gather(1, own))
        is_real = is_clear & (uncharged > strongest - constants.clear_fault / 2)
        is_shafts = _is_whole(decoys, shaft_speed[:, None] / speed, turns / constants.harmonics)
        explained = (explained & is_real[..., None]) | is_shafts[..., None]
        strays = ((decoy_lines * ~explained[:, None]).mean(-1) - background).amax(1)
        stray, at = strays.max(1, keepdim=True)
        multiples = shaft_speed[:, None, None] * torch.arange(1, constants.harmonics + 1)
        shaft = tracker.read(raw, multiples).amax((1, 2)).topk(2).values[:, 1:]
        rows = order, band, speed, shaft, stray, decoys.gather(1, at)
        return Evidence(faults, *(x[:, 0] for x in rows))

    @property
    def _handicaps(self) -> Tensor:
        """The dB that each band loses. Those that keep their lines show the beats of tones too."""
        white, with_lines = 2**self.constants.band_levels - 1, 2**_LEVELS_WITH_LINES - 1
        return torch.tensor([0] * white + [self.constants.clear_fault / 2] * with_lines)

    def _band_spectra(self, signal: Tensor, tracker: Tracker) -> Tensor:
        """[windows, channels × bands, bins] of the whitened signal."""
        bins, length = _transform(signal), signal.shape[-1]
        magnitudes = bins.square().sum(-1).sqrt().clamp_min(1e-20)
        white = bins / magnitudes[..., None]
        heights = magnitudes / local_floor(magnitudes.log()).exp()
        with_lines = white * heights.clamp_max(self.constants.line_cap)[..., None]
        spectra = [_envelopes(white, x, length, tracker) for x in range(self.constants.band_levels)]
        spectra += [_envelopes(with_lines, x, length, tracker) for x in range(_LEVELS_WITH_LINES)]
        return torch.cat(spectra, 2).flatten(1, 2)

    def _speeds(
        self, raw: Tensor, spectra: Tensor, factors: Tensor, tracker: Tracker
    ) -> tuple[Tensor, Tensor]:
        """The speed that the shaft's lines give, and the dB that it takes to believe each one."""
        constants, errors = self.constants, (factors - 1).abs() / self.constants.speed_error
        support = tracker.shaft_comb(raw, factors, constants.harmonics)
        support = support + tracker.shaft_comb(spectra[:, :: len(self._handicaps)], factors, 2)
        # Without any line of the shaft, the given speed should win over a peak of the noise.
        support = support - constants.clear_fault * errors
        # Near the ends of the range, one fault's order would pass for another's.
        belief = support - 4 * constants.clear_fault * errors**4
        is_on_peak = (factors - factors[belief.argmax(1)][:, None]).abs() < _PEAK_WIDTH
        costs = _SHAFT_WEIGHT * (belief.amax(1, keepdim=True) - belief)
        # A belt's lines can pass for the shaft's, so the given speed always stays a candidate.
        costs = costs.where(errors > 1 / _SPEED_STEPS, costs.clamp_max(constants.clear_fault / 2))
        return factors[support.where(is_on_peak, -1e3).argmax(1)], costs

    def _lines(self, spectra: Tensor, orders: Tensor, speed: Tensor, tracker: Tracker) -> Tensor:
        """[windows, bands, orders, harmonics]: the heights of each order's harmonics.

        The orders are those of the given speed, and the shaft turns `speed` times as fast.
        Healthy machines have lines at whole orders. A harmonic that cannot be told from one counts
        only as far as it stands above the neighbouring whole orders.
        """
        harmonics = orders[..., None] * torch.arange(1, self.constants.harmonics + 1)
        whole = speed[:, None, None]
        below, own, above = (tracker.read(spectra, harmonics + step * whole) for step in (-1, 0, 1))
        is_whole = _is_whole(harmonics, whole, tracker.turns[:, None, None])
        return (own - is_whole[:, None] * (below + above) / 2).clamp_min(0)

    def _is_sideband(
        self, candidates: Tensor, order: Tensor, fault: Tensor, orders: Tensor, tracker: Tracker
    ) -> Tensor:
        """[windows, candidates, harmonics]: which lines a fault at this order accounts for.

        Those are its harmonics and their sidebands, which are spaced by the shaft's speed, or for a
        rolling element by the cage's.
        """
        count = self.constants.harmonics
        cage = orders[:, :1] / (orders[:, :1] + orders[:, 1:2])
        spacing = torch.where(fault == FAULTS.index("ball"), cage, 1.0)[..., None, None]
        lines = candidates[..., None] * torch.arange(1, count + 1)
        offsets = lines[..., None] - (order * torch.arange(2 * count + 1))[:, None, None]
        apart = (offsets - spacing * (offsets / spacing).round()).abs().amin(-1)
        return apart < 2 / tracker.turns[:, None, None]  # the main lobe of the Hann taper


def _transform(signal: Tensor) -> Tensor:
    """[windows, channels, bins, 2], with a power of two of bins."""
    length = signal.shape[-1]
    size = 2 ** math.ceil(math.log2(length))
    # Without a short fade at each end, a loud tone would leak into every bin.
    faded = pad(signal * (100 * hann(length)).clamp_max(1), (0, size - length))
    return torch.view_as_real(torch.fft.rfft(faded))[..., : size // 2, :]


def _envelopes(bins: Tensor, level: int, length: int, tracker: Tracker) -> Tensor:
    """[windows, channels, bands, bins]: the order spectra of 2 ** level bands' envelopes."""
    width = bins.shape[2] >> level
    # An envelope has twice the bandwidth of its band, so the band is padded to that.
    bands = pad(bins.unflatten(2, (-1, width)).flatten(1, 2), (0, 0, 0, width))
    analytic = torch.view_as_real(torch.fft.ifft(torch.view_as_complex(bands)))
    envelopes = (analytic[:, :, : length >> level].square().sum(-1) * width).sqrt()
    return torch.unflatten(tracker.prominence(envelopes), 1, (-1, 2**level))


def _is_whole(orders: Tensor, speed: Tensor, turns: Tensor) -> Tensor:
    """Whether a line cannot be told from a harmonic of a shaft that is `speed` times as fast."""
    return (orders - speed * (orders / speed).round()).abs() < 1 / turns
