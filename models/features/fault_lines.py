"""Evidence of bearing faults that means the same on every machine.

A damaged race or rolling element strikes at an order that the bearing's geometry fixes, so the
envelope spectrum has lines at that order's harmonics. For each window:

1. Whiten the signal, by giving every bin of its spectrum the same magnitude. That removes the
   machine's resonances and tones, and keeps the timing of the strikes.
2. Take the envelope's order spectrum in each of 15 bands, in dB above the noise floor. Strikes
   without any slip have a spectrum of pure lines, which whitening would remove with the tones. So
   three more bands keep their lines, up to a cap.
3. Refine the nominal speed from the shaft's own lines, unless a fault shows better without that.
4. Average the first harmonics of each fault's order, allowing for slip. Such a set of harmonics is
   called a comb. Subtract what a comb at an arbitrary order reaches in the same band, so that a
   spectrum full of lines is evidence of nothing.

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
_SPEED_STEPS, _SLIP_STEPS, _DECOY_GROUPS, _DECOYS_EACH = 401, 201, 21, 64


class Evidence(NamedTuple):
    """One row per window. Heights are in dB."""

    faults: Tensor
    """[windows, 3]: for each of `FAULTS`."""
    orders: Tensor
    """[windows, 3]: where each fault's comb was found, at the refined speed."""
    band: Tensor
    """Where the strongest fault shows best, as channel × bands + band."""
    speed: Tensor
    """The refined speed over the nominal one."""
    shaft: Tensor
    """The second strongest of the shaft's lines. A single line could be mains hum."""
    stray: Tensor
    """The strongest comb that neither the shaft nor the strongest fault explains."""
    stray_order: Tensor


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

    def spectrum(self, recording: Recording, evidence: Evidence) -> tuple[Tensor, Tensor, int]:
        """For people to read: the orders, heights and channel of the window with most evidence."""
        starts, length = self.windows(recording)
        best = int(evidence.faults.amax(1).argmax())
        samples, speeds = as_window(part(recording, starts[best], starts[best] + length))
        channel, band = divmod(int(evidence.band[best]), len(self._handicaps))
        tracker = Tracker(speeds, length)
        spectra = self._band_spectra(standardise(samples[:, channel, None]), tracker)
        bins_per_order = OVERSAMPLING * tracker.turns * evidence.speed[best]
        return torch.arange(1, spectra.shape[-1] + 1) / bins_per_order, spectra[0, band], channel

    def __call__(self, samples: Tensor, speeds: Tensor, orders: Tensor) -> Evidence:
        """From [windows, channels, length], revolutions per sample, and `fault_orders`."""
        signal, tracker = standardise(samples), Tracker(speeds, samples.shape[-1])
        spectra = self._band_spectra(signal, tracker)
        speed, shaft = self._shaft(tracker.prominence(signal), spectra, tracker)
        refined, given = (
            self._at_speed(spectra, orders, x, shaft, tracker) for x in (speed, 1 + 0 * speed)
        )
        # A belt's lines can pass for the shaft's, and a fault's own comb is the better witness.
        to_beat = (refined.faults.amax(1) + self.constants.clear_fault / 2).clamp_min(
            self.constants.clear_fault
        )
        keeps = given.faults.amax(1) > to_beat
        pairs = zip(given, refined, strict=True)
        return Evidence(*(a.where(keeps[:, None] if a.ndim > 1 else keeps, b) for a, b in pairs))

    def _at_speed(
        self, spectra: Tensor, orders: Tensor, speed: Tensor, shaft: Tensor, tracker: Tracker
    ) -> Evidence:
        constants, channels = self.constants, spectra.shape[1] // len(self._handicaps)
        # Decoys are combs at all orders around the bearing's. Few of them meet a real line.
        low = (orders[:, :1] / 2).clamp_min(1e-3)
        high = orders.amax(1, keepdim=True) * (1 + constants.speed_error)
        decoys = low * (high / low) ** torch.linspace(0, 1, _DECOY_GROUPS * _DECOYS_EACH)
        decoy_lines = self._lines(spectra, decoys, speed, tracker)
        groups = decoy_lines.mean(-1).unflatten(-1, (_DECOY_GROUPS, -1)).amax(-1)
        background = groups.topk(_DECOY_GROUPS // 2 + 1).values[..., -1:]  # their median
        background = background + self._handicaps.repeat(channels)[:, None]

        slips = torch.linspace(-1, 1, _SLIP_STEPS)
        candidates = orders[..., None] * (1 + constants.slip * slips)
        combs = self._lines(spectra, candidates.flatten(1), speed, tracker).mean(-1) - background
        combs = combs.unflatten(-1, (len(FAULTS), -1)) - constants.clear_fault * slips.square()
        in_best_band, bands = combs.max(1)
        faults, best = in_best_band.max(-1, keepdim=True)
        faults = faults[..., 0].clamp_min(0) * (orders > 0)
        found, bands = (x.gather(-1, best)[..., 0] for x in (candidates, bands))

        height, fault = faults.max(1, keepdim=True)
        order = found.gather(1, fault)
        explained = self._is_sideband(decoys, order, fault, orders, tracker)
        explained = explained | ((decoys / order - 1).abs() < constants.slip)[..., None]
        # A comb that meets only every second harmonic of a much stronger one explains nothing.
        strongest = (decoy_lines.mean(-1) - background).amax((1, 2))[:, None]
        is_real = height > (strongest - constants.clear_fault / 2).clamp_min(constants.clear_fault)
        explained = explained & is_real[..., None]
        strays = ((decoy_lines * ~explained[:, None]).mean(-1) - background).amax(1)
        stray, at = strays.max(1, keepdim=True)
        band, stray_order = bands.gather(1, fault)[:, 0], decoys.gather(1, at)[:, 0]
        return Evidence(faults, found, band, speed, shaft, stray[:, 0], stray_order)

    @property
    def _handicaps(self) -> Tensor:
        """The dB that each band loses. Those that keep their lines show the beats of tones too."""
        white, with_lines = 2**self.constants.band_levels - 1, 2**_LEVELS_WITH_LINES - 1
        return torch.tensor([0] * white + [self.constants.clear_fault / 2] * with_lines)

    def _band_spectra(self, signal: Tensor, tracker: Tracker) -> Tensor:
        """[windows, channels × bands, bins] of the whitened signal."""
        length = signal.shape[-1]
        size = 2 ** math.ceil(math.log2(length))
        # Without a short fade at each end, a loud tone would leak into every bin.
        faded = pad(signal * (100 * hann(length)).clamp_max(1), (0, size - length))
        bins = torch.view_as_real(torch.fft.rfft(faded))[..., : size // 2, :]
        magnitudes = bins.square().sum(-1).sqrt().clamp_min(1e-20)
        white = bins / magnitudes[..., None]
        heights = magnitudes / local_floor(magnitudes.log()).exp()
        with_lines = white * heights.clamp_max(self.constants.line_cap)[..., None]
        spectra = []
        for level in range(self.constants.band_levels):
            power = _squared_envelopes(white, level, length)
            spectra.append(tracker.prominence(power.sqrt()).unflatten(1, (-1, 2**level)))
        for level in range(_LEVELS_WITH_LINES):
            power = _squared_envelopes(with_lines, level, length)
            spectra.append(tracker.prominence(power.sqrt()).unflatten(1, (-1, 2**level)))
        return torch.cat(spectra, 2).flatten(1, 2)

    def _shaft(self, raw: Tensor, spectra: Tensor, tracker: Tracker) -> tuple[Tensor, Tensor]:
        """The refined speed over the nominal one, and the height of the shaft's lines."""
        constants, errors = self.constants, torch.linspace(-1, 1, _SPEED_STEPS)
        factors = 1 + constants.speed_error * errors
        whole_band = spectra[:, :: len(self._handicaps)]
        support = tracker.shaft_comb(raw, factors, constants.harmonics)
        support = support + tracker.shaft_comb(whole_band, factors, 2)
        # Without any line of the shaft, the nominal speed should win over a peak of the noise.
        speed = factors[(support - constants.clear_fault * errors.abs()).argmax(1)]
        multiples = speed[:, None, None] * torch.arange(1, constants.harmonics + 1)
        return speed, tracker.read(raw, multiples).amax((1, 2)).topk(2).values[:, 1]

    def _lines(self, spectra: Tensor, orders: Tensor, speed: Tensor, tracker: Tracker) -> Tensor:
        """[windows, bands, orders, harmonics]: the heights of each order's harmonics.

        Healthy machines have lines at whole orders. A harmonic that cannot be told from one counts
        only as far as it stands above the neighbouring whole orders.
        """
        harmonics = orders[..., None] * torch.arange(1, self.constants.harmonics + 1)
        below, own, above = (
            tracker.read(spectra, (harmonics + step) * speed[:, None, None]) for step in (-1, 0, 1)
        )
        is_whole = (harmonics - harmonics.round()).abs() < 1 / tracker.turns[:, None, None]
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


def _squared_envelopes(bins: Tensor, level: int, length: int) -> Tensor:
    """[windows, channels × bands, samples], from a spectrum that is cut into 2 ** level bands."""
    width = bins.shape[2] >> level
    # An envelope has twice the bandwidth of its band, so the band is padded to that.
    bands = pad(bins.unflatten(2, (-1, width)).flatten(1, 2), (0, 0, 0, width))
    analytic = torch.view_as_real(torch.fft.ifft(torch.view_as_complex(bands)))
    return analytic[:, :, : length >> level].square().sum(-1) * width
